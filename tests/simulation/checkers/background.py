"""A background call outlasts every turn, is made once, and the model hears once how it ended."""

import json

from sojourn import v1 as pb
from sojourn_server.core.inputs import Submit


class Background:
    def __init__(self, session):
        self._active, self._is_fresh = 0, False
        self._world = session.world
        self._calls = {}  # the name and the arguments of each, by id
        self._pending = set()
        self._turns = {}  # by call
        self._children = set()
        self._reviewed = {}  # by wait, the call
        self._ended = {}  # by call: the result, until a turn is queued for it
        self._queued = {}  # by turn: the position of an outcome
        self._outcomes = {}  # by position: the call
        self._due = set()  # the outcomes that go with the next request
        self._owed = set()  # those that the latest request must hold
        self._shown = set()  # those in the latest request
        self._gone = set()  # those that have left the context
        self._unprompted = 0
        self._agent = ""

    def _pinned(self, event, body):
        self._agent = body.agent.name

    session_created = session_imported = agent_updated = handed_off = _pinned

    def assistant_message(self, event, body):
        for call in body.tool_calls:
            self._calls[call.id] = call.name, call.read_arguments_json or call.arguments_json

    def event(self, event):
        """A reviewer may give a call other arguments."""
        if (wait := event.wait_started.wait).HasField("review"):
            self._reviewed[wait.id] = wait.review.call.id
        call_id = self._reviewed.get(event.wait_ended.wait_id)
        if call_id in self._calls and event.wait_ended.arguments_json:
            self._calls[call_id] = self._calls[call_id][0], event.wait_ended.arguments_json

    def _effect(self, call_id):
        name, arguments = self._calls[call_id]
        return name, json.loads(arguments)

    def call_deferred(self, event, body):
        call_id = body.result.call_id
        untold = (self._outcomes[seq] for seq in (*self._queued.values(), *self._due))
        twins = map(self._effect, (*self._pending, *untold))
        assert self._effect(call_id) not in twins, "a call is made again while it seems pending"
        self._pending.add(call_id)
        self._turns[call_id] = event.turn
        self._unprompted += 1

    def written(self, event):
        if event.HasField("call_deferred"):
            most = self._world.policy.config.agents[self._agent].max_background_calls
            assert max(len(self._pending), self._unprompted) <= most, "too many background calls"

    def tool_started(self, event, body):
        assert (body.call.id in self._pending) == (not event.turn), "a call is in another's turn"
        if not event.turn and body.child_session_id:
            self._children.add(body.child_session_id)

    def tool_finished(self, event, body):
        call_id = body.result.call_id
        assert (call_id in self._pending) == (not event.turn), "a call is in another's turn"
        if not event.turn:
            self._pending.remove(call_id)
            self._ended[call_id] = body.result
            outcome = pb.ToolOutcome.Name(body.result.outcome)
            self._world.trace.append(f"in the background {outcome}")

    def turn_queued(self, event, body):
        if body.call_id:
            result = self._ended.pop(body.call_id, None)
            assert result is not None, "an outcome is queued twice"
            assert body.input.text.endswith(result.content), "an outcome is not the call's result"
            self._queued[event.turn], self._outcomes[event.seq] = event.seq, body.call_id
        elif not body.loop:
            self._unprompted = 0

    def turn_started(self, event, body):
        self._active = event.turn
        self._take_outcome(event)

    def _take_outcome(self, event):
        if event.turn in self._queued:
            self._due.add(self._queued.pop(event.turn))

    def turn_finished(self, event, body):
        self._is_fresh &= event.turn != self._active
        self._take_outcome(event)

    def reply_started(self, event, body):
        self._owed, self._due = self._owed | self._due, set()

    def context_compacted(self, event, body):
        self._owed = set()

    def context_reset(self, event, body):
        # What a fresh iteration lacks is back in the next turn, and is not told again there.
        self._is_fresh, self._owed = body.for_iteration, set()
        if not body.for_iteration:
            self._due = set()

    def turns_rewound(self, event, body):
        if body.HasField("context"):
            stays = {seq for seq, call in self._outcomes.items() if self._turns[call] < event.turn}
            unseen = {each.seq for each in body.context.unseen if each.call_id}
            assert self._due & stays <= unseen <= stays, "a rewind loses an outcome, or keeps one"
            self._due, self._owed, self._shown, self._gone = unseen, set(), set(), set()

    def session_faulted(self, event, body):
        if body.dropped:
            self._pending, self._owed = set(), set()

    def decided(self, before, inputs, facts, decided):
        sent = (item for item in inputs if isinstance(item, Submit))
        stoppers = {
            i.actor.name for i in sent if i.command.WhichOneof("kind") in ("steer", "cancel")
        }
        for event in decided.events:
            if event.actor in stoppers and not event.turn:
                ends = event.HasField("tool_finished") or event.HasField("wait_ended")
                child_id = event.order_given.order.child_session_id
                assert not ends and child_id not in self._children, "a background call is stopped"

    def started(self, work, state):
        if work.kind != "reply_started":
            return
        told = [seq for seq in work.effect.selection.seqs if seq in self._outcomes]
        shown = set(told)
        assert self._owed <= shown, "the model is never told an outcome"
        assert len(told) == len(shown) and not shown & self._gone, "an outcome is told twice"
        if self._is_fresh:
            shown |= self._shown
        self._gone |= self._shown - shown
        self._owed, self._shown = set(), shown

    def rested(self, state):
        assert not self._ended, "the model is never told an outcome"
        assert self._pending == state.background.keys(), "a background call ends with no result"

    def session_forked(self, event, body):
        self._children.clear()

    def healed(self):
        assert not (self._pending or self._queued or self._due), "a background call never ends"
