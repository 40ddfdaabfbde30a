"""Follows one turn until it ends or needs someone."""

import json
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, Self, TypedDict, cast

import grpc

from sojourn import v1 as pb
from sojourn._errors import NotFoundError, TurnFailedError, code_of, error_for, seconds
from sojourn._link import Link
from sojourn._messages import check_names, time_limit
from sojourn._remote import Remote
from sojourn._reply import Chunk, Preview, Reply, Status, T, enum_word
from sojourn._runner import ToolRunner
from sojourn.durations import Duration


class FollowOptions(TypedDict, total=False):
    """How to wait for a turn. The callbacks run where the turn is read, and must not block."""

    timeout: Duration | None
    """After this long DeadlineExceededError is raised, and the turn goes on."""
    until_done: bool
    """Waits through reviews, questions and pauses, for someone else to end them."""
    on_outage: Callable[[pb.Wait | None], object] | None
    """It gets the wait after each try that meets an outage, and None once the model answers."""
    on_progress: Callable[[pb.ToolProgress], object] | None
    """It gets the progress of the session's running calls, those in the background too."""
    on_update: Callable[[pb.Update], object] | None
    """It gets all that the session's stream brings meanwhile, as `updates` would yield it."""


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
        options: FollowOptions,
    ) -> None:
        check_names(options, FollowOptions.__optional_keys__)
        self.turn = turn
        self.announced = False
        self.reply: Reply[Any] | None = None
        self._remote = remote
        self._send = send
        self.secrets: Mapping[str, str] = send.secrets if send else {}
        """Those to give to a call that waits for them."""
        self._output = output
        self._timeout = time_limit(options.get("timeout"))
        self._until_done = options.get("until_done")
        self._on_outage = options.get("on_outage")
        self._on_progress = options.get("on_progress")
        self._on_update = options.get("on_update")
        self._preview = Preview()
        self._outages: set[str] = set()
        self._message: pb.AssistantMessage | None = None
        self._ending: pb.Event | None = None
        self._acked_seq = 0

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """Yields an empty chunk once the turn's number is known, and then the turn's text."""
        spares = self._remote.connection.spares
        link = (spares.take(self._remote) if self._send else None) or Link(self._remote)
        runner = ToolRunner(self._remote, link)
        reusable = False
        try:
            if self._send:
                link.send(self._send, self._remote.left_at)
            with link.deadline(self._timeout):
                while not (link.settled and (self._ending or self.reply)):
                    await self._advance(link, runner)
                    if self.turn and not self.announced:
                        self.announced = True
                        yield Chunk()
                    chunks, self._preview.chunks = self._preview.chunks, []
                    for chunk in chunks:
                        yield chunk
            reusable = not (link.error or runner.running)
        finally:
            self._remote.left_at = link.cursor if reusable else None
            if reusable:
                spares.keep(self._remote, link)
            else:
                link.close()
        if self._ending:
            result = self._ending.turn_finished.result
            if self._message is None and result.finish_reason:
                self._message = await self._remote.last_message(self.turn, self._ending.seq)
            self.reply = _final_reply(self._reply("completed"), result, self._output)

    async def _advance(self, link: Link, runner: ToolRunner) -> None:
        current = True
        for update in await link.read():
            runner.observe(update)
            if self._on_update:
                self._on_update(update)
            match update.WhichOneof("kind"):
                case "event":
                    self._take(update.event)
                case "delta" if update.delta.turn == self.turn:
                    if update.delta.text or update.delta.reasoning:
                        self._answered()
                    self._preview.add(update.delta)
                case "progress" if self._on_progress:
                    self._on_progress(update.progress)
                case "attached":
                    self._attached(update.attached)
                case "ack":
                    if update.ack.duplicate and not self.turn:
                        link.close()  # Attaching again brings the text streamed so far.
                        current = False
                    self.turn, self._acked_seq = update.ack.turn, update.ack.seq
        # An ack can overtake its events, and `attached` comes before the events that led to it.
        current &= (link.cursor or 0) >= max(self._acked_seq, link.standing.seq)
        if current and link.settled and not self._ending:
            await self._check(link, runner)

    def _attached(self, state: pb.Session) -> None:
        if not (self._send or self.turn):
            self.turn = max((state.active_turn, *state.queued_turns))

    def _take(self, event: pb.Event) -> None:
        kind = event.WhichOneof("kind")
        if kind == "turn_queued" and self._send and event.command_id == self._send.id:
            # A rewind also queues the outcomes of the background calls that it ends.
            self.turn = self.turn or (0 if event.turn_queued.call_id else event.turn)
        elif event.turn != self.turn:
            return
        elif kind == "assistant_message":
            self._answered()
            self._message = event.assistant_message
            self._preview.complete(self._message.text)
        elif kind == "turn_finished":
            self._end(event)

    def _end(self, event: pb.Event) -> None:
        self.turn, self._ending = event.turn, event
        if self._message is None:
            self._preview.complete(event.turn_finished.result.text)

    async def _check(self, link: Link, runner: ToolRunner) -> None:
        standing = link.standing
        waits = list(standing.waits.values())
        if self.turn not in standing.turns:
            self._end(await self._remote.ending(self.turn, standing.seq))
        elif status := _STOPPED.get(standing.status):
            runner.take_up(waits)
            # The waits of background calls do not hold this turn up.
            waits = [wait for wait in waits if wait.turn]
            served = any(wait.client_tool.claimed or runner.can_run(wait) for wait in waits)
            served |= await self._give_secrets_again(waits)
            if not (served or self._until_done):
                self.reply = replace(self._reply(status), waits=tuple(waits))
        elif self._on_outage:
            for wait in waits:
                if wait.HasField("outage") and wait.id not in self._outages:
                    self._outages.add(wait.id)
                    self._on_outage(wait)

    async def _give_secrets_again(self, waits: list[pb.Wait]) -> bool:
        """A server that has restarted has lost the secrets that this client still holds."""
        for wait in waits:
            if wait.turn == self.turn and any(name in self.secrets for name in wait.secret.names):
                await self._remote.give_secrets(wait.id, dict(self.secrets), was_seen=True)
                return True
        return False

    def _answered(self) -> None:
        if self._outages and self._on_outage:
            self._outages.clear()
            self._on_outage(None)

    def _reply(self, status: Status) -> Reply[Any]:
        said = self._message or pb.AssistantMessage()
        sources, version = tuple(said.sources), said.model_version
        return Reply(self.turn, status, said.text, sources=sources, model_version=version)


