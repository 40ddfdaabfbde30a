"""Finds in a journal what each turn was given and what it did.

A recording and its replay are both read by this, so the two are described in the same terms.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.api.archive import bad_export
from sojourn_server.config.fields import ASK_USER_NAME
from sojourn_server.core.calls.state import call_of
from sojourn_server.core.context.prompt import Selection
from sojourn_server.core.proof import Proof
from sojourn_server.core.units import add_usage
from sojourn_server.models.history import ProviderState
from sojourn_server.replay.recording import Recording
from sojourn_server.replay.setting import ClientSettings

Clearance = Literal["", "allowed", "reviewed", "refused"]
Subject = Literal["message", "reply"]


@dataclass(slots=True, eq=False)
class Call:
    call: pb.ToolCall
    """With its arguments as the guards see them."""
    reply: int
    """Which of its turn's replies asked for it, counting from 1."""
    clearance: Clearance = ""
    """What the server's checks made of it. It is empty where the call never came before them."""
    background: bool = False
    result: pb.ToolResult | None = None
    answer: str = ""
    """What the user said, where the call is a question."""
    awaited_secrets: bool = False


class Steer(NamedTuple):
    after_replies: int
    """How many replies the model had given when it was first shown this."""
    message: pb.Input


@dataclass(slots=True, eq=False)
class Turn:
    """One message and the work that answered it, with the retries of that work."""

    number: int
    queued: pb.Event
    settings: ClientSettings | None = None
    """It is None for a turn that never began."""
    earlier: Selection | None = None
    """What the model was sent before the turn's message."""
    replies: int = 0
    models: set[str] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)
    steers: list[Steer] = field(default_factory=list)
    blocked_steers: int = 0
    reviews: list[tuple[Subject, bool]] = field(default_factory=list)
    """The reviews of its message and its replies, each with whether it was approved."""
    retried: list[str] = field(default_factory=list)
    """The reasons of the failures that a client retried."""
    result: pb.TurnResult | None = None
    usage: pb.Usage = field(default_factory=pb.Usage)
    origin: "Turn | None" = None
    """Where its message is a background call's outcome: the turn that made the call."""
    obstacle: str = ""
    """Why it cannot be replayed."""
    notes: list[str] = field(default_factory=list)

    @property
    def was_cut_short(self) -> bool:
        """Whether it was cancelled, or was still open when it was recorded."""
        return self.result is None or self.result.status == pb.TURN_STATUS_CANCELLED


def call_in_reply(call: pb.ToolCall) -> pb.ToolCall:
    """The call as waits and runners get it."""
    return pb.ToolCall(
        id=call.id,
        name=call.name,
        arguments_json=call.read_arguments_json or call.arguments_json,
        left_out_json=call.left_out_json,
    )


def read(recording: Recording, joined: Mapping[int, int] | None = None) -> list[Turn]:
    """`joined` names turns that count as part of an earlier one. Raises a Fault for a bad file."""
    reader = _Reader(joined or {})
    for seq, event in enumerate(recording.events, 1):
        try:
            reader.take(event)
        except Exception as error:
            raise bad_export(f"event {seq} does not follow from those before it") from error
    if seq := reader.proof.unexcused:
        raise bad_export(f"event {seq} does not follow from those before it")
    return reader.finish(recording)


