"""One [mcp.NAME] section: its server's tools, and what is known of each call's effect."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

import httpx2
import msgspec
import pydantic_core
from mcp import Client, types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.hooks import Context
from sojourn_server.slices import paced, sliced
from sojourn_server.text import quoted, start_and_end
from sojourn_server.tools import results
from sojourn_server.tools.credentials import CredentialsMissing, CredentialsUnavailable
from sojourn_server.tools.mcp import content
from sojourn_server.tools.mcp.callers import Callers, NoRoomError
from sojourn_server.tools.mcp.calls import Call
from sojourn_server.tools.mcp.connection import Connection
from sojourn_server.tools.mcp.filters import Filters
from sojourn_server.tools.mcp.link import Link
from sojourn_server.tools.mcp.listing import Listing, fault_of
from sojourn_server.tools.mcp.transport import HttpStatusError, is_unauthorized
from sojourn_server.tools.names import McpNames
from sojourn_server.tools.review import Review
from sojourn_server.tools.tool import Tool

IDEMPOTENCY_KEY = "sojourn/idempotencyKey"
# For each word of a section's `identity`, these are its key in `_meta` and its field of Context.
_IDENTITY = {
    "tenant": ("sojourn/tenant", "tenant"),
    "owner": ("sojourn/owner", "owner"),
    "session": ("sojourn/sessionId", "session_id"),
}
MAX_INSTRUCTIONS_CHARS = 16_000
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# The SDK gives these codes to an answer that was lost or unreadable.
_NO_ANSWER = (
    types.CONNECTION_CLOSED,
    types.REQUEST_TIMEOUT,
    types.PARSE_ERROR,
    types.INVALID_REQUEST,
)
# The official SDK's servers say this, under a code that is also used for other errors.
_CANNOT_ASK = "no back-channel"
_HOW_TO_ASK = (
    "To ask during a call, the agent must list ask_user, the server's protocol must be "
    '"auto" or "legacy", and a server on HTTP must keep sessions and stream its answers.'
)

_Request = Callable[[Client, Call, dict[str, Any]], Awaitable[pb.ToolResult]]
_Sent = tuple[pb.ToolResult, bool]
"""A call's result, and whether it never began because its credentials were refused."""

log = logging.getLogger(__name__)


