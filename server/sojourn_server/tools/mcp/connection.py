"""Keeps one connection to an MCP server, for all sessions that have its credentials."""

import asyncio
import contextlib
import logging
import math
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable

import anyio
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from sojourn_server.clock import bare_context
from sojourn_server.config.tools import McpServer
from sojourn_server.core.calls.questions import MAX_QUESTIONS_PER_CALL
from sojourn_server.text import describe, ungroup
from sojourn_server.tools.credentials import CredentialsUnavailable
from sojourn_server.tools.mcp import content
from sojourn_server.tools.mcp.calls import Call, Calls
from sojourn_server.tools.mcp.listing import Listing, read_listing, sift
from sojourn_server.tools.mcp.transport import (
    HttpStatusError,
    NoTokenError,
    Transport,
    is_unauthorized,
)

WAIT_SECONDS = 15  # Start-up and each call wait this long for a connection.
MIN_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 30
RELIST_SECONDS = 60
_RELISTEN_SECONDS = 5
_MAX_FAILED_LISTS = 3
_FORMS_ONLY = types.ElicitationCapability(form=types.FormElicitationCapability())
_HOW_TO_LIST = (
    "; its tools are listed for no session, so set token_env, or let the headers function answer "
    "a Context whose tenant is empty"
)
_PLAIN_ERRORS = (MCPError, HttpStatusError, NoTokenError, CredentialsUnavailable)
_BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError)

log = logging.getLogger(__name__)


class _NoUseError(Exception):
    """The handshake was refused, or gives the server no way to ask."""


