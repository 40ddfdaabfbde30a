"""Turns the answer to an MCP call into text and files."""

import base64
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pydantic
from mcp import types

from sojourn_server.core.schemas import has_too_many_values
from sojourn_server.slices import in_pieces, paced, pause, sliced
from sojourn_server.tools.results import Omission, Part, as_json, attachment

MAX_BLOCKS = 10_000
MAX_LINKS_CHARS = 2**18
"""How long the URIs of one result's links may be together, and still be read."""

_BLOCK: pydantic.TypeAdapter[types.ContentBlock] = pydantic.TypeAdapter(types.ContentBlock)
_LONG = 200  # A shorter string costs too little to be worth a reference.
_Resource = types.TextResourceContents | types.BlobResourceContents


async def mend(message: Any, call_next: Any) -> dict[str, Any]:
    """Keeps an odd part of an answer as JSON text, or the SDK would refuse the whole answer."""
    result: dict[str, Any] = await call_next(message)
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        blocks = result.get("content") or []
        if isinstance(blocks, list):
            result["content"] = await sliced(_readable_blocks, blocks)
        # Older revisions allow only an object here.
        if not isinstance(value := result.get("structuredContent"), dict | None):
            result["structuredContent"] = {"result": value}
    return result


def _readable_blocks(blocks: list[Any]) -> list[Any]:
    readable = [_readable(block) for block in paced(blocks[:MAX_BLOCKS])]
    if len(blocks) > MAX_BLOCKS:
        note = f"[The rest is left out: a result holds at most {MAX_BLOCKS} blocks]"
        readable.append({"type": "text", "text": note})
    return readable


def _readable(block: Any) -> Any:
    try:
        return _BLOCK.validate_python(block, by_name=False).model_dump(
            by_alias=True, mode="json", exclude_none=True
        )
    except pydantic.ValidationError:
        return {"type": "text", "text": block if isinstance(block, str) else as_json(block)}


def parts(answer: types.CallToolResult) -> list[Part]:
    found = [part for block in paced(answer.content) for part in _parts(block)]
    if len(answer.content) > MAX_BLOCKS:
        found[-1] = Omission(found[-1])
    if (value := answer.structured_content) is not None:
        found += _unrepeated(value, answer.content)
    if answer.is_error and not any(found):
        return ["The tool failed, and did not say why."]
    return found


def links(answer: types.CallToolResult) -> Iterator[str]:
    room = MAX_LINKS_CHARS
    for block in answer.content:
        if isinstance(block, types.ResourceLink) and (room := room - len(block.uri)) >= 0:
            yield block.uri


def resource_parts(resources: Sequence[_Resource]) -> list[Part]:
    return [part for each in resources for part in _resource(each)] or ["The resource is empty."]


def _unrepeated(value: Any, blocks: Sequence[types.ContentBlock]) -> list[str]:
    """Structured content as text, unless the blocks are seen to hold all of it already."""
    texts = [block.text for block in blocks if isinstance(block, types.TextContent)]
    readings = [_parsed(text) for text in paced(texts)]
    if value in readings:
        return []
    # SDKs wrap a value that is no object under a key that says nothing.
    if isinstance(value, dict) and value.keys() in ({"result"}, {"content"}):
        (value,) = value.values()
    # They write a list either whole, or as one block for each item.
    if texts and (value in readings or value in texts or value in (readings, texts)):
        return []
    shown = {text for block in blocks if len(text := _payload(block)) >= _LONG}
    return [value if isinstance(value, str) else as_json(_without(shown, value))]


def _parsed(text: str) -> Any:
    with contextlib.suppress(msgspec.MsgspecError, RecursionError):
        if not has_too_many_values(text):
            return msgspec.json.decode(text)
    return text


def _payload(block: types.ContentBlock) -> str:
    match block.resource if isinstance(block, types.EmbeddedResource) else block:
        case types.TextContent(text=text) | types.TextResourceContents(text=text):
            return text
        case types.ImageContent(data=data) | types.AudioContent(data=data):
            return data
        case types.BlobResourceContents(blob=blob):
            return blob
    return ""


def _without(shown: set[str], value: Any) -> Any:
    pause()
    if isinstance(value, dict):
        return {key: _without(shown, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(shown, item) for item in value]
    return "[given above]" if isinstance(value, str) and value in shown else value


def _parts(block: types.ContentBlock) -> Iterator[Part]:
    match block:
        case types.TextContent():
            yield block.text
        case types.ImageContent() | types.AudioContent():
            yield _file(block.data, block.mime_type)
        case types.ResourceLink():
            size = f"{block.size} bytes" if block.size is not None else None
            about = "; ".join(filter(None, (block.title, block.description, block.mime_type, size)))
            yield f"[Link to {block.name}: {block.uri}] {about}".rstrip()
        case types.EmbeddedResource():
            yield from _resource(block.resource)


def _resource(resource: _Resource) -> Iterator[Part]:
    yield f"[Resource: {resource.uri}]"
    if isinstance(resource, types.TextResourceContents):
        yield resource.text
    else:
        yield _file(resource.blob, resource.mime_type, resource.uri)


def _file(encoded: str, media_type: str | None, name: str = "") -> Part:
    try:
        encoded = "".join("".join(piece.split()) for piece in in_pieces(encoded, 2**16))
        if data := b"".join(base64.b64decode(each, validate=True) for each in in_pieces(encoded)):
            return attachment(data, media_type, name)
    except ValueError:
        return Omission("[A file is left out: it is not valid base64]")
    return Omission("[An empty file]")
