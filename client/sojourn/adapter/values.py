"""Writes any Python value as JSON, by the protocols that it follows.

What cannot be written is replaced by a note that says so, and never by a `repr`.
"""

import base64
import contextlib
import dataclasses
import datetime
import enum
import inspect
import io
import ipaddress
import json
import math
import numbers
import os
import types
import uuid
from collections import UserString, abc
from collections.abc import Iterable
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn.context import Context
from sojourn.text import HIDDEN, describe, names_a_secret, without_credentials

MAX_RESULT_BYTES = 32 * 2**20
MAX_DEPTH = 100
MAX_ITEMS = 1_000_000
"""The most that is read from an iterator, which may never end."""
MAX_OBJECTS = 100_000
"""The most objects that are read by their attributes, since properties can make ever more."""
# Every provider that takes images accepts these types.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

# Libraries have these names for "give me yourself as plain Python values".
_EXPORTS = (
    *("_asdict", "to_dicts", "to_pylist", "as_py", "tolist", "to_list"),
    *("to_dict", "as_dict", "__json__"),
)
_TEXTUAL = (numbers.Number, uuid.UUID, UserString, ipaddress.IPv4Network, ipaddress.IPv6Network)
_DESCRIPTORS = (property, types.MemberDescriptorType, types.GetSetDescriptorType)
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


@dataclasses.dataclass(frozen=True, slots=True)
class _Pairs:
    """Keys and values that, unlike a dict's, may repeat."""

    pairs: Iterable[tuple[Any, Any]]


class Writer:
    """Turns one value into the lists, dicts and scalars that JSON has."""

    def __init__(self) -> None:
        self.files: list[pb.Attachment] = []
        self.gaps: list[str] = []
        """What was left out. A note stands in the place of each."""
        self._room = MAX_RESULT_BYTES
        self._objects = 0
        self._open: set[int] = set()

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
            simpler = value if kind in (dict, list, _Pairs) else self._simpler(value)
            if type(simpler) is list:
                return self._array(simpler)
            if type(simpler) is dict:
                return self._object(simpler.items())
            return self._object(simpler.pairs) if type(simpler) is _Pairs else self.plain(simpler)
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
        if (scalar := _scalar(value)) is not value:
            return scalar
        if file := file_of(value):
            self.files.append(file)
            return f"[attachment {len(self.files)}]"
        if isinstance(value, _NOT_DATA) or inspect.isroutine(value):
            return self._formless(value)
        if (exported := _exported(value)) is not value:
            return exported
        if isinstance(value, abc.Sequence | abc.Set | abc.ValuesView | abc.Iterator):
            return self._items(value)
        return self._by_attributes(value)

    def _items(self, items: Iterable[Any]) -> list[Any]:
        taken: list[Any] = []
        size = 0
        most = MAX_RESULT_BYTES // 4 if isinstance(items, abc.Sized) else MAX_ITEMS
        try:
            for item in items:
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
        kind = type(value)
        names = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
        if not names and (text := _own_text(value)) is not None:
            return text
        if not names and isinstance(value, abc.Iterable):
            return self._items(value)
        names += [name for name in _described_names(kind, bool(names)) if name not in names]
        found = [(name, each) for name in names if not callable(each := self._get(value, name))]
        iterable = isinstance(value, abc.Iterable | abc.Sized) and (
            hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
        )
        if iterable and not any(isinstance(each, list | tuple) for _, each in found):
            found.append(("items", self._items(value)))
        return _Pairs(found) if found else self._formless(value)

    def _get(self, value: Any, name: str) -> Any:
        try:
            found = getattr(value, name)
        except Exception as error:
            return self._gap(f"{name}, since reading it raised {describe(error)}")
        # Nobody chose to show these attributes, and they may belong to a client or a connection.
        if isinstance(found, str | bytes) and found and names_a_secret(name):
            return HIDDEN
        if isinstance(found, str) and name.lower().endswith(("url", "uri", "dsn")):
            return without_credentials(found)
        return found

    def _formless(self, value: Any) -> str:
        return self._gap(f"a value of type {type(value).__name__}, which has no JSON form")


class _ExactWriter(Writer):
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


def as_text(written: Any) -> str:
    return json.dumps(written, ensure_ascii=False)


def as_json(value: Any) -> str:
    return as_text(Writer().plain(value))


def file_of(value: Any) -> pb.Attachment | None:
    if isinstance(value, Image):
        return pb.Attachment(data=value.data, media_type=value.media_type)
    return value if isinstance(value, pb.Attachment) else None


