"""Writes any Python value as JSON.

What cannot be written is replaced by a note that says so, and never by a `repr`.
"""

import dataclasses
import email.message
import enum
import inspect
import itertools
import json
import math
import types
from collections import abc
from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn.adapter import attributes, protocols, sources
from sojourn.adapter.sources import Pairs
from sojourn.context import Context
from sojourn.text import describe

MAX_RESULT_BYTES = 32 * 2**20
_LARGE_BYTES = 2**19
_PIECES_AT_ONCE = 10_000
MAX_DEPTH = 100
MAX_ITEMS = 1_000_000
"""The most that is read from an iterator, which may never end."""
MAX_OBJECTS = 100_000
"""The most objects that are read by their attributes, since properties can make ever more."""
# Every provider that takes images accepts these types.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

Reading = Callable[[Iterable[Any]], Iterable[Any]]
"""Gives the items of a list or an iterator to the thread that writes them."""

_NOT_DATA = (type, types.ModuleType, types.FrameType, abc.Awaitable, abc.AsyncIterable)


@dataclasses.dataclass(frozen=True, slots=True)
class Image:
    """What a Python tool returns, alone or among other values, to show the model an image."""

    data: bytes
    media_type: str

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not self.data:
            raise ValueError("an Image's data must be the bytes of an image file")
        if self.media_type not in IMAGE_TYPES:
            raise ValueError(f"an Image's media_type must be one of {', '.join(IMAGE_TYPES)}")


