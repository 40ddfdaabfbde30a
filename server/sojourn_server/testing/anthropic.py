"""Plays Anthropic's Messages API, with signatures bound to all that came before them."""

import json
from collections.abc import Iterator, Sequence

from sojourn_server.models.anthropic import NO_TOOL
from sojourn_server.testing import wire
from sojourn_server.testing.request import Json, Message, Request
from sojourn_server.testing.script import Gate, pieces, whole
from sojourn_server.testing.wire import Answer, Refusal, require

API = "anthropic"
OVERFLOW = "prompt is too long: {tokens} tokens > {window} maximum"


def read(request: Request) -> None:
    body = request.body
    require("anthropic-version" in request.headers, "the anthropic-version header is required")
    budget = body.get("thinking", {}).get("budget_tokens", 0)
    require(body["max_tokens"] > budget, "max_tokens must be greater than budget_tokens")
    system = Message("user")
    _fill(system, body.get("system", []))
    request.instructions = system.text
    for index, item in enumerate(body["messages"]):
        require(item["content"], "a message must not be empty")
        if item["role"] == "assistant":
            request.messages.append(_assistant(body, index))
        else:
            require(item["role"] == "user", f"unknown role {item['role']}")
            request.messages += _user(item["content"])
    for tool in body.get("tools", ()):
        if "input_schema" not in tool:
            request.hosted_tools.append(tool)
        elif tool["name"] != NO_TOOL["name"]:
            wire.add_tool(request, tool["name"], tool["input_schema"])
    names = [tool["name"] for tool in body.get("tools", ()) if "name" in tool]
    require(len(names) == len(set(names)), "tool names must be unique")
    _check_cache(body)
    if (request.tools or request.hosted_tools) and (choice := body.get("tool_choice")):
        modes = {"auto": "", "any": "required", "none": "none"}
        request.tool_choice = choice["name"] if choice["type"] == "tool" else modes[choice["type"]]
    if output_format := body.get("output_config", {}).get("format"):
        request.output_schema = output_format["schema"]
        wire.check_closed(request.output_schema, all_required=False)


def _check_cache(body: Json) -> None:
    blocks = [block for message in body["messages"] for block in wire.listed(message["content"])]
    places = [*body.get("tools", ()), *wire.listed(body.get("system", [])), *blocks, body]
    lives = [
        place["cache_control"].get("ttl", "5m") for place in places if "cache_control" in place
    ]
    require(len(lives) <= 4, "at most four blocks may have cache_control")
    require(lives == sorted(lives), "a 1h cache_control block must not come after a 5m one")


def _fill(message: Message, content: str | list[Json]) -> None:
    for block in wire.listed(content):
        if block["type"] == "text":
            wire.add_text(message, block["text"])
        else:
            media_type = block["source"]["media_type"]
            kind = "image" if media_type.startswith("image/") else "document"
            require(block["type"] == kind, f"a block of {media_type} must have the type {kind}")
            wire.add_media(message, media_type, block["source"]["data"])


def _user(blocks: list[Json]) -> Iterator[Message]:
    results = [block for block in blocks if block["type"] == "tool_result"]
    require(blocks[: len(results)] == results, "tool results must come first in their message")
    for block in results:
        _fill(result := Message("tool", call_id=block["tool_use_id"]), block["content"])
        require(not (block.get("is_error") and result.media), "an error result holds only text")
        yield result
    if rest := blocks[len(results) :]:
        _fill(message := Message("user"), rest)
        yield message


def _assistant(body: Json, index: int) -> Message:
    message = Message("assistant")
    blocks = body["messages"][index]["content"]
    require(blocks[-1]["type"] != "thinking", "a message must not end with a thinking block")
    for block in blocks:
        if block["type"] == "tool_use":
            require("tools" in body, "a history with tool_use blocks must define tools")
            wire.add_call(message, block["id"], block["name"], block["input"])
        elif block["type"] == "thinking":
            own, prefix = _signature(body, index, block["thinking"])
            require(block["signature"].startswith(own), "Invalid `signature` in `thinking` block")
            if block["signature"] != own + prefix:
                raise Refusal("This thinking block is bound to a different conversation.")
            message.reasoning += block["thinking"]
        elif block["type"] == "server_tool_use":
            answered = any(other.get("tool_use_id") == block["id"] for other in blocks)
            require(answered or block is blocks[-1], "a server_tool_use block lacks its result")
            require(block["input"], "a server_tool_use block lacks its input")
        elif block["type"] == "web_search_tool_result":
            for page in block["content"]:
                require(
                    page["encrypted_content"] == wire.seal(page["url"]), "invalid encrypted_content"
                )
        elif block["type"] != "redacted_thinking":
            wire.add_text(message, block["text"])
    return message


def _signature(body: Json, index: int, thinking: str) -> tuple[str, str]:
    prefix = wire.seal(body.get("system"), body.get("tools"), body["messages"][:index])
    return wire.seal(body["model"], thinking), prefix


def stream(answer: Answer) -> Iterator[Json | Gate]:
    reply, body = answer.reply, answer.request.body
    usage = {"input_tokens": answer.usage[0], "output_tokens": 1} if answer.usage else None
    yield {"type": "message_start", "message": {"id": f"msg_{answer.id}", "usage": usage}}
    blocks: list[tuple[Json, list[Json | Gate]]] = []
    if reply.reasoning:
        # A paused reply goes on in the message that it began.
        place = len(body["messages"]) - (body["messages"][-1]["role"] == "assistant")
        signature = "".join(_signature(body, place, whole(reply.reasoning)))
        deltas = _deltas("thinking", "thinking", pieces(reply.reasoning))
        deltas += _deltas("signature", "signature", [signature])
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    page = {"url": reply.cites, "title": "A page"}
    if reply.cites:
        use = {"type": "server_tool_use", "id": f"srvtoolu_{answer.id}", "name": "web_search"}
        query = wire.halves(json.dumps({"query": reply.cites}))
        blocks.append((use | {"input": {}}, _deltas("input_json", "partial_json", query)))
        found = page | {"type": "web_search_result", "encrypted_content": wire.seal(reply.cites)}
        blocks.append(
            ({"type": "web_search_tool_result", "tool_use_id": use["id"], "content": [found]}, [])
        )
    if reply.text:
        deltas = _deltas("text", "text", pieces(reply.text))
        if reply.cites:
            cited = page | {"type": "web_search_result_location", "cited_text": "A passage."}
            citing = {"type": "citations_delta", "citation": cited}
            deltas.insert(0, {"type": "content_block_delta", "delta": citing})
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call_id, call in answer.calls():
        deltas = _deltas("input_json", "partial_json", wire.halves(call.arguments_json))
        blocks.append(({"type": "tool_use", "id": call_id, "name": call.name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield delta if isinstance(delta, Gate) else delta | {"index": index}
        yield {"type": "content_block_stop", "index": index}


def _deltas(kind: str, field: str, parts: Sequence[str | Gate]) -> list[Json | Gate]:
    return [
        part
        if isinstance(part, Gate)
        else {"type": "content_block_delta", "delta": {"type": f"{kind}_delta", field: part}}
        for part in parts
    ]


def ending(answer: Answer) -> Iterator[Json | str]:
    done = "tool_use" if answer.reply.calls else "end_turn"
    reasons = {"stop": done, "length": "max_tokens", "refused": "refusal", "paused": "pause_turn"}
    reason = reasons[answer.reply.finish]
    usage = {"output_tokens": answer.usage[1]} if answer.usage else None
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}
