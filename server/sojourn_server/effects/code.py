"""The functions, files and MCP servers that the config names, loaded."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import fields, replace

from sojourn import v1 as pb
from sojourn.adapter import LifespanError, lifespans
from sojourn_server.clock import now_ms
from sojourn_server.config import Agent, Config, faults
from sojourn_server.config.fields import ASK_USER_NAME
from sojourn_server.config.load import imported
from sojourn_server.core import checks, schemas
from sojourn_server.core.own_tools import ASK_USER
from sojourn_server.core.policy import Policy, ToolRule
from sojourn_server.core.shapes import Extras
from sojourn_server.core.tool_rule import client_rule
from sojourn_server.core.units import duration
from sojourn_server.errors import Fault, StartupError
from sojourn_server.providers.steps import step_tools
from sojourn_server.tools import Skills, Tool, Toolbox, UserFunction, memory
from sojourn_server.tools.review import Predicate
from sojourn_server.tools.workers import WorkerTools

HOOK_TIMEOUT = 60
"""The seconds that a guard, a context provider or a Python planner may take."""


class AgentCode:
    def __init__(self, name: str, agent: Agent, config: Config) -> None:
        def functions(key: str, *takes: str) -> list[UserFunction]:
            place, named = f"agents.{name}.{key}", getattr(agent, key)
            found = []
            for each in named:
                with faults.apart():
                    found.append(UserFunction(each, config.folder, place).taking(*takes))
            return found

        self.input_guards = functions("input_guards", "the text")
        self.tool_guards = functions("tool_guards", "the name", "the arguments")
        self.output_guards = functions("output_guards", "the text")
        self.context = functions("context")
        self.memory = agent.memory
        self.skills = skills = Skills(map(config.path, agent.skills))
        tools = [
            *([_rule_of(skills.tool)] if skills.need_tool else []),
            *(memory.RULES if self.memory else []),
            *map(client_rule, _client_tools(name, agent)),
        ]
        bodies = {name: skills.instructions(name) for name in skills}
        self.extras = Extras(tools, skills.catalogue(), bodies, skills.lines())


class UserCode:
    def __init__(
        self,
        config: Config,
        changed: Callable[[str], None],
        windows: Mapping[str, int],
        earlier: "UserCode | None" = None,
    ) -> None:
        """`changed` is told the name of an MCP server whenever that has listed its tools."""
        self.toolbox: Toolbox = Toolbox(config, changed, earlier.toolbox if earlier else None)
        self.workers = WorkerTools(config)
        self._steps = step_tools(config, self.toolbox.stragglers)
        self._hooks = []
        for each in config.lifespan:
            with faults.apart():
                self._hooks.append(imported(each, config.folder, "lifespan"))
        _check_schemas(config)
        for credential in (each for each in config.credentials if each.problem):
            with faults.apart():
                raise StartupError(credential.problem)
        self.agents: dict[str, AgentCode] = {}
        for name, agent in config.agents.items():
            with faults.apart():
                self.agents[name] = AgentCode(name, agent, config)
        self.planners: dict[str, UserFunction] = {}
        for name, planner in config.planners.items():
            with faults.apart():
                function = UserFunction(planner.python, config.folder, f"planners.{name}.python")
                self.planners[name] = function.taking("an Iteration")
        self._tools: Mapping[str, Tool] | None = None
        self._worker_rules = self.workers.rules
        extras = {name: code.extras for name, code in self.agents.items()}
        steps = {name: _rule_of(tool) for name, tool in self._steps.items()}
        self._policy = Policy(
            config, extras=extras, windows=windows, loaded_ms=now_ms(), step_tools=steps
        )
        if earlier and revisions(earlier.config) == revisions(config):
            # A node whose file has not been updated yet must not pass for the newest.
            self._policy = replace(self._policy, loaded_ms=earlier.loaded_ms)
        self.config: Config = config
        self.loaded_ms: int = self._policy.loaded_ms

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Holds open what the config's `lifespan` hooks open."""
        try:
            async with lifespans(self._hooks):
                yield
        except LifespanError as error:
            raise StartupError(str(error)) from None

    def policy(self) -> Policy:
        """The config and the tools as they stand now. An MCP server can change its list."""
        last = self._policy
        if self._tools is not self.toolbox.tools or self._worker_rules is not self.workers.rules:
            self._tools, self._worker_rules = self.toolbox.tools, self.workers.rules
            unlisted, unoffered = self.toolbox.unlisted(), self.workers.unoffered
            self._policy = replace(
                last,
                tools=self._rules(),
                unlisted=unlisted,
                unoffered=unoffered,
                instructions=self.toolbox.instructions(),
            )
        elif last.unlisted and (unlisted := self.toolbox.unlisted()) != last.unlisted:
            self._policy = replace(last, unlisted=unlisted)
        return self._policy

    def _rules(self) -> dict[str, ToolRule]:
        config = self._policy.config
        sections = config.tool_sections
        rules = {
            name: _rule_of(tool, background=sections[tool.source].background)
            for name, tool in self.toolbox.tools.items()
        }
        asks = any(ASK_USER_NAME in agent.tools for agent in config.agents.values())
        built_in = {ASK_USER_NAME: ASK_USER} if asks and ASK_USER_NAME not in sections else {}
        for name, rule in (self.workers.rules | built_in).items():
            rules.setdefault(name, rule)
        return rules

    def check_offer(self, name: str, tools: Sequence[pb.ToolDefinition]) -> None:
        """Refuses the offer of a section's worker if it is ill-formed or takes another's name."""
        others = [tool for tool, rule in self.policy().tools.items() if rule.source != name]
        self.workers.check(name, tools, others)

    def recast_policy(self, kind: type[Policy]) -> None:
        """Makes the policy one of this subclass from now on, as a replay needs."""
        values = {each.name: getattr(self._policy, each.name) for each in fields(Policy)}
        self._policy = kind(**values)

    def tool(self, name: str) -> Tool | None:
        return self.toolbox.tools.get(name) or self._steps.get(name)

    def predicate(self, name: str) -> Predicate | None:
        """Says whether a call of this tool needs a review, where its section names a function."""
        tool = self.tool(name)
        return tool.review_if if tool else self.workers.predicate(name)


