"""A process that offers functions as tools, and runs their calls for any session."""

import asyncio
import contextlib
import json
import logging
import random
import signal
import threading
import time
from collections.abc import AsyncIterator, Iterable
from types import MappingProxyType
from typing import Any

import grpc

from sojourn import adapter, forks
from sojourn import v1 as pb
from sojourn._client import DEFAULT_ADDRESS
from sojourn._endpoint import Endpoint, Tls
from sojourn._errors import SojournError, UnavailableError, invalid
from sojourn._io import AsyncIO
from sojourn._messages import build
from sojourn._token import JudgedRpc, Refusals, Token, TokenRefusedError, TokenSource
from sojourn._tools import Tool, Tools, by_name
from sojourn.adapter.results import LEFT_OUT
from sojourn.adapter.values import MAX_RESULT_BYTES
from sojourn.context import Context
from sojourn.progress import PacedLine

DEFAULT_SLOTS = 32
_LONGEST_PAUSE = 1.0
_WELCOME_TIMEOUT = 30
_WATCH_SECONDS = 0.25
_FRAMING_BYTES = 16
_CANCELLED = pb.ToolResult(content="It was cancelled.")
_NO_USE_RETRYING = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.UNIMPLEMENTED,
)
log = logging.getLogger("sojourn.worker")

_Outbox = asyncio.Queue[pb.WorkRequest | None]


