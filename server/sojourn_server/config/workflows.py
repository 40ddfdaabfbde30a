"""The [workflows.NAME] sections."""

import graphlib
import re
from collections.abc import Collection
from typing import Annotated, Any, NamedTuple

import msgspec

from sojourn_server.config import faults
from sojourn_server.config.agents import Tokens
from sojourn_server.config.fields import Bindable, Count, Section

MAX_STEPS = 2000
_NAME = re.compile(r"[\w-]{1,64}")
_SOURCE = re.compile(r"(?:input|(steps|evidence)\.([\w-]+))((?:\.[^.?]+)*)(\?)?")

# This maps a provider's name to the settings from which that provider makes its pin.
Settings = dict[str, dict[str, Any]]


class Source(NamedTuple):
    kind: str  # The kind is "input", "steps" or "evidence".
    name: str
    path: list[str]
    optional: bool


def source_of(text: str) -> Source:
    if not (match := _SOURCE.fullmatch(text)):
        raise ValueError(f'{text!r} is not "input", "steps.NAME" or "evidence.NAME", with any .KEY')
    return Source(match[1] or "input", match[2] or "", match[3].split(".")[1:], bool(match[4]))


class Participant(Section, frozen=True):
    agent: str
    settings: Settings = msgspec.field(default_factory=dict)


class Step(Section, frozen=True):
    participant: str
    task: Annotated[str, msgspec.Meta(min_length=1)]
    inputs: dict[str, str] = msgspec.field(default_factory=dict)
    after: tuple[str, ...] = ()
    output_schema: dict[str, Any] | str = ""
    checks: tuple[str, ...] = ()
    attempts: Annotated[int, msgspec.Meta(ge=1, le=100)] = 3

    @property
    def needs(self) -> list[str]:
        sources = map(source_of, self.inputs.values())
        return list(dict.fromkeys([*self.after, *(s.name for s in sources if s.kind == "steps")]))


class Workflow(Bindable, frozen=True):
    steps: Annotated[dict[str, Step], msgspec.Meta(min_length=1, max_length=MAX_STEPS)]
    output: str = ""
    input_schema: dict[str, Any] | str = ""
    max_parallel: Count = 100
    max_tokens: Tokens = 500_000_000
    # A participant with no entry here is the agent of that name.
    participants: dict[str, Participant] = msgspec.field(default_factory=dict)
    settings: Settings = msgspec.field(default_factory=dict)

    def participant(self, name: str) -> Participant:
        return self.participants.get(name) or Participant(name)

    def order(self) -> list[str]:
        """Returns the names of the steps, each after those that it needs."""
        graph = {name: step.needs for name, step in self.steps.items()}
        return list(graphlib.TopologicalSorter(graph).static_order())

    def check_names(
        self,
        place: str,
        agents: Collection[str],
        checks: Collection[str],
        evidence: Collection[str],
    ) -> None:
        def need(where: str, name: str, known: Collection[str], what: str) -> None:
            if name not in known:
                faults.report(f"{place}.{where}: there is no {what} {name!r}")

        for name, participant in self.participants.items():
            need(f"participants.{name}.agent", participant.agent, agents, "agent")
            for provider in participant.settings:
                need(f"participants.{name}.settings", provider, {*checks, *evidence}, "provider")
        for provider in self.settings:
            need("settings", provider, evidence, "evidence provider")
        for name, step in self.steps.items():
            if not _NAME.fullmatch(name):
                raise ValueError(
                    f"{place}.steps: {name!r} must be up to 64 letters, digits, _ or -"
                )
            agent = self.participant(step.participant).agent
            need(f"steps.{name}.participant", agent, agents, "participant or agent")
            for other in step.after:
                need(f"steps.{name}.after", other, self.steps, "step")
            for check in step.checks:
                need(f"steps.{name}.checks", check, checks, "check provider")
            for key, text in step.inputs.items():
                where = f"steps.{name}.inputs.{key}"
                try:
                    source = source_of(text)
                except ValueError as error:
                    raise ValueError(f"{place}.{where}: {error}") from None
                if source.kind == "steps":
                    need(where, source.name, self.steps, "step")
                elif source.kind == "evidence":
                    need(where, source.name, evidence, "evidence provider")
        if self.output:
            need("output", self.output, self.steps, "step")
        try:
            self.order()
        except graphlib.CycleError as error:
            raise ValueError(f"{place}.steps: a cycle: {' -> '.join(error.args[1])}") from None
