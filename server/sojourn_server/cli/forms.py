"""Gathers the answer to a question that has a schema, one field at a time."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import click

from sojourn.choices import choice_lines, chosen
from sojourn_server.cli.output import exact
from sojourn_server.core import schemas

_TRUTHS = {"y": True, "yes": True, "n": False, "no": False}
_DEFINITIONS = ("$defs", "definitions")


class Form:
    """An object's fields are its properties. Any other schema is a single field with no name."""

    def __init__(self, schema_json: str) -> None:
        self._schema = _as_object(json.loads(schema_json))
        self._fields: dict[str, Any] = self._schema.get("properties") or {}
        self._whole = not self._fields
        self._left = list(self._fields) or [""]
        self._values: dict[str, Any] = {}

    @property
    def answer(self) -> str | None:
        """The JSON text, once every field has been asked."""
        value = self._values.get("") if self._whole else self._values
        return None if self._left else json.dumps(value, ensure_ascii=False)

    def prompt(self) -> list[str]:
        field = self._field
        about = ": ".join(
            filter(None, (field.get("title") or self._left[0], field.get("description")))
        )
        hints = [_kind(field)]
        if "default" in field and (self._is_optional or field["default"] is not None):
            hints.append(f"an empty line gives {json.dumps(field['default'], ensure_ascii=False)}")
        elif self._is_optional:
            hints.append("an empty line skips it")
        heading = f"{about or 'The answer'} ({', '.join(hints)})"
        return list(map(exact, (heading, *choice_lines(list(_choices(field))))))

    def take(self, line: str) -> None:
        """Fills in the present field, or raises with the reason why the line does not fit."""
        if line.strip():
            self._values[self._left[0]] = self._read(line.strip())
        elif self._field.get("default") is not None:
            self._values[self._left[0]] = self._field["default"]
        elif not self._is_optional:
            raise click.ClickException(f"{self._left[0] or 'the question'} needs an answer")
        del self._left[0]

    @property
    def _field(self) -> dict[str, Any]:
        field = self._schema if self._whole else _as_object(self._fields[self._left[0]])
        # Pydantic puts an enum's values in a definition.
        place, _, name = field.get("$ref", "").removeprefix("#/").partition("/")
        defined = self._schema.get(place, {}).get(name) if place in _DEFINITIONS else None
        return _as_object(defined) | field

    @property
    def _is_optional(self) -> bool:
        return not self._whole and self._left[0] not in self._schema.get("required", ())

    def _read(self, text: str) -> Any:
        """Returns the first reading of the text that the schema accepts."""
        problems = []
        for value in _readings(self._field, text):
            if not (problem := self._problem_with(value)):
                return value
            problems.append(problem)
        raise click.ClickException(f"that does not fit: {problems[0]}")

    def _problem_with(self, value: Any) -> str | None:
        schema = self._schema
        if not self._whole:
            name = self._left[0]
            schema = {key: schema[key] for key in ("$schema", *_DEFINITIONS) if key in schema}
            schema["properties"], value = {name: self._fields[name]}, {name: value}
        return schemas.problem_with(json.dumps(value), json.dumps(schema), formats=True)


def _as_object(schema: Any) -> dict[str, Any]:
    """A schema may also be true or false."""
    return schema if isinstance(schema, dict) else {}


def _choices(field: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that the field offers, by their labels."""
    field = _as_object(field.get("items")) or field
    values = field.get("enum", ())
    labels = [*field.get("enumNames", ()), *values[len(field.get("enumNames", ())) :]]
    choices = {str(label): value for label, value in zip(labels, values, strict=False)}
    for option in map(_as_object, field.get("oneOf") or field.get("anyOf") or ()):
        if "const" in option:
            choices[str(option.get("title", option["const"]))] = option["const"]
    return choices


def _kind(field: dict[str, Any]) -> str:
    match field.get("type"):
        case "array":
            return "a list, with commas between"
        case _ if _choices(field):
            return "one of these"
        case "boolean":
            return "y or n"
        case "object" if field.get("properties") == {}:
            return "y goes on"
        case "string":
            return str(field.get("format", "text"))
        case "integer" | "number" as kind:
            return str(kind)
    return "text or JSON"


def _readings(field: dict[str, Any], text: str) -> Iterator[Any]:
    """Yields what the text may mean, the likeliest first."""
    choices, kind = _choices(field), field.get("type")
    if kind == "array" and not text.startswith("["):
        parts = [part.strip() for part in text.split(",")]
        yield [next(_readings(_as_object(field.get("items")), part)) for part in parts]
    elif (label := chosen(list(choices), text)) in choices:
        yield choices[label]
    if kind != "string":
        with contextlib.suppress(ValueError):
            yield schemas.parse(text)
    yield text
    if (truth := _TRUTHS.get(text.lower())) is not None:
        yield truth
    if truth:
        yield {}