class McpSource:
    def __init__(
        self, name: str, config: Config, names: McpNames, link: Link, on_change: Callable[[], None]
    ) -> None:
        self._name = name
        self._section = section = config.mcp[name]
        self._names = names
        self._on_change = on_change
        self._review = Review(section.review, config.folder, f"mcp.{name}.review")
        self._listing: Listing | None = None
        self.tools: list[Tool] | None = None
        """The tools of the latest list, even if the server has since died, or None before any."""
        self.instructions = ""
        """What the server tells a model about its tools, under a heading."""
        self.problems: list[str] = []
        """Where the latest list and the section do not fit, in words for the operator."""
        self._link = link
        self._callers, self.connection = link.callers, link.connection
        self._hide = self.connection.hide

    async def start(self) -> None:
        await self._link.join(self._on_list)

    def stop(self) -> None:
        self._link.leave(self._on_list)

    def _on_list(self, listing: Listing) -> None:
        if listing == self._listing:
            return
        listed = {tool.name: tool for tool in listing.tools}
        readers = [self._link_reader(listed)] if listing.has_resources else []
        names = {
            own: self._names.of(self._name, own) for own in [*listed, *(r.name for r in readers)]
        }
        filters = Filters(self._section, names)
        tools, problems = [], filters.problems
        for own in sorted((filters.included - filters.excluded) & listed.keys()):
            if fault := fault_of(listed[own]):
                problems.append(self._hide(f"the tool {quoted(own)} is left out: {fault!r}"))
            else:
                tools.append(self._tool(listed[own], functools.partial(self._call_tool, own)))
        # It reads only what the included tools link to, so it need not be included itself.
        for reader in readers if tools else ():
            if reader.name not in filters.excluded:
                tools.append(self._tool(reader, self._read_link))
        for problem in problems:
            if problem not in self.problems:
                log.warning("mcp.%s: %s", self._name, problem)
        self.tools, self.problems = tools, problems
        self.instructions = self._headed(self._hide(listing.instructions.strip()))
        self._on_change()
        self._listing = listing

    def _headed(self, instructions: str) -> str:
        if len(instructions) > MAX_INSTRUCTIONS_CHARS:
            limit = MAX_INSTRUCTIONS_CHARS
            log.warning(
                "mcp.%s: its instructions are shortened to %d characters", self._name, limit
            )
        prefix = self._names.prefix(self._name)
        naming = f", whose names here begin with {prefix}" if prefix else ""
        heading = f"The MCP server {self._name!r} says this of its tools{naming}:"
        return instructions and f"{heading}\n{start_and_end(instructions, MAX_INSTRUCTIONS_CHARS)}"

    def _link_reader(self, listed: dict[str, types.Tool]) -> types.Tool:
        name = "read_link"
        while name in listed:
            name += "_"
        uri = {"type": "string", "description": "Exactly as the link gave it."}
        return types.Tool(
            name=name,
            description=f'Reads a "[Link to ...]" that a tool of {self._name!r} has returned.',
            input_schema={"type": "object", "properties": {"uri": uri}, "required": ["uri"]},
            annotations=types.ToolAnnotations(read_only_hint=True),
        )

    def _tool(self, listed: types.Tool, request: _Request) -> Tool:
        section = self._section
        writes = not (listed.annotations and listed.annotations.read_only_hint)
        definition = pb.ToolDefinition(
            name=self._names.of(self._name, listed.name),
            description=self._hide(listed.description or ""),
            parameters_json=msgspec.json.encode(listed.input_schema).decode(),
        )
        reads_links = request == self._read_link
        return Tool(
            definition,
            functools.partial(self._run, request),
            source=self._name,
            review=section.review == "always" or (section.review == "writes" and writes),
            review_if=self._review.predicate(listed.name),
            review_timeout=section.review_timeout,
            on_crash="retry" if reads_links else section.on_crash,
            alone=writes if section.alone == "writes" else section.alone,
            secrets=section.secrets,
            reads_links=reads_links,
        )

    async def _run(self, request: _Request, arguments_json: str, context: Context) -> pb.ToolResult:
        try:
            # This parser refuses whatever the MCP SDK could not write out again.
            arguments = pydantic_core.from_json(arguments_json)
        except ValueError as error:
            return results.failed(f"Invalid arguments: {error}")
        send = functools.partial(self._send, request, arguments, context)
        if self._callers is None:
            return (await send(self.connection))[0]
        try:
            return await self._send_as_caller(self._callers, send, context)
        except CredentialsMissing as missing:
            return results.failed(
                f"The call was not run: this session has no credentials for the MCP server "
                f"{self._name!r} ({missing})."
            )
        except (CredentialsUnavailable, NoRoomError) as error:
            return self._not_run(str(error))

    async def _send_as_caller(
        self, callers: Callers, send: Callable[[Connection], Awaitable[_Sent]], context: Context
    ) -> pb.ToolResult:
        """A call whose headers are refused has done nothing, so it goes once more with new ones."""
        refused = None
        for _ in range(2):
            if (lease := await callers.credentials.get(context)).value == refused:
                break
            async with callers.borrow(lease, context) as connection:
                result, is_refused = await send(connection)
            if not is_refused:
                return result
            callers.credentials.drop(lease)
            refused = lease.value
        return results.failed(
            f"The call was not run: the MCP server {self._name!r} refuses this session's "
            "credentials (HTTP 401)."
        )

    async def _send(
        self, request: _Request, arguments: dict[str, Any], context: Context, connection: Connection
    ) -> _Sent:
        if (client := await connection.client()) is None:
            return self._not_run(connection.cause), connection.is_refused
        call, is_refused = Call(context, connection.hide), False
        try:
            async with connection.calling(call):
                result = await request(client, call, arguments)
        except TimeoutError:
            result = results.unknown(f"timed out after {self._section.timeout:g} s")
        except Exception as error:
            result = self._after(error, connection.explain(error), call)
            is_refused = is_unauthorized(error) and not call.has_arrived
        if call.notes:
            result.content = "\n".join([*call.notes, result.content])
            result.inexact = True
        return result, is_refused

    def _meta(self, context: Context, **more: str) -> types.RequestParamsMeta:
        told = (_IDENTITY[word] for word in self._section.identity)
        identity = {key: value for key, field in told if (value := getattr(context, field))}
        return cast(types.RequestParamsMeta, identity | more)

    async def _call_tool(
        self, tool: str, client: Client, call: Call, arguments: dict[str, Any]
    ) -> pb.ToolResult:
        meta = self._meta(call.context, **{IDEMPOTENCY_KEY: call.context.idempotency_key})
        answer = await client.call_tool(tool, arguments, progress_callback=call.report, meta=meta)
        result = await sliced(_result, await sliced(content.parts, answer), call)
        if answer.is_error:
            result.outcome = pb.TOOL_OUTCOME_FAILED
        for uri in content.links(answer):
            result.links.add(server=self._name, uri=call.hide(uri))
        return result

    async def _read_link(
        self, client: Client, call: Call, arguments: dict[str, Any]
    ) -> pb.ToolResult:
        answer = await client.read_resource(arguments["uri"], meta=self._meta(call.context) or None)
        return await sliced(_result, await sliced(content.resource_parts, answer.contents), call)

    def _after(self, error: Exception, cause: str, call: Call) -> pb.ToolResult:
        if _never_arrived(error) and not call.has_arrived:
            return self._not_run(cause)
        if isinstance(error, MCPError) and _CANNOT_ASK in cause:
            log.warning("mcp.%s: a tool could not ask its question. %s", self._name, _HOW_TO_ASK)
            return results.failed(
                f"The tool stopped where it had a question for the user ({cause}) {_HOW_TO_ASK}"
            )
        if isinstance(error, MCPError) and error.code not in _NO_ANSWER:
            data = "" if error.error.data is None else f"\n{results.as_json(error.error.data)}"
            return results.failed(f"MCP error {error.code}: {cause}{call.hide(data)}")
        return results.unknown(f"got no usable answer from the MCP server {self._name!r} ({cause})")

    def _not_run(self, cause: str) -> pb.ToolResult:
        return results.failed(
            f"The call was not run: the MCP server {self._name!r} is unavailable ({cause}). "
            "It is safe to try again."
        )


def _result(parts: list[results.Part], call: Call) -> pb.ToolResult:
    return results.result(_without_secrets(part, call.hide) for part in paced(parts))


def _without_secrets(part: results.Part, hide: Callable[[str], str]) -> results.Part:
    if isinstance(part, str):
        return type(part)(hide(part))
    # Each byte stands for itself in Latin-1, so a file with no secret in it stays as it is.
    part.data = hide(part.data.decode("latin-1")).encode("latin-1")
    part.name = hide(part.name)
    return part


def _never_arrived(error: Exception) -> bool:
    cause = error.__cause__
    if isinstance(cause, HttpStatusError):
        return cause.status < 500
    if isinstance(cause, _NEVER_CONNECTED):
        # A GET only resumes the answer to a call that has already run.
        return cause.request.method == "POST"
    return isinstance(error, SessionNotFoundError)
