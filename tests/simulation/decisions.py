"""Finds the core's decisions, so that a new one is covered with no list to edit."""

import dataclasses
import inspect
import sys

from sojourn_server import core
from sojourn_server.core import commands, effects, fold, machine, waits  # noqa: F401
from sojourn_server.core.draft import Draft


def _functions():
    modules = [module for name, module in sys.modules.items() if name.startswith(core.__name__)]
    for module in modules:
        for member in vars(module).values():
            if getattr(member, "__module__", None) == module.__name__:
                yield from vars(member).values() if inspect.isclass(member) else [member]


def _takes_a_draft(function):
    return any(
        kind in (Draft, "Draft") and name != "return"
        for name, kind in function.__annotations__.items()
    )


def _entries():
    yield from fold.TRANSITIONS.values()
    for table in (commands.COMMANDS, effects.EFFECTS, waits.WAITS):
        for kind in table.values():
            yield from (getattr(kind, field.name) for field in dataclasses.fields(kind))


def _name(function):
    return f"{function.__module__.removeprefix(core.__name__)[1:]}.{function.__qualname__}"


_FOUND = {
    *(each for each in _functions() if inspect.isfunction(each) and _takes_a_draft(each)),
    *filter(inspect.isfunction, _entries()),
}
DECISIONS = {_name(function): function for function in sorted(_FOUND, key=_name)}
assert len(DECISIONS) == len(_FOUND), "two decisions have one name"
