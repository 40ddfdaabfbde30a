"""What a rewind must know of the journal, from the first turn that it takes back to the end.

The driver feeds these the stored events, and the decision adds those of its own round.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sojourn import v1 as pb
from sojourn_server.core.calls import doubt
from sojourn_server.core.calls.state import reply_of
from sojourn_server.core.context import past_calls
from sojourn_server.core.context.messages import estimate, message_of
from sojourn_server.core.context.state import Earlier, is_rewound
from sojourn_server.text import shorten

_ARGUMENTS_CHARS = 300
_RESULT_CHARS = 400
_NAME_CHARS = 64
# These change nothing but the context, so their work does go back.
_UNDONE = ("load_skill", "read_result")
_TURNING_POINTS = ("context_compacted", "context_reset", "handed_off")
_DROPPED = (pb.WAIT_OUTCOME_DENIED, pb.WAIT_OUTCOME_EXPIRED)


@dataclass(slots=True)
class Runs:
    """The calls that have started in some events of one session."""

    calls: list[pb.PastCall] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    in_doubt: list[str] = field(default_factory=list)
    subagents: set[str] = field(default_factory=set)
    """The tools that started children, whose own calls say what is in doubt."""
    children: dict[str, str] = field(default_factory=dict)
    """By child, its parent's id where that is another session, as before a fork."""
    open: dict[str, pb.ToolCall] = field(default_factory=dict)
    offers: dict[str, str] = field(default_factory=dict)
    """By wait, the id of each call that is offered to clients."""

    def take(self, event: pb.Event) -> None:
        match event.WhichOneof("kind"):
            case "tool_started":
                self.begin(event.tool_started.call)
                if child_id := event.tool_started.child_session_id:
                    self.children[child_id] = ""
                    self.subagents.add(event.tool_started.call.name)
            case "wait_started" if not (wait := event.wait_started.wait).child_session_id:
                if wait.HasField("client_tool"):
                    self.offers[wait.id] = wait.client_tool.call.id
            case "wait_ended" if offered := self.offers.pop(event.wait_ended.wait_id, ""):
                if event.wait_ended.outcome == pb.WAIT_OUTCOME_RELEASED:
                    self.open.pop(offered, None)
            case "order_given" if event.order_given.order.HasField("assignment"):
                # A workflow's participants and a loop's workflow are children with no call.
                self.children[event.order_given.order.child_session_id] = ""
            case "tool_finished":
                self._end(event.tool_finished.result, event.seq)
            case "turn_queued" if call_id := event.turn_queued.call_id:
                for call in (call for call in self.calls if call.id == call_id):
                    call.result_seq = event.seq
            case "content_withdrawn":
                self._withdraw(set(event.content_withdrawn.seqs))
            case "session_forked":
                original = event.session_forked.parent.session_id
                self.children = {child: known or original for child, known in self.children.items()}

    def begin(self, call: pb.ToolCall) -> None:
        if call.name not in _UNDONE:
            self.open[call.id] = call

    def close(self) -> None:
        """A call that has no result yet, or lost it to a fault, may have taken effect."""
        for call_id in list(self.open):
            self._end(pb.ToolResult(call_id=call_id, outcome=pb.TOOL_OUTCOME_UNKNOWN), 0)

    def add_child(self, child_id: str, runs: "Runs") -> None:
        """A subagent's results are left out, since its parent's model was never to see them."""
        runs.close()
        for call in runs.calls:
            call.id, call.result, call.result_seq = f"{child_id}/{call.id}", "", 0
        self.calls += runs.calls
        self.totals += runs.totals
        self.in_doubt += doubt.tools_of(runs.in_doubt, but=runs.subagents)
        self._trim()

    def _end(self, result: pb.ToolResult, seq: int) -> None:
        if (call := self.open.pop(result.call_id, None)) is None:
            return
        past = pb.PastCall(id=call.id, name=call.name[:_NAME_CHARS], outcome=result.outcome)
        past.arguments = shorten(call.arguments_json, _ARGUMENTS_CHARS)
        if result.outcome == pb.TOOL_OUTCOME_UNKNOWN:
            self.in_doubt.append(doubt.mark_of(call))
        else:
            past.result, past.result_seq = shorten(result.content, _RESULT_CHARS), seq
        self.calls.append(past)
        self.totals[past.name] += 1
        self._trim()

    def _withdraw(self, seqs: set[int]) -> None:
        for call in self.calls:
            if call.result_seq in seqs:
                call.result = ""
            if call.result_seq in seqs or reply_of(call.id) in seqs:
                call.arguments = ""
        for call_id, asked in self.open.items():
            if reply_of(call_id) in seqs:
                self.open[call_id] = pb.ToolCall(id=call_id, name=asked.name)

    def _trim(self) -> None:
        if len(self.calls) > 4 * past_calls.MAX_CALLS:
            self.calls = past_calls.foremost(self.calls, room=2**30)
            del self.in_doubt[: -past_calls.MAX_IN_DOUBT]


