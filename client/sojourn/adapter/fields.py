"""A schema together with its conversion, for one value and for an object of named fields."""

import enum
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
ABSENT: Any = inspect.Parameter.empty


class NoJsonFormError(TypeError):
    """The type is one that no JSON value can stand for, such as a socket."""


class Shape(NamedTuple):
    schema: Json
    load: Callable[[Any], Any]
    """Converts a JSON value, or raises ValueError."""


class Field(NamedTuple):
    name: str
    key: str
    """Its name in JSON, which differs where Pydantic gives it an alias."""
    schema: Json
    load: Callable[[Any], Any]
    required: bool
    fallback: Callable[[], Any] | None = None
    """Makes its default, where Python would not pass the right one by itself."""


def object_of(fields: Sequence[Field], others: Shape | None = None) -> Shape:
    """An object that loads as keyword arguments. `others` is the shape of any further ones."""
    keys = {field.key for field in fields}

    def load(value: Any) -> Json:
        loaded = {}
        for key, item in expect(value, dict).items():
            if key not in keys:
                if others is None or any(key == field.name for field in fields):
                    raise ValueError(f"{key}: there is no such field")
                loaded[key] = within(key, others.load, item)
        # Scalars go first, so that a union's wrong option fails before it has read a whole tree.
        for field in sorted(fields, key=lambda f: isinstance(value.get(f.key), dict | list)):
            if field.key in value:
                loaded[field.name] = within(field.key, field.load, value[field.key])
            elif field.required:
                raise ValueError(f"{field.key}: it is missing")
            elif field.fallback:
                loaded[field.name] = field.fallback()
        return {f.name: loaded[f.name] for f in fields if f.name in loaded} | loaded

    schema = {
        "type": "object",
        "properties": {field.key: field.schema for field in fields},
        "required": [field.key for field in fields if field.required],
        "additionalProperties": (others.schema or True) if others else False,
    }
    return Shape(schema, load)


def with_names(schema: Json, members: Iterable[Any]) -> Json:
    """Says what an enum's values stand for, where they are not words themselves."""
    unclear = (m for m in members if isinstance(m, enum.Enum) and not isinstance(m.value, str))
    if not (names := ", ".join(f"{member.value} = {member.name}" for member in unclear)):
        return schema
    return schema | {"description": f"{schema.get('description', '')} {names}".lstrip()}


def within(place: object, load: Callable[[Any], Any], value: Any) -> Any:
    try:
        return load(value)
    except (ValueError, ArithmeticError) as problem:
        raise ValueError(f"{place}: {problem}") from None


def expect(value: Any, kind: type[Any]) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, not {value!r:.80}")
    return value
