"""The [workflows.NAME] sections."""

import graphlib
import hashlib
import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from sojourn_server.config import faults
from sojourn_server.config.agents import Tokens
from sojourn_server.config.commands import WHOLE_INPUT, check_command, fields_in
from sojourn_server.config.fields import Bindable, Count, Function, Section
from sojourn_server.config.tools import ToolSection, check_review

MAX_STEPS = 2000
ITEM = "item"
"""The input that holds one item of a step's `for_each`."""
FAILED_ITEMS = "failed_items"
STATUS_KEYS = ("completed", "skipped", "failed", "error", FAILED_ITEMS)
_NAME = re.compile(r"[\w-]{1,64}")
_SOURCE = re.compile(r"(?:input|(steps|status|evidence)\.([\w-]+))((?:\.[^.?]+)*)(\?)?")
_RULE_KEYS = ("review", "review_timeout", "on_crash", "timeout", "alone", "secrets")
# Each key that chooses a kind of step, with the keys that may go with it.
_KINDS = {
    "participant": ("task",),
    "python": _RULE_KEYS,
    "command": (*_RULE_KEYS, "cwd", "env", "env_from"),
    "tool": (),
}

# This maps a provider's name to the settings from which that provider makes its pin.
Settings = dict[str, dict[str, Any]]


class Source(NamedTuple):
    kind: str  # The kind is "input", "steps", "status" or "evidence".
    name: str
    path: list[str]
    optional: bool


def source_of(text: str) -> Source:
    if not (match := _SOURCE.fullmatch(text)):
        forms = '"input", "steps.NAME", "status.NAME" or "evidence.NAME"'
        raise ValueError(f"{text!r} is not {forms}, with any .KEY")
    return Source(match[1] or "input", match[2] or "", match[3].split(".")[1:], bool(match[4]))


class Participant(Section, frozen=True):
    agent: str = ""
    settings: Settings = msgspec.field(default_factory=dict)


class Step(ToolSection, frozen=True):
    participant: str = ""
    task: str = ""
    python: Function = None
    command: tuple[str, ...] = ()
    cwd: str = ""
    env: dict[str, str] = msgspec.field(default_factory=dict)
    env_from: dict[str, str] = msgspec.field(default_factory=dict)
    # This is the name of a [tools.NAME] section, or SECTION.NAME for a worker's or an MCP tool.
    tool: str = ""

    inputs: dict[str, str] = msgspec.field(default_factory=dict)
    after: tuple[str, ...] = ()
    when: str | None = None
    for_each: str | None = None
    max_parallel: Count | None = None
    output_schema: dict[str, Any] | str = ""
    checks: tuple[str, ...] = ()
    attempts: Annotated[int, msgspec.Meta(ge=1, le=100)] | None = None
    allow_failure: bool = False

    def __post_init__(self) -> None:
        chosen = [kind for kind in _KINDS if getattr(self, kind) not in (None, "", ())]
        if len(chosen) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        for key, default in _DEFAULTS.items():
            owners = [kind for kind, keys in _KINDS.items() if key in keys]
            if owners and chosen[0] not in owners and (getattr(self, key) or None) != default:
                hint = ", and a tool has it in its own section" if self.tool else ""
                raise ValueError(f"{key} goes with {' or '.join(owners)}{hint}")
        if self.participant and not self.task:
            raise ValueError("missing key `task`")
        if self.background:
            raise ValueError("background is for an agent's tools: later steps need the result")
        check_review(self.review, ("always", "never"))
        check_command(self.command, self.cwd, self.env)
        if self.max_parallel and self.for_each is None:
            raise ValueError("max_parallel goes with for_each")
        if self.for_each is not None and ITEM in self.inputs:
            raise ValueError(f"for_each gives the input {ITEM!r}, so no other may have that name")
        self._check_implied_inputs()

    def _check_implied_inputs(self) -> None:
        """A reviewer's edit of an argument must reach every placeholder that has its name."""
        meanings = {name: text.rstrip("?") for name, text in self.inputs.items()}
        meanings |= {} if self.for_each is None else {ITEM: f"an item of {self.for_each}"}
        for name, path in self._input_fields():
            if meanings.setdefault(name, source := ".".join(["input", *path])) != source:
                raise ValueError(
                    f"{{{source}}} would be its call's argument {name!r}, which is already "
                    f"{meanings[name]}: give it another name in inputs"
                )

    def _input_fields(self) -> Iterator[tuple[str, list[str]]]:
        for match in (m for text in (*self.command, self.cwd) for m in fields_in(text)):
            source, *path = match[1].split(".")
            if source == "input":
                yield path[0] if path else WHOLE_INPUT, path[:1]

    @property
    def implied_inputs(self) -> dict[str, list[str]]:
        """By name, the paths of those parts of the workflow's input that its command has."""
        return dict(self._input_fields())

    @property
    def callee(self) -> str:
        """A digest of what it calls. An approval holds for that alone."""
        function = self.python
        if not isinstance(function, str | None):
            named = function if hasattr(function, "__qualname__") else type(function)
            function = f"{named.__module__}:{named.__qualname__}"
        env = sorted(self.env.items()), sorted(self.env_from.items())
        called = msgspec.json.encode([function, self.tool, self.command, self.cwd, env])
        return hashlib.sha256(called).hexdigest()[:32]

    @property
    def input_names(self) -> list[str]:
        return [*self.inputs] if self.for_each is None else [ITEM, *self.inputs]

    def sources(self) -> Iterator[tuple[str, str]]:
        """Yields each key that names a value, and what it says."""
        yield from ((f"inputs.{name}", text) for name, text in self.inputs.items())
        for key in ("when", "for_each"):
            if (text := getattr(self, key)) is not None:
                yield key, text

    @property
    def sound_sources(self) -> list[Source]:
        """The checks of a config go on after they have reported one that cannot be read."""
        return [source_of(text) for _, text in self.sources() if _SOURCE.fullmatch(text)]

    @property
    def needs(self) -> list[str]:
        named = (source.name for source in self.sound_sources if source.kind in ("steps", "status"))
        return list(dict.fromkeys([*self.after, *named]))


