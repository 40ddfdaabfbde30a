"""Lets the checks of a config go on after a fault, so that one refusal names them all."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import msgspec

from sojourn_server.errors import ConfigRefused, StartupError

MAX_FAULTS = 100
_COLLECTOR: ContextVar[list[list[str]]] = ContextVar("faults")


def _found() -> list[str] | None:
    return next(iter(_COLLECTOR.get(())), None)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Within it, `report` and `apart` add to the list where they would otherwise raise."""
    token = _COLLECTOR.set(collector := [list[str]()])
    try:
        yield collector[0]
    finally:
        # Tasks that began within it have a copy of the variable.
        collector.clear()
        _COLLECTOR.reset(token)


@contextlib.contextmanager
def all_named() -> Iterator[None]:
    """Raises ConfigRefused at its end, with every fault that was found within it."""
    with collecting() as found, apart():
        yield
    if named := list(dict.fromkeys(found)):
        more = [f"and {len(named) - MAX_FAULTS} more"] if len(named) > MAX_FAULTS else []
        raise ConfigRefused(named[:MAX_FAULTS] + more)


@contextlib.contextmanager
def placed_in(origin: str) -> Iterator[None]:
    """Begins each fault that is reported within it with the name of its file."""
    found = _found()
    before = len(found or ())
    try:
        yield
    finally:
        if found:
            found[before:] = [f"{origin}: {fault}" for fault in found[before:]]


def report(fault: str) -> None:
    """For a fault after which the checks can go on."""
    if (found := _found()) is None:
        raise ValueError(fault)
    found.append(fault)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Wraps a check that need not pass for the next to be tried."""
    try:
        yield
    except Exception as error:
        if (found := _found()) is None:
            raise
        if isinstance(error, StartupError | ValueError):
            found.append(str(error))
        elif not found:
            # After a fault, any other error is taken for its consequence, such as a missing key.
            raise


class Unusable(Exception):
    """A table cannot be read at all. Its faults have been reported."""


def are_collected() -> bool:
    return _found() is not None


def are_found() -> bool:
    return bool(_found())


def without_culprit(error: Exception, table: object, kind: type) -> tuple[str, dict[str, Any]]:
    """The key at fault and the table without it, so that the rest can be checked."""
    if not isinstance(table, Mapping):
        raise Unusable
    where = re.search(r"`\$\.([\w.]+)[^`]*`$", str(error))
    unknown = re.match(r"Object contains unknown field `(.*?)`( - at |$)", str(error))
    if path := [*(where[1].split(".") if where else ()), *([unknown[1]] if unknown else ())]:
        return path[-1], _without(table, path)
    for key in table:
        with contextlib.suppress(msgspec.ValidationError), collecting():
            msgspec.convert(rest := _without(table, [key]), kind)
            return key, rest
    raise Unusable


def _without(table: Mapping[str, Any], path: list[str]) -> dict[str, Any]:
    first, *deeper = path
    if first not in table:
        raise Unusable
    if deeper and isinstance(table[first], Mapping):
        return {**table, first: _without(table[first], deeper)}
    return {key: value for key, value in table.items() if key != first}
