"""Turns the answer to an MCP call into text and files."""

import base64
from collections.abc import Iterator

from mcp import types

from sojourn_server.tools.results import Part, as_json, attachment


def parts(answer: types.CallToolResult) -> list[Part]:
    found = [part for block in answer.content for part in _parts(block)]
    if (value := answer.structured_content) is not None:
        # MCP SDKs wrap a value that is not an object in this way.
        if isinstance(value, dict) and value.keys() == {"result"}:
            value = value["result"]
        data = value if isinstance(value, str) else as_json(value)
        # Most servers repeat the data as text. Text of under half the data's length is taken for a
        # caption, so the data is added to it.
        if 2 * sum(len(part) for part in found if isinstance(part, str)) < len(data):
            found.append(data)
    if answer.is_error and not any(found):
        return ["The tool failed, and did not say why."]
    return found


def _parts(block: types.ContentBlock) -> Iterator[Part]:
    match block:
        case types.TextContent():
            yield block.text
        case types.ImageContent() | types.AudioContent():
            yield _file(block.data, block.mime_type)
        case types.ResourceLink():
            yield f"[Link to {block.name}: {block.uri}] {block.description or ''}".rstrip()
        case types.EmbeddedResource(resource=resource):
            yield f"[Resource: {resource.uri}]"
            if isinstance(resource, types.TextResourceContents):
                yield resource.text
            else:
                yield _file(resource.blob, resource.mime_type)


def _file(encoded: str, media_type: str | None) -> Part:
    try:
        if data := base64.b64decode("".join(encoded.split()), validate=True):
            return attachment(data, media_type)
    except ValueError:
        return "[A file is left out: it is not valid base64]"
    return "[An empty file]"
