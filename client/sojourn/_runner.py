"""Runs the client tool calls that appear on a link: claim, run, give the result.

The server grants one claim per call, and a function runs only after its claim was granted. That
alone keeps a call from running twice, whatever this process or another has seen.
"""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Iterable

import grpc

from sojourn import adapter
from sojourn import v1 as pb
from sojourn._errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    SojournError,
)
from sojourn._io import Cancel
from sojourn._link import Link
from sojourn._remote import Remote
from sojourn._tools import Tool, result_command
from sojourn.context import Context, Line
from sojourn.text import NOT_WHOLE

# These statuses mean that another client came first, or that the wait has ended.
_TOO_LATE = (
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ABORTED,
)


class _StoppableLine(Line):
    """Stops a call from any thread, since the blocking client gives each call a loop of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.stops: list[Cancel] = []

    def cancel(self) -> None:
        self.cancelled.set()
        for stop in self.stops:
            with contextlib.suppress(RuntimeError):  # The call has ended, and its loop with it.
                stop()

    async def run(self, tool: Tool, arguments_json: str, context: Context) -> pb.ToolResult:
        task = asyncio.ensure_future(adapter.run(tool, arguments_json, context))
        self.stops.append(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
        if self.cancelled:
            task.cancel()
        return await task


class ToolRunner:
    def __init__(self, remote: Remote, link: Link) -> None:
        self._remote = remote
        self._link = link
        self._replay_end = 0
        self.running: dict[str, Cancel] = {}

    def can_run(self, wait: pb.Wait) -> bool:
        return wait.client_tool.call.name in (self._remote.tools or ())

    def observe(self, update: pb.Update) -> None:
        if not self._remote.tools:
            return
        event = update.event
        if update.HasField("attached"):
            self._replay_end = update.attached.last_seq
            self.take_up(update.attached.waits)
        elif event.HasField("wait_started") and event.seq > self._replay_end:
            self._start(event.wait_started.wait)
        elif event.HasField("wait_ended"):
            cancel = self.running.pop(event.wait_ended.wait_id, None)
            if cancel and event.wait_ended.outcome != pb.WAIT_OUTCOME_SATISFIED:
                cancel()
        elif event.session_faulted.dropped:
            while self.running:
                self.running.popitem()[1]()

    def take_up(self, waits: Iterable[pb.Wait]) -> None:
        for wait in waits:
            self._start(wait)

    def _start(self, wait: pb.Wait) -> None:
        tool = (self._remote.tools or {}).get(wait.client_tool.call.name)
        if not tool or wait.client_tool.claimed or wait.id in self.running:
            return
        line = _StoppableLine()
        stop = self._remote.connection.io.spawn(self._serve(tool, wait, line))
        line.stops.append(stop)
        self.running[wait.id] = line.cancel

    async def _serve(self, tool: Tool, wait: pb.Wait, line: _StoppableLine) -> None:
        try:
            context = await self._context(tool, wait, line)
            await self._remote.submit(claim_tool=pb.ClaimToolCommand(wait_id=wait.id))
            run = functools.partial(line.run, tool, wait.client_tool.call.arguments_json, context)
            result = await self._remote.connection.io.invoke(run)
            await self._deliver(result_command(wait.id, result))
        except SojournError as error:
            if error.code not in _TOO_LATE:
                self._link.abort(error)

    async def _context(self, tool: Tool, wait: pb.Wait, line: Line) -> Context:
        """Tells a tool what a client can know. Only one that takes it is worth a request."""
        session = pb.Session(id=wait.child_session_id or self._remote.id)
        if tool.takes_context:
            # An end user cannot read a session's children.
            with contextlib.suppress(NotFoundError, PermissionDeniedError):
                request = pb.GetSessionRequest(session_id=session.id)
                session = (await self._remote.connection.ask("GetSession", request)).session
        identity = (
            f"{session.id}\0{session.create_time.ToMilliseconds()}\0{wait.client_tool.call.id}"
        )
        return Context(
            session_id=session.id,
            tenant="",
            agent=session.agent.name,
            turn=wait.turn,
            metadata=dict(session.metadata),
            owner=session.owner,
            idempotency_key=hashlib.sha256(identity.encode()).hexdigest()[:32],
            line=line,
        )

    async def _deliver(self, result: pb.ToolResultCommand) -> None:
        try:
            await self._remote.submit(tool_result=result)
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            result.ClearField("attachments")
            result.content = f"{NOT_WHOLE} its result was refused: {error}]"
            await self._remote.submit(tool_result=result)
