"""Messages to and from protobuf's bytes.

A request's fields are counted before it is parsed, because a million of them take a second.
"""

import contextlib
import functools
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from sojourn import v1 as pb
from sojourn_server.clock import Pace, after_copying
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import MIB
from sojourn_server.slices import pause, sliced

MAX_REQUEST_BYTES = 32 * MIB
MAX_FIELDS = 20_000
MAX_HISTORY_FIELDS = 200_000
"""A history has an allowance of its own. It holds no map, and so is quick to parse."""
_HISTORY = pb.HistoryMessage.DESCRIPTOR
_VARINT, _DELIMITED = 0, 2
_WIDTHS = {1: 8, 5: 4}


def as_bytes(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


def as_message(method: MethodDescriptor, response: Message | bytes) -> Message:
    if isinstance(response, bytes):
        return GetMessageClass(method.output_type).FromString(response)
    return response


def parsed(kind: type[Message], data: bytes) -> Any:
    # What nodes deliver to each other is bounded by the state that it reports.
    if kind is not pb.DeliverRequest and has_too_many_fields(data, kind.DESCRIPTOR):
        raise too_many_fields(kind)
    with contextlib.suppress(DecodeError):
        return kind.FromString(data)
    message = "the request is not valid protobuf: is all of its text UTF-8?"
    raise Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", message)


async def parsed_large(kind: type[Message], data: bytes) -> Any:
    """As `parsed`, for a request that has just been copied, and that is too large to be quick."""
    await after_copying(len(data))
    if kind is pb.CreateSessionRequest:
        # A history has so many fields that counting them must give way to other work.
        return await sliced(parsed, kind, data)
    pace, request = Pace(), parsed(kind, data)
    await pace.breathe()
    return request


def too_many_fields(kind: type[Message]) -> Fault:
    message = f"the request has more than {MAX_FIELDS} fields, labels and list entries"
    if kind is pb.CreateSessionRequest:
        message += f", or its history more than {MAX_HISTORY_FIELDS}"
    return Fault(Code.INVALID_ARGUMENT, "INVALID_ARGUMENT", message)


def has_too_many_fields(data: bytes, descriptor: Any) -> bool:
    """Each entry of a list counts, at any depth. Broken bytes are left for the parser to refuse."""
    if len(data) <= 2 * MAX_FIELDS:
        return False
    at, end, inner = 0, len(data), _inner_types(descriptor)
    outer: list[tuple[int, dict[int, Any]]] = []
    left, history_left, history_end = MAX_FIELDS, MAX_HISTORY_FIELDS, 0
    try:
        while left >= 0 and history_left >= 0:
            while at >= end:
                end, inner = outer.pop()
            tag, at = _number(data, at)
            if tag & 7 == _VARINT:
                at = _number(data, at)[1]
            elif tag & 7 == _DELIMITED:
                size, at = _number(data, at)
                if kind := inner.get(tag >> 3):
                    history_end = at + size if kind is _HISTORY else history_end
                    outer.append((end, inner))
                    end, inner = at + size, _inner_types(kind)
                else:
                    at += size
            else:
                at += _WIDTHS.get(tag & 7, 0)
            if at > history_end:
                left -= 1
            elif not (history_left := history_left - 1) % 256:
                pause()
    except IndexError:
        return False
    return True


def _number(data: bytes, at: int) -> tuple[int, int]:
    if (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise IndexError


@functools.cache
def _inner_types(descriptor: Any) -> dict[int, Any]:
    return {field.number: field.message_type for field in descriptor.fields if field.message_type}
