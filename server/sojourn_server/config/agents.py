"""The [agents.NAME] sections."""

import functools
import hashlib
import re
from typing import Annotated, Any, Literal

import msgspec

from sojourn_server.config.fields import (
    Bindable,
    Count,
    CountOrZero,
    Function,
    Seconds,
    SecondsOrZero,
    Section,
)
from sojourn_server.config.prices import Dollars

DEFAULT_MODEL = "demo:echo"
Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Layers = list[dict[str, Any]]
"""Request options: the provider's, then the agent's. Each table is merged over those before it."""


class ClientTool(Section, frozen=True):
    """A tool that a client runs, and that every session of the agent has."""

    description: str = ""
    parameters: dict[str, Any] | str = ""
    for_user: bool = False
    review: Literal["always", "never"] = "never"
    timeout: Seconds = 600


class Agent(Bindable, frozen=True, dict=True):
    # These keys make up a revision. A session copies them into its spec as a turn starts.
    model: str = ""
    instructions: str = ""
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    top_k: Count | None = None
    max_output_tokens: Count | None = None
    tool_choice: str = ""
    reasoning_effort: str = ""
    tools: tuple[str, ...] = ()
    output_schema: dict[str, Any] | str = ""
    max_steps: Count = 200
    max_tool_calls: Count = 1000
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)] = 20_000_000
    max_active_time: Seconds = 7200
    max_session_tokens: Tokens = 0
    max_session_cost: Dollars = 0

    # Loading puts this file's text into `instructions`.
    instructions_file: str = ""

    # These keys are in no spec, so a change to them reaches pinned sessions too. A turn under way
    # keeps those that shape its requests.
    pin: bool = False
    providers: tuple[str, ...] = ()
    fallback_models: tuple[str, ...] = ()
    patience: SecondsOrZero = 300
    # These defaults are not shared, because msgspec copies them for each instance.
    extra_body: dict[str, Any] = {}  # noqa: RUF012
    extra_body_for: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    cache_ttl: Literal["", "5m", "1h"] = ""
    context_window: Count | None = None
    max_parallel_calls: Count = 64
    max_background_calls: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100
    question_timeout: Seconds = 86_400
    max_repeated_calls: Count = 10
    max_failed_calls: Count = 10
    repairs: CountOrZero = 1
    input_guards: tuple[Function, ...] = ()
    tool_guards: tuple[Function, ...] = ()
    unguarded_tools: tuple[str, ...] = ()
    output_guards: tuple[Function, ...] = ()
    context: tuple[Function, ...] = ()
    record_context: bool = False
    skills: tuple[str, ...] = ()
    memory: str = ""
    client_tools: dict[str, ClientTool] = {}  # noqa: RUF012
    show_tools: tuple[str, ...] = ()
    show_reasoning: bool = False
    description: str = ""
    # This says how the agent runs where it is another's subagent.
    background: bool = False
    subagents: tuple[str, ...] = ()
    workflows: tuple[str, ...] = ()
    handoffs: tuple[str, ...] = ()
    max_children: Count = 100
    max_subagents: Count = 1000
    max_depth: Annotated[int, msgspec.Meta(ge=1, le=6)] = 3

    # The config sets this to the names of the tools that the agent's providers would run for it.
    hosted_tools: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"|session|owner|agent|metadata\..+", self.memory):
            raise ValueError('memory must be "session", "owner", "agent" or "metadata.KEY"')
        for body in (self.extra_body, *self.extra_body_for.values()):
            tools = body.get("tools", [])
            if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
                raise ValueError("the tools of an extra_body must be a list of tables")

    def layers(self, model: str, of_provider: dict[str, Any]) -> Layers:
        """Returns the request fields for a model. Another provider would refuse `extra_body`."""
        provider = provider_of(model)
        own = self.extra_body if provider == provider_of(self.model) else {}
        return [of_provider, own, self.extra_body_for.get(provider, {})]

    @functools.cached_property
    def revision(self) -> str:
        """Names all that a session's spec takes from this section, alike on every server."""
        settings = (
            (self.model, self.instructions, self.output_schema, self.tool_names),
            (self.temperature, self.top_p, self.top_k, self.max_output_tokens),
            (self.tool_choice, self.reasoning_effort),
            (self.max_steps, self.max_tool_calls, self.max_tokens, float(self.max_active_time)),
            (self.max_session_tokens, float(self.max_session_cost)),
        )
        return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()[:12]

    @property
    def delegates(self) -> tuple[str, ...]:
        """Its tools that start a child session."""
        return (*self.subagents, *self.workflows)

    @property
    def tool_names(self) -> tuple[str, ...]:
        """The tools that a session's spec lists, of which a client may keep fewer."""
        own = (*self.tools, *self.delegates, *(("handoff",) if self.handoffs else ()))
        return (*own, *(name for name in self.hosted_tools if name not in own))

    @property
    def has_no_model(self) -> bool:
        """It has only the demo, which never takes the place of a session's real model."""
        return self.model == DEFAULT_MODEL

    @property
    def allowed_providers(self) -> set[str]:
        """The providers whose models a client may choose."""
        return {*self.providers, *map(provider_of, (self.model, *self.fallback_models))}


def provider_of(model: str) -> str:
    return model.partition(":")[0]
