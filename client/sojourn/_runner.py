"""Runs the client tool calls that appear on a link: claim, run, give the result.

The server grants one claim per call, and a function runs only after its claim was granted. That
alone keeps a call from running twice, whatever this process or another has seen.
"""

import asyncio
from collections.abc import Iterable

import grpc

from sojourn import v1 as pb
from sojourn._errors import InvalidArgumentError, ResourceExhaustedError, SojournError
from sojourn._io import Cancel, cancelling
from sojourn._link import Link
from sojourn._remote import Remote
from sojourn._tools import Tool, result_command

# These statuses mean that another client came first, or that the wait has ended.
_TOO_LATE = (
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ABORTED,
)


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
        if tool and not wait.client_tool.claimed and wait.id not in self.running:
            self.running[wait.id] = self._remote.connection.io.spawn(self._serve(tool, wait))

    async def _serve(self, tool: Tool, wait: pb.Wait) -> None:
        try:
            await self._remote.submit(claim_tool=pb.ClaimToolCommand(wait_id=wait.id))
            await self._deliver(await self._run(tool, wait))
        except SojournError as error:
            if error.code not in _TOO_LATE:
                self._link.abort(error)

    async def _run(self, tool: Tool, wait: pb.Wait) -> pb.ToolResultCommand:
        try:
            function = tool.bind(wait.client_tool.call.arguments_json)
            return result_command(wait.id, await self._remote.connection.io.invoke(function))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and cancelling():
                raise
            problem = f"{type(error).__name__}: {error}".removesuffix(": ")
            return result_command(wait.id, problem, is_error=True)

    async def _deliver(self, result: pb.ToolResultCommand) -> None:
        try:
            await self._remote.submit(tool_result=result)
        except (InvalidArgumentError, ResourceExhaustedError) as error:
            problem = f"The tool ran, but its result was refused: {error}"
            await self._remote.submit(tool_result=result_command(result.wait_id, problem, True))
