"""A tool that the server runs, wherever its code lives."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config.tools import OnCrash


@dataclass(frozen=True, slots=True)
class Context:
    """Where a tool, guard or context provider is called from. The model sets none of it."""

    session_id: str
    tenant: str
    agent: str
    turn: int
    metadata: Mapping[str, str]
    data: Any = None
    """The turn's own context data."""
    idempotency_key: str = ""
    """For a tool call: the same on every retry of that call, and never for another."""
    input: str = ""
    """For a context provider: the user's newest message."""


@dataclass(frozen=True, slots=True)
class Tool:
    definition: pb.ToolDefinition
    run: Callable[[str, Context], Awaitable[pb.ToolResult]]
    """Takes a JSON object that fits the definition's schema. Raises nothing but cancellation.

    It keeps its own timeout, and leaves `call_id` unset. `content` is the whole result and
    attachments hold their data: the runtime moves what is large into blobs.
    """
    source: str = ""
    """The config section that it comes from: its own name, or its MCP server's."""
    review: bool = False
    """Whether every call needs approval."""
    review_if: Callable[[dict[str, Any], Context], Awaitable[bool]] | None = None
    """Says whether one call does. It never raises: a predicate that fails means yes."""
    review_timeout: float | None = None
    on_crash: OnCrash = "report"
    alone: bool = False
