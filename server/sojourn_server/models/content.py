"""Names, ids, arguments and attachments, in forms that every provider takes."""

import base64
import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.fields import TOOL_NAME
from sojourn_server.core.context.messages import parts_of
from sojourn_server.core.files import PDF, Reading
from sojourn_server.core.schemas import has_too_many_values
from sojourn_server.models.writing import Base64
from sojourn_server.slices import pause

Json = dict[str, Any]


class Media(NamedTuple):
    """An image or a PDF."""

    type: str
    data: bytes
    name: str

    @property
    def is_pdf(self) -> bool:
        return self.type == PDF

    @property
    def filename(self) -> str:
        """A PDF's name for an API that needs one, and tells the file's type by it."""
        return f"{(self.name or 'document').removesuffix('.pdf')}.pdf"

    @property
    def base64(self) -> Base64:
        return Base64(self.data)

    @property
    def url(self) -> Base64:
        return Base64(self.data, f"data:{self.type};base64,")


def digest(text: str, length: int) -> str:
    return base64.b32encode(hashlib.sha256(text.encode()).digest())[:length].decode().lower()


def wire_id(call_id: str) -> str:
    """Returns nine letters or digits, which some Mistral models demand and no provider refuses."""
    return digest(call_id, 9)


def wire_name(name: str) -> str:
    if TOOL_NAME.fullmatch(name):
        return name
    return f"_{re.sub(r'[^A-Za-z0-9_-]', '_', name[:54])}_{digest(name, 8)}"


def by_wire_name(tools: Iterable[pb.ToolDefinition]) -> dict[str, pb.ToolDefinition]:
    return {wire_name(tool.name): tool for tool in tools}


def json_object(text: str) -> Json | None:
    """Gives None for anything else, and for an object with more values than a call may have."""
    pause()
    if has_too_many_values(text):
        return None
    try:
        return msgspec.json.decode(text, type=Json)
    except (ValueError, RecursionError):
        return None


def arguments_of(call: pb.ToolCall) -> str:
    """Returns a call's arguments, or "{}" if they are broken, since servers parse the history."""
    return "{}" if json_object(text := call.arguments_json) is None else text


def input_parts(message: pb.Input) -> list[str | Media]:
    parts = [part if isinstance(part, str) else _media(part) for part in parts_of(message)]
    return parts or ["(empty message)"]


def result_parts(result: pb.ToolResult) -> tuple[str, list[Media]]:
    parts = parts_of(result)
    text = "\n\n".join(part for part in parts if isinstance(part, str))
    # Most APIs have no mark for a failure, so only the text can tell of one.
    if not text.strip() and result.outcome != pb.TOOL_OUTCOME_SUCCEEDED:
        text = "(the call failed, and gave no reason)"
    return text or "(no text)", [_media(part) for part in parts if isinstance(part, Reading)]


def plain_text(parts: list[str | Media]) -> str | None:
    """Joins the parts into one string, or returns None unless all of them are text."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(texts) if len(texts) == len(parts) else None


def _media(file: Reading) -> Media:
    return Media(file.type, file.media, file.name)
