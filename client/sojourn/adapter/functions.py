"""A function as the model sees it: a description and a schema, and calls that arrive as JSON."""

import functools
import json
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from sojourn.adapter import attributes, docstrings
from sojourn.adapter.callables import POSITIONAL, VARIADIC, Outline
from sojourn.adapter.fields import ABSENT, Field, NoJsonFormError, Shape, object_of
from sojourn.adapter.shapes import Reader
from sojourn.adapter.unions import counted_tries
from sojourn.context import Context
from sojourn.text import describe, secrets_in, valid


class Function:
    """Any callable, adapted. Raises TypeError with the cause if it cannot be a tool."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self._function = function
        self._outline = outline = Outline(function)
        self.name: str = name or outline.name
        self.is_async = outline.is_async
        self.secrets = secrets_in(outline.fixed)
        """The bound arguments that no result, error or log may repeat."""
        parameters = list(outline.parameters.values())
        self._contexts = [each.name for each in parameters if outline.is_context(each)]
        self.takes_context = bool(self._contexts)
        untyped = [each.kind for each in parameters if each.annotation is ABSENT]
        if len(parameters) == 2 and tuple(untyped) == VARIADIC:
            raise TypeError(
                "it takes only *args and **kwargs, so the model cannot know what to pass. "
                "If it is decorated, the decorator needs functools.wraps"
            )

        reader = Reader()
        fields, others = self._read([p for p in parameters if p.name not in self._contexts], reader)
        described = {field.name for field in fields if "description" in field.schema}
        names = {*outline.parameters, *outline.fixed} - described
        if others:
            names.remove(parameters[-1].name)
        doc, notes = docstrings.split(outline.doc, names)
        self.description = valid(doc)
        schema, self._load = object_of([_noted(f, notes.get(f.name)) for f in fields], others)
        self.has_definitions = bool(reader.definitions)
        """Whether its types may hold themselves, so that even short arguments can be slow."""
        if reader.definitions:
            schema["$defs"] = reader.definitions
        self.parameters_json = valid(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
        self._reserved = {*outline.fixed, *outline.parameters} - {field.key for field in fields}
        if others:
            self._reserved.remove(parameters[-1].name)

    def _read(
        self, parameters: list[Parameter], reader: Reader
    ) -> tuple[list[Field], Shape | None]:
        fields, others = [], None
        for parameter in parameters:
            try:
                hint = self._outline.annotation(parameter)
                if parameter.kind is parameter.VAR_KEYWORD:
                    others = reader.shape(hint)
                elif parameter.kind is parameter.VAR_POSITIONAL:
                    fields.append(reader.field(parameter.name, list[hint], []))  # type: ignore[valid-type]
                else:
                    fields.append(reader.field(parameter.name, hint, parameter.default))
            except Exception as error:
                # A parameter such as `pool: Pool = POOL` is not the model's, and keeps its default.
                if not isinstance(error, NoJsonFormError) or parameter.default is ABSENT:
                    raise TypeError(f"the type of {parameter.name!r}: {_cause(error)}") from None
        return fields, others

    def held_secrets(self) -> list[str]:
        """The secrets that its object, its bound arguments, its closure and its module hold."""
        return attributes.held_secrets(self._outline.fixed) + attributes.held_secrets(
            self._outline.variables()
        )

    def bind(self, arguments_json: str, context: Context | None = None) -> Callable[[], Any]:
        """Converts a call's arguments to the declared types. Raises ValueError for bad ones."""
        given = json.loads(arguments_json or "{}")
        if isinstance(given, dict) and (reserved := self._reserved & given.keys()):
            raise ValueError(f"{min(reserved)}: there is no such field")
        with counted_tries(len(arguments_json)):
            keywords = self._load(given) | dict.fromkeys(self._contexts, context)
        parameters = self._outline.parameters.values()
        rest = [
            value
            for parameter in parameters
            if parameter.kind is parameter.VAR_POSITIONAL
            for value in keywords.pop(parameter.name, ())
        ]
        by_position = POSITIONAL if rest else (Parameter.POSITIONAL_ONLY,)
        args = [keywords.pop(p.name, p.default) for p in parameters if p.kind in by_position]
        return functools.partial(self._function, *args, *rest, **keywords)


def _noted(field: Field, note: str | None) -> Field:
    return field._replace(schema=field.schema | {"description": note}) if note else field


def _cause(error: Exception) -> str:
    if isinstance(error, NameError):
        return f"{error}. It must be imported or defined in the module, outside TYPE_CHECKING"
    return str(error) if isinstance(error, TypeError) else describe(error)