def _scalar(value: Any) -> Any:
    """Returns the value itself unless it is one number or one piece of text."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return _binary(bytes(value))
    if isinstance(value, datetime.timedelta):
        return _duration(value)
    if hasattr(type(value), "isoformat") and not isinstance(value, type):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, BaseException):
        return describe(value)
    # NumPy counts its durations as integers, and would drop their unit.
    if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
        return value if hasattr(value, "items") else _times(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational):
        return float(value)
    return str(value) if isinstance(value, _TEXTUAL) else value


def _times(value: Any) -> Any:
    return list(value) if getattr(value, "ndim", 1) else str(value)


def _binary(data: bytes) -> Any:
    text = data.decode(errors="replace")
    if "\ufffd" not in text and "".join(text.split()).isprintable():
        return text
    return {"base64": base64.b64encode(data).decode()}


def _duration(span: datetime.timedelta) -> str:
    """Writes ISO 8601, such as P2DT30S."""
    size = abs(span)
    seconds = f"{size.seconds}.{size.microseconds:06}".rstrip("0").rstrip(".")
    days, rest = f"{size.days}D" if size.days else "", "" if seconds == "0" else f"T{seconds}S"
    return f"{'-' if span != size else ''}P{days + rest or '0D'}"


def _exported(value: Any) -> Any:
    """Returns the value itself unless it has a way to give its own content."""
    kind = type(value)
    if isinstance(value, Message):
        return json_format.MessageToDict(
            value, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
    if hasattr(kind, "model_dump"):
        try:
            return value.model_dump(mode="json")
        except ValueError:  # It holds something for which Pydantic knows no JSON.
            return value.model_dump()
    if dataclasses.is_dataclass(value):
        fields = [f for f in dataclasses.fields(value) if f.repr or kind is not Context]
        return {field.name: getattr(value, field.name) for field in fields}
    if hasattr(kind, "itertuples"):
        return _rows(value)
    if names := getattr(getattr(value, "dtype", None), "names", None):
        return list(value) if value.ndim else {name: value[name] for name in names}
    if isinstance(value, abc.Mapping) or (hasattr(kind, "keys") and hasattr(kind, "__getitem__")):
        if isinstance(value, abc.Sequence):  # A row of a query may have two columns of one name.
            return _Pairs(zip(value.keys(), value, strict=True))  # type: ignore[attr-defined]
        if hasattr(kind, "items") and hasattr(kind, "values"):
            return _Pairs(value.items())
    for name in _EXPORTS:
        if hasattr(kind, name):
            return getattr(value, name)()
    if isinstance(value, io.BytesIO | io.StringIO):
        return value.getvalue()
    if hasattr(value, "read") and hasattr(value, "seekable"):
        return value.read(MAX_RESULT_BYTES)
    # An HTTP response also holds its request, whose headers hold credentials.
    if hasattr(kind, "text") and hasattr(value, "status_code"):
        return {"status_code": value.status_code, "text": value.text}
    # A library's mark for a missing value stays missing even when it is compared with itself.
    with contextlib.suppress(Exception):
        return None if (value == value) is value else value
    return value


def _rows(table: Any) -> list[_Pairs]:
    """A data frame's rows. Its index is kept, unless that only counts them."""
    labels, names = list(table.index), list(table.index.names)
    columns = list(table.columns)
    rows = table.itertuples(index=False, name=None) if columns else [()] * len(labels)
    if names == [None] and labels == list(range(len(labels))):
        return [_Pairs(zip(columns, row, strict=True)) for row in rows]
    columns[:0] = ["index" if name is None else name for name in names]
    return [
        _Pairs(zip(columns, (*(label if len(names) > 1 else [label]), *row), strict=True))
        for label, row in zip(labels, rows, strict=True)
    ]


def _own_text(value: Any) -> str | None:
    """A value such as an address or a URL keeps its state private, and has text of its own."""
    kind: Any = type(value)
    if kind.__str__ is object.__str__ or isinstance(value, abc.Collection) or _has_slots(kind):
        return None
    return text if (text := str(value)) != repr(value) else None


def _has_slots(kind: type) -> bool:
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    return any(not name.startswith("_") for name in slots)


def _described_names(kind: type, has_own: bool) -> list[str]:
    """The public slots and properties of a class, in the order of their definition.

    An ORM's descriptors may query its database, so they count only where there is nothing else.
    """
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    public = {name: each for name, each in members.items() if not name.startswith("_")}
    usual = [name for name, each in public.items() if isinstance(each, _DESCRIPTORS)]
    if has_own:
        return usual
    return [name for name, each in public.items() if inspect.isdatadescriptor(each)]
