"""The calls under way on one server, and the questions that it asks their users meanwhile."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.core.calls.questions import MAX_QUESTION_CHARS
from sojourn_server.errors import Fault
from sojourn_server.hooks import Context
from sojourn_server.slices import sliced
from sojourn_server.text import start_and_end

STRAY_SECONDS = 600
"""For at least this long, a call that was given up may still be running on the server."""

_DECLINED = types.ElicitResult(action="decline")
_CANCELLED = types.ElicitResult(action="cancel")

# The SDK handles what comes on a request's own stream, or in its answer, in its sender's context.
_current: ContextVar["Call | None"] = ContextVar("mcp_call", default=None)

log = logging.getLogger(__name__)


class Call:
    def __init__(self, context: Context, hide: Callable[[str], str]) -> None:
        self.session = context.tenant, context.session_id
        self.can_ask = context.line.can_ask
        self.has_arrived = False
        """Whether the server has begun on it, as a question or the answer to a round shows."""
        self.notes: dict[str, None] = {}
        """What the model must be told beside the result, in order and each once."""
        self.context = context
        self.hide = hide
        self._clock: asyncio.Timeout | None = None
        self._one_question = asyncio.Lock()
        self._asking: asyncio.Task[pb.WaitEnded] | None = None

    @contextlib.asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        """Times the call, and withdraws its open question when it ends."""
        async with asyncio.timeout(seconds) as self._clock:
            try:
                yield
            finally:
                self._clock = None
                if self._asking:
                    self._asking.cancel()

    async def report(self, progress: float, total: float | None, message: str | None) -> None:
        if self._clock:
            self.context.progress(self.hide(message or ""), done=progress, total=total)

    def decline(self, why: str) -> types.ElicitResult:
        self.notes[f"[The user was not shown a question from the server: {why}]"] = None
        return _DECLINED

    async def ask(self, request: types.ElicitRequestFormParams) -> types.ElicitResult:
        self.has_arrived = True
        text = start_and_end(self.hide(request.message), MAX_QUESTION_CHARS)
        if not self.can_ask:
            return self.decline(f"this agent cannot ask. It was: {text}")
        schema_json = self.hide(schemas.as_json(request.requested_schema))
        try:
            await sliced(schemas.check_schema, "its form", schema_json)
        except Fault as fault:
            return self.decline(fault.message)
        async with self._one_question:
            ended = await self._wait_for(pb.QuestionWait(text=text, schema_json=schema_json))
        if ended.outcome == pb.WAIT_OUTCOME_SATISFIED:
            # An answer that MCP cannot carry counts as none.
            with contextlib.suppress(ValueError):
                return types.ElicitResult(action="accept", content=schemas.parse(ended.answer))
        return _DECLINED if ended.outcome == pb.WAIT_OUTCOME_DENIED else _CANCELLED

    async def _wait_for(self, question: pb.QuestionWait) -> pb.WaitEnded:
        if self._clock is None or self._clock.expired():
            return pb.WaitEnded()
        # A request from the server is handled outside the call's task, and so outside its cancel.
        self._asking = asking = asyncio.create_task(self.context.line.ask(question))
        try:
            with self._clock_stopped(self._clock):
                await asyncio.wait([asking])
        finally:
            asking.cancel()
        return pb.WaitEnded() if asking.cancelled() else asking.result()

    @contextlib.contextmanager
    def _clock_stopped(self, clock: asyncio.Timeout) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        left = (clock.when() or 0) - now()
        clock.reschedule(None)
        try:
            yield
        finally:
            if self._clock:
                clock.reschedule(now() + left)


class Calls:
    """Sessions share a connection, so each question must be tied to the call that caused it."""

    def __init__(self, name: str, timeout: float, *, any_can_ask: bool) -> None:
        self._name = name
        self._timeout = timeout
        self.any_can_ask = any_can_ask
        self._running: set[Call] = set()
        # The two sessions that last gave up a call, and when. One of two is always another's.
        self._strays: dict[tuple[str, str], float] = {}

    def __bool__(self) -> bool:
        return bool(self._running)

    def begin_connection(self) -> None:
        self._strays.clear()

    @contextlib.asynccontextmanager
    async def running(self, call: Call) -> AsyncIterator[None]:
        self._running.add(call)
        token = _current.set(call)
        try:
            async with call.within(self._timeout):
                yield
        except BaseException as error:
            if isinstance(error, ConnectionClosedError) or not isinstance(error, MCPError):
                others = [each for each in self._strays.items() if each[0] != call.session]
                self._strays = dict([*others[-1:], (call.session, time.monotonic())])
            raise
        finally:
            _current.reset(token)
            self._running.remove(call)

    async def offer(self, message: Any, call_next: Any) -> dict[str, Any]:
        """Middleware that takes elicitation out of our capabilities where nobody could answer."""
        call = _current.get()
        if not (call.can_ask if call else self.any_can_ask):
            if stated := message.meta.get(types.CLIENT_CAPABILITIES_META_KEY):
                key = types.CLIENT_CAPABILITIES_META_KEY
                message = message.with_meta({key: _without_elicitation(stated)})
            elif message.method == "initialize":
                fewer = _without_elicitation(message.params["capabilities"])
                message = replace(message, params={**message.params, "capabilities": fewer})
        result: dict[str, Any] = await call_next(message)
        if call and message.method == "tools/call":
            call.has_arrived = True
        return result

    async def elicit(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult:
        assert isinstance(params, types.ElicitRequestFormParams)  # The SDK refuses other modes.
        if call := _current.get() or self._only_call():
            return await call.ask(params)
        log.warning(
            "mcp.%s asked a question that no one call is known to have caused: reach it over HTTP,"
            ' or set protocol = "modern" if its tools can ask in that revision',
            self._name,
        )
        for call in self._running:
            call.decline("it may have been for another call. If this one needed it, try later")
        return _DECLINED

    def _only_call(self) -> Call | None:
        if len(self._running) != 1:
            return None
        (call,) = self._running
        since = time.monotonic() - max(self._timeout, STRAY_SECONDS)
        recent = {session for session, given_up in self._strays.items() if given_up > since}
        return call if recent <= {call.session} else None


def _without_elicitation(capabilities: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in capabilities.items() if key != "elicitation"}
