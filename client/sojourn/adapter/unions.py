"""Keeps a union that holds itself from taking a time that multiplies with each level of a value.

A reader tries each option on the whole of a value, and so tries a value 13 levels deep millions of
times. So the options that cannot fit are skipped, and the tries that remain are counted.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import Any

from sojourn.adapter.fields import Json

ANY_OPTION = "<any option>"
"""Stands in the path of an error where no one option of a union was chosen."""

_SPARE_TRIES = 5000
_tries: contextvars.ContextVar[Iterator[int] | None] = contextvars.ContextVar("tries", default=None)
# These hold a user's own values, which may look like anything.
_VALUES = ("default", "expected", "metadata", "serialization", "members", "custom_error_context")


class _TooManyTriesError(Exception):
    """It is no ValueError, or a union would go on to its next option."""


@contextlib.contextmanager
def counted_tries(size: int) -> Iterator[None]:
    """Allows the unions as many tries as arguments of this size can need."""
    token = _tries.set(iter(range(_SPARE_TRIES + 4 * size)))
    try:
        yield
    except _TooManyTriesError:
        raise ValueError("they nest too deeply for their types: send flatter ones") from None
    finally:
        _tries.reset(token)


def count_try() -> None:
    if (tries := _tries.get()) is not None and next(tries, None) is None:
        raise _TooManyTriesError


def with_chosen_options(schema: Any) -> Any:
    """Pydantic's core schema, with a function that chooses for each union that may hold itself."""
    named = {each["ref"]: each for each in _schemas_in(schema) if "ref" in each}

    def rewritten(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(rewritten, node))
        if type(node) is not dict:
            return node
        copy = {key: v if _is_value(node, key) else rewritten(v) for key, v in node.items()}
        if node.get("type") != "union" or not _refers(node):
            return copy
        return _chosen(copy, named)

    return rewritten(schema)


def has_open_union(schema: Any) -> bool:
    return any(each["type"] == "union" and _refers(each) for each in _schemas_in(schema))


def _refers(schema: Any) -> bool:
    return any(each["type"] == "definition-ref" for each in _schemas_in(schema))


def _chosen(union: Json, named: Json) -> Json:
    options = [each[0] if isinstance(each, tuple) else each for each in union["choices"]]
    models = [_model_of(option, named) for option in options]
    tags = [model["cls"].__name__ if model else "" for model in models]
    if len(set(filter(None, tags))) < len(list(filter(None, tags))):
        tags = [tag and f"{tag} {number}" for number, tag in enumerate(tags)]

    def choose(value: Any) -> str:
        count_try()
        if type(value) is not dict:
            return ANY_OPTION
        pairs = zip(tags, options, models, strict=True)
        fitting = [tag for tag, option, model in pairs if _may_fit(value, option, model)]
        return fitting[0] if len(fitting) == 1 and fitting[0] else ANY_OPTION

    name = {"ref": union.pop("ref")} if "ref" in union else {}
    choices = dict(itertools.compress(zip(tags, options, strict=True), tags)) | {ANY_OPTION: union}
    return {"type": "tagged-union", "choices": choices, "discriminator": choose, **name}


def _model_of(option: Json, named: Json) -> Json | None:
    """The option's model, unless some code may change a value before its fields are read."""
    while option["type"] in ("definition-ref", "function-after"):
        option = option.get("schema") or named[option["schema_ref"]]
    plain = option["type"] == "model" and not option.get("custom_init")
    return option if plain and option["schema"]["type"] == "model-fields" else None


def _may_fit(value: Json, option: Json, model: Json | None) -> bool:
    if model is None:
        return option["type"] not in ("str", "int", "float", "bool", "none", "list")
    for name, field in model["schema"]["fields"].items():
        if field.get("validation_alias", name) != name:
            continue
        kind = field["schema"]
        optional = kind["type"] == "default"
        if name not in value:
            if not optional:
                return False
            continue
        kind = kind["schema"] if optional and "on_error" not in kind else kind
        words = kind["expected"] if kind["type"] == "literal" else None
        if words and all(isinstance(each, str) for each in words) and value[name] not in words:
            return False
    return True


def _schemas_in(schema: Any) -> Iterator[Json]:
    pending = [schema]
    for node in pending:
        if type(node) in (list, tuple):
            pending += node
        elif type(node) is dict:
            if isinstance(node.get("type"), str):
                yield node
            pending += (value for key, value in node.items() if not _is_value(node, key))


def _is_value(node: Json, key: object) -> bool:
    """A table of fields has no `type` that is text, and may have a field called "default"."""
    return key in _VALUES and isinstance(node.get("type"), str)
