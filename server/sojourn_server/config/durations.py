"""Reads the durations of a config's table, so that its sections hold only seconds."""

import functools
import typing
from collections.abc import Mapping
from typing import Any

from sojourn.durations import seconds_in
from sojourn_server.config.fields import DURATION, Section


def with_seconds(table: Any, kind: type, prefix: str = "") -> Any:
    """Covers the tables within it too, except named ones. Raises ValueError."""
    if not isinstance(table, Mapping):
        return table
    read = dict(table)
    for key, hint in _hints(kind).items():
        if (value := table.get(key)) is None:
            continue
        if is_duration(hint):
            read[key] = seconds_in(f"`{prefix}{key}`", value)
        for option in _options(hint):
            if isinstance(option, type) and issubclass(option, Section):
                read[key] = with_seconds(value, option, f"{prefix}{key}.")
    return read


def is_duration(hint: object) -> bool:
    return any(DURATION in getattr(option, "__metadata__", ()) for option in _options(hint))


def _options(hint: object) -> tuple[object, ...]:
    """A key that may be unset has a union with None as its type."""
    members = typing.get_args(hint)
    return members if type(None) in members else (hint,)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)
