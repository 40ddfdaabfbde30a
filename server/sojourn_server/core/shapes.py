"""What shapes an agent's requests besides its spec, and how a turn keeps that when it changes.

A turn's outset is the shape that it began with. It is stored as blobs, which the turn's first event
names if they differ from the last turn's. The driver reads them only after the config has changed.
"""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config, carried, provider_of
from sojourn_server.config.agents import Layers
from sojourn_server.config.carried import Carried
from sojourn_server.config.credentials import tagged
from sojourn_server.config.providers import Provider
from sojourn_server.core import sent
from sojourn_server.core.state import State
from sojourn_server.core.tool_rule import ToolRule

_REMEMBERED_CHOICES = 16


@dataclass(frozen=True, slots=True)
class Extras:
    """What an agent's settings bring along: tools such as memory's, and its skills."""

    tools: Sequence[ToolRule] = ()
    skill_catalogue: str = ""
    skills: Mapping[str, str] = field(default_factory=dict)
    skill_lines: Mapping[str, str] = field(default_factory=dict)
    """By skill, the lines that follow the catalogue's first."""


@dataclass(frozen=True, eq=False)
class Shape:
    """One agent's part of one config. It refers to no connection, and all its turns share it."""

    settings: Agent
    extras: Extras
    subagents: Mapping[str, str]
    """Each one's description, by name. The agent's workflows are among them."""
    handoffs: Mapping[str, str]
    providers: Mapping[str, Provider]
    """The present sections of those that it may use."""
    mcp_instructions: Mapping[str, str]
    """By server. One that has not listed its tools yet has no entry."""

    @functools.cached_property
    def for_former_model(self) -> "Shape":
        named = self.settings.model, *self.settings.fallback_models
        return replace(self, settings=Carried.of(self.settings, only_for=named))


def has_former_model(state: State, model: str) -> bool:
    """A model that the config chose in another revision may refuse the options of this one."""
    spec, turn = state.agent, state.active
    if spec.profile.model == model or (turn and turn.options.profile.model):
        return False
    # Release 0.1.0 wrote no revision, and did not record whether a client chose the model.
    return bool(spec.revision) and "model" not in spec.overridden


class Outset(msgspec.Struct, frozen=True, eq=False, omit_defaults=True, weakref=True):
    """The shape that a turn began with, as it is stored. It holds no code and no credential."""

    model: str = ""
    """The one that the options were written for, if there are any."""
    options: dict[str, tuple[str, Layers]] = {}
    """For each provider that has any: the dialect that they were written for, and them."""
    fallback_models: tuple[str, ...] = ()
    cache_ttl: str = ""
    context_window: int | None = None
    context: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    skill_lines: dict[str, str] = {}
    skills: dict[str, str] = {}
    """The bodies of those that the turn selected."""
    subagents: dict[str, str] = {}
    handoffs: dict[str, str] = {}
    mcp_instructions: dict[str, str] = {}

    @staticmethod
    def of(shape: Shape) -> "Outset":
        agent, extras = shape.settings, shape.extras
        options = {
            name: (_dialect(provider), tagged(layers))
            for name, provider in shape.providers.items()
            if any(layers := agent.layers(f"{name}:", provider.extra_body))
        }
        return Outset(
            agent.model if options else "",
            options,
            tuple(agent.fallback_models),
            agent.cache_ttl,
            agent.context_window,
            tuple(map(_name_of, agent.context)),
            tuple(rule.definition.name for rule in extras.tools),
            dict(extras.skill_lines),
            subagents=dict(shape.subagents),
            handoffs=dict(shape.handoffs),
            mcp_instructions=dict(shape.mcp_instructions),
        )

    @staticmethod
    def read(data: bytes) -> "Outset | None":
        """An import can hold anything here."""
        try:
            common, _, skills = data.partition(b"\n")
            outset = msgspec.json.decode(common or b"{}", type=Outset)
            bodies = msgspec.json.decode(skills or b"{}", type=dict[str, str])
        except (ValueError, RecursionError):
            return None
        return msgspec.structs.replace(outset, skills=bodies)

    def within(self, present: Shape, *, stand_in: bool, is_former: bool) -> Shape:
        """The shape, less what the config took away. A model that stands in has today's options."""
        now, handoffs = present.settings, present.handoffs
        kept: dict[str, Any] = {"context": self._context(now)}
        if not stand_in:
            allowed = now.allowed_providers
            kept |= {
                "earlier": self._options(present),
                "earlier_only_for": (self.model, *self.fallback_models) if is_former else None,
                "fallback_models": tuple(
                    model for model in self.fallback_models if provider_of(model) in allowed
                ),
                "cache_ttl": self.cache_ttl,
                "context_window": self.context_window,
            }
        return Shape(
            Carried.of(now, **kept),
            self._extras(present.extras),
            # The spec's names already keep out a subagent, or a first handoff, that is new.
            {name: self.subagents.get(name, text) for name, text in present.subagents.items()},
            {name: text for name, text in (self.handoffs or handoffs).items() if name in handoffs},
            present.providers,
            self.mcp_instructions,
        )

    def _options(self, present: Shape) -> dict[str, Layers]:
        """A provider that has changed its dialect would refuse its earlier options."""
        options = {}
        for name, provider in present.providers.items():
            dialect, earlier = self.options.get(name) or (_dialect(provider), [])
            now = Agent.layers(present.settings, f"{name}:", provider.extra_body)
            if dialect == _dialect(provider) and (kept := carried.kept(earlier, now)) is not None:
                options[name] = kept
        return options

    def _context(self, present: Agent) -> tuple[Any, ...]:
        left, kept = list(present.context), []
        for name in self.context:
            if found := [each for each in left if _name_of(each) == name]:
                kept.append(left.pop(left.index(found[0])))
        return tuple(kept)

    def _extras(self, present: Extras) -> Extras:
        lines = {n: line for n, line in self.skill_lines.items() if n in present.skill_lines}
        opening = present.skill_catalogue.partition("\n")[0]
        return Extras(
            [rule for rule in present.tools if rule.definition.name in self.tools],
            "\n".join([opening, *lines.values()]) if lines else "",
            {name: self.skills.get(name, body) for name, body in present.skills.items()},
            lines,
        )