def revisions(config: Config) -> dict[str, str]:
    return {name: agent.revision for name, agent in config.agents.items()}


def _client_tools(agent_name: str, agent: Agent) -> list[pb.ClientTool]:
    tools = [
        pb.ClientTool(
            name=name,
            description=tool.description,
            parameters_json=schemas.as_json(tool.parameters),
            needs_review=tool.review == "always",
            timeout=duration(round(tool.timeout * 1000)),
            for_user=tool.for_user,
        )
        for name, tool in agent.client_tools.items()
    ]
    try:
        checks.check_client_tools(f"agents.{agent_name}.client_tools", tools, {*agent.tool_names})
    except Fault as fault:
        raise StartupError(fault.message) from None
    return tools


def _check_schemas(config: Config) -> None:
    found = {f"agents.{n}.output_schema": agent.output_schema for n, agent in config.agents.items()}
    for name, workflow in config.workflows.items():
        found[f"workflows.{name}.input_schema"] = workflow.input_schema
        for step_name, step in workflow.steps.items():
            found[f"workflows.{name}.steps.{step_name}.output_schema"] = step.output_schema
    for place, schema in found.items():
        with faults.apart():
            try:
                schemas.check_schema(place, schemas.as_json(schema))
            except Fault as fault:
                raise StartupError(fault.message) from None


def _rule_of(tool: Tool, *, background: bool = False) -> ToolRule:
    return ToolRule(
        tool.definition,
        source=tool.source,
        review=tool.review,
        has_predicate=tool.review_if is not None,
        review_timeout=tool.review_timeout,
        on_crash=tool.on_crash,
        alone=tool.alone,
        secrets=tool.secrets,
        background=background,
    )
