"""Functions that the model may call and this process runs."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any

from sojourn import v1 as pb
from sojourn._errors import invalid
from sojourn._messages import Duration, build, duration, to_json
from sojourn._signature import parameters


class Tool:
    """A client tool with settings. Where the defaults will do, pass the plain function instead.

    The name, description and schema come from the function, its docstring and its signature.
    With `review`, each call needs approval first. A call that runs longer than `timeout`, ten
    minutes by default, is reported to the model as of unknown outcome.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        review: bool = False,
        timeout: Duration | None = None,
    ) -> None:
        if not callable(function):
            raise invalid(f"a tool must be a function, not {function!r}: see server_tools")
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = name or getattr(named, "__name__", type(named).__name__)
        try:
            schema, self._load = parameters(function)
        except (TypeError, NameError) as error:
            raise invalid(f"{self.name} cannot be a tool: {error}") from None
        self._function = function
        self.definition = build(
            pb.ClientTool,
            name=self.name,
            description=description or inspect.getdoc(named) or "",
            parameters_json=to_json(f"the schema of {self.name}", schema),
            needs_review=review,
            timeout=duration("timeout", timeout),
        )

    def bind(self, arguments_json: str) -> Callable[[], Any]:
        """Binds a call's arguments to the function, converted to the types that it declares."""
        return functools.partial(self._function, **self._load(json.loads(arguments_json or "{}")))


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


def result_command(wait_id: str, value: Any, is_error: bool = False) -> pb.ToolResultCommand:
    """Wraps a tool's result: text as it is, an Attachment as an image, and the rest as JSON."""
    if isinstance(value, pb.Attachment):
        return build(pb.ToolResultCommand, wait_id=wait_id, is_error=is_error, attachments=[value])
    text = value if isinstance(value, str) else to_json("the result", value)
    # The tool has already run, so a lone surrogate is replaced instead of failing the result.
    content = text.encode(errors="replace").decode()
    return build(pb.ToolResultCommand, wait_id=wait_id, is_error=is_error, content=content)