def _dialect(provider: Provider) -> str:
    return f"{provider.api} {provider.vendor}"


def _name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


class Written(NamedTuple):
    """An outset as an event names it, and the blobs to store with that."""

    named: pb.Outset
    blobs: Mapping[str, bytes]


NO_OUTSET = Written(pb.Outset(), {})


class Shapes:
    """One config's shapes, each made once and when it is first needed."""

    def __init__(
        self, config: Config, extras: Mapping[str, Extras], mcp_instructions: Mapping[str, str]
    ) -> None:
        self._providers, self._mcp_instructions = config.providers, mcp_instructions
        self._agents, self._extras = config.agents, extras
        self._workflows = config.workflows
        self._present: dict[str, Shape] = {}
        self._written: dict[str, dict[tuple[str, ...], Written]] = {}
        self._carried = weakref.WeakKeyDictionary[Outset, dict[tuple[Shape, bool, bool], Shape]]()

    def present(self, name: str) -> Shape:
        if (shape := self._present.get(name)) is None:
            agent, extras = self._agents[name], self._extras.get(name) or Extras()
            subagents, handoffs = map(self._described, (agent.subagents, agent.handoffs))
            subagents |= {each: self._workflows[each].description for each in agent.workflows}
            providers = {n: p for n, p in self._providers.items() if n in agent.allowed_providers}
            texts = {n: text for n, text in self._mcp_instructions.items() if n in agent.tools}
            shape = Shape(agent, extras, subagents, handoffs, providers, texts)
            self._present[name] = shape
        return shape

    def _described(self, names: Sequence[str]) -> dict[str, str]:
        return {name: self._agents[name].description for name in names}

    def written(self, state: State) -> Written:
        """The outset that the active turn would have if it began now."""
        if (name := state.agent.name) not in self._agents:
            return NO_OUTSET
        made, skills = self._written.setdefault(name, {}), tuple(state.turn.options.skills)
        if skills not in made:
            if len(made) >= _REMEMBERED_CHOICES:
                made.clear()
            made[skills] = self._write(name, skills)
        return made[skills]

    def _write(self, name: str, skills: Sequence[str]) -> Written:
        shape, blobs = self.present(name), dict[str, bytes]()
        texts = [msgspec.json.encode(Outset.of(shape)).removeprefix(b"{}")]
        # The skills get blobs of their own, so that turns with other skills share the rest.
        if bodies := {each: body for each, body in shape.extras.skills.items() if each in skills}:
            texts.append(b"\n" + msgspec.json.encode(bodies))
        pieces = [piece for text in texts for piece in sent.in_pieces(text, blobs)]
        if len(pieces) > sent.MAX_PIECES:
            return NO_OUTSET
        return Written(pb.Outset(agent=name, settings=pieces), blobs)

    def carried(self, present: Shape, began: Outset, *, stand_in: bool, is_former: bool) -> Shape:
        made, key = self._carried.setdefault(began, {}), (present, stand_in, is_former)
        if key not in made:
            made[key] = began.within(present, stand_in=stand_in, is_former=is_former)
        return made[key]