class Connection:
    """A connection whose client one task owns, as the MCP SDK demands. Calls only borrow it.

    The list of tools is also the health check. It is read again on a notice of change, after a
    call goes wrong, and now and then; a server that cannot give it is connected afresh.

    With no `on_list` it is one caller's, and does nothing until a call needs it. `sign_in` gives
    the transport to use from now on, and is told whether the server refused the last.
    """

    def __init__(
        self,
        name: str,
        section: McpServer,
        transport: Transport,
        calls: Calls,
        on_list: Callable[[Listing], None] | None = None,
        sign_in: Callable[[bool], Awaitable[Transport]] | None = None,
    ) -> None:
        self.cause = "it has not answered yet"
        """Why there is no connection, while there is none."""
        self.is_refused = False
        """Whether that cause is the server's refusal of the credentials."""
        self._name = name
        self._section = section
        self._transport = transport
        self._on_list = on_list or (lambda _: None)
        self._on_demand = on_list is None
        self._sign_in = sign_in
        self._client: Client | None = None
        self._calls = calls
        # This is set when the server turns a call away, since it may have forgotten our session.
        self._doubted = False
        self._owner: tuple[asyncio.Task[None], anyio.CancelScope] | None = None
        # A call that is waiting sets this to cut short the pause before the next attempt.
        self._wanted = asyncio.Event()
        # This is set and replaced after each attempt to connect or to list the tools.
        self._attempted = asyncio.Event()
        self._stale = asyncio.Event()

    def open(self) -> None:
        if self._owner:
            return
        # The owner is stopped through a cancel scope, because the MCP SDK shields a child's
        # shutdown from that but not from Task.cancel().
        scope = anyio.CancelScope()
        # It outlives the call that opens it, and must keep nothing of that call's.
        name, context = f"mcp.{self._name}", bare_context()
        self._owner = asyncio.create_task(self._own(scope), name=name, context=context), scope

    async def start(self) -> None:
        self.open()
        if not await _wait(self._attempted, WAIT_SECONDS):
            log.warning("mcp.%s is slow to answer: starting without it", self._name)

    async def close(self) -> None:
        if self._owner:
            task, scope = self._owner
            scope.cancel()
            await asyncio.shield(task)

    async def client(self) -> Client | None:
        """Returns the client, after one more attempt to reach a server that is down or in doubt."""
        if (self._client is None or self._doubted) and self._owner and not self._owner[0].done():
            self._wanted.set()
            await _wait(self._attempted, WAIT_SECONDS)
        return self._client

    @contextlib.asynccontextmanager
    async def calling(self, call: Call) -> AsyncIterator[None]:
        """Wraps a call, so that the server's health is checked if the call fails."""
        try:
            async with self._calls.running(call):
                yield
        except Exception as error:
            if self._on_demand and is_unauthorized(error):
                raise  # The check would be refused too, and would then cut short the other calls.
            if isinstance(error.__cause__ or error, SessionNotFoundError | HttpStatusError):
                self._doubted = True
            self._stale.set()
            raise

    def hide(self, text: str) -> str:
        return self._transport.secrets.hide(text)

    def explain(self, error: BaseException) -> str:
        error = ungroup(error)
        if isinstance(error, MCPError):
            error = error.__cause__ or error
        plain = isinstance(error, _PLAIN_ERRORS)
        return self.hide(str(error) if plain else describe(error))

    async def _own(self, scope: anyio.CancelScope) -> None:
        pause = MIN_PAUSE_SECONDS
        with scope:
            while True:
                began, attempt = time.monotonic(), self._attempted
                try:
                    await self._serve()
                except Exception as error:
                    self._report(error)
                if attempt is self._attempted:
                    self._end_attempt()
                elif time.monotonic() - began > MAX_PAUSE_SECONDS:
                    pause = MIN_PAUSE_SECONDS
                # Waiting calls cannot skip this part of the pause, so the loop never spins.
                await asyncio.sleep(MIN_PAUSE_SECONDS)
                await _wait(self._wanted, math.inf if self._on_demand else pause)
                pause = min(2 * pause, MAX_PAUSE_SECONDS)
        self.cause = "Sojourn is shutting down"
        self._end_attempt()

    async def _serve(self) -> None:
        """Connects, and serves until it has new credentials or an exception says why it cannot."""
        if self._sign_in:
            self._transport = await self._sign_in(self.is_refused)
        protocol = self._section.protocol
        # Servers ask mostly in the middle of a call, which only the older revisions allow.
        if protocol == "auto" and self._calls.any_can_ask:
            try:
                await self._serve_in("legacy", only_to_ask=True)
                return
            except Exception as error:
                if not isinstance(ungroup(error), _NoUseError):
                    raise
        await self._serve_in("legacy" if protocol == "legacy" else "auto")

    async def _serve_in(self, mode: str, *, only_to_ask: bool = False) -> None:
        self._calls.begin_connection()
        client = Client(
            self._transport.open(on_end=self._drop),
            mode=mode,
            message_handler=self._on_message,
            middleware=[self._calls.offer, sift, content.mend],
            elicitation_callback=self._calls.elicit,
            elicitation_capabilities=_FORMS_ONLY,
            input_required_max_rounds=MAX_QUESTIONS_PER_CALL,
            cache=None,
            # The tool has already run by then, so the model should see even an invalid result.
            validate_tool_results=False,
        )
        with anyio.fail_after(self._section.connect_timeout) as deadline:
            opened = self._opened_to_ask(client) if only_to_ask else client
            async with opened, anyio.create_task_group() as helpers:
                self._stale.clear()
                self._on_list(await read_listing(client))
                deadline.deadline = math.inf
                self._client, self.cause = client, "the connection was lost"
                self.is_refused = False
                self._end_attempt()
                if not self._on_demand:
                    log.info("mcp.%s is connected", self._name)
                    helpers.start_soon(self._listen, client)
                try:
                    await self._follow_list(client)
                    helpers.cancel_scope.cancel()
                finally:
                    self._client = None

    @contextlib.asynccontextmanager
    async def _opened_to_ask(self, client: Client) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(client)
            except Exception as error:
                cause = ungroup(error)
                is_answer = isinstance(cause, MCPError) and not cause.__cause__
                if is_answer and not isinstance(cause, ConnectionClosedError):
                    raise _NoUseError from None
                raise
            if not self._transport.is_two_way:
                raise _NoUseError
            yield

    async def _follow_list(self, client: Client) -> None:
        failures, period = 0, math.inf if self._on_demand else RELIST_SECONDS
        while True:
            if not await _wait(self._stale, period) and self._calls:
                continue  # Some servers answer nothing else during a call.
            if self._client is None:
                raise ConnectionError("the server ended the connection")
            if self._sign_in and await self._sign_in(False) is not self._transport:
                return
            self._stale.clear()
            try:
                with anyio.fail_after(self._section.connect_timeout):
                    self._on_list(await read_listing(client))
                failures = 0
            except Exception as error:
                # Connecting afresh would cut short the calls that are under way.
                failures += 1
                lost = self._client is None or isinstance(error, SessionNotFoundError)
                if lost or not self._calls or failures == _MAX_FAILED_LISTS:
                    raise
            self._end_attempt()
            await asyncio.sleep(MIN_PAUSE_SECONDS)

    async def _listen(self, client: Client) -> None:
        """Asks for notices of change, which older revisions of the protocol send unasked."""
        offered = client.server_capabilities.tools
        while client.session.discover_result and offered and offered.list_changed:
            # Notices only hasten the next reading of the list, so no fault here is fatal.
            with contextlib.suppress(Exception):
                async with client.listen(tools_list_changed=True) as changes:
                    self._stale.set()  # The list may have changed before the subscription began.
                    try:
                        async for _ in changes:
                            self._stale.set()
                    finally:
                        self._stale.set()
            await asyncio.sleep(_RELISTEN_SECONDS)

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()
        elif isinstance(message, types.LoggingMessageNotification):
            self._transport.log(f"{message.params.level}: {message.params.data}")

    def _drop(self) -> None:
        self._client = None
        self._stale.set()

    def _end_attempt(self) -> None:
        self._doubted = False
        self._wanted.clear()
        self._attempted.set()
        self._attempted = asyncio.Event()

    def _report(self, error: Exception) -> None:
        cause = self.explain(error)
        if isinstance(ungroup(error), TimeoutError):
            cause = f"no answer in {self._section.connect_timeout:g} s"
        if self._transport.last_words:
            cause += f"; it last wrote {self._transport.last_words!r}"
        self.is_refused = is_unauthorized(error)
        if self.is_refused and self._sign_in:
            cause += _HOW_TO_LIST
        # One caller's trouble is no outage, and its call's result names the cause.
        if cause != self.cause and (not self._on_demand or isinstance(ungroup(error), _BUGS)):
            log.warning("mcp.%s is unavailable, and will be tried again: %r", self._name, cause)
            if isinstance(ungroup(error), _BUGS):
                # The traceback goes as text, since its messages may quote a secret.
                trace = self._transport.secrets.hide("".join(traceback.format_exception(error)))
                log.error("mcp.%s: the cause may be a bug in Sojourn\n%s", self._name, trace)
        self.cause = cause


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with anyio.move_on_after(seconds):
        await event.wait()
    return event.is_set()
