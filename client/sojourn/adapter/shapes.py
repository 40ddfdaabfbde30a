"""Reads a type as a JSON Schema, and JSON as a value of that type.

The standard library's usual types are read here, so that the SDK needs no other library. Any other
type goes to Pydantic. The type alone decides which, so a schema never depends on what is installed.
"""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import inspect
import pathlib
import types
import typing
import uuid
from collections import abc
from collections.abc import Callable
from typing import Any

from sojourn.adapter import pydantic_fields
from sojourn.adapter.callables import evaluated, own_doc
from sojourn.adapter.fields import ABSENT, Field, Json, Shape, expect, object_of, with_names, within
from sojourn.adapter.unions import count_try
from sojourn.adapter.values import exact

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS: dict[Any, tuple[str, Callable[[str], Any]]] = {
    datetime.datetime: ("date-time", datetime.datetime.fromisoformat),
    datetime.date: ("date", datetime.date.fromisoformat),
    datetime.time: ("time", datetime.time.fromisoformat),
    uuid.UUID: ("uuid", uuid.UUID),
    pathlib.Path: ("path", pathlib.Path),
    bytes: ("binary", str.encode),
}
_ARRAYS: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.MutableSet), set),
    **dict.fromkeys((frozenset, abc.Set), frozenset),
}
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_DECIMAL = {"type": "string", "pattern": r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"}
_ANYTHING = Shape({}, lambda value: value)


class Reader:
    """Reads the types of one function, which share its `$defs`."""

    def __init__(self) -> None:
        self.definitions: Json = {}
        self._open: dict[Any, Shape] = {}
        self._loops: set[Any] = set()

    def field(self, name: str, hint: Any, default: Any = ABSENT) -> Field:
        """Raises TypeError where JSON cannot carry the type."""
        if pydantic_fields.is_field(default) or any(map(pydantic_fields.is_its, _notes(hint))):
            field = pydantic_fields.field(name, _or_none(hint, default), default, self.definitions)
            return field._replace(schema=_described(field.schema, _notes(hint)))
        schema, load = self.shape(_or_none(hint, default))
        return Field(name, name, schema | _default(default, load), load, default is ABSENT)

    def shape(self, hint: Any) -> Shape:
        origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
        # A reference is left unevaluated only where an alias names itself.
        if hint is Any or hint is object or isinstance(hint, typing.ForwardRef | str):
            return _ANYTHING
        if hint is None:
            return self.shape(type(None))
        if origin is typing.Annotated and not any(map(pydantic_fields.is_its, args[1:])):
            schema, load = self.shape(args[0])
            return Shape(_described(schema, args[1:]), load)
        if origin in (typing.Required, typing.NotRequired, typing.Final):
            return self.shape(args[0])
        if isinstance(hint, dataclasses.InitVar):
            return self.shape(hint.type)
        if isinstance(hint, typing.NewType):
            return self.shape(hint.__supertype__)
        if origin is typing.Literal:
            return _choice(args)
        if origin in (typing.Union, types.UnionType):
            return _union([self.shape(arg) for arg in args])
        if origin in _SCALARS:
            return Shape({"type": _SCALARS[origin]}, lambda value: _scalar(value, origin))
        if origin in _FORMATS:
            name, parse = _FORMATS[origin]
            return Shape({"type": "string", "format": name}, lambda v: parse(expect(v, str)))
        if origin is decimal.Decimal:
            return Shape({"anyOf": [{"type": "number"}, _DECIMAL]}, _decimal)
        if origin in _ARRAYS or (origin is tuple and (not args or args[1:] == (...,))):
            return _array(self.shape(args[0] if args else Any), _ARRAYS.get(origin, tuple))
        if origin is tuple:
            return _row([self.shape(arg) for arg in args])
        if origin in _MAPPINGS and args[:1] in ((), (str,), (Any,), (int,)):
            return _mapping(
                int if args[:1] == (int,) else str, self.shape(args[1] if args else Any)
            )
        return self._named(hint)

    def _named(self, hint: Any) -> Shape:
        if type(hint).__name__ == "TypeAliasType":
            return self._recursive(hint, lambda: self.shape(evaluated(hint.__value__, hint)))
        if isinstance(hint, type) and not pydantic_fields.is_customised(hint):
            if issubclass(hint, enum.Enum) and not issubclass(hint, enum.Flag):
                return _documented(hint, _choice(list(hint)))
            if issubclass(hint, dict) and hasattr(hint, "__required_keys__"):
                return self._recursive(hint, lambda: _documented(hint, self._typed_dict(hint)))
            if dataclasses.is_dataclass(hint):
                return self._recursive(hint, lambda: _documented(hint, self._dataclass(hint)))
        field = pydantic_fields.field("value", hint, ABSENT, self.definitions)
        return Shape(field.schema, field.load)

    def _recursive(self, hint: Any, read: Callable[[], Shape]) -> Shape:
        """Spells a type out in place, unless it turns out to hold itself."""
        if hint in self._open:
            self._loops.add(hint)
            return self._open[hint]
        taken = {*self.definitions, *(each.__name__ for each in self._open)}
        name = hint.__name__ + (f"_{len(taken)}" if hint.__name__ in taken else "")
        reference = Shape({"$ref": f"#/$defs/{name}"}, lambda value: shape.load(value))
        self._open[hint] = reference
        try:
            shape = read()
        finally:
            if hint not in self._loops:
                del self._open[hint]
        if hint not in self._loops:
            return shape
        self.definitions[name] = shape.schema
        return reference

    def _typed_dict(self, kind: Any) -> Shape:
        fields = []
        for name, hint in typing.get_type_hints(kind, None, {kind.__name__: kind}, True).items():
            # `__required_keys__` overlooks Required and NotRequired where they are in strings.
            mark = typing.get_origin(hint)
            needed = name in kind.__required_keys__ and mark is not typing.NotRequired
            bare = (
                typing.get_args(hint)[0] if mark in (typing.Required, typing.NotRequired) else hint
            )
            fields.append(
                self.field(name, bare)._replace(required=needed or mark is typing.Required)
            )
        return object_of(fields)

    def _dataclass(self, kind: Any) -> Shape:
        parameters = inspect.signature(kind).parameters.values()
        fields = [self.field(p.name, _hint_of(p, kind), p.default) for p in parameters]
        schema, load = object_of(fields)
        return Shape(schema, lambda value: kind(**load(value)))


def _hint_of(parameter: inspect.Parameter, owner: type) -> Any:
    return Any if parameter.annotation is ABSENT else evaluated(parameter.annotation, owner)


def _notes(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint)[1:] if typing.get_origin(hint) is typing.Annotated else ()


def _or_none(hint: Any, default: Any) -> Any:
    """Reads `note: str = None` as it is meant."""
    if default is not None or hint is Any:
        return hint
    if notes := _notes(hint):
        bare = typing.get_args(hint)[0]
        return typing.Annotated[(_or_none(bare, None), *notes)]
    return typing.Optional[hint]  # noqa: UP045


def _default(default: Any, load: Callable[[Any], Any]) -> Json:
    """States a default only if JSON carries it whole, so a sentinel or a client is never shown."""
    with contextlib.suppress(Exception):
        loaded = load(written := exact(default))
        if loaded == default or (isinstance(default, tuple) and loaded == list(default)):
            return {"default": written}
    return {}


def _described(schema: Json, notes: tuple[Any, ...]) -> Json:
    texts = (getattr(note, "documentation", note) for note in notes)
    text = " ".join(text for text in texts if isinstance(text, str))
    if text and "enum" in schema and "description" in schema:  # It says what the values mean.
        text += f"\n{schema['description']}"
    return schema | {"description": text} if text else schema


def _documented(kind: type, shape: Shape) -> Shape:
    return Shape(_described(shape.schema, (own_doc(kind) or None,)), shape.load)


def _scalar(value: Any, kind: type[Any]) -> Any:
    # JSON has only one kind of number, so 2.0 must pass as an integer and 2 as a float.
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    return expect(value, kind)


def _decimal(value: Any) -> decimal.Decimal:
    with contextlib.suppress(decimal.InvalidOperation):
        if (number := decimal.Decimal(str(value))).is_finite():
            return number
    raise ValueError(f"expected a decimal number, not {value!r:.80}")


def _choice(members: abc.Sequence[Any]) -> Shape:
    values = [exact(member) for member in members]
    kinds = {_SCALARS.get(type(value)) for value in values}
    typed = {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}

    def load(value: Any) -> Any:
        for member, written in zip(members, values, strict=True):
            if written == value and isinstance(written, bool) == isinstance(value, bool):
                return member
        raise ValueError(f"expected one of {values}, not {value!r:.80}")

    return Shape(with_names({**typed, "enum": values}, members), load)


def _array(item: Shape, collect: Callable[[Any], Any]) -> Shape:
    def load(value: Any) -> Any:
        return collect(within(i, item.load, each) for i, each in enumerate(expect(value, list)))

    return Shape({"type": "array", "items": item.schema}, load)


def _row(items: list[Shape]) -> Shape:
    def load(value: Any) -> tuple[Any, ...]:
        if len(expect(value, list)) != len(items):
            raise ValueError(f"expected {len(items)} items, not {len(value)}")
        return tuple(within(i, item.load, value[i]) for i, item in enumerate(items))

    schema = {"type": "array", "prefixItems": [item.schema for item in items]}
    return Shape(schema | {"minItems": len(items), "maxItems": len(items)}, load)


def _mapping(key: Callable[[str], Any], item: Shape) -> Shape:
    def load(value: Any) -> dict[Any, Any]:
        return {key(k): within(k, item.load, each) for k, each in expect(value, dict).items()}

    return Shape({"type": "object", "additionalProperties": item.schema or True}, load)


def _union(options: list[Shape]) -> Shape:
    def load(value: Any) -> Any:
        count_try()
        problems = []
        # An option that takes the value as it is comes first, so 2 stays 2 in `float | int`.
        as_is = {"type": _SCALARS.get(type(value))}
        for option in sorted(options, key=lambda option: option.schema != as_is):
            try:
                return option.load(value)
            except (ValueError, ArithmeticError) as problem:
                problems.append(f"{problem!s:.500}")
        raise ValueError("; or ".join(problems))

    return Shape({"anyOf": [option.schema for option in options]}, load)
