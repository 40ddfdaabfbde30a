"""What the core knows of one tool."""

from dataclasses import dataclass
from typing import Literal

from sojourn import v1 as pb
from sojourn_server.core.units import millis

NO_PARAMETERS = '{"type":"object","properties":{}}'
Runner = Literal["server", "client", "worker", "user", "subagent", "handoff", "stop_loop"]


@dataclass(frozen=True, slots=True)
class ToolRule:
    """How calls of one tool are handled."""

    definition: pb.ToolDefinition
    runner: Runner = "server"
    source: str = ""
    review: bool = False
    has_predicate: bool = False
    review_timeout: float | None = None
    on_crash: Literal["report", "retry", "reconcile"] = "report"
    alone: bool = False
    background: bool = False
    timeout: float | None = None
    """For a worker's or a client's tool. The others keep their own time."""
    secrets: tuple[str, ...] | None = None
    """The only secrets that it is given, and needs. With None it is given all, and needs none."""


def client_rule(tool: pb.ClientTool) -> ToolRule:
    definition = pb.ToolDefinition(
        name=tool.name,
        description=tool.description,
        parameters_json=tool.parameters_json or NO_PARAMETERS,
        for_user=tool.for_user,
    )
    timeout = millis(tool.timeout) / 1000 or None
    return ToolRule(definition, "client", review=tool.needs_review, timeout=timeout)
