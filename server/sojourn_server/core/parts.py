"""Finds every part of one type in a message, wherever the schema allows one.

So a new field that holds a file or a duration is checked with no list to add it to.
"""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from sojourn_server.slices import pause

_M = TypeVar("_M", bound=Message)


def find(message: Message, kind: type[_M], path: str = "") -> Iterator[tuple[str, _M]]:
    """Gives each part with its path of field names."""
    for name in _fields_towards(message.DESCRIPTOR, kind.DESCRIPTOR):
        if not isinstance(value := getattr(message, name), Message):
            found = value.values() if hasattr(value, "values") else value
        else:
            found = [value] if message.HasField(name) else []
        for part in found:
            pause()
            if isinstance(part, kind):
                yield path + name, part
            else:
                yield from find(part, kind, f"{path}{name}.")


@functools.cache
def _fields_towards(source: Any, target: Any) -> list[str]:
    """The fields of one type of message that can hold another, at any depth."""
    inner = ((field.name, field.message_type) for field in source.fields if field.message_type)
    return [name for name, kind in inner if kind is target or _fields_towards(kind, target)]
