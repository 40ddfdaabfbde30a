"""Names, ids, arguments and attachments, in forms that every provider takes."""

import base64
import codecs
import hashlib
import re
from typing import Any, NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.fields import TOOL_NAME
from sojourn_server.text import shorten

Json = dict[str, Any]

PDF = "application/pdf"
_IMAGES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_TEXT = re.compile(r"text/.+|application/(.+\+)?(json|xml|yaml|toml)")


class Media(NamedTuple):
    """An image or a PDF."""

    type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.type};base64,{self.base64}"


def digest(text: str, length: int) -> str:
    return base64.b32encode(hashlib.sha256(text.encode()).digest())[:length].decode().lower()


def wire_id(call_id: str) -> str:
    """Returns nine letters or digits, which some Mistral models demand and no provider refuses."""
    return digest(call_id, 9)


def wire_name(name: str) -> str:
    if TOOL_NAME.fullmatch(name):
        return name
    return f"_{re.sub(r'[^A-Za-z0-9_-]', '_', name[:54])}_{digest(name, 8)}"


def json_object(text: str) -> Json | None:
    try:
        return msgspec.json.decode(text, type=Json)
    except (ValueError, RecursionError):
        return None


def arguments_of(call: pb.ToolCall) -> str:
    """Returns a call's arguments, or "{}" if they are broken, since servers parse the history."""
    return "{}" if json_object(call.arguments_json) is None else call.arguments_json


def input_parts(message: pb.Input) -> list[str | Media]:
    parts = [_attachment(attachment) for attachment in message.attachments]
    if message.text.strip():
        parts.insert(0, message.text)
    return parts or ["(empty message)"]


def result_parts(result: pb.ToolResult) -> tuple[str, list[Media]]:
    # Text attachments are left out, because one holds the full text of a result that was cut to
    # spare the context.
    parts = [_attachment(a) for a in result.attachments if not _TEXT.fullmatch(_media_type(a))]
    content = result.content if result.content.strip() else "(no text)"
    notes = (part for part in parts if isinstance(part, str))
    return "\n\n".join((content, *notes)), [part for part in parts if isinstance(part, Media)]


def plain_text(parts: list[str | Media]) -> str | None:
    """Joins the parts into one string, or returns None unless all of them are text."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(texts) if len(texts) == len(parts) else None


def _media_type(attachment: pb.Attachment) -> str:
    return attachment.media_type.partition(";")[0].strip().lower()


def _attachment(attachment: pb.Attachment) -> str | Media:
    kind, data = _media_type(attachment), attachment.data
    if kind.startswith("image/"):
        # The bytes decide the type, because a file's name is often wrong and providers check.
        kind = next((real for real, magic in _IMAGES.items() if magic.match(data)), kind)
    if data and (kind in _IMAGES or kind == PDF):
        return Media(kind, base64.b64encode(data).decode())
    label = f"Attached file ({shorten(kind, 100) or 'unknown type'}, {len(data)} bytes)"
    if _TEXT.fullmatch(kind):
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return f"[{label}]\n{data.decode('utf-16' if wide else 'utf-8-sig', 'replace')}"
    return f"[{label}, which cannot be shown to you]"
