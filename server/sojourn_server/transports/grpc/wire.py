"""Counts a request's fields in its bytes, because parsing a million of them takes a second."""

import functools
from typing import Any

from sojourn import v1 as pb
from sojourn_server.slices import pause

MAX_FIELDS = 20_000
MAX_HISTORY_FIELDS = 200_000
"""A history has an allowance of its own. It holds no map, and so is quick to parse."""
_HISTORY = pb.HistoryMessage.DESCRIPTOR
_VARINT, _DELIMITED = 0, 2
_WIDTHS = {1: 8, 5: 4}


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