class _Reader:
    """Has a method for each kind of event that matters, which sees the state before that event."""

    def __init__(self, joined: Mapping[int, int]) -> None:
        self.proof = Proof()
        self._joined = joined
        self._turns: dict[int, Turn] = {}
        self._calls: dict[str, tuple[Turn, Call]] = {}
        self._unseen_steers: dict[int, pb.Input] = {}
        self._redacted: set[int] = set()
        self._asked: set[Turn] = set()
        self._answer = ""

    def take(self, event: pb.Event) -> None:
        state, kind = self.proof.state, event.WhichOneof("kind")
        try:
            if method := getattr(self, f"_on_{kind}", None):
                method(event, getattr(event, str(kind)))
        except LookupError:
            # The proof accepts such an event only in a journal that was salvaged.
            if turn := self._turns.get(event.turn):
                turn.obstacle = "a fault of the server has left its record incomplete"
        self.proof.take(event)
        by_client = kind in ("agent_updated", "client_tools_set")
        if by_client and state.active and not event.agent_updated.by_config:
            self._settings_changed(self._turns[state.active.number])

    def finish(self, recording: Recording) -> list[Turn]:
        if active := self.proof.state.active:
            # An open turn has no result yet to say what it has spent.
            unfinished = self._turns[active.number]
            unfinished.usage = add_usage(unfinished.usage, active.usage)
        for seq in self._redacted:
            event = recording.events[seq - 1]
            call_id = event.tool_finished.result.call_id
            turn = (
                self._calls[call_id][0] if call_id in self._calls else self._turns.get(event.turn)
            )
            if turn and not event.HasField("context_compacted"):
                turn.obstacle = "a part of it was redacted"
        turns = [turn for turn in dict.fromkeys(self._turns.values()) if _is_of_interest(turn)]
        for turn in turns:
            turn.obstacle = turn.obstacle or _obstacle(turn)
            if turn.earlier and not self._redacted.isdisjoint(turn.earlier.seqs):
                turn.notes.append("An earlier message was redacted, and is replayed as such.")
        return turns

    def _on_turn_queued(self, event: pb.Event, body: pb.TurnQueued) -> None:
        if earlier := body.retry_of or self._joined.get(event.turn):
            turn = self._turns[event.turn] = self._turns[earlier]
            if body.retry_of and turn.result:
                turn.retried.append(turn.result.failure.reason)
            turn.result = None
            return
        turn = self._turns[event.turn] = Turn(event.turn, event)
        if body.call_id:
            turn.origin = self._calls[body.call_id][0]
        if body.loop:
            turn.obstacle = "it is an iteration of a loop"

    def _on_workflow_opened(self, event: pb.Event, body: pb.WorkflowOpened) -> None:
        turn = self._turns[self.proof.state.turn_count]
        turn.obstacle = "it is a workflow, whose participants' sessions can be replayed instead"

    def _on_turn_started(self, event: pb.Event, body: pb.TurnStarted) -> None:
        turn = self._turns[event.turn]
        if turn.settings is None and not turn.queued.turn_queued.brought_in:
            turn.settings = ClientSettings.of(self.proof.state)
            self._note_earlier(turn)

    def _settings_changed(self, turn: Turn) -> None:
        settings = ClientSettings.of(self.proof.state)
        if turn not in self._asked:
            turn.settings = settings
        elif settings != turn.settings:
            turn.obstacle = "its client changed the session's settings half-way"

    def _note_earlier(self, turn: Turn) -> None:
        state = self.proof.state
        left_over = [
            each.seq
            for each in state.inbox
            if each.seq != turn.queued.seq and each.seq not in self._unseen_steers
        ]
        turn.earlier = Selection.of(state, left_over)

    def _on_turn_steered(self, event: pb.Event, body: pb.TurnSteered) -> None:
        # Under input guards the server passes an answer on as a steer, and so will a replay's.
        if self._answer and body.input.text == self._answer:
            self._answer = ""
        else:
            self._unseen_steers[event.seq] = body.input

    def _on_reply_started(self, event: pb.Event, body: pb.ReplyStarted) -> None:
        if (turn := self._turns[event.turn]) not in self._asked:
            # By now a summary has been made or undone, and the guards have had their say.
            self._asked.add(turn)
            self._note_earlier(turn)
        turn.steers += (Steer(turn.replies, message) for message in self._take_steers(turn))

    def _take_steers(self, turn: Turn) -> list[pb.Input]:
        waiting = {each.seq for each in self.proof.state.inbox}
        passed = [message for seq, message in self._unseen_steers.items() if seq in waiting]
        turn.blocked_steers += len(self._unseen_steers) - len(passed)
        self._unseen_steers, self._answer = {}, ""
        return passed

    def _on_assistant_message(self, event: pb.Event, body: pb.AssistantMessage) -> None:
        if body.finish_reason == pb.FINISH_REASON_INTERRUPTED:
            return
        turn = self._turns[event.turn]
        turn.replies += 1
        turn.models.add(body.model)
        for asked in body.tool_calls:
            turn.calls.append(call := Call(call_in_reply(asked), turn.replies))
            self._calls[asked.id] = turn, call
        if _used_hosted_tools(body):
            turn.obstacle = "its provider ran a tool of its own, which no recording can answer"

    def _on_tool_started(self, event: pb.Event, body: pb.ToolStarted) -> None:
        call = self._calls[body.call.id][1]
        call.clearance = call.clearance or "allowed"

    def _on_call_deferred(self, event: pb.Event, body: pb.CallDeferred) -> None:
        self._calls[body.result.call_id][1].background = True

    def _on_tool_finished(self, event: pb.Event, body: pb.ToolFinished) -> None:
        call, outcome = self._calls[body.result.call_id][1], body.result.outcome
        call.result = body.result
        if call.clearance or call.awaited_secrets:
            return
        if outcome == pb.TOOL_OUTCOME_SUCCEEDED:
            call.clearance = "allowed"
        elif outcome in (pb.TOOL_OUTCOME_FAILED, pb.TOOL_OUTCOME_DENIED):
            call.clearance = "refused"

    def _on_wait_started(self, event: pb.Event, body: pb.WaitStarted) -> None:
        if (call := self._held_call(body.wait)) is None:
            return
        if body.wait.HasField("secret"):
            call.awaited_secrets = True
        elif not call.clearance:
            call.clearance = "reviewed" if body.wait.HasField("review") else "allowed"

    def _on_wait_ended(self, event: pb.Event, body: pb.WaitEnded) -> None:
        wait = self.proof.state.waits.get(body.wait_id)
        if wait is None or wait.child_session_id or body.outcome == pb.WAIT_OUTCOME_WITHDRAWN:
            return
        if call := self._held_call(wait):
            if body.answer and call.call.name == ASK_USER_NAME:
                self._answer = call.answer = body.answer
        elif wait.HasField("review"):
            turn = self._turns[wait.turn]
            if subject := subject_of(wait.review, turn.queued.seq):
                turn.reviews.append((subject, body.outcome == pb.WAIT_OUTCOME_APPROVED))

    def _held_call(self, wait: pb.Wait) -> Call | None:
        call_id = "" if wait.child_session_id else call_of(wait).id
        return self._calls[call_id][1] if call_id else None

    def _on_turn_finished(self, event: pb.Event, body: pb.TurnFinished) -> None:
        turn, active = self._turns[event.turn], self.proof.state.active
        turn.result = body.result
        turn.usage = add_usage(turn.usage, body.result.usage)
        if active and active.number == event.turn:
            # The steers that the model has not seen by now belong to the next turn's history.
            self._take_steers(turn)

    def _on_message_redacted(self, event: pb.Event, body: pb.MessageRedacted) -> None:
        self._redacted.update(seq for seq in body.seqs if 0 < seq < event.seq)


def subject_of(review: pb.ReviewWait, message_seq: int) -> Subject | None:
    """What a review is about, unless that is a call or a steer."""
    if review.stage == pb.GUARD_STAGE_OUTPUT:
        return "reply"
    return "message" if review.subject_seq == message_seq else None


def _is_of_interest(turn: Turn) -> bool:
    """No model has worked for a history, or for the outcome of a call that was cancelled."""
    return not turn.queued.turn_queued.brought_in and bool(turn.settings or not turn.origin)


def _obstacle(turn: Turn) -> str:
    if turn.origin and turn.origin.obstacle:
        return f"it follows a background call of turn {turn.origin.number}, which was skipped"
    if turn.settings is None or (turn.was_cut_short and not turn.replies):
        ending = "the recording ends" if turn.result is None else "it ended"
        return f"{ending} before the model replied"
    return ""


def _used_hosted_tools(reply: pb.AssistantMessage) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        slots = msgspec.json.decode(reply.provider_state, type=ProviderState).slots
        if any(slot.kind == "hosted" for slot in slots):
            return True
    return bool(reply.sources)
