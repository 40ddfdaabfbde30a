"""Plays the client's part in one recorded turn, and in those that its background calls led to.

Every turn pauses at a checkpoint before each model call. That is where the player gives a steer or
cancels, so both come at the same point as in the recording, however fast the model is.
"""

import contextlib
import copy
import io
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import grpc

from sojourn import v1 as pb
from sojourn_server.config.fields import ASK_USER_NAME
from sojourn_server.core.calls.dispatch import RunTool
from sojourn_server.replay import recording, turns
from sojourn_server.replay.matching import Ignored, Matcher
from sojourn_server.replay.recording import Recording
from sojourn_server.replay.sandbox import READERS, Sandbox
from sojourn_server.replay.turns import Call, Steer, Subject, Turn
from sojourn_server.tools import results

NOT_RECORDED = "Not run: this is a replay, and the recording has no result for this call."


class Stuck(Exception):
    """The turn lacks something that a replay cannot give it."""


@dataclass(slots=True, eq=False)
class Take:
    """One recorded turn, and how far its replay has come."""

    recorded: Turn
    matcher: Matcher
    steers: deque[Steer]
    reviews: list[tuple[Subject, bool]]
    retries: list[str]
    number: int = 0
    """The turn of the private session in which it begins, or 0 while it has not."""
    message_seq: int = 0
    replies: int = 0
    replayed: Turn | None = None

    @classmethod
    def of(cls, turn: Turn, ignored: Ignored) -> "Take":
        matcher = Matcher(turn.calls, ignored)
        return cls(turn, matcher, deque(turn.steers), list(turn.reviews), list(turn.retried))


