"""What shapes an agent's requests besides its spec, and how a turn keeps that across a reload.

It can hold credentials, so it is in no event. The driver keeps it in memory, and may lose it.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sojourn_server.config import Agent, Config
from sojourn_server.config.carried import Carried
from sojourn_server.core.state import State
from sojourn_server.core.tool_rule import ToolRule

_EMPTY_BYTES = 4096


@dataclass(frozen=True, slots=True)
class Extras:
    """What an agent's settings bring along: tools such as memory's, and its skills."""

    tools: Sequence[ToolRule] = ()
    skill_catalogue: str = ""
    skills: Mapping[str, str] = field(default_factory=dict)
    skill_lines: Mapping[str, str] = field(default_factory=dict)
    """By skill, the lines that follow the catalogue's first."""

    def within(self, present: "Extras") -> "Extras":
        """Itself, without what has been taken away."""
        names = {rule.definition.name for rule in self.tools}
        lines = {
            name: line for name, line in self.skill_lines.items() if name in present.skill_lines
        }
        opening = self.skill_catalogue.partition("\n")[0]
        return Extras(
            [rule for rule in present.tools if rule.definition.name in names],
            "\n".join([opening, *lines.values()]) if lines else "",
            {name: body for name, body in self.skills.items() if name in present.skills},
            lines,
        )


@dataclass(frozen=True, eq=False)
class Shape:
    """One agent's part of one config. It refers to no connection, and all its turns share it."""

    settings: Agent
    extras: Extras
    subagents: Mapping[str, str]
    """Each one's description, by name."""
    handoffs: Mapping[str, str]

    @functools.cached_property
    def size(self) -> int:
        """About how many bytes it keeps in memory."""
        texts = self.extras.skills, self.extras.skill_lines, self.subagents, self.handoffs
        chars = sum(len(text) for each in texts for text in each.values())
        return _EMPTY_BYTES + chars + len(self.extras.skill_catalogue) + len(repr(self.settings))

    @functools.cached_property
    def _for_former_model(self) -> "Shape":
        return replace(self, settings=Carried.for_former_model(self.settings))

    def for_spec(self, state: State) -> "Shape":
        """A model that the config chose in another revision may refuse this one's options."""
        spec, turn = state.agent, state.active
        if spec.profile.model == self.settings.model or (turn and turn.options.profile.model):
            return self
        # Release 0.1.0 wrote no revision, and did not record whether a client chose the model.
        is_former = spec.revision and "model" not in spec.overridden
        return self._for_former_model if is_former else self

    def within(self, present: "Shape", *, stand_in: bool) -> "Shape":
        """Itself, without what has been taken away. A model that stands in has its own settings."""
        now = present.settings
        context = tuple(each for each in self.settings.context if each in now.context)
        return Shape(
            Carried.of(now if stand_in else self.settings, now, context),
            self.extras.within(present.extras),
            # The spec's names already keep out a subagent, or a first handoff, that is new.
            {name: self.subagents.get(name, text) for name, text in present.subagents.items()},
            {name: text for name, text in self.handoffs.items() if name in present.handoffs}
            if self.handoffs
            else present.handoffs,
        )


class TurnKey(NamedTuple):
    number: int
    agent: str
    revision: str
    model: str


class Outset(NamedTuple):
    """The shape that a turn began with."""

    turn: TurnKey
    shape: Shape


def turn_of(state: State) -> TurnKey:
    """A handoff, a client's choice of model or a late revision makes a turn begin anew."""
    number, spec = state.active.number if state.active else 0, state.agent
    return TurnKey(number, spec.name, spec.revision.partition("+")[0], state.chosen_model)


class Shapes:
    """One config's shapes, each made once and when it is first needed."""

    def __init__(self, config: Config, extras: Mapping[str, Extras]) -> None:
        self._agents, self._extras = config.agents, extras
        self._present: dict[str, Shape] = {}
        self._carried = weakref.WeakKeyDictionary[Shape, dict[bool, Shape]]()

    def present(self, name: str) -> Shape:
        if (shape := self._present.get(name)) is None:
            agent, extras = self._agents[name], self._extras.get(name) or Extras()
            subagents, handoffs = map(self._described, (agent.subagents, agent.handoffs))
            shape = self._present[name] = Shape(agent, extras, subagents, handoffs)
        return shape

    def _described(self, names: Sequence[str]) -> dict[str, str]:
        return {name: self._agents[name].description for name in names}

    def is_present(self, outset: Outset) -> bool:
        return self._present.get(outset.turn.agent) is outset.shape

    def carried(self, name: str, began: Shape, *, stand_in: bool) -> Shape:
        made = self._carried.setdefault(began, {})
        if stand_in not in made:
            made[stand_in] = began.within(self.present(name), stand_in=stand_in)
        return made[stand_in]
