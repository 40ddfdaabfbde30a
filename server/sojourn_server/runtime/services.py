"""What all sessions share: the config, the store, models, and users' code."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config
from sojourn_server.core import schemas
from sojourn_server.core.policy import Policy, ToolRule
from sojourn_server.errors import Fault, StartupError
from sojourn_server.models import Models
from sojourn_server.providers import Bindings
from sojourn_server.runtime.memory import MEMORY_RULES
from sojourn_server.runtime.observers import Observer
from sojourn_server.runtime.preview import Pacer
from sojourn_server.store import Store
from sojourn_server.tools import Skills, Tool, Toolbox, UserFunction


class AgentCode:
    """The functions and files that one agent's section names, loaded."""

    def __init__(self, name: str, agent: Agent, config: Config) -> None:
        def functions(key: str, *takes: str) -> list[UserFunction]:
            place = f"agents.{name}.{key}"
            return [
                UserFunction(named, config.folder, place).taking(*takes)
                for named in getattr(agent, key)
            ]

        self.input_guards = functions("input_guards", "the text")
        self.tool_guards = functions("tool_guards", "the name", "the arguments")
        self.output_guards = functions("output_guards", "the text")
        self.context = functions("context")
        self.skills = Skills(map(config.path, agent.skills))
        self.extras: Sequence[ToolRule] = [
            *([_rule_of(self.skills.tool)] if self.skills else []),
            *(MEMORY_RULES if agent.memory else []),
        ]


class Services:
    deliver: Callable[[pb.DeliverRequest], Awaitable[pb.Ack]]
    """Takes a message to another session, wherever that is held."""

    def __init__(self, config: Config, store: Store) -> None:
        self.config = config
        self.store = store
        self.models = Models(config.providers)
        self.toolbox = Toolbox(config)
        self.bindings = Bindings(config, self.models)
        self.observers: list[Observer] = []
        self.pacer = Pacer()
        _check_schemas(config)
        self.agents = {
            name: AgentCode(name, agent, config) for name, agent in config.agents.items()
        }
        self.planners = {
            name: UserFunction(planner.python, config.folder, f"planners.{name}.python").taking(
                "an Iteration"
            )
            for name, planner in config.planners.items()
        }
        self._tools: Mapping[str, Tool] | None = None
        self._policy = Policy(
            config,
            extras={name: code.extras for name, code in self.agents.items()},
            provider_problem=self.bindings.problem,
            skills={name: code.skills for name, code in self.agents.items()},
        )

    def policy(self) -> Policy:
        if self._tools is not self.toolbox.tools:  # an MCP server's list has changed
            self._tools = self.toolbox.tools
            self._policy.tools = {name: _rule_of(tool) for name, tool in self._tools.items()}
        return self._policy

    async def start(self) -> None:
        agents = self.config.agents.values()
        self.models.warm({provider for agent in agents for provider in agent.allowed_providers})
        await self.bindings.start()
        await self.toolbox.start()

    async def close(self) -> None:
        await self.bindings.close()
        await self.toolbox.close()
        await self.models.close()


def _check_schemas(config: Config) -> None:
    found = {
        f"agents.{name}.output_schema": agent.output_schema for name, agent in config.agents.items()
    }
    for name, workflow in config.workflows.items():
        found[f"workflows.{name}.input_schema"] = workflow.input_schema
        for step_name, step in workflow.steps.items():
            found[f"workflows.{name}.steps.{step_name}.output_schema"] = step.output_schema
    try:
        for place, schema in found.items():
            schemas.check_schema(place, schemas.as_json(schema))
    except Fault as fault:
        raise StartupError(fault.message) from None


def _rule_of(tool: Tool) -> ToolRule:
    return ToolRule(
        tool.definition,
        source=tool.source,
        review=tool.review,
        has_predicate=tool.review_if is not None,
        review_timeout=tool.review_timeout,
        on_crash=tool.on_crash,
        alone=tool.alone,
    )