@dataclass(slots=True)
class Tail:
    queued: pb.Event
    """The event that accepted the first turn to take back."""
    rewound: Sequence[tuple[int, int]]
    """The turns that are rewound already, whose calls an earlier notice has counted."""
    last_seq: int = 0
    began: int = 0
    """Where the first of the turns started, or 0. All that follows is theirs."""
    turning_point: int = 0
    """The first event since then that did more than add to the context, or 0."""
    earlier: Earlier | None = None
    """How things stood before that event. Whoever reads the journal finds it."""
    agent_was_set: bool = False
    redacted: bool = False
    """Whether the first turn's message is."""
    messages: set[int] = field(default_factory=set)
    """The positions of the turns' own messages."""
    outcomes: dict[int, pb.UnseenMessage] = field(default_factory=dict)
    """By position, those that tell how an earlier turn's background call ended. They stay."""
    tokens: dict[int, int] = field(default_factory=dict)
    """By position, the size of each message before the turning point."""
    shortened: set[int] = field(default_factory=set)
    erased: set[int] = field(default_factory=set)
    stopped: set[int] = field(default_factory=set)
    """The messages that a guard or a reviewer has kept from the model."""
    runs: Runs = field(default_factory=Runs)
    told: pb.PastCalls = field(default_factory=pb.PastCalls)
    """What the rewinds among these events told the model."""
    notices: set[int] = field(default_factory=set)
    deferred: dict[str, bool] = field(default_factory=dict)
    """The turns' background calls, each with whether an earlier notice has counted it."""
    _reviews: dict[str, int] = field(default_factory=dict)
    _brought_in: int = 0

    def take(self, event: pb.Event) -> None:
        kind, self.last_seq = event.WhichOneof("kind"), event.seq
        if not self.turning_point and (message := message_of(event)) is not None:
            self.tokens[event.seq] = estimate(message)
        match kind:
            case "turn_queued":
                self._turn_queued(event, event.turn_queued)
            case "turn_started" if event.turn >= self.queued.turn:
                self.began = self.began or event.seq
            case "content_withdrawn":
                self.shortened.update(seqs := event.content_withdrawn.seqs)
                if event.content_withdrawn.extent == pb.WITHDRAWAL_WHOLE:
                    self.erased.update(seqs)
            case "message_redacted":
                self.redacted |= self.queued.seq in event.message_redacted.seqs
            case "guard_started":
                # A retry puts its message before the guards again.
                self.stopped.discard(event.guard_started.subject_seq)
            case "guard_decided" if event.guard_decided.verdict == pb.VERDICT_BLOCK:
                self.stopped.add(event.guard_decided.subject_seq)
            case "wait_started" if not (wait := event.wait_started.wait).child_session_id:
                if wait.review.stage == pb.GUARD_STAGE_INPUT:
                    self._reviews[wait.id] = wait.review.subject_seq
            case "wait_ended" if seq := self._reviews.pop(event.wait_ended.wait_id, 0):
                self.stopped.update([seq] if event.wait_ended.outcome in _DROPPED else ())
        if self.began:
            self._take_theirs(event, kind)

    def copy(self) -> "Tail":
        """A decision may be undone and made again, so it must leave its facts as they were."""
        names = ("messages", "outcomes", "tokens", "shortened", "erased", "stopped", "notices")
        own = {name: getattr(self, name).copy() for name in (*names, "deferred", "_reviews")}
        return replace(self, runs=copy.deepcopy(self.runs), **own)

    def takes_back(self, seq: int) -> bool:
        return seq not in self.outcomes and (seq in self.messages or 0 < self.began < seq)

    def _turn_queued(self, event: pb.Event, body: pb.TurnQueued) -> None:
        if body.call_id and body.call_id not in self.deferred:
            size = estimate(body.input)
            unseen = pb.UnseenMessage(seq=event.seq, tokens=size, call_id=body.call_id)
            self.outcomes[event.seq] = unseen
        else:
            self.messages.add(event.seq)
        if body.brought_in:
            self._brought_in = event.turn

    def _take_theirs(self, event: pb.Event, kind: str | None) -> None:
        is_counted = is_rewound(self.rewound, event.turn)
        if kind in _TURNING_POINTS:
            self.turning_point = self.turning_point or event.seq
        elif kind == "agent_updated":
            self.agent_was_set |= not event.agent_updated.by_config
        elif kind == "call_deferred":
            self.deferred[event.call_deferred.result.call_id] = is_counted
        elif event.turns_rewound.HasField("past_calls"):
            self.told = past_calls.joined(self.told, event.turns_rewound.past_calls)
            self.notices.add(event.seq)
        elif kind == "assistant_message" and event.turn == self._brought_in and not is_counted:
            for call in event.assistant_message.tool_calls:
                self.runs.begin(call)
        elif kind == "tool_started":
            if not (
                is_counted if event.turn else self.deferred.get(event.tool_started.call.id, True)
            ):
                self.runs.take(event)
        else:
            self.runs.take(event)
