"""The live config as the core sees it, and what it means for one session."""

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config, provider_of
from sojourn_server.config.fields import ASK_USER_NAME
from sojourn_server.config.tenancy import for_tenant
from sojourn_server.config.workflows import Step, tool_of_step
from sojourn_server.core import overrides, restrictions, shapes
from sojourn_server.core.context.standing import Instructions, ToolList
from sojourn_server.core.delegation import workflow_tools
from sojourn_server.core.offers import Offers, can_stop_loop
from sojourn_server.core.own_tools import (
    ASK_USER,
    READ_RESULT,
    STOP_LOOP,
    handoff_rule,
    subagent_rule,
)
from sojourn_server.core.shapes import Extras, Outset, Shape, Shapes, Written
from sojourn_server.core.state import State
from sojourn_server.core.tool_rule import ToolRule as ToolRule
from sojourn_server.core.tool_rule import client_rule

ASSUMED_WINDOW = 128_000
"""The window of a model for which nobody has stated one. A smaller one shows by overflowing."""
_NO_EXTRAS = Extras()
# A workflow bounds its calls itself.
_NO_AGENT = Agent(max_parallel_calls=2**31 - 1)


@dataclass(frozen=True)
class Policy:
    config: Config
    tools: Mapping[str, ToolRule] = field(default_factory=dict)
    extras: Mapping[str, Extras] = field(default_factory=dict)
    unlisted: Mapping[str, str] = field(default_factory=dict)
    """The MCP servers that have not listed their tools since the start, each with the cause."""
    unoffered: Collection[str] = ()
    """The sections of workers of which none has ever offered its tools."""
    windows: Mapping[str, int] = field(default_factory=dict)
    """The windows found where the config states none, by model or else by provider."""
    instructions: Mapping[str, str] = field(default_factory=dict)
    """What each MCP server tells a model about its tools."""
    loaded_ms: int = 0
    """When this node loaded the config, by which an older one is told from a newer."""
    step_tools: Mapping[str, ToolRule] = field(default_factory=dict)
    """The workflows' functions and commands, which no agent can have."""
    outset: tuple[pb.Outset, Outset] | None = None
    """Set only in a round's own copy, for a turn that began under another config."""
    offers: Offers = field(default_factory=Offers, compare=False, repr=False)

    @functools.cached_property
    def _by_tenant(self) -> dict[str, "Policy"]:
        """Every tenant that no section names has the view under the empty name."""
        named = self.config.bound_tenants
        tenants = (*named, "") if named else ()
        return {name: replace(self, config=for_tenant(self.config, name)) for name in tenants}

    def for_tenant(self, tenant: str) -> "Policy":
        """The policy in which other tenants' agents, providers and workflows do not exist."""
        views = self._by_tenant
        return views.get(tenant) or views.get("") or self

    @functools.cached_property
    def budgeted_agents(self) -> frozenset[str]:
        """The agents that the config gives a budget, and those that can hand off to one."""
        agents = self.config.agents
        found = {n for n, a in agents.items() if any(getattr(a, b) for b in restrictions.BUDGETS)}
        while more := {n for n, a in agents.items() if not found.isdisjoint(a.handoffs)} - found:
            found |= more
        return frozenset(found)

    @functools.cached_property
    def keys_need_context(self) -> bool:
        return any(provider.api_key for provider in self.config.providers.values())

    def extras_of(self, agent_name: str) -> Extras:
        return self.extras.get(agent_name, _NO_EXTRAS)

    @functools.cached_property
    def _shapes(self) -> Shapes:
        listed = (name for name in self.config.mcp if name not in self.unlisted)
        texts = {name: self.instructions.get(name, "") for name in listed}
        return Shapes(self.config, self.extras, texts)

    def present_outset(self, state: State) -> Written:
        return self._shapes.written(state)

    def after(self, named: pb.Outset | None, outset: Outset | None) -> "Policy":
        """The policy for a session whose turn began with this outset."""
        if named is None or outset is None:
            return self
        # A copy shares what has been cached.
        object.__setattr__(view := copy.copy(self), "outset", (named, outset))
        return view

    def shape(self, state: State) -> Shape:
        """What shapes the session's next request. Only `agent` says what it has access to."""
        shape = self._shapes.present(state.agent.name)
        if shapes.has_former_model(state, shape.settings.model):
            shape = shape.for_former_model
        if self.outset and state.active and self.outset[0] == state.outset:
            began, stand_in = self.outset[1], not self._grants(state, state.chosen_model)
            is_former = shapes.has_former_model(state, began.model)
            return self._shapes.carried(shape, began, stand_in=stand_in, is_former=is_former)
        return shape

    def instructions_for(
        self, state: State, tools: ToolList, skills: Sequence[str]
    ) -> Instructions:
        """Goes from the most stable part to the least, so that a provider's cache holds longest."""
        shape = self.shape(state)
        more = [shape.extras.skill_catalogue]
        if self.config.mcp:
            sources, texts = tools.sources, self.instructions
            named = (name for name in self.config.mcp if name in sources)
            more += [shape.mcp_instructions.get(name, texts.get(name, "")) for name in named]
        more += [shape.extras.skills.get(name, "") for name in dict.fromkeys(skills)]
        return self.offers.instructions(state.agent, more)

    def unlisted_for(self, state: State) -> list[str]:
        return self._wanted(state, self.unlisted)

    def unoffered_for(self, state: State) -> list[str]:
        return self._wanted(state, self.unoffered)

    def _wanted(self, state: State, sections: Collection[str]) -> list[str]:
        if not sections:
            return []
        pinned, live = state.agent.tools.names, self.agent(state).tools
        return [name for name in sections if name in live and name in pinned]

    def guarding_agents(self, state: State) -> list[str]:
        """The agents whose input guards judge a user's words here: this one, and those above it."""
        above = state.born_under.agents if state.born_under else ()
        named = dict.fromkeys((*above, state.agent.name))
        return [name for name in named if (a := self.config.agents.get(name)) and a.input_guards]

    def asks_user(self, state: State) -> bool:
        agent = self.config.agents.get(state.agent.name)
        listed = agent and ASK_USER_NAME in agent.tools and ASK_USER_NAME in state.agent.tools.names
        return bool(listed) and self.tools.get(ASK_USER_NAME) is ASK_USER

    def agent(self, state: State) -> Agent:
        return self.config.agents[state.agent.name] if state.agent.name else _NO_AGENT

    def step_section(self, state: State, name: str) -> Step | None:
        """What the config says now of a step, or of an item's step."""
        workflow = self.config.workflows.get(state.flow.definition.name)
        return workflow.steps.get(name.partition(".")[0]) if workflow else None

    def step_rule(self, state: State, name: str) -> ToolRule | None:
        """Only the config says what a step calls, so that no journal can choose it."""
        if (section := self.step_section(state, name)) and section.tool:
            return self.named_tool(section.tool)
        own_name = tool_of_step(state.flow.definition.name, name.partition(".")[0])
        return self.step_tools.get(own_name) if section else None

    def has_other_callee(self, state: State, name: str) -> bool:
        """Whether a step calls something else by now than its last call was made for."""
        section = self.step_section(state, name)
        return section is not None and section.callee != state.flow.steps[name].callee

    def call_rule(self, state: State, name: str) -> ToolRule | None:
        """The rule of a step's last call, which a change of its callee leaves with no tool."""
        return None if self.has_other_callee(state, name) else self.step_rule(state, name)

    def named_tool(self, tool: str) -> ToolRule | None:
        """Finds a step's `tool`. An MCP server's may be named with its prefix or without."""
        source, _, name = tool.partition(".")
        prefix = server.prefix if (server := self.config.mcp.get(source)) else ""
        names = (f"{source}_" if prefix is None else prefix) + name, name or source
        rules = filter(None, map(self.tools.get, names))
        return next((rule for rule in rules if rule.source == source), None)

    def follows(self, spec: pb.AgentSpec) -> bool:
        """Whether a session with this spec takes up its agent's revisions."""
        agent = self.config.agents.get(spec.name)
        return agent is not None and not agent.pin and not overrides.is_pinned(spec)

    def shows_tool(self, state: State, name: str) -> bool:
        """Whether end users see a tool's arguments, progress and results."""
        agent = self.config.agents.get(state.agent.name)
        if not (agent and (shown := agent.show_tools)):
            return False
        return name in shown or (name in self.tools and self.tools[name].source in shown)

    def unknown_shown_tools(self, agent_name: str) -> list[str]:
        """The names in its `show_tools` that are known to be none of its tools."""
        agent = self.config.agents[agent_name]
        if not {*agent.tools}.isdisjoint((*self.unlisted, *self.config.workers)):
            return []
        rules = [rule for rule in self.tools.values() if rule.source in agent.tools]
        rules += (*self.extras_of(agent_name).tools, READ_RESULT, STOP_LOOP)
        known = {*agent.tool_names, *(rule.definition.name for rule in rules)}
        return [name for name in agent.show_tools if name not in known]

    def shows_reasoning(self, state: State) -> bool:
        return bool((agent := self.config.agents.get(state.agent.name)) and agent.show_reasoning)

    def missing(self, state: State) -> str | None:
        """The config section that the session needs and that is gone."""
        if state.agent.name not in self.config.agents:
            return f"agents.{state.agent.name}"
        provider = provider_of(state.chosen_model)
        return None if provider in self.config.providers or self._left_behind(state) else provider

    def _left_behind(self, state: State) -> bool:
        """Whether only an earlier revision chose the model, so that the agent's may stand in."""
        turn, spec = state.active, state.agent
        is_chosen = "model" in spec.overridden or (turn and turn.options.profile.model)
        if is_chosen or self.agent(state).has_no_model:
            return False
        return self.follows(spec) and bool(self.models(state, spec.profile.model))

    def models(self, state: State, chosen: str) -> list[str]:
        """The model to ask and its fallbacks. The agent's stands in for one that is not allowed."""
        agent = self.agent(state)
        first = chosen if chosen == agent.model or self._grants(state, chosen) else agent.model
        fallbacks = self.shape(state).settings.fallback_models
        return [model for model in (first, *fallbacks) if _keeps(state, model)]

    def _grants(self, state: State, model: str) -> bool:
        agent = self.agent(state)
        allowed = self.config.providers if agent.has_no_model else agent.allowed_providers
        return provider_of(model) in allowed and _keeps(state, model)

    def model(self, state: State) -> str:
        """The model that the session's next call goes to, if it has any."""
        chosen, agent = state.chosen_model, self.config.agents.get(state.agent.name)
        if agent is None or (chosen == agent.model and not state.agent.HasField("providers")):
            return chosen
        return chosen if self.missing(state) else next(iter(self.models(state, chosen)), chosen)

    def barred_judge(self, state: State, check_name: str) -> str | None:
        """Why a workflow's check may not ask its model for this session."""
        if (check := self.config.checks.get(check_name)) is None or not check.judge:
            return None
        if provider_of(check.judge) in self.config.providers and _keeps(state, check.judge):
            return None
        return f"the judge {check_name!r} has no provider that this session may use"

    def configured_window(self, state: State) -> int:
        name = provider_of(model := self.model(state))
        stated = (
            self.shape(state).settings.context_window or self.config.providers[name].context_window
        )
        return stated or self.windows.get(model) or self.windows.get(name, 0)

    def window(self, state: State) -> int:
        configured = self.configured_window(state)
        learned, configured_then = state.windows.get(self.model(state), (0, 0))
        sizes = configured, learned if configured_then == configured else 0
        return min(filter(None, sizes), default=ASSUMED_WINDOW)

    def tools_of(self, state: State) -> Mapping[str, ToolRule]:
        """The session's tools, in a fixed order, before a turn's options narrow them."""
        return self.offers.rules(self.shape(state), state, self._tools_of)

    def _tools_of(self, state: State) -> dict[str, ToolRule]:
        """Whatever it reads of the state must be in the key that `offers.py` makes."""
        pinned, live = {*state.agent.tools.names}, {*self.agent(state).tools}
        hosted = self.agent(state).hosted_tools
        rules = [
            rule
            for name, rule in (self.tools.items() if pinned else ())
            if rule.source in live
            and (rule.source in pinned or (name in pinned and name not in hosted))
        ]
        if (shape := self.shape(state)).subagents or shape.handoffs:
            rules += [rule for rule in self._colleagues(shape) if rule.definition.name in pinned]
        if extras := shape.extras.tools:
            # A client tool of the config must not take the place of the session's own.
            own = {tool.name for tool in state.agent.client_tools}
            rules += [rule for rule in extras if rule.definition.name not in own]
        if state.restrictions.removed_tools or state.restrictions.section_tools:
            allows = restrictions.tool_test(state.restrictions)
            rules = [rule for rule in rules if allows(rule.definition.name, rule.source)]
        rules += map(client_rule, state.agent.client_tools)
        if _needs_reader(state, rules):
            rules.append(READ_RESULT)
        if can_stop_loop(state):
            rules.append(STOP_LOOP)
        found: dict[str, ToolRule] = {}
        for rule in rules:
            found.setdefault(rule.definition.name, rule)
        return found

    def _colleagues(self, shape: Shape) -> list[ToolRule]:
        rules = [
            workflow_tools.rule(name, about, self.config.workflows[name])
            if name in shape.settings.workflows
            else subagent_rule(name, about, self.config.agents[name].background)
            for name, about in shape.subagents.items()
        ]
        if shape.handoffs:
            rules.append(handoff_rule(tuple(shape.handoffs.items())))
        return rules

    def hosted(self, state: State, options: pb.TurnOptions) -> frozenset[str]:
        """The hosted tools that a turn may use. None stands in for a tool that may be reviewed."""
        # The call that a crash cut is counted even if the config has lost its agent.
        if not (names := self.config.agents.get(state.agent.name, _NO_AGENT).hosted_tools):
            return frozenset()
        kept = set(state.agent.tools.names).intersection(names).difference(self.tools_of(state))
        return frozenset(n for n in kept if permits(options, ToolRule(pb.ToolDefinition(name=n))))

    def offered(self, state: State, options: pb.TurnOptions) -> ToolList:
        return self.offers.tools(self.shape(state), state, options, self._offered)

    def _offered(self, state: State, options: pb.TurnOptions) -> ToolList:
        rules = [rule for rule in self.tools_of(state).values() if permits(options, rule)]
        needed = _needs_reader(state, rules)
        tools = ToolList(rule.definition for rule in rules if needed or rule is not READ_RESULT)
        tools.sources = frozenset(self.tools[n].source for n in tools.names if n in self.tools)
        return tools


def _keeps(state: State, model: str) -> bool:
    return restrictions.allows_provider(state.restrictions, provider_of(model))


def _needs_reader(state: State, rules: Sequence[ToolRule]) -> bool:
    """It is offered before any result is large, since a new tool would cost the prompt cache."""
    return state.context.has_large_result or any(
        rule.runner not in ("handoff", "stop_loop") and rule is not READ_RESULT for rule in rules
    )


def permits(options: pb.TurnOptions, rule: ToolRule) -> bool:
    names = {rule.definition.name, rule.source or rule.definition.name}
    if not names.isdisjoint(options.deny_tools):
        return False
    if rule is READ_RESULT or rule is STOP_LOOP:
        # Other settings have promised the model these two, so an allow list need not name them.
        return True
    return not options.HasField("allow_tools") or not names.isdisjoint(options.allow_tools.names)


def output_schema(state: State, options: pb.TurnOptions) -> str:
    source = options if options.HasField("output_schema_json") else state.agent
    return source.output_schema_json
