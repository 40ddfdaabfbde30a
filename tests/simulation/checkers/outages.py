"""An outage is a wait, and a refusal costs only what it names."""

from collections import Counter

from sojourn import v1 as pb
from sojourn_server.core.context.messages import message_of, text_of
from sojourn_server.core.inputs import Settle
from sojourn_server.core.subjects import is_model_call
from sojourn_server.core.turn.failures import Refused
from sojourn_server.core.units import millis
from sojourn_server.errors import Outage
from tests.simulation.checkers.delegation import Child
from tests.simulation.models import OUTAGE, shown

_LONGEST_PAUSE_MS = 45_000  # beyond any delay that the provider asks for


class Outages:
    def __init__(self, session):
        self._session, self._world = session, session.world
        self._loop_turns = set()  # and a workflow's, and those that bring an outcome
        self._deferred = set()  # calls
        self.unattended_orders = set()  # by position
        self._agent = ""
        self._turn = 0
        self._since_ms = 0  # when the active turn was first parked since its last reply
        self._calls = 0  # to the model, apart from those that met an outage
        self._replying = False
        self._active_ms = None  # before the latest call to the model
        self._parked = False
        self._failures = Counter()  # by loop, apart from outages

    def is_unattended(self, turn):
        child = self._session.checkers[Child]
        orders = child.parent.checkers[Outages].unattended_orders if child.parent else ()
        return turn in self._loop_turns or (turn == child.turn and child.assignment in orders)

    def order_given(self, event, body):
        unattended = self.is_unattended(self._turn) or body.order.call_id in self._deferred
        if body.order.HasField("assignment") and unattended:
            self.unattended_orders.add(event.seq)

    def call_deferred(self, event, body):
        self._deferred.add(body.result.call_id)

    def _pinned(self, event, body):
        self._agent = body.agent.name

    session_created = session_imported = agent_updated = handed_off = _pinned

    def workflow_opened(self, event, body):
        self._loop_turns.add(event.turn)

    def turn_queued(self, event, body):
        if body.loop or body.call_id or body.retry_of in self._loop_turns:
            self._loop_turns.add(event.turn)

    def turn_started(self, event, body):
        self._turn, self._since_ms, self._calls = event.turn, 0, 0

    def reply_started(self, event, body):
        self._calls += 1
        self._replying = True

    def compaction_started(self, event, body):
        self._replying = False

    def assistant_message(self, event, body):
        if body.finish_reason != pb.FINISH_REASON_INTERRUPTED:
            self._since_ms = 0

    def wait_started(self, event, body):
        if body.wait.HasField("outage"):
            self._since_ms = self._since_ms or millis(event.time)
            self._calls -= self._replying
            self._replying = False

    def written(self, event):
        now_ms, wait, planning = millis(event.time), event.wait_started.wait, event.loop_plan_failed
        if wait.HasField("outage") and "/" not in wait.id:
            self._parked = True
            self._check_wait(event.turn, wait, now_ms)
        if planning.failure.reason == OUTAGE:
            _check_pause(planning.failure, millis(planning.retry_time) - now_ms)
        failure = event.turn_finished.result.failure
        if failure.reason == OUTAGE:
            assert not self.is_unattended(event.turn), "an outage fails unattended work"
            mistyped = self._world.models.outages[failure.message] is Outage.NEVER_REACHED
            spent = now_ms + millis(failure.retry_delay) >= self._give_up_ms(failure, now_ms)
            assert spent or (mistyped and not self._since_ms), "a turn gives up early"
            self._world.trace.append("patience runs out" if spent else "a provider never reached")
        if failure.reason == "MAX_STEPS":
            assert self._calls >= int(failure.message.split()[-3]), "an outage spends a step"

    def _give_up_ms(self, failure, now_ms):
        busy = self._world.models.outages[failure.message] is Outage.BUSY
        patience = self._world.policy.config.agents[self._agent].patience
        return (now_ms if busy else self._since_ms or now_ms) + patience * 1000

    def _check_wait(self, turn, wait, now_ms):
        outage, due_ms = wait.outage, millis(wait.expire_time)
        assert outage.failure.reason == OUTAGE, "a turn waits for what is no outage"
        _check_pause(outage.failure, due_ms - now_ms)
        if self.is_unattended(turn):
            assert not outage.HasField("give_up_time"), "unattended work is going to give up"
        else:
            give_up_ms = self._give_up_ms(outage.failure, now_ms)
            assert due_ms <= millis(outage.give_up_time) == give_up_ms, "a client waits too long"

    def loop_plan_failed(self, event, body):
        self._failures[body.loop] += body.failure.reason != OUTAGE

    def loop_interrupted(self, event, body):
        assert body.failure.reason != OUTAGE, "an outage interrupts a loop"

    def started(self, work, state):
        if work.kind in ("reply_started", "compaction_started") and state.active:
            self._active_ms, self._parked = state.turn.active_ms, False

    def rested(self, state):
        if self._parked and state.active and state.turn.outage_wait:
            assert state.turn.active_ms <= self._active_ms, "an outage spends active time"
        self._parked = False
        for number, loop in state.loops.items():
            assert loop.failed_plans <= self._failures[number], "an outage spends a plan"


