"""One [mcp.NAME] section: its server's tools, and what is known of each call's effect."""

import asyncio
import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import cast

import httpx2
import msgspec
import pydantic_core
from mcp import types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.hooks import Context
from sojourn_server.tools import results
from sojourn_server.tools.mcp import content
from sojourn_server.tools.mcp.connection import Connection
from sojourn_server.tools.mcp.transport import HttpStatusError, Transport
from sojourn_server.tools.names import McpNames
from sojourn_server.tools.review import Review
from sojourn_server.tools.tool import Tool

IDEMPOTENCY_KEY = "sojourn/idempotencyKey"
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# The SDK gives these codes to an answer that was lost or unreadable.
_NO_ANSWER = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
)


class McpSource:
    def __init__(
        self, name: str, config: Config, names: McpNames, on_change: Callable[[], None]
    ) -> None:
        self._name = name
        self._section = config.mcp[name]
        self._names = names
        self._on_change = on_change
        self._review = Review(self._section.review, config.folder, f"mcp.{name}.review")
        self._transport = Transport(name, config)
        self._listed: list[types.Tool] | None = None
        self.tools: list[Tool] | None = None
        """The tools of the latest list, even if the server has since died, or None before any."""
        self.connection = Connection(name, self._section, self._transport, self._on_list)

    def _on_list(self, listed: list[types.Tool]) -> None:
        listed = [tool for tool in listed if self._is_included(tool.name)]
        if listed != self._listed:
            self.tools = [self._tool(tool) for tool in listed]
            self._on_change()
            self._listed = listed

    def _is_included(self, tool: str) -> bool:
        matches = functools.partial(fnmatchcase, tool)
        section = self._section
        return any(map(matches, section.include)) and not any(map(matches, section.exclude))

    def _tool(self, listed: types.Tool) -> Tool:
        section = self._section
        read_only = listed.annotations is not None and listed.annotations.read_only_hint
        definition = pb.ToolDefinition(
            name=self._names.of(self._name, listed.name),
            description=self._transport.secrets.hide(listed.description or ""),
            parameters_json=msgspec.json.encode(listed.input_schema).decode(),
        )
        return Tool(
            definition,
            functools.partial(self._call, listed.name),
            source=self._name,
            review=section.review == "always" or (section.review == "writes" and not read_only),
            review_if=self._review.predicate(listed.name),
            review_timeout=section.review_timeout,
            on_crash=section.on_crash,
            alone=section.alone,
        )

    async def _call(self, tool: str, arguments_json: str, context: Context) -> pb.ToolResult:
        try:
            # This parser refuses whatever the MCP SDK could not write out again.
            arguments = pydantic_core.from_json(arguments_json)
        except ValueError as error:
            return results.failed(f"Invalid arguments: {error}")
        if (client := await self.connection.client()) is None:
            return self._not_run(self.connection.cause)
        meta = cast(types.RequestParamsMeta, {IDEMPOTENCY_KEY: context.idempotency_key})
        try:
            with self.connection.calling():
                async with asyncio.timeout(self._section.timeout):
                    answer = await client.call_tool(tool, arguments, meta=meta)
        except TimeoutError:
            return results.unknown(f"timed out after {self._section.timeout:g} s")
        except Exception as error:
            return self._after(error)
        hide = self._transport.secrets.hide
        return results.result(
            (hide(part) if isinstance(part, str) else part for part in content.parts(answer)),
            pb.TOOL_OUTCOME_FAILED if answer.is_error else pb.TOOL_OUTCOME_SUCCEEDED,
        )

    def _after(self, error: Exception) -> pb.ToolResult:
        cause = self.connection.explain(error)
        if _never_arrived(error):
            return self._not_run(cause)
        if isinstance(error, MCPError) and error.code not in _NO_ANSWER:
            return results.failed(f"MCP error {error.code}: {cause}")
        return results.unknown(f"got no usable answer from the MCP server {self._name!r} ({cause})")

    def _not_run(self, cause: str) -> pb.ToolResult:
        return results.failed(
            f"The call was not run: the MCP server {self._name!r} is unavailable ({cause}). "
            "It is safe to try again."
        )


def _never_arrived(error: Exception) -> bool:
    cause = error.__cause__
    if isinstance(cause, HttpStatusError):
        return cause.status < 500
    if isinstance(cause, _NEVER_CONNECTED):
        # A GET only resumes the answer to a call that has already run.
        return cause.request.method == "POST"
    return isinstance(error, SessionNotFoundError)