class Worker:
    """Serves the tools of the `[workers.NAME]` section in a server's config.

    It runs up to `slots` calls at once, and outlasts any absence of the server. Each of `lifespan`
    is entered before the first call and left after the last. The other options are `Client`'s.
    """

    def __init__(
        self,
        name: str,
        tools: Tools,
        address: str = DEFAULT_ADDRESS,
        *,
        slots: int = DEFAULT_SLOTS,
        lifespan: Iterable[Any] = (),
        token: TokenSource = None,
        tls: bool | Tls = False,
        allow_cleartext_token: bool = False,
    ) -> None:
        self._tools = by_name(tools)
        if slots < 1:
            raise invalid("slots must be at least 1")
        definitions = map(_definition, self._tools.values())
        self._offer = build(pb.WorkerOffer, name=name, tools=list(definitions), slots=slots)
        self._lifespan = list(lifespan)
        guards_token = bool(token) and not allow_cleartext_token
        self._endpoint = Endpoint(address, tls, guards_token=guards_token)
        self._token = Token(token)
        self.connected = threading.Event()
        """It is set while a server has this worker's offer."""
        forks.leave_grpc_behind()
        self._calls: dict[str, _Running] = {}
        self._outbox: _Outbox | None = None
        self._lease = self._safe_until = 0.0
        self._draining = False
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self) -> None:
        """Serves until SIGTERM or Ctrl-C, and then drains. A second signal stops it at once."""

        async def main() -> None:
            serving, loop = asyncio.ensure_future(self.serve()), asyncio.get_running_loop()
            stop = lambda: serving.cancel() if self._draining else self.drain()  # noqa: E731
            if threading.current_thread() is threading.main_thread():
                forks.on_stop_signals(lambda *_: loop.call_soon_threadsafe(stop))
            with contextlib.suppress(asyncio.CancelledError):
                await serving

        handlers = {number: signal.getsignal(number) for number in forks.STOP_SIGNALS}
        try:
            asyncio.run(main())
        finally:
            for number, handler in handlers.items():
                if signal.getsignal(number) is not handler:
                    signal.signal(number, handler)

    def drain(self) -> None:
        """Takes no more calls, so that `run` or `serve` returns once every result is stored.

        Any thread may call it.
        """
        self._draining = True
        if self._loop:
            with contextlib.suppress(RuntimeError):  # The worker has stopped already.
                self._loop.call_soon_threadsafe(self._send, pb.WorkRequest(drain=pb.Drain()))

    async def serve(self) -> None:
        """Serves on this event loop until it has drained. It raises if the server refuses it."""
        self._loop, io = asyncio.get_running_loop(), AsyncIO(self._endpoint)
        async with adapter.lifespans(self._lifespan):
            watching = asyncio.create_task(self._watch_loop())
            try:
                await self._stay_connected(io)
            finally:
                watching.cancel()
                for running in self._calls.values():
                    running.task.cancel()
                await io.close()

    async def _watch_loop(self) -> None:
        """Names the true cause of a lost lease, which would otherwise look like a silent server."""
        while True:
            began = time.monotonic()
            await asyncio.sleep(_WATCH_SECONDS)
            if 0 < self._lease / 3 < (late := time.monotonic() - began - _WATCH_SECONDS):
                log.warning(
                    "no heartbeat could be sent for %.1f s: the process was frozen, or an async "
                    "tool blocked the event loop. Write such a tool with `def`",
                    late,
                )

    async def _stay_connected(self, io: AsyncIO) -> None:
        pause, refusals = 0.0, Refusals(io)
        while self._calls or not self._draining:
            try:
                await self._converse(io)
                return
            except TokenRefusedError as error:
                await refusals.pause(error)
            except SojournError as error:
                if error.code in _NO_USE_RETRYING:
                    raise
                if self.connected.is_set() or not pause:
                    pause = 0.02
                    log.warning("no server at %s, so this waits: %s", self._endpoint.address, error)
            finally:
                self.connected.clear()
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _converse(self, io: AsyncIO) -> None:
        """One stream. It returns only where the server has ended it because of a drain."""
        bearer = await self._token.bearer(io)
        outbox: _Outbox = asyncio.Queue()
        self._offer.tickets[:] = self._calls
        outbox.put_nowait(pb.WorkRequest(offer=self._offer))
        offered_at = time.monotonic()
        stream = JudgedRpc(io.open("Work", _frames(outbox), bearer.metadata), bearer)
        beating = None
        try:
            async with asyncio.timeout(_WELCOME_TIMEOUT) as silence:
                while (frame := await stream.read()) is not None:
                    if frame.HasField("welcome"):
                        self._welcomed(frame.welcome, outbox, offered_at)
                        beating = asyncio.create_task(self._beat(frame.welcome))
                    else:
                        self._take(frame)
                    if frame.HasField("welcome") or frame.HasField("heartbeat"):
                        # Half a lease is left, in which to connect again and keep the calls.
                        silence.reschedule(asyncio.get_running_loop().time() + self._lease / 2)
        except TimeoutError:
            raise UnavailableError("the server has fallen silent") from None
        finally:
            self._outbox = None
            stream.cancel()
            outbox.put_nowait(None)  # This ends the task in which gRPC reads the outbox.
            if beating:
                beating.cancel()
        if not self._draining:
            raise UnavailableError("the server ended the stream")

    def _welcomed(self, welcome: pb.WorkerWelcome, outbox: _Outbox, offered_at: float) -> None:
        self._offer.resume_key, self._outbox = welcome.resume_key, outbox
        self._lease = welcome.lease.ToTimedelta().total_seconds()
        self._safe_until = offered_at + self._lease
        for running in self._calls.values():
            if running.result:
                self._send(running.result)
        if self._draining:
            self._send(pb.WorkRequest(drain=pb.Drain()))
        self.connected.set()
        tools = ", ".join(self._tools)
        log.info("serving %s as the worker %s: %s", self._offer.name, welcome.worker_id, tools)

    async def _beat(self, welcome: pb.WorkerWelcome) -> None:
        while True:
            await asyncio.sleep(welcome.heartbeat_interval.ToTimedelta().total_seconds())
            self._send(pb.WorkRequest(heartbeat=pb.Heartbeat(time=time.monotonic_ns())))

    def _send(self, frame: pb.WorkRequest) -> None:
        if self._outbox is not None:
            self._outbox.put_nowait(frame)

    def _take(self, frame: pb.WorkResponse) -> None:
        match frame.WhichOneof("kind"):
            case "heartbeat":
                self._safe_until = frame.heartbeat.time / 1e9 + self._lease
            case "call" if frame.call.ticket not in self._calls:
                if time.monotonic() >= self._safe_until:
                    # This process was frozen or cut off, and the call may be another's by now.
                    raise UnavailableError("the lease may have run out")
                self._begin(frame.call)
            case "cancel" if running := self._calls.get(frame.cancel):
                running.cancel(self._lease)
            case "settled":
                self._calls.pop(frame.settled, None)

    def _begin(self, given: pb.WorkerCall) -> None:
        def show(progress: pb.ToolProgress) -> None:
            told = pb.WorkerProgress(ticket=given.ticket, progress=progress)
            self._send(pb.WorkRequest(progress=told))

        def ended(task: asyncio.Task[pb.ToolResult]) -> None:
            result = _CANCELLED if task.cancelled() else task.result()
            running.result = _frame_of(given, result)
            self._send(running.result)

        context = _context(given.context, PacedLine(show))
        running = _Running(self._tools[given.call.name], given.call.arguments_json, context)
        running.task.add_done_callback(ended)
        self._calls[given.ticket] = running