def _check_pause(failure, pause_ms):
    asked_ms = millis(failure.retry_delay)
    assert pause_ms > 0, "a wait for a provider has no due time"
    assert pause_ms >= asked_ms, "a provider is asked again sooner than it said"
    assert pause_ms <= asked_ms + _LONGEST_PAUSE_MS, "a provider is left alone for too long"


class Retries:
    """A retry hastens a turn in an outage, or goes on from the last turn if that failed."""

    def __init__(self, session):
        self._world, self._disk = session.world, session.disk
        self._queued = {}  # by turn
        self._open = set()
        self._last = None  # the end of a turn
        self._active = 0
        self._outages = set()  # their waits' ids
        self._in_outage = False
        self._noted_in_outage = set()  # by position
        self._workflow, self._workflow_end = 0, None

    def workflow_turn(self, event):
        self._workflow = event.turn

    def turn_queued(self, event, body):
        if body.retry_of:
            last = self._workflow_end if event.turn == self._workflow else self._last
            result, failed = last.turn_finished.result, self._queued[body.retry_of]
            assert not self._open and last.turn == body.retry_of, "an old turn is retried"
            assert result.status == pb.TURN_STATUS_FAILED, "a turn that did not fail is retried"
            assert result.failure.reason != "REFUSED", "a safety stop is retried"
            assert not failed.loop, "a loop's turn is retried"
            assert body.options == failed.options, "a retry has other options"
        self._queued[event.turn] = body
        self._open.add(event.turn)

    def turn_finished(self, event, body):
        self._open.remove(event.turn)
        self._last = event
        if event.turn == self._workflow:
            self._workflow_end = event
        self._in_outage &= event.turn != self._active

    def turn_started(self, event, body):
        self._active = event.turn

    def wait_started(self, event, body):
        if body.wait.HasField("outage"):
            self._outages.add(body.wait.id)
            self._in_outage = True

    def assistant_message(self, event, body):
        self._in_outage &= body.finish_reason == pb.FINISH_REASON_INTERRUPTED

    def command_noted(self, event, body):
        if self._in_outage:
            self._noted_in_outage.add(event.seq)

    def acked(self, command, ack):
        if not (command.HasField("retry") and ack.seq):
            return
        event = self._disk.events[ack.seq - 1]
        if event.HasField("wait_ended"):
            assert event.wait_ended.wait_id in self._outages, "a retry ends another wait"
            self._world.trace.append("a retry of a parked turn")
        elif not event.turn_queued.retry_of:
            assert event.seq in self._noted_in_outage, "a retry of nothing is accepted"
            self._world.trace.append("a retry during a try")


class Withdrawals:
    """Only what an outcome names is withdrawn, and the model goes on seeing all the rest."""

    def __init__(self, session):
        self._disk = session.disk
        self._refusals = []  # in the latest round
        self._crashed = False  # whether the latest round ended a model call that crashed the server
        self._extents = {}  # by position
        self._sent = []  # the positions in the last request
        self._set_aside = None  # those of the conversation's, during a fresh iteration
        self._turn = 0

    def decided(self, before, inputs, facts, decided):
        outcomes = (item.outcome for item in inputs if isinstance(item, Settle))
        self._refusals = [outcome for outcome in outcomes if isinstance(outcome, Refused)]
        self._crashed = any(map(is_model_call, facts.culprits))

    def written(self, event):
        if event.HasField("content_withdrawn"):
            body = event.content_withdrawn
            named = [
                ([*each.seqs, *([event.seq - 1] if each.reply else [])], each.extent)
                for each in self._refusals
            ]
            if self._crashed and (list(body.seqs), body.extent) not in named:
                replies = [e.seq for e in self._disk.events if e.HasField("assistant_message")]
                answered = max((seq for seq in replies if seq < event.seq), default=0)
                assert answered not in body.seqs, "a crash withdraws what the model has accepted"
                return
            assert self._refusals, "content is withdrawn that no provider refused"
            assert (list(body.seqs), body.extent) in named, "other content is withdrawn than named"

    def content_withdrawn(self, event, body):
        for seq in body.seqs:
            self._extents[seq] = max(body.extent, self._extents.get(seq, 0))

    def _replaced(self, event, body):
        self._sent = []

    context_compacted = _replaced

    def _all_replaced(self, event, body):
        self._sent, self._set_aside = [], self._set_aside and []

    session_faulted = turns_rewound = _all_replaced

    def context_reset(self, event, body):
        self._sent, self._set_aside = [], self._sent if body.for_iteration else None

    def turn_started(self, event, body):
        self._turn = event.turn

    def turn_finished(self, event, body):
        if self._set_aside is not None and event.turn == self._turn:
            self._sent, self._set_aside = self._set_aside, None

    def started(self, work, state):
        if work.kind != "reply_started":
            return
        seqs, messages = work.effect.selection.seqs, shown(work)
        assert len(set(seqs)) == len(seqs), "the model is sent a message twice"
        assert seqs[: len(self._sent)] == self._sent, "a message has left the context"
        self._sent = list(seqs)
        for seq in seqs:
            said = text_of(message_of(self._disk.events[seq - 1]))
            seen = text_of(messages[seq]) if seq in messages else None
            if seq not in self._extents:
                assert seen is not None and seen.startswith(said), "more is withdrawn than named"
            elif self._extents[seq] == pb.WITHDRAWAL_WHOLE:
                assert seen != said or "left out" in said, "the model sees what was withdrawn"
