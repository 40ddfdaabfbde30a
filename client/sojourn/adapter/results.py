"""Turns what a tool returned or raised into a result that protobuf can hold."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sojourn import v1 as pb
from sojourn.adapter.sources import BINARY as BINARY
from sojourn.adapter.values import MAX_RESULT_BYTES, Reading, Writer, as_text, file_of
from sojourn.text import NOT_WHOLE, describe, valid, without_values

MAX_ATTACHMENTS = 100
LEFT_OUT = (
    "[The rest is left out: a result holds at most "
    f"{MAX_RESULT_BYTES // 2**20} MiB and {MAX_ATTACHMENTS} files]"
)

_NOTES_BYTES = 2**16  # This much is kept free for the notes on what was attached or left out.
_MAX_GAPS = 3
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

Part = str | pb.Attachment


class Omission(str):
    """A note that stands in a result for something that the tool returned."""

    __slots__ = ()


def result_of(value: Any, reading: Reading = iter) -> pb.ToolResult:
    """The result of a function that returned. It has succeeded, whatever the value is."""
    return result(_all_parts(value, reading))


def failure_of(
    error: BaseException, secrets: Iterable[str] = (), yielded: Sequence[Any] = ()
) -> pb.ToolResult:
    """The result of a function that raised: the type and the message, without credentials."""
    known = list(secrets)
    parts: list[Part] = [describe(error, known)]
    if yielded:  # A generator has done this much of its work, which the model must not repeat.
        shown = _all_parts(yielded, iter)
        parts += ["Before that, it had yielded:"]
        parts += (without_values(part, known) if isinstance(part, str) else part for part in shown)
    return result(parts, pb.TOOL_OUTCOME_FAILED)


def result(
    parts: Iterable[Part], outcome: "pb.ToolOutcome.ValueType" = pb.TOOL_OUTCOME_SUCCEEDED
) -> pb.ToolResult:
    """Joins text and files up to the limits. The text names each file, and says what was cut."""
    built = pb.ToolResult(outcome=outcome)
    lines: list[str] = []
    room = MAX_RESULT_BYTES - _NOTES_BYTES
    for part in parts:
        built.inexact |= isinstance(part, Omission)
        if isinstance(part, str) and part.isascii():
            # This spares a large text two copies, each of which holds the GIL.
            lines.append(part[: max(room, 0)])
            room -= len(part) + 1
        elif isinstance(part, str):
            mended = valid(given := part[:MAX_RESULT_BYTES])
            built.inexact |= mended.count(_REPLACEMENT) > given.count(_REPLACEMENT)
            encoded = mended.encode()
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
            lines.append(LEFT_OUT)
            built.inexact = True
            break
    built.content = "\n".join(lines)
    return built


def _all_parts(value: Any, reading: Reading) -> Iterator[Part]:
    mixed = type(value) in (list, tuple) and any(map(file_of, value))
    return (part for item in (value if mixed else [value]) for part in _parts(item, reading))


def _parts(value: Any, reading: Reading) -> list[Part]:
    if type(value) is str:
        return [value]
    if isinstance(value, io.BytesIO) and not value.closed:
        value = value.getvalue()
    if isinstance(value, bytes | bytearray | memoryview):
        return [pb.Attachment(data=bytes(value), media_type=BINARY) if value else ""]
    if file := file_of(value):
        return [file]
    writer = Writer(reading)
    written = writer.plain(value)
    try:
        is_text = isinstance(value, str) and type(written) is str
        text = written if is_text else as_text(written, large=writer.is_large)
    except ValueError as error:  # Python refuses to print an integer of thousands of digits.
        return [Omission(f"{NOT_WHOLE} its result cannot be shown: {describe(error)}]")]
    if not writer.gaps:
        return [text, *writer.files]
    # The note goes first, since the model may be shown only the start of a large result.
    gaps = "; ".join(list(dict.fromkeys(writer.gaps))[:_MAX_GAPS])
    note = Omission(f"{NOT_WHOLE} this is left out of its result: {gaps}]")
    return [note] if type(written) is str else [note, text, *writer.files]
