"""Reads a stored conversation: OpenAI's messages or items, or Anthropic's messages."""

import base64
import binascii
import os
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from sojourn import v1 as pb
from sojourn._errors import InvalidArgumentError, invalid
from sojourn._messages import build, to_json, user_input
from sojourn.adapter.values import file_of

History = Iterable[Mapping[str, Any] | pb.HistoryMessage | Any]
"""Each message is a mapping, an object with `model_dump`, or a `pb.HistoryMessage`."""

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool"}
_TEXTS = ("text", "input_text", "output_text", "refusal")
_FILES = ("image_url", "input_image", "image", "file", "input_file", "document")
# Reasoning is signed for the request that made it, so no provider would take it here.
_REASONING = ("reasoning", "thinking", "redacted_thinking")


def history_messages(history: History | None) -> list[pb.HistoryMessage]:
    if history is None:
        return []
    if isinstance(history, str | bytes | Mapping) or not isinstance(history, Iterable):
        raise invalid(f"history must be a list of messages, not {type(history).__name__}")
    messages: list[pb.HistoryMessage] = []
    for index, item in enumerate(history):
        try:
            messages.append(item if isinstance(item, pb.HistoryMessage) else _message(item))
        except InvalidArgumentError as error:
            raise invalid(f"history[{index}]: {error.message}") from None
    return messages


def _fields(item: Any, what: str) -> Mapping[str, Any]:
    fields = item.model_dump() if hasattr(item, "model_dump") else item
    if not isinstance(fields, Mapping):
        raise invalid(f"{what} must be an object with fields, not {type(item).__name__}")
    return fields


def _list(fields: Mapping[str, Any], name: str) -> list[Any]:
    if not isinstance(items := fields.get(name) or [], list | tuple):
        raise invalid(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def _message(item: Any) -> pb.HistoryMessage:
    fields = _fields(item, "a message")
    match kind := fields.get("type"):
        case "function_call":
            return pb.HistoryMessage(role="assistant", tool_calls=[_call(fields)])
        case "function_call_output":
            return _result(fields.get("call_id"), fields.get("output"), fields)
        case "reasoning":
            return pb.HistoryMessage(role="assistant")
    if not isinstance(role := fields.get("role") or kind, str):
        raise invalid('it has no role: write {"role": "user", "content": ...}')
    role = _ROLES.get(role := role.strip().lower(), role)
    if fields.keys().isdisjoint(("content", "tool_calls", "function_call", "attachments")):
        raise invalid(f"it has no content, only {', '.join(map(str, fields)):.100}")
    if role == "tool":
        call_id = fields.get("tool_call_id") or fields.get("name")
        return _result(call_id, fields.get("content"), fields)
    message = build(pb.HistoryMessage, role=role)
    _fill(message, fields.get("content") or fields.get("refusal"))
    calls = [*_list(fields, "tool_calls"), *filter(None, [fields.get("function_call")])]
    message.tool_calls.extend(_call(_fields(call, "a tool call")) for call in calls)
    message.attachments.extend(map(_attachment, _list(fields, "attachments")))
    return message


def _attachment(item: Any) -> pb.Attachment:
    """A stored message is often a user's own JSON, so a string in it never names a local file."""
    if not (file_of(item) or isinstance(item, os.PathLike)):
        raise invalid("an attachment must be a pathlib.Path, an Image or a pb.Attachment")
    return user_input("", [item]).attachments[0]


def _call(fields: Mapping[str, Any]) -> pb.ToolCall:
    function = _fields(fields.get("function") or fields, "a call's function")
    given = (function.get(name) for name in ("arguments", "input", "args"))
    arguments = next((each for each in given if each is not None), "")
    name = function.get("name") or ""
    return build(
        pb.ToolCall,
        id=str(fields.get("call_id") or fields.get("id") or name),
        name=name,
        arguments_json=arguments if isinstance(arguments, str) else to_json("arguments", arguments),
    )


def _result(call_id: Any, content: Any, fields: Mapping[str, Any]) -> pb.HistoryMessage:
    is_content = content is None or isinstance(content, str) or _is_parts(content)
    _fill(said := pb.HistoryMessage(), content if is_content else to_json("content", content))
    result = build(pb.ToolResult, call_id=str(call_id or ""), content=said.text)
    result.attachments.extend(said.attachments)
    if fields.get("is_error") or fields.get("status") == "error":
        result.outcome = pb.TOOL_OUTCOME_FAILED
    return pb.HistoryMessage(role="tool", results=[result])


def _is_parts(content: Any) -> bool:
    """A tool's result may be stored as any JSON value, a list included."""
    return isinstance(content, list) and all(
        isinstance(part, Mapping) and str(part.get("type")) in (*_TEXTS, *_FILES)
        for part in content or [None]
    )


def _fill(message: pb.HistoryMessage, content: Any) -> None:
    texts = []
    for part in content if isinstance(content, list | tuple) else [content or ""]:
        if isinstance(part, str):
            texts.append(part)
            continue
        fields = _fields(part, "content that is no text")
        if (kind := str(fields.get("type"))) in _TEXTS:
            texts.append(
                build(pb.Input, text=fields.get("text") or fields.get("refusal") or "").text
            )
        elif kind in _FILES:
            message.attachments.append(_file(fields))
        elif kind == "tool_use":
            message.tool_calls.append(_call(fields))
        elif kind == "tool_result":
            carrier = _result(fields.get("tool_use_id"), fields.get("content"), fields)
            message.results.extend(carrier.results)
        elif kind not in _REASONING:
            raise invalid(f"content of the type {kind!r:.40} cannot be brought in")
    message.MergeFrom(build(pb.HistoryMessage, text="\n\n".join(filter(None, texts))))


def _file(part: Mapping[str, Any]) -> pb.Attachment:
    inner = part.get("image_url") or part.get("file") or part.get("source") or part
    fields = {"url": inner} if isinstance(inner, str) else _fields(inner, "a file")
    content = fields.get("url") or fields.get("file_data") or fields.get("data")
    if not isinstance(content, str) or content.lower().startswith(("http:", "https:")):
        raise invalid("a file must hold its data, as in a data: URL, since nothing is fetched")
    media_type, is_encoded = fields.get("media_type") or "", fields.get("type") != "text"
    if is_encoded and content[:5].lower() == "data:":
        head, _, content = content[5:].partition(",")
        media_type, is_encoded = head.removesuffix(";base64"), head.endswith(";base64")
        data = unquote_to_bytes(content)
    else:
        data = content.encode(errors="replace")
    try:
        data = base64.b64decode(b"".join(data.split()), validate=True) if is_encoded else data
    except binascii.Error:
        raise invalid("a file's data is not base64") from None
    name = fields.get("filename") or part.get("title") or ("" if media_type else "file")
    return build(pb.Attachment, name=name, media_type=media_type, data=data)
