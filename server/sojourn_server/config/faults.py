"""Lets the checks of a config go on after a fault, so that one refusal names them all."""

import contextlib
import re
import typing
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import msgspec

from sojourn_server.errors import ConfigRefused, StartupError

MAX_FAULTS = 100


class _Found(list[str]):
    def __init__(self) -> None:
        self.left_out = set[str]()

    def add(self, fault: str) -> None:
        """Whatever needs a part that was left out would only seem to be at fault too."""
        needed = _NEEDED.search(fault)
        if not (needed and self.left_out.intersection(needed.groups())):
            self.append(fault)


_NEEDED = re.compile(
    r"(?:there is no|nothing gives the)[\w ]* (?:'([^']*)'|\[\w+\.([^\]]*)\])"
    r"|'([^'.]*)[^']*' is neither"
)
_COLLECTOR: ContextVar[list[_Found]] = ContextVar("faults")


def _found() -> _Found | None:
    return next(iter(_COLLECTOR.get(())), None)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Within it, `report` and `apart` add to the list where they would otherwise raise."""
    token = _COLLECTOR.set(collector := [_Found()])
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
    found.add(fault)


def leave_out(name: str) -> None:
    """Notes that a faulty section or entry is dropped, so that the rest can be checked."""
    if (found := _found()) is not None:
        found.left_out.add(name)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Wraps a check that need not pass for the next to be tried."""
    try:
        yield
    except Exception as error:
        if (found := _found()) is None:
            raise
        if isinstance(error, StartupError | ValueError):
            found.add(str(error))
        elif not found:
            # After a fault, any other error is taken for its consequence, such as a missing key.
            raise


class Unusable(Exception):
    """A table cannot be read at all. Its faults have been reported."""


def are_collected() -> bool:
    return _found() is not None


def are_found() -> bool:
    return bool(_found())


def faulty_entry(error: Exception, table: Any, kind: type) -> list[str]:
    """msgspec writes `[...]` for the name of an entry. This finds the path to that entry."""
    if not (where := re.search(r"`\$\.(\w+)\[\.\.\.\][^`]*`$", str(error))):
        return []
    hint = typing.get_type_hints(kind, include_extras=True)[where[1]]
    for name, value in table[where[1]].items():
        try:
            msgspec.convert({name: value}, hint)
        except msgspec.ValidationError:
            return [where[1], name]
    return []


def without_culprit(error: Exception, table: object, kind: type) -> tuple[str, dict[str, Any]]:
    """The key at fault and the table without it, so that the rest can be checked."""
    if not isinstance(table, Mapping):
        raise Unusable
    if entry := faulty_entry(error, table, kind):
        leave_out(entry[1])
        return entry[0], _without(table, entry)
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
