"""The [tools.NAME] and [mcp.NAME] sections."""

from typing import Literal

from sojourn_server.config.fields import Function, Seconds, Section

OnCrash = Literal["report", "retry", "reconcile"]
REVIEW_WORDS = ("always", "never", "writes")


class PythonTool(Section, frozen=True):
    python: Function
    review: Function = "never"  # "always", "never", or a predicate over the arguments
    review_timeout: Seconds | None = None
    on_crash: OnCrash = "report"
    timeout: Seconds = 600
    alone: bool = False


class McpServer(Section, frozen=True):
    command: tuple[str, ...] = ()
    url: str = ""
    review: Function = "writes"  # as for a Python tool, or "writes"
    review_timeout: Seconds | None = None
    on_crash: OnCrash = "report"
    timeout: Seconds = 600
