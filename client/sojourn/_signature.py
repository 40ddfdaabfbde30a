"""Reads a function's signature as a JSON Schema, and JSON arguments as the types it names."""

import collections.abc
import dataclasses
import datetime
import decimal
import enum
import inspect
import types
import typing
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS: dict[Any, tuple[dict[str, str], Callable[[str], Any]]] = {
    datetime.datetime: ({"format": "date-time"}, datetime.datetime.fromisoformat),
    datetime.date: ({"format": "date"}, datetime.date.fromisoformat),
    uuid.UUID: ({"format": "uuid"}, uuid.UUID),
    decimal.Decimal: ({"pattern": r"^-?\d+(\.\d+)?$"}, decimal.Decimal),
}
_ARRAYS = {list: list, set: set, frozenset: frozenset, collections.abc.Sequence: list}


class Shape(NamedTuple):
    schema: dict[str, Any]
    load: Callable[[Any], Any]
    """Converts a JSON value, or raises ValueError."""


def parameters(function: Callable[..., Any]) -> Shape:
    """Returns the shape of a function's arguments. Raises TypeError if JSON cannot carry one."""
    reader = _Reader()
    schema, load = reader.arguments(function)
    return Shape(schema | ({"$defs": reader.definitions} if reader.definitions else {}), load)


class _Reader:
    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}
        self._open_records: list[Any] = []

    def arguments(self, function: Callable[..., Any]) -> Shape:
        hints, required = {}, []
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the parameter {name!r} must be an ordinary named one")
            hints[name] = Any if parameter.annotation is parameter.empty else parameter.annotation
            if parameter.default is parameter.empty:
                required.append(name)
        return self._object(hints, required)

    def shape(self, hint: Any) -> Shape:
        origin, args = typing.get_origin(hint) or hint, typing.get_args(hint)
        if hint is Any or hint is object:
            return Shape({}, lambda value: value)
        if hint is None:
            return self.shape(type(None))
        if origin in (typing.Annotated, typing.Required, typing.NotRequired):
            schema, load = self.shape(args[0])
            notes = " ".join(note for note in args[1:] if isinstance(note, str))
            return Shape(schema | ({"description": notes} if notes else {}), load)
        if origin is typing.Literal:
            return _choice(args)
        if origin in (typing.Union, types.UnionType):
            return _union([self.shape(arg) for arg in args])
        if origin in _SCALARS:
            return Shape({"type": _SCALARS[origin]}, lambda value: _scalar(value, origin))
        if origin in _FORMATS:
            extra, parse = _FORMATS[origin]
            return Shape({"type": "string", **extra}, lambda value: parse(_expect(value, str)))
        if origin in _ARRAYS or (origin is tuple and args[1:] == (...,)):
            return _array(self.shape(args[0] if args else Any), _ARRAYS.get(origin, tuple))
        if origin in (dict, collections.abc.Mapping) and args[:1] in ((), (str,)):
            return _mapping(self.shape(args[1] if args else Any))
        return self._class(hint)

    def _class(self, hint: Any) -> Shape:
        if isinstance(hint, enum.EnumMeta):
            return _choice(list(hint))
        if hasattr(hint, "model_json_schema"):
            schema = hint.model_json_schema()
            for name, definition in schema.pop("$defs", {}).items():
                if self.definitions.setdefault(name, definition) != definition:
                    raise TypeError(f"two different types are named {name}")
            return Shape(schema, hint.model_validate)
        if hint in self._open_records:
            raise TypeError(f"{hint.__name__} contains itself: make it a Pydantic model")
        self._open_records.append(hint)
        try:
            if typing.is_typeddict(hint):
                hints = typing.get_type_hints(hint, include_extras=True)
                return self._object(hints, [name for name in hints if _needed(hint, name, hints)])
            if isinstance(hint, type) and dataclasses.is_dataclass(hint):
                schema, load = self.arguments(hint)
                return Shape(schema, lambda value: hint(**load(value)))
        finally:
            self._open_records.pop()
        raise TypeError(f"the type {hint!r} has no JSON form")

    def _object(self, hints: dict[str, Any], required: list[str]) -> Shape:
        fields = {name: self.shape(hint) for name, hint in hints.items()}

        def load(value: Any) -> dict[str, Any]:
            if unknown := _expect(value, dict).keys() - fields.keys():
                raise ValueError(f"there is no field {min(unknown)!r}")
            if missing := set(required) - value.keys():
                raise ValueError(f"the field {min(missing)!r} is missing")
            return {name: fields[name].load(item) for name, item in value.items()}

        properties = {name: field.schema for name, field in fields.items()}
        schema = {"type": "object", "properties": properties, "required": required}
        return Shape({**schema, "additionalProperties": False}, load)


def _needed(typed_dict: Any, name: str, hints: dict[str, Any]) -> bool:
    # `__required_keys__` overlooks Required and NotRequired in annotations that are strings.
    mark = typing.get_origin(hints[name])
    if mark in (typing.Required, typing.NotRequired):
        return mark is typing.Required
    return name in typed_dict.__required_keys__


def _expect(value: Any, kind: type[Any]) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, not {value!r:.80}")
    return value


def _scalar(value: Any, kind: type[Any]) -> Any:
    # JSON has only one kind of number, so 2.0 must pass as an integer and 2 as a float.
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    return _expect(value, kind)


def _choice(members: collections.abc.Sequence[Any]) -> Shape:
    values = [member.value if isinstance(member, enum.Enum) else member for member in members]
    kinds = {_SCALARS.get(type(value)) for value in values}
    typed = {"type": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}
    return Shape({**typed, "enum": values}, lambda value: members[values.index(value)])


def _array(item: Shape, collect: Callable[[Any], Any]) -> Shape:
    schema = {"type": "array", "items": item.schema}
    return Shape(schema, lambda value: collect(map(item.load, _expect(value, list))))


def _mapping(item: Shape) -> Shape:
    def load(value: Any) -> dict[str, Any]:
        return {key: item.load(entry) for key, entry in _expect(value, dict).items()}

    return Shape({"type": "object", "additionalProperties": item.schema}, load)


def _union(options: list[Shape]) -> Shape:
    def load(value: Any) -> Any:
        problems = []
        for option in options:
            try:
                return option.load(value)
            except (ValueError, ArithmeticError) as problem:
                problems.append(str(problem))
        raise ValueError("; or ".join(problems))

    return Shape({"anyOf": [option.schema for option in options]}, load)
