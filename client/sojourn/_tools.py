"""Functions that the model may call and this process runs."""

from collections.abc import Callable, Iterable
from typing import Any

from sojourn import v1 as pb
from sojourn._errors import invalid
from sojourn._messages import build, duration
from sojourn.adapter import Function
from sojourn.durations import Duration


class Tool(Function):
    """A client tool with settings. Where the defaults will do, pass the plain function instead.

    The name, description and schema come from the function, its docstring and its signature.
    With `review`, each call needs approval first. A call that runs longer than `timeout`, ten
    minutes by default, is reported to the model as of unknown outcome. Only with `for_user` can an
    end user's token see a call's arguments and run it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        review: bool = False,
        timeout: Duration | None = None,
        for_user: bool = False,
    ) -> None:
        if not callable(function):
            raise invalid(f"a tool must be a function, not {function!r}: see server_tools")
        try:
            super().__init__(function, name)
        except TypeError as error:
            known = name or getattr(function, "__name__", type(function).__name__)
            raise invalid(f"{known} cannot be a tool: {error}") from None
        if self.name == "<lambda>":
            raise invalid("a lambda has no name: pass sojourn.Tool(function, name=...)")
        self.definition = build(
            pb.ClientTool,
            name=self.name,
            description=description or self.description,
            parameters_json=self.parameters_json,
            needs_review=review,
            timeout=duration("timeout", timeout),
            for_user=for_user,
        )


Tools = Iterable[Tool | Callable[..., Any]]


def by_name(tools: Tools) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for item in tools:
        tool = item if isinstance(item, Tool) else Tool(item)
        if named.setdefault(tool.name, tool) is not tool:
            raise invalid(f"two tools are named {tool.name!r}")
    return named


def definitions(tools: dict[str, Tool] | None) -> list[pb.ClientTool]:
    return [tool.definition for tool in (tools or {}).values()]


def result_command(wait_id: str, result: pb.ToolResult) -> pb.ToolResultCommand:
    return build(
        pb.ToolResultCommand,
        wait_id=wait_id,
        content=result.content,
        is_error=result.outcome != pb.TOOL_OUTCOME_SUCCEEDED,
        attachments=result.attachments,
        inexact=result.inexact,
    )
