"""Plays OpenAI's Responses API, for a caller that stores nothing there."""

import itertools
import json
from collections.abc import Iterator, Sequence

from sojourn_server.testing import wire
from sojourn_server.testing.request import Json, Message, Request
from sojourn_server.testing.script import Gate, pieces, whole
from sojourn_server.testing.wire import Answer, require

API = "openai-responses"
OVERFLOW = "Your input exceeds the context window of this model."


def read(request: Request) -> None:
    body = request.body
    require(body["store"] is False, "this model stores nothing")
    require(len(body.get("prompt_cache_key", "")) <= 64, "prompt_cache_key is too long")
    request.instructions = body.get("instructions", "")
    messages = request.messages
    reasoned = False
    items: list[Json] = [*body["input"], {}]
    for item, following in itertools.pairwise(items):
        if not _is_output(item):
            is_result = item["type"] == "function_call_output"
            message = Message("tool", call_id=item["call_id"]) if is_result else Message("user")
            _fill(message, item["output" if is_result else "content"], "input_text")
            messages.append(message)
            reasoned = False
            continue
        if not messages or messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        if item["type"] == "reasoning":
            require(_is_output(following), "a reasoning item lacks the item that followed it")
            sealed = wire.seal(body["model"], item["id"])
            require(item["encrypted_content"] == sealed, "invalid_encrypted_content")
            messages[-1].reasoning += "".join(part["text"] for part in item["summary"])
            reasoned = True
            continue
        if item["type"] == "web_search_call":
            require(item["id"] and item["action"], "a web_search_call goes back whole")
            continue
        require(reasoned or "id" not in item, "an item was provided without its 'reasoning' item")
        if item["type"] == "function_call":
            wire.add_call(
                messages[-1], item["call_id"], item["name"], json.loads(item["arguments"])
            )
        else:
            _fill(messages[-1], item["content"], "output_text")
    for tool in body.get("tools", ()):
        if tool["type"] != "function":
            request.hosted_tools.append(tool)
            continue
        wire.add_tool(request, tool["name"], tool["parameters"])
        if tool.get("strict", True):
            wire.check_closed(tool["parameters"], all_required=True)
    choice = body.get("tool_choice", "")
    request.tool_choice = choice if isinstance(choice, str) else choice["name"]
    if "format" in body.get("text", ()):
        wire.set_openai_schema(request, body["text"]["format"])


def _is_output(item: Json) -> bool:
    kinds = ("reasoning", "function_call", "web_search_call")
    return item.get("type") in kinds or item.get("role") == "assistant"


def _fill(message: Message, content: str | list[Json], text_type: str) -> None:
    for part in wire.listed(content, text_type):
        if part["type"] == text_type:
            wire.add_text(message, part["text"])
        else:
            field = {"input_image": "image_url", "input_file": "file_data"}[part["type"]]
            wire.add_data_url(message, part[field])


def stream(answer: Answer) -> Iterator[Json | Gate]:
    reply = answer.reply
    yield {"type": "response.created", "response": {"id": f"resp_{answer.id}", "output": []}}
    items: list[tuple[Json, Json, str, Sequence[str | Gate]]] = []
    item: Json
    if reply.reasoning:
        item = {"type": "reasoning", "id": f"rs_{answer.id}", "summary": []}
        summary = [{"type": "summary_text", "text": whole(reply.reasoning)}]
        sealed = wire.seal(answer.request.model, item["id"])
        rest: Json = {"summary": summary, "encrypted_content": sealed}
        items.append((item, rest, "reasoning_summary_text", pieces(reply.reasoning)))
    if reply.cites:
        item = {"type": "web_search_call", "id": f"ws_{answer.id}"}
        items.append((item, {"action": {"type": "search", "query": reply.cites}}, "", ()))
    if reply.text:
        item = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": []}
        kind, field = ("refusal",) * 2 if reply.finish == "refused" else ("output_text", "text")
        rest = {"content": [{"type": kind, field: whole(reply.text)}]}
        if reply.cites:
            cited = {"url": reply.cites, "start_index": 0, "end_index": len(whole(reply.text))}
            rest["content"][0]["annotations"] = [{"type": "url_citation"} | cited]
        items.append((item, rest, kind, pieces(reply.text)))
    for call_id, call in answer.calls():
        item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id}
        item |= {"name": call.name, "arguments": ""}
        rest = {"arguments": call.arguments_json}
        items.append((item, rest, "function_call_arguments", wire.halves(call.arguments_json)))
    for index, (item, rest, kind, deltas) in enumerate(items):
        place = {"output_index": index}
        yield {"type": "response.output_item.added", "item": item} | place
        for delta in deltas:
            event = {"type": f"response.{kind}.delta", "delta": delta} | place
            yield delta if isinstance(delta, Gate) else event
        cut = reply.finish == "length" and index == len(items) - 1
        status = {"status": "incomplete" if cut else "completed"}
        yield {"type": "response.output_item.done", "item": item | rest | status} | place


def ending(answer: Answer) -> Iterator[Json | str]:
    reasons = {"length": "max_output_tokens", "refused": "content_filter", "paused": "paused"}
    reason = reasons.get(answer.reply.finish)
    status = "incomplete" if reason else "completed"
    response: Json = {"status": status, "incomplete_details": reason and {"reason": reason}}
    if answer.usage:
        response["usage"] = {"input_tokens": answer.usage[0], "output_tokens": answer.usage[1]}
    yield {"type": f"response.{status}", "response": response}