class _Running:
    """A call from its start until the server has settled it."""

    def __init__(self, tool: Tool, arguments_json: str, context: Context) -> None:
        self.task = asyncio.create_task(adapter.run(tool, arguments_json, context))
        self.result: pb.WorkRequest | None = None
        self._tool = tool
        self._context = context

    def cancel(self, patience: float) -> None:
        """A thread cannot be stopped, so it keeps its slot for a while, in which it may return."""
        self._context.cancelled.set()
        delay = 0 if self._tool.is_async else patience
        asyncio.get_running_loop().call_later(delay, self._give_up)

    def _give_up(self) -> None:
        if self.task.cancel() and not self._tool.is_async:
            log.warning("%s runs on after a cancel, and its slot is given away", self._tool.name)


async def _frames(outbox: _Outbox) -> AsyncIterator[pb.WorkRequest]:
    while (frame := await outbox.get()) is not None:
        yield frame


def _definition(tool: Tool) -> pb.ToolDefinition:
    given = tool.definition
    if given.needs_review or given.HasField("timeout"):
        raise invalid(f"{tool.name}: a worker's review and timeout are set in the server's config")
    return pb.ToolDefinition(
        name=given.name, description=given.description, parameters_json=given.parameters_json
    )


def _context(given: pb.CallContext, line: PacedLine) -> Context:
    return Context(
        session_id=given.session_id,
        tenant=given.tenant,
        agent=given.agent,
        turn=given.turn,
        metadata=MappingProxyType(dict(given.metadata)),
        owner=given.owner,
        data=json.loads(given.context_json or "null"),
        idempotency_key=given.idempotency_key,
        secrets=MappingProxyType(dict(given.secrets)),
        line=line,
    )


def _frame_of(call: pb.WorkerCall, result: pb.ToolResult) -> pb.WorkRequest:
    frame = pb.WorkRequest(
        result=pb.WorkerResult(
            ticket=call.ticket,
            content=result.content,
            is_error=result.outcome != pb.TOOL_OUTCOME_SUCCEEDED,
            attachments=result.attachments,
            inexact=result.inexact,
            secrets=call.context.secrets,
        )
    )
    if frame.ByteSize() > MAX_RESULT_BYTES:
        _cut_to_fit(frame.result)
    return frame


def _cut_to_fit(result: pb.WorkerResult) -> None:
    """Secrets add to a result. One that is too large would end each stream that it is sent on."""
    result.inexact = True
    text, result.content = result.content.encode(), f"\n{LEFT_OUT}"
    while (room := MAX_RESULT_BYTES - _FRAMING_BYTES - result.ByteSize()) < 0:
        del result.attachments[-1]
    result.content = text[:room].decode(errors="ignore") + result.content
