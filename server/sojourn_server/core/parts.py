"""Finds every part of one type in a message, wherever the schema allows one.

So a new field that holds a file or a duration is checked with no list to add it to.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message

from sojourn_server.slices import paced

_M = TypeVar("_M", bound=Message)


def find(message: Message, kind: type[_M], path: str = "") -> Iterator[tuple[str, _M]]:
    """Gives each part with its path of field names."""
    for name, is_single in _fields_towards(message.DESCRIPTOR, kind.DESCRIPTOR):
        if is_single and not message.HasField(name):
            continue
        value = getattr(message, name)
        for part in (value,) if is_single else _entries(value):
            if isinstance(part, kind):
                yield path + name, part
            else:
                yield from find(part, kind, f"{path}{name}.")


def _entries(many: Any) -> Iterable[Message]:
    return paced(many.values() if isinstance(many, Mapping) else many) if many else ()


@functools.cache
def _fields_towards(source: Any, target: Any) -> list[tuple[str, bool]]:
    """The fields of one type of message that can hold another, and whether each holds only one."""
    return [(each.name, each.has_presence) for each in source.fields if _leads_to(each, target)]


def _leads_to(field: Any, target: Any) -> bool:
    kind = field.message_type
    return bool(kind) and (kind is target or any(_leads_to(each, target) for each in kind.fields))
