"""Reads the durations of a config's table, so that its sections hold only seconds."""

import contextlib
import functools
import typing
from collections.abc import Mapping
from typing import Any

from sojourn.durations import seconds_in
from sojourn_server.config.fields import DURATION, Section


def with_seconds(table: Any, kind: type) -> Any:
    """Covers the tables within it too, except named ones. It leaves a bad value for msgspec."""
    if not isinstance(table, Mapping):
        return table
    read = dict(table)
    for key, hint in _hints(kind).items():
        if (value := table.get(key)) is None:
            continue
        if is_duration(hint):
            with contextlib.suppress(ValueError):
                read[key] = seconds_in(key, value)
        elif section := _section_in(hint):
            read[key] = with_seconds(value, section)
    return read


def names_duration(kind: type, path: str) -> bool:
    """Says whether a key of this section, such as "jwt.keys_max_age", holds a duration."""
    key, _, rest = path.partition(".")
    section = _section_in(hint := _hints(kind).get(key))
    return names_duration(section, rest) if section else is_duration(hint)


def _section_in(hint: object) -> type | None:
    kinds = (option for option in _options(hint) if isinstance(option, type))
    return next((kind for kind in kinds if issubclass(kind, Section)), None)


def is_duration(hint: object) -> bool:
    return any(DURATION in getattr(option, "__metadata__", ()) for option in _options(hint))


def _options(hint: object) -> tuple[object, ...]:
    """A key that may be unset has a union with None as its type."""
    members = typing.get_args(hint)
    return members if type(None) in members else (hint,)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)