class OutcomeFollower(Follower):
    """Follows the turn that brings a background call's outcome. An empty id means the latest."""

    def __init__(self, remote: Remote, call_id: str, output: Any, options: FollowOptions) -> None:
        super().__init__(remote, None, 0, output, options)
        self._call_id = call_id
        self._is_pending = False

    def _attached(self, state: pb.Session) -> None:
        """The latest turn is of no interest here."""

    def _take(self, event: pb.Event) -> None:
        if self._is_pending and event.turn_queued.call_id == self._call_id:
            self.turn = event.turn
        elif event.session_faulted.dropped:
            self._is_pending = False
        if self.turn:
            super()._take(event)

    async def _check(self, link: Link, runner: ToolRunner) -> None:
        if not (self.turn or self._is_pending):
            await self._find(link.standing.seq)
        if self.turn:
            await super()._check(link, runner)

    async def _find(self, last_seq: int) -> None:
        turns: dict[str, int] = {}
        dropped = False
        async for event in self._remote.backward(last_seq):
            turns[event.turn_queued.call_id] = event.turn
            dropped |= event.session_faulted.dropped
            if (found := event.call_deferred.result.call_id) and self._call_id in ("", found):
                self._call_id, self.turn = found, turns.get(found, 0)
                if dropped and not self.turn:
                    problem = "a fault of the server ended the call"
                    raise error_for(grpc.StatusCode.INTERNAL, problem, "INTERNAL")
                self._is_pending = True
                return
        problem = f"the session {self._remote.id} has no background call {self._call_id or 'yet'}"
        raise NotFoundError(problem, "CALL_NOT_FOUND")


def _final_reply(reply: Reply[Any], result: pb.TurnResult, output: Any) -> Reply[Any]:
    """Completes the reply of a turn that has ended. Raises TurnFailedError if the turn failed."""
    status = cast("Status", enum_word(pb.TurnStatus, result.status))
    reason = enum_word(pb.FinishReason, result.finish_reason) if result.finish_reason else ""
    reply = replace(
        reply, status=status, text=result.text, finish_reason=reason, usage=result.usage
    )
    if status == "failed":
        failure = result.failure
        error = TurnFailedError(failure.message, failure.reason, seconds(failure.retry_delay))
        error.code, error.reply = code_of(failure), reply
        error.provider_request_id = failure.provider_request_id
        raise error
    if not result.output_json:
        return reply
    load = json.loads if isinstance(output, Mapping | None) else output.model_validate_json
    try:
        return replace(reply, output=load(result.output_json))
    except ValueError as problem:
        # A Pydantic model's validators can demand more than its schema says.
        error = TurnFailedError(f"the answer does not fit its type: {problem}", "INVALID_OUTPUT")
        error.code, error.reply = grpc.StatusCode.FAILED_PRECONDITION, reply
        raise error from problem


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
