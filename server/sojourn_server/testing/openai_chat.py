"""Plays a Chat Completions server with the demands of all the common ones at once."""

import json
import re
from collections.abc import Iterator

from sojourn_server.models.openai_chat import BRIDGE
from sojourn_server.testing import wire
from sojourn_server.testing.request import Json, Message, Request
from sojourn_server.testing.script import Gate, pieces, whole
from sojourn_server.testing.wire import Answer, require

API = "openai-chat"
OVERFLOW = "This model's maximum context length is {window} tokens. You sent {tokens} tokens."
_FOLLOWERS = {
    "system": ("user",),
    "user": ("assistant",),
    "assistant": ("user", "tool"),
    "tool": ("tool", "assistant"),
}


def read(request: Request) -> None:
    body = request.body
    items = list(body["messages"])
    if items and items[0]["role"] == "system":
        request.instructions = items.pop(0)["content"]
    before = "system"
    for item in items:
        require(item["role"] in _FOLLOWERS[before], f"role {item['role']} after role {before}")
        if before != "tool" or (item["role"], item["content"]) != ("assistant", BRIDGE):
            request.messages.append(_message(item, request.flavour))
        before = item["role"]
    for tool in body.get("tools", ()):
        if tool["type"] == "function":
            wire.add_tool(request, tool["function"]["name"], tool["function"]["parameters"])
        else:
            request.hosted_tools.append(tool)
    choice = body.get("tool_choice", "")
    request.tool_choice = choice if isinstance(choice, str) else choice["function"]["name"]
    if "response_format" in body:
        wire.set_openai_schema(request, body["response_format"]["json_schema"])


def _message(item: Json, flavour: str) -> Message:
    message = Message(item["role"], reasoning=item.get("reasoning_content", ""))
    for part in wire.listed(item["content"] or []):
        if part["type"] == "text":
            wire.add_text(message, part["text"])
        elif part["type"] != "thinking":
            require(message.role == "user", "only a user message can hold a file")
            is_image = part["type"] == "image_url"
            url = part["image_url"]["url"] if is_image else part["file"]["file_data"]
            wire.add_data_url(message, url)
    require(item.get("tool_calls") != [], "tool_calls must not be empty")
    for call in item.get("tool_calls", ()):
        plain = re.fullmatch(r"[A-Za-z0-9]{9}", call["id"])
        require(plain or flavour == "kimi", "a call id is nine letters or digits")
        function = call["function"]
        wire.add_call(message, call["id"], function["name"], json.loads(function["arguments"]))
    if message.role == "tool":
        message.call_id = item["tool_call_id"]
    return message


def stream(answer: Answer) -> Iterator[Json | Gate]:
    reply = answer.reply
    yield _chunk({"role": "assistant", "content": ""})
    said = "refusal" if reply.finish == "refused" else "content"
    for field, text in (("reasoning_content", reply.reasoning), (said, reply.text)):
        for piece in pieces(text):
            yield piece if isinstance(piece, Gate) else _chunk({field: piece})
    if reply.cites:
        cited = {"url": reply.cites, "start_index": 0, "end_index": len(whole(reply.text))}
        yield _chunk({"annotations": [{"type": "url_citation", "url_citation": cited}]})
    for index, (call_id, call) in enumerate(answer.calls()):
        first, rest = wire.halves(call.arguments_json)
        opening: Json = {"id": call_id, "function": {"name": call.name, "arguments": first}}
        if answer.request.flavour == "gemini" and not index:
            opening["extra_content"] = {"google": {"thought_signature": wire.seal(call_id)}}
        yield _chunk({"tool_calls": [{"index": index, "type": "function"} | opening]})
        yield _chunk({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})


def ending(answer: Answer) -> Iterator[Json | str]:
    done = "tool_calls" if answer.reply.calls else "stop"
    reasons = {"stop": done, "length": "length", "refused": "content_filter", "paused": "paused"}
    yield _chunk({}, reasons[answer.reply.finish])
    if answer.usage and answer.request.body.get("stream_options", {}).get("include_usage"):
        usage = {"prompt_tokens": answer.usage[0], "completion_tokens": answer.usage[1]}
        yield {"choices": [], "usage": usage | {"total_tokens": sum(answer.usage)}}
    yield "[DONE]"


def _chunk(delta: Json, finish_reason: str | None = None) -> Json:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
