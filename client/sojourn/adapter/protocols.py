"""Has a value give its own content, by the protocols that Python and its libraries share."""

import base64
import contextlib
import datetime
import ipaddress
import numbers
import os
import uuid
from collections import UserString, abc
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from sojourn.adapter import sources
from sojourn.adapter.sources import Pairs
from sojourn.text import describe

# Libraries have these names for "give me yourself as plain Python values".
_EXPORTS = (
    *("_asdict", "to_dicts", "to_pylist", "as_py", "tolist", "to_list"),
    *("to_dict", "as_dict", "__json__"),
)
_TEXTUAL = (numbers.Number, uuid.UUID, UserString, ipaddress.IPv4Network, ipaddress.IPv6Network)


def scalar(value: Any) -> Any:
    """Returns the value itself unless it is one number or one piece of text."""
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


def dump(model: Any) -> Any:
    if isinstance(model, Message):
        return json_format.MessageToDict(
            model, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
    try:
        return model.model_dump(mode="json")
    except ValueError:  # It holds something for which Pydantic knows no JSON.
        return model.model_dump()


def is_keyed(value: Any) -> bool:
    """Whether it is a mapping. A table, a series or a row only looks like one."""
    names = ("keys", "values", "items", "__getitem__")
    if hasattr(type(value), "ndim") or isinstance(value, abc.Sequence):
        return False
    return all(hasattr(type(value), name) for name in names)


def exported(value: Any, most_bytes: int) -> Any:
    """Returns the value itself unless it has a way to give its own content."""
    kind = type(value)
    if hasattr(kind, "itertuples"):
        return _rows(value)
    if names := getattr(getattr(value, "dtype", None), "names", None):
        return list(value) if value.ndim else {name: value[name] for name in names}
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        if isinstance(value, abc.Sequence):  # A row of a query may have two columns of one name.
            return Pairs(zip(value.keys(), value, strict=True))  # type: ignore[attr-defined]
        if hasattr(kind, "items") and hasattr(kind, "values"):
            return Pairs(value.items())
    for name in _EXPORTS:
        if hasattr(kind, name):
            return getattr(value, name)()
    if hasattr(value, "read") and hasattr(value, "seekable"):
        return sources.file_content(value, most_bytes)
    if hasattr(kind, "text") and hasattr(value, "status_code"):
        return sources.response_content(value)
    # A library's mark for a missing value stays missing even when it is compared with itself.
    with contextlib.suppress(Exception):
        return None if (value == value) is value else value
    return value


def _rows(table: Any) -> list[Pairs]:
    """A data frame's rows. Its index is kept, unless that only counts them."""
    labels, names = list(table.index), list(table.index.names)
    columns = list(table.columns)
    rows = table.itertuples(index=False, name=None) if columns else [()] * len(labels)
    if names == [None] and labels == list(range(len(labels))):
        return [Pairs(zip(columns, row, strict=True)) for row in rows]
    columns[:0] = ["index" if name is None else name for name in names]
    return [
        Pairs(zip(columns, (*(label if len(names) > 1 else [label]), *row), strict=True))
        for label, row in zip(labels, rows, strict=True)
    ]
