"""Follows one turn until it ends or needs someone."""

import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Generic, Self, cast

import grpc

from sojourn import v1 as pb
from sojourn._errors import TurnFailedError, code_of, seconds
from sojourn._link import Link
from sojourn._remote import Remote
from sojourn._reply import Chunk, Preview, Reply, Status, T, enum_word
from sojourn._runner import ToolRunner

_STOPPED: dict[int, Status] = {
    pb.SESSION_STATUS_WAITING: "waiting",
    pb.SESSION_STATUS_PAUSED: "paused",
}


class Follower:
    """Follows the turn that `send` starts, or else the turn with this number, or the latest."""

    def __init__(
        self,
        remote: Remote,
        send: pb.Command | None,
        turn: int,
        output: Any,
        timeout: float | None,
        until_done: bool,
    ) -> None:
        self.turn = turn
        self.announced = False
        self.reply: Reply[Any] | None = None
        self._remote = remote
        self._send = send
        self._output = output
        self._timeout = timeout
        self._until_done = until_done
        self._preview = Preview()
        self._text: str | None = None
        self._result: pb.TurnResult | None = None
        # No event says that a session has stopped to wait, so `_check` has to ask the server. A
        # turn that was seen to start cannot stop before a wait or a pause, so this flag saves
        # asking until one of those comes.
        self._may_stop = True

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """Yields an empty chunk once the turn's number is known, and then the turn's text."""
        spares = self._remote.connection.spares
        link = (spares.take(self._remote) if self._send else None) or Link(self._remote)
        runner = ToolRunner(self._remote, link)
        reusable = False
        try:
            if self._send:
                link.send(self._send)
            with link.deadline(self._timeout):
                while not (link.settled and (self._result or self.reply)):
                    await self._advance(link, runner)
                    if self.turn and not self.announced:
                        self.announced = True
                        yield Chunk()
                    chunks, self._preview.chunks = self._preview.chunks, []
                    for chunk in chunks:
                        yield chunk
            reusable = not (link.error or runner.running)
        finally:
            if reusable:
                spares.keep(self._remote, link)
            else:
                link.close()
        if self._result:
            self.reply = _final_reply(self.turn, self._result, self._output)

    async def _advance(self, link: Link, runner: ToolRunner) -> None:
        changed = False
        for update in await link.read():
            runner.observe(update)
            match update.WhichOneof("kind"):
                case "event":
                    changed = True
                    self._take(update.event, runner)
                case "delta" if update.delta.turn == self.turn:
                    self._preview.add(update.delta)
                case "attached":
                    changed = True
                    if not (self._send or self.turn):
                        self.turn = max(_live_turns(update.attached))
                case "ack":
                    if update.ack.duplicate and not self.turn:
                        link.close()  # Attaching again brings the text streamed so far.
                    self.turn = update.ack.turn
        known = self.turn or not self._send
        if changed and known and self._may_stop and not self._result:
            await self._check(link, runner)

    def _take(self, event: pb.Event, runner: ToolRunner) -> None:
        kind = event.WhichOneof("kind")
        if kind == "turn_queued" and self._send and event.command_id == self._send.id:
            self.turn = self.turn or event.turn
        elif kind in ("session_paused", "wait_started"):
            self._may_stop |= not (self._until_done or runner.can_run(event.wait_started.wait))
        elif event.turn != self.turn:
            return
        elif kind == "turn_started":
            self._may_stop = False
        elif kind == "assistant_message":
            self._text = event.assistant_message.text
            self._preview.complete(self._text)
        elif kind == "turn_finished":
            self._end(event)

    def _end(self, event: pb.Event) -> None:
        self.turn, self._result = event.turn, event.turn_finished.result
        if self._text is None:
            self._preview.complete(self._result.text)

    async def _check(self, link: Link, runner: ToolRunner) -> None:
        state = await self._remote.state()
        if state.last_seq != link.cursor:
            return  # More events are on their way, and will bring another check.
        runner.take_up(state)
        if not self.turn or self.turn not in _live_turns(state):
            self._end(await self._remote.ending(self.turn, state.last_seq))
        elif self._until_done:
            self._may_stop = False
        elif (status := _STOPPED.get(state.status)) and not any(
            wait.client_tool.claimed or runner.can_run(wait) for wait in state.waits
        ):
            self.reply = Reply(self.turn, status, self._text or "", waits=tuple(state.waits))


def _final_reply(turn: int, result: pb.TurnResult, output: Any) -> Reply[Any]:
    """Builds the reply of a turn that has ended. Raises TurnFailedError if the turn failed."""
    status = cast("Status", enum_word(pb.TurnStatus, result.status))
    reason = enum_word(pb.FinishReason, result.finish_reason) if result.finish_reason else ""
    reply = Reply(turn, status, result.text, reason, result.usage, None)
    if status == "failed":
        failure = result.failure
        error = TurnFailedError(failure.message, failure.reason, seconds(failure.retry_delay))
        error.code, error.reply = code_of(failure), reply
        raise error
    if not result.output_json:
        return reply
    load = json.loads if isinstance(output, Mapping | None) else output.model_validate_json
    try:
        return Reply(turn, status, result.text, reason, result.usage, load(result.output_json))
    except ValueError as problem:
        # A Pydantic model's validators can demand more than its schema says.
        error = TurnFailedError(f"the answer does not fit its type: {problem}", "INVALID_OUTPUT")
        error.code, error.reply = grpc.StatusCode.FAILED_PRECONDITION, reply
        raise error from problem


def _live_turns(state: pb.Session) -> Sequence[int]:
    return (state.active_turn, *state.queued_turns)


class AsyncStream(Generic[T]):
    """A turn's text as it comes. After the last chunk, `reply` says how the turn stands.

    Nothing is sent until the stream is entered or iterated. Leaving it never stops the turn.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._chunks = follower.chunks()

    @property
    def turn(self) -> int:
        """The turn's number, once the stream was entered or has yielded."""
        return self._follower.turn

    @property
    def reply(self) -> Reply[T]:
        """What `call` would have returned. The stream must have been read to its end."""
        if self._follower.reply is None:
            raise RuntimeError("a stream has its reply only once it was read to the end")
        return self._follower.reply

    async def finish(self) -> Reply[T]:
        """Skips the rest of the text and returns the reply."""
        async for _ in self._chunks:
            pass
        return self.reply

    async def close(self) -> None:
        """Stops following the turn."""
        await self._chunks.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        chunk = await anext(self._chunks)
        return chunk if chunk or chunk.discard else await anext(self._chunks)

    async def __aenter__(self) -> Self:
        if not self._follower.announced:
            await anext(self._chunks, None)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