@dataclass(slots=True)
class Player:
    sandbox: Sandbox
    source: Recording
    takes: Sequence[Take]
    """A client's turn, and then those that brought the outcomes of background calls."""
    options: pb.TurnOptions
    secrets: Mapping[str, str]
    session_id: str = field(default_factory=lambda: f"replay-{uuid.uuid4()}")
    _by_turn: dict[int, Take] = field(default_factory=dict)
    _matches: dict[str, Call | None] = field(default_factory=dict)

    async def play(self, creation: pb.CreateSessionRequest) -> None:
        """Fills in each take's `replayed`. Raises Stuck, or the server's refusal."""
        creation.session_id = self.session_id
        self.options = copy.deepcopy(self.options)
        self.options.checkpoints.CopyFrom(pb.Checkpoints(before_model=True))
        self._check_tools(creation.agent.name)
        created = await self.sandbox.call("CreateSession", creation)
        self.sandbox.answers[self.session_id] = self._result
        try:
            first = self.takes[0]
            await self._send(first, first.recorded.queued.turn_queued.input)
            await self._follow(created.session.last_seq)
            await self._read_back()
        finally:
            with contextlib.suppress(grpc.RpcError):
                await self.sandbox.call(
                    "DeleteSession", pb.DeleteSessionRequest(session_id=self.session_id)
                )
            del self.sandbox.answers[self.session_id]

    def _check_tools(self, agent_name: str) -> None:
        """A turn that lacks some of its tools would show differences that are none."""
        policy = self.sandbox.policy
        for name in agent.tools if (agent := policy.config.agents.get(agent_name)) else ():
            if name in policy.unlisted:
                raise Stuck(f"mcp.{name} has not listed its tools: {policy.unlisted[name]}")
            if name in policy.unoffered:
                raise Stuck(
                    f"only a worker knows the tools of workers.{name}: name them with "
                    f"--worker {name}=MODULE:FUNCTION, or with `workers=`"
                )

    def _result(self, effect: RunTool) -> pb.ToolResult:
        call = self._by_turn[effect.context.turn].matcher.take(effect.call)
        if call is None or call.clearance == "refused":
            return results.failed(NOT_RECORDED)
        if call.result is None:
            return results.unknown("had not ended when the recording did")
        return self.source.as_returned(call.result)

    async def _follow(self, after_seq: int) -> None:
        request = pb.WatchSessionRequest(session_id=self.session_id, after_seq=after_seq)
        stream, idle_at = self.sandbox.call("WatchSession", request), 0
        try:
            async for response in stream:
                for event in (each.event for each in response.updates if each.HasField("event")):
                    await self._react(event)
                    if event.HasField("turn_finished") or event.seq == idle_at:
                        idle_at = await self._idle_at()
                    if event.seq == idle_at:
                        return
        finally:
            stream.cancel()
        raise Stuck("the private server ended the turn's stream")

    async def _idle_at(self) -> int:
        """The journal's last position if nothing is left to do, and otherwise 0."""
        request = pb.GetSessionRequest(session_id=self.session_id)
        session: pb.Session = (await self.sandbox.call("GetSession", request)).session
        busy = session.active_turn or session.queued_turns or session.background_calls
        return 0 if busy else session.last_seq

    async def _react(self, event: pb.Event) -> None:
        take = self._by_turn.get(event.turn)
        match event.WhichOneof("kind"):
            case "turn_queued" if event.turn_queued.call_id:
                self._outcome_came(event.turn, event.turn_queued.call_id)
            case "assistant_message" if take:
                take.replies += 1
                for call in (await self._whole(event)).assistant_message.tool_calls:
                    self._matches[call.id] = take.matcher.take(turns.call_in_reply(call))
            case "handed_off":
                self._check_tools(event.handed_off.agent.name)
            case "wait_started":
                await self._answer(take, event.wait_started.wait)
            case "session_paused":
                await self._at_checkpoint(take, event.turn)
            case "turn_finished" if take:
                await self._go_on(take, event.turn_finished.result)

    async def _whole(self, event: pb.Event) -> pb.Event:
        if not event.whole_blob_id:
            return event
        request = pb.ReadBlobRequest(session_id=self.session_id, blob_id=event.whole_blob_id)
        pieces = [piece.data async for piece in self.sandbox.call("ReadBlob", request)]
        return pb.Event.FromString(b"".join(pieces))

    def _outcome_came(self, number: int, call_id: str) -> None:
        if call := self._matches.get(call_id):
            for take in self.takes:
                if take.recorded.queued.turn_queued.call_id == call.call.id:
                    take.number, self._by_turn[number] = number, take

    async def _at_checkpoint(self, take: Take | None, number: int) -> None:
        if take is None or (take.recorded.was_cut_short and take.replies >= take.recorded.replies):
            await self._try(pb.Command(cancel=pb.CancelCommand(turn=number)))
            return
        while take.steers and take.steers[0].after_replies <= take.replies:
            message = self.source.as_sent(take.steers.popleft().message)
            steer = pb.SteerCommand(input=message, turn=number, after_step=True)
            await self._try(pb.Command(steer=steer))
        await self._try(pb.Command(resume=pb.ResumeCommand()))

    async def _answer(self, take: Take | None, wait: pb.Wait) -> None:
        if wait.HasField("review"):
            decision = pb.DECISION_APPROVE if self._approves(take, wait) else pb.DECISION_DENY
            review = pb.ReviewCommand(wait_id=wait.id, decision=decision)
            await self._try(pb.Command(review=review))
        elif wait.HasField("question"):
            text = call.answer if (call := self._matches.get(wait.question.call.id)) else ""
            answer = pb.AnswerCommand(wait_id=wait.id, text=text, decline=not text)
            await self._try(pb.Command(answer=answer))
        elif not wait.HasField("outage"):
            raise Stuck(wait.reason)

    def _approves(self, take: Take | None, wait: pb.Wait) -> bool:
        """An approved call gets its recorded result, and so the very words of a denial."""
        if (asked := wait.review.call).id:
            call = self._matches.get(asked.id)
            denied = call and call.result and call.result.outcome == pb.TOOL_OUTCOME_DENIED
            acts = asked.name in ("handoff", ASK_USER_NAME, *READERS)
            return not (denied and acts)
        if take and (subject := turns.subject_of(wait.review, take.message_seq)):
            for review in take.reviews:
                if review[0] == subject:
                    take.reviews.remove(review)
                    return review[1]
        return True

    async def _go_on(self, take: Take, result: pb.TurnResult) -> None:
        if result.failure.reason in take.retries:
            take.retries.remove(result.failure.reason)
            if ack := await self._try(pb.Command(retry=pb.RetryCommand())):
                self._by_turn[ack.turn] = take
        elif take.steers and result.status == pb.TURN_STATUS_COMPLETED:
            # The model has answered before it saw this steer, which then asks for another reply.
            await self._send(take, take.steers.popleft().message)

    async def _send(self, take: Take, message: pb.Input) -> None:
        send = pb.SendCommand(input=self.source.as_sent(message), options=self.options)
        ack = await self._submit(pb.Command(send=send, secrets=self.secrets))
        self._by_turn[ack.turn] = take
        if not take.number:
            take.number, take.message_seq = ack.turn, ack.seq

    async def _submit(self, command: pb.Command) -> pb.Ack:
        request = pb.SubmitRequest(session_id=self.session_id, command=command)
        ack: pb.Ack = (await self.sandbox.call("Submit", request)).ack
        return ack

    async def _try(self, command: pb.Command) -> pb.Ack | None:
        """The turn may have ended by itself meanwhile, as one does whose time runs out."""
        try:
            return await self._submit(command)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:
                raise
        return None

    async def _read_back(self) -> None:
        request = pb.ExportSessionRequest(session_id=self.session_id)
        pieces = [piece.data async for piece in self.sandbox.call("ExportSession", request)]
        joined = {n: take.number for n, take in self._by_turn.items() if n != take.number}
        for turn in turns.read(await recording.read(io.BytesIO(b"".join(pieces))), joined):
            if take := self._by_turn.get(turn.number):
                take.replayed = turn