_DEFAULTS = {
    each.name: None if each.default is msgspec.NODEFAULT else each.default or None
    for each in msgspec.structs.fields(Step)
}


def tool_of_step(workflow: str, step: str) -> str:
    """Names the tool that a function or command step is. No model's tool can have such a name."""
    return f"{workflow}.{step}"


class Workflow(Bindable, frozen=True):
    steps: Annotated[dict[str, Step], msgspec.Meta(min_length=1, max_length=MAX_STEPS)]
    output: str = ""
    input_schema: dict[str, Any] | str = ""
    # These two keys are for where it is an agent's tool.
    description: str = ""
    background: bool = False
    max_parallel: Count = 100
    max_tokens: Tokens = 500_000_000
    # A participant with no entry here is the agent of that name.
    participants: dict[str, Participant] = msgspec.field(default_factory=dict)
    settings: Settings = msgspec.field(default_factory=dict)

    def participant(self, name: str) -> Participant:
        """A step that is a call has no participant, and its checks get the workflow's settings."""
        given = self.participants.get(name) or Participant(name, {} if name else self.settings)
        return given if given.agent else Participant(name, given.settings)

    @property
    def agents(self) -> dict[str, str]:
        """By participant, the agents that its steps use."""
        named = (step.participant for step in self.steps.values() if step.participant)
        return {name: self.participant(name).agent for name in named}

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
        tools: Collection[str],
        tool_servers: Collection[str],
    ) -> None:
        def need(where: str, name: str, known: Collection[str], what: str) -> None:
            if name not in known:
                faults.report(f"{place}.{where}: there is no {what} {name!r}")

        for name in self.participants:
            participant = self.participant(name)
            need(f"participants.{name}.agent", participant.agent, agents, "agent")
            for provider in participant.settings:
                need(f"participants.{name}.settings", provider, {*checks, *evidence}, "provider")
        of_calls = {c for step in self.steps.values() if not step.participant for c in step.checks}
        for provider in self.settings.keys() - of_calls:
            need("settings", provider, evidence, "evidence provider")
        for name, step in self.steps.items():
            if not _NAME.fullmatch(name):
                faults.report(f"{place}.steps: {name!r} must be up to 64 letters, digits, _ or -")
            if step.participant:
                agent = self.participant(step.participant).agent
                need(f"steps.{name}.participant", agent, agents, "participant or agent")
            elif step.tool and step.tool not in tools:
                section, _, own_name = step.tool.partition(".")
                if not (section in tool_servers and own_name):
                    faults.report(
                        f"{place}.steps.{name}.tool: {step.tool!r} is neither a [tools.NAME] "
                        "section, nor SECTION.TOOL for one of [workers.SECTION] or [mcp.SECTION]"
                    )
            for other in step.after:
                need(f"steps.{name}.after", other, self.steps, "step")
            for check in step.checks:
                need(f"steps.{name}.checks", check, checks, "check provider")
            for key, text in step.sources():
                where = f"steps.{name}.{key}"
                try:
                    source = _checked_source(key, text)
                except ValueError as error:
                    faults.report(f"{place}.{where}: {error}")
                    continue
                if source.kind == "evidence":
                    need(where, source.name, evidence, "evidence provider")
                elif source.name:
                    need(where, source.name, self.steps, "step")
        if self.output:
            need("output", self.output, self.steps, "step")
        try:
            self.order()
        except graphlib.CycleError as error:
            raise ValueError(f"{place}.steps: a cycle: {' -> '.join(error.args[1])}") from None


def _checked_source(key: str, text: str) -> Source:
    steers = key in ("when", "for_each")
    if steers and re.search(r"[\s=<>!(){}]", text):
        raise ValueError(
            f'{text!r} must name a value, as in "input.extra" or "steps.plan". '
            "There are no expressions: a function step can work one out"
        )
    source = source_of(text)
    if steers and source.kind == "evidence":
        raise ValueError("it cannot name evidence: give that to a function step, and name the step")
    if source.kind == "status":
        keys = STATUS_KEYS[:3] if key == "when" else STATUS_KEYS
        if key == "for_each":
            raise ValueError(
                "it cannot name a status: give that to a function step, and name the step"
            )
        if (source.path or steers) and ".".join(source.path) not in keys:
            raise ValueError(f"status.{source.name} must be followed by one of {', '.join(keys)}")
    return source
