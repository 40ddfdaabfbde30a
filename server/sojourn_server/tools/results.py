"""Turns what a tool gave into a result that protobuf can hold."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from sojourn import v1 as pb
from sojourn_server.text import shorten, valid

MAX_RESULT_BYTES = 32 * 2**20
MAX_ATTACHMENTS = 100
BINARY = "application/octet-stream"
# Every provider that takes images accepts these types.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_NOTES_BYTES = 2**16  # This much is kept free for the notes on what was attached or left out.
_encode = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True, slots=True)
class Image:
    """What a Python tool returns, alone or in a list with text, to show the model an image."""

    data: bytes
    media_type: str

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not self.data:
            raise ValueError("an Image's data must be the bytes of an image file")
        if self.media_type not in IMAGE_TYPES:
            raise ValueError(f"an Image's media_type must be one of {', '.join(IMAGE_TYPES)}")


Part = str | pb.Attachment


def failed(cause: str) -> pb.ToolResult:
    return result([cause], pb.TOOL_OUTCOME_FAILED)


def unknown(cause: str) -> pb.ToolResult:
    advice = "It may or may not have taken effect: check before you repeat it."
    return result([f"The call {cause}. {advice}"], pb.TOOL_OUTCOME_UNKNOWN)


def returned(value: Any) -> pb.ToolResult:
    """Makes the result of a Python function, which succeeded whatever it returned."""
    mixed = isinstance(value, list | tuple) and any(isinstance(item, Image) for item in value)
    return result(map(_part, value) if mixed else [_part(value)])


def attachment(data: bytes, media_type: str | None) -> pb.Attachment:
    media_type = shorten(valid(media_type or BINARY), 255).lower()
    return pb.Attachment(data=data, media_type=media_type)


def result(
    parts: Iterable[Part], outcome: "pb.ToolOutcome.ValueType" = pb.TOOL_OUTCOME_SUCCEEDED
) -> pb.ToolResult:
    """Joins text and files up to the limits. The text names each file, and says what was cut."""
    built = pb.ToolResult(outcome=outcome)
    lines: list[str] = []
    room = MAX_RESULT_BYTES - _NOTES_BYTES
    for part in parts:
        if isinstance(part, str):
            encoded = valid(part[:MAX_RESULT_BYTES]).encode()
            lines.append(encoded[: max(room, 0)].decode(errors="ignore"))
            room -= len(encoded) + 1
        else:
            size = len(part.data)
            room -= size
            if room < 0 or len(built.attachments) == MAX_ATTACHMENTS:
                room = -1
            else:
                built.attachments.append(part)
                lines.append(f"[Attached: {part.media_type}, {size} bytes]")
        if room < 0:
            limits = f"{MAX_RESULT_BYTES // 2**20} MiB and {MAX_ATTACHMENTS} files"
            lines.append(f"[The rest is left out: a result holds at most {limits}]")
            break
    built.content = "\n".join(lines)
    return built


def as_json(value: Any) -> str:
    return _encode(msgspec.to_builtins(value, enc_hook=_simplify))


def _part(value: Any) -> Part:
    if isinstance(value, str):
        return value
    if isinstance(value, Image):
        return attachment(value.data, value.media_type)
    # Writing a value out runs its own methods, which may raise anything.
    for write in (_binary_or_json, repr):
        try:
            return write(value)
        except BaseException:
            continue
    return f"[The tool returned a value of type {type(value).__name__}, which cannot be shown]"


def _binary_or_json(value: Any) -> Part:
    if isinstance(value, bytes | bytearray | memoryview):
        return attachment(bytes(value), BINARY)
    return as_json(value)


def _simplify(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    # This converts subclasses, such as NumPy's floats, which msgspec refuses.
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Collection) else str(value)
