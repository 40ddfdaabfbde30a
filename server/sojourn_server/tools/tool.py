"""A tool that the server runs, wherever its code lives."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config.tools import OnCrash
from sojourn_server.hooks import Context

Run = Callable[[str, Context], Awaitable[pb.ToolResult]]


@dataclass(frozen=True, slots=True)
class Tool:
    definition: pb.ToolDefinition
    run: Run
    """Takes a JSON object that fits the definition's schema. Raises nothing but cancellation.

    It keeps its own timeout, and leaves `call_id` unset. `content` is the whole result and
    attachments hold their data: the core moves what is large into blobs.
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
    secrets: tuple[str, ...] | None = None
    reads_links: bool = False
    """Whether its argument `uri` must be a link that its source has given this session."""
