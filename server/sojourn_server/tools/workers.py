"""The tools that workers have offered, with the rules that the config lays on them."""

import logging
from collections.abc import Collection, Sequence

from sojourn import v1 as pb
from sojourn_server.config import Config, faults
from sojourn_server.core import checks
from sojourn_server.core.tool_rule import NO_PARAMETERS, ToolRule
from sojourn_server.errors import invalid
from sojourn_server.tools.review import Predicate, Review

log = logging.getLogger(__name__)


class WorkerTools:
    rules: dict[str, ToolRule]
    """By the name that the model uses. It is never changed: a new offer gives a new mapping."""

    def __init__(self, config: Config) -> None:
        self.rules = {}
        self._config = config
        self._offers: dict[str, Sequence[pb.ToolDefinition]] = {}
        self._reviews: dict[str, Review] = {}
        for name, section in config.workers.items():
            with faults.apart():
                place = f"workers.{name}.review"
                self._reviews[name] = Review(section.review, config.folder, place)

    @property
    def unoffered(self) -> list[str]:
        return [name for name in self._config.workers if name not in self._offers]

    def tools_of(self, name: str) -> Sequence[pb.ToolDefinition]:
        return self._offers.get(name, ())

    def predicate(self, tool: str) -> Predicate | None:
        rule = self.rules.get(tool)
        return self._reviews[rule.source].predicate(tool) if rule else None

    def check(self, name: str, tools: Sequence[pb.ToolDefinition], others: Collection[str]) -> None:
        """Refuses an offer that is ill-formed, or that takes one of the `others`' names."""
        if not tools:
            raise invalid("offer.tools", "is empty")
        subagents = (other for agent in self._config.agents.values() for other in agent.delegates)
        taken = {*others, *subagents, *(self._config.tool_sections.keys() - {name})}
        offered = [
            pb.ClientTool(name=t.name, description=t.description, parameters_json=t.parameters_json)
            for t in tools
        ]
        checks.check_client_tools("offer.tools", offered, taken)

    def take(self, name: str, tools: Sequence[pb.ToolDefinition]) -> bool:
        """Makes these the section's tools, and says whether that changed them."""
        # The order is fixed, so that a provider's cache holds whichever worker starts last.
        tools, before = sorted(tools, key=lambda tool: tool.name), self._offers.get(name)
        if tools == before:
            return False
        if gone := {tool.name for tool in before or ()} - {tool.name for tool in tools}:
            log.warning("workers.%s: the newest worker no longer offers %s", name, sorted(gone))
        self._offers[name] = tools
        self.rules = {
            tool.name: self._rule(section, tool)
            for section in self._config.workers
            for tool in self._offers.get(section, ())
        }
        return True

    def _rule(self, name: str, tool: pb.ToolDefinition) -> ToolRule:
        section = self._config.workers[name]
        definition = pb.ToolDefinition(
            name=tool.name,
            description=tool.description,
            parameters_json=tool.parameters_json or NO_PARAMETERS,
        )
        return ToolRule(
            definition,
            "worker",
            source=name,
            review=section.review == "always",
            has_predicate=self._reviews[name].predicate(tool.name) is not None,
            review_timeout=section.review_timeout,
            on_crash=section.on_crash,
            alone=section.alone,
            background=section.background,
            timeout=section.timeout,
            secrets=section.secrets,
        )
