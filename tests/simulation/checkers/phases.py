"""Each life cycle keeps to the table of transitions in the header of its `state.py`."""

import enum
import importlib
import re
from pathlib import Path

from sojourn_server import core
from sojourn_server.core import fold
from sojourn_server.core.state import State

_ROW = re.compile(r"^\| ([A-Z_]+) +\| ([a-z_, ]+?) +\| ([A-Z_]+) +\|$", re.MULTILINE)


def _listed():
    for path in Path(core.__file__).parent.glob("*/state.py"):
        module = importlib.import_module(f"{core.__name__}.{path.parent.name}.state")
        cycles = [each for each in vars(module).values() if isinstance(each, enum.EnumType)]
        for before, kinds, after in _ROW.findall(module.__doc__):
            (cycle,) = (each for each in cycles if before in each.__members__)
            yield from (_change(cycle[before], kind, cycle[after]) for kind in kinds.split(", "))


def _change(before, kind, after):
    return f"{before} --{kind}--> {after.name}"


LISTED = frozenset(_listed())


def _phases(state):
    phases = {("turn", turn.number): turn.phase for turn in state.open_turns}
    groups = {
        "call": {call.call.id: call for call in state.open_calls},
        "loop": state.loops,
        "child": state.children,
        "step": state.workflow and state.workflow.steps,
        "link": state.link and {"": state.link},
    }
    for name, group in groups.items():
        if group:
            phases.update({(name, key): each.phase for key, each in group.items()})
    return phases


class Phases:
    def __init__(self, session):
        self._world = session.world
        self._replica, self._phases = State(), {}

    def event(self, event):
        fold.apply(self._replica, event)
        earlier, self._phases = self._phases, _phases(self._replica)
        for key, phase in self._phases.items():
            if earlier.get(key, phase) is not phase:
                change = _change(earlier[key], event.WhichOneof("kind"), phase)
                assert change in LISTED, f"no table lists {change}"
                self._world.phase_changes.add(change)