class Writer:
    """Turns one value into the lists, dicts and scalars that JSON has."""

    def __init__(self, reading: Reading = iter) -> None:
        self._reading = reading
        self.files: list[pb.Attachment] = []
        self.gaps: list[str] = []
        """What was left out. A note stands in the place of each."""
        self._room = MAX_RESULT_BYTES
        self._objects = 0
        self._open: set[int] = set()

    @property
    def is_large(self) -> bool:
        return MAX_RESULT_BYTES - self._room > _LARGE_BYTES

    def plain(self, value: Any) -> Any:
        kind = type(value)
        self._room -= len(value) + 4 if kind is str else 4
        if kind is str or kind is int or kind is bool or value is None:
            return value
        if kind is float:
            return value if math.isfinite(value) else self.not_finite(value)
        if id(value) in self._open:
            return self._gap("a reference back to a value that holds it")
        if len(self._open) == MAX_DEPTH:
            return self._gap(f"what is nested more than {MAX_DEPTH} deep")
        self._open.add(id(value))
        try:
            simpler = value if kind in (dict, list, Pairs) else self._simpler(value)
            if type(simpler) is list:
                return self._array(simpler)
            if type(simpler) is dict:
                return self._object(simpler.items())
            return self._object(simpler.pairs) if type(simpler) is Pairs else self.plain(simpler)
        except BaseException as error:  # Reading a value runs its own methods.
            return self._gap(f"a {kind.__name__}, since reading it raised {describe(error)}")
        finally:
            self._open.remove(id(value))

    def not_finite(self, number: float) -> str:
        return json.dumps(number)

    def _gap(self, what: str) -> str:
        self.gaps.append(what)
        return f"[Left out: {what}]"

    def _array(self, items: list[Any]) -> list[Any]:
        written: list[Any] = []
        for item in items:
            if self._room < 0:
                return [*written, self._gap("the rest, which is too large")]
            written.append(self.plain(item))
        return written

    def _object(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        written = []
        for key, item in list(pairs):
            if self._room < 0:
                written.append(("...", self._gap("the rest, which is too large")))
                break
            name = self.plain(key)
            written.append((name if type(name) is str else as_text(name), self.plain(item)))
        merged = dict(written)
        return merged if len(merged) == len(written) else [list(pair) for pair in written]

    def _simpler(self, value: Any) -> Any:
        """Takes one step towards JSON. Whatever the step gives is written in its turn."""
        if isinstance(value, enum.Enum):
            return self._member(value)
        if (scalar := protocols.scalar(value)) is not value:
            return scalar
        if file := file_of(value):
            self.files.append(file)
            return f"[attachment {len(self.files)}]"
        if isinstance(value, _NOT_DATA) or inspect.isroutine(value):
            return self._formless(value)
        if isinstance(value, Message) or hasattr(type(value), "model_dump"):
            return self._dumped(value)
        if dataclasses.is_dataclass(value):
            return self._fields(value, self._dataclass_names(value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._fields(value, value._fields)
        if isinstance(value, email.message.Message):
            return sources.mail_content(value)
        if sources.is_cursor(value):
            return self._rows(value)
        if protocols.is_keyed(value):
            return self._with_attributes(value, Pairs(value.items()))
        if (exported := protocols.exported(value, MAX_RESULT_BYTES)) is not value:
            return exported
        if isinstance(value, abc.Sequence | abc.Set | abc.ValuesView | abc.Iterator):
            return self._with_attributes(value, self._items(value))
        return self._by_attributes(value)

    def _member(self, member: enum.Enum) -> Any:
        """A number, such as `auto()` gives, means nothing without its name."""
        if isinstance(member.value, str):
            return member.value
        return {"name": member.name, "value": member.value}

    def _dumped(self, model: Any) -> Any:
        return attributes.guarded_dump(model, protocols.dump(model))

    def _dataclass_names(self, value: Any) -> list[str]:
        fields = dataclasses.fields(value)
        if type(value) is Context:
            return [field.name for field in fields if field.repr]
        others = (name for name in getattr(value, "__dict__", ()) if not name.startswith("_"))
        return list(dict.fromkeys([*(field.name for field in fields), *others]))

    def _fields(self, value: Any, names: Iterable[str]) -> Pairs:
        return Pairs([(name, self._get(value, name)) for name in names])

    def _rows(self, cursor: Any) -> Any:
        # A statement that gives no rows has no description, and most drivers then refuse a fetch.
        if cursor.description is None and not getattr(cursor, "name", None):
            return {"rowcount": cursor.rowcount}
        return self._items(sources.rows_of(cursor))

    def _with_attributes(self, container: Any, items: Any) -> Any:
        """A container may hold more than its items, as a page does its total."""
        found = self._attributes(container, attributes.added_names(container))
        if (text := attributes.own_text(container)) is not None:
            found.append(("__str__", text))
        return Pairs([("items", items), *found]) if found else items

    def _items(self, items: Iterable[Any]) -> list[Any]:
        taken: list[Any] = []
        size = 0
        most = MAX_RESULT_BYTES // 4 if isinstance(items, abc.Sized) else MAX_ITEMS
        try:
            for item in self._reading(items):
                if len(taken) == most or size > self._room:
                    return [*taken, self._gap(f"all after the first {len(taken)} items")]
                size += len(item) if isinstance(item, str | bytes) else 0
                taken.append(item)
        except Exception as error:
            taken.append(self._gap(f"the rest, since reading it raised {describe(error)}"))
        return taken

    def _by_attributes(self, value: Any) -> Any:
        self._objects += 1
        if self._objects > MAX_OBJECTS:
            self._room = -1
            return self._gap(f"all after the first {MAX_OBJECTS} objects")
        kind, text = type(value), attributes.own_text(value)
        if text is not None and attributes.is_only_text(value):
            return text
        names = attributes.public_names(value)
        found = self._attributes(value, names)
        if isinstance(value, abc.Iterable) and not found and text is None:
            return self._items(value)
        iterable = isinstance(value, abc.Iterable | abc.Sized) and (
            hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
        )
        if iterable and not any(isinstance(each, list | tuple) for _, each in found):
            found.append(("items", self._items(value)))
        if text is not None:
            found.append(("__str__", text))
        if not found:
            return self._formless(value)
        if unshown := attributes.unshown_names(value, names):
            found.append(("__left_out__", unshown))
        return Pairs(found)

    def _attributes(self, value: Any, names: list[str]) -> list[tuple[str, Any]]:
        return [(name, each) for name in names if not callable(each := self._get(value, name))]

    def _get(self, value: Any, name: str) -> Any:
        try:
            found = getattr(value, name)
        except Exception as error:
            return self._gap(f"{name}, since reading it raised {describe(error)}")
        return attributes.guarded(name, found)

    def _formless(self, value: Any) -> str:
        return self._gap(f"a value of type {type(value).__name__}, which has no JSON form")


class _ExactWriter(Writer):
    def _member(self, member: enum.Enum) -> Any:
        return member.value

    def _dumped(self, model: Any) -> Any:
        return protocols.dump(model)

    def _dataclass_names(self, value: Any) -> list[str]:
        return [f.name for f in dataclasses.fields(value) if f.repr or type(value) is not Context]

    def _fields(self, value: Any, names: Iterable[str]) -> Pairs:
        return Pairs([(name, getattr(value, name)) for name in names])

    def _rows(self, cursor: Any) -> Any:
        return self._formless(cursor)

    def _with_attributes(self, container: Any, items: Any) -> Any:
        return items

    def not_finite(self, number: float) -> str:
        return self._gap(f"the number {number}")

    def _by_attributes(self, value: Any) -> Any:
        return self._formless(value)

    def _items(self, items: Iterable[Any]) -> list[Any]:
        if isinstance(items, abc.Iterator):  # Reading it would use it up.
            return [self._formless(items)]
        if isinstance(items, abc.Set):  # The order of a set differs from one process to the next.
            return sorted(map(self.plain, items), key=as_text)
        return super()._items(items)


def exact(value: Any) -> Any:
    """Writes a value that must be data and arrive whole, or raises ValueError."""
    writer = _ExactWriter()
    written = writer.plain(value)
    if problems := writer.gaps or ["a file" for _ in writer.files]:
        raise ValueError(f"it holds {problems[0]}")
    return written


def as_text(written: Any, *, large: bool = False) -> str:
    if not large:
        return json.dumps(written, ensure_ascii=False)
    # The quick encoder holds the GIL until it has finished, and would stop every other thread.
    # So would one join of millions of pieces.
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode(written)
    return "".join(iter(lambda: "".join(itertools.islice(pieces, _PIECES_AT_ONCE)), ""))


def as_json(value: Any) -> str:
    return as_text(Writer().plain(value))


def file_of(value: Any) -> pb.Attachment | None:
    if isinstance(value, Image):
        return pb.Attachment(data=value.data, media_type=value.media_type)
    return value if isinstance(value, pb.Attachment) else None
