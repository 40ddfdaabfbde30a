"""Loops run once per due time, never overlap, get one plan per iteration and lose no signal."""

from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.units import millis
from tests.simulation.checkers.delegation import report_as_made


@dataclass
class Record:
    spec: pb.LoopSpec
    needs_plan: bool
    turn: int = 0
    iterations: int = 0
    plan: pb.Plan = field(default_factory=pb.Plan)  # until an iteration uses it up
    signals: list = field(default_factory=list)
    held: bool = False
    inherited: bool = False

    @property
    def asleep(self):
        return not (self.turn or self.needs_plan or self.held)

    @property
    def wanted(self):
        return [s for s in self.signals if s.key in (self.spec.signal_key, self.plan.signal_key)]


class Loops:
    def __init__(self, session):
        self._disk = session.disk
        self._world = session.world
        self._live = {}
        self._instances, self._results = {}, {}  # by an iteration's turn
        self._turn, self._has_replied = 0, False

    def loop_started(self, event, body):
        waits_first = body.spec.WhichOneof("policy") in ("cron", "on_signal")
        self._live[body.loop] = Record(body.spec, needs_plan=waits_first)

    def turn_queued(self, event, body):
        if not body.loop:
            return
        loop, now_ms = self._live[body.loop], millis(event.time)
        assert loop.asleep, "an iteration overlaps another, or ignores a pause"
        assert not 0 < loop.spec.limits.max_iterations <= loop.iterations, "too many iterations"
        if body.wake.cause == pb.WAKE_CAUSE_TIME:
            assert not loop.spec.on_signal, "a loop with no schedule came due"
            assert 0 < millis(loop.plan.due_time) <= now_ms, "an iteration was not due"
        if body.wake.cause == pb.WAKE_CAUSE_SIGNAL:
            assert [body.wake.signal] == loop.wanted[:1], "a signal was taken twice or out of turn"
            assert body.wake.signal.payload_json in body.input.text, "a payload is lost"
            loop.signals.remove(body.wake.signal)
        loop.turn, loop.plan = event.turn, pb.Plan()

    def _iterating(self, event):
        return [loop for loop in self._live.values() if loop.turn == event.turn]

    def turn_started(self, event, body):
        self._turn = event.turn
        for loop in self._iterating(event):
            end_ms = millis(loop.spec.limits.end_time)
            assert not 0 < end_ms <= millis(event.time), "an iteration began after the end time"

    def order_given(self, event, body):
        if body.order.assignment.HasField("workflow") and not body.order.call_id:
            assert self._turn not in self._instances, "an iteration runs its workflow twice"
            self._instances[self._turn] = body.order.child_session_id

    def order_delivered(self, event, body):
        is_own = self._instances.get(self._turn) == body.child_session_id
        if is_own and body.failure.reason == "PROVIDER_MISSING":
            del self._instances[self._turn]

    def child_reported(self, event, body):
        if body.done and self._instances.get(event.turn) == body.report.child_session_id:
            self._results[event.turn] = report_as_made(self._world, body.report).result

    def written(self, event):
        if event.HasField("turn_started"):
            for loop in self._iterating(event):
                assert not (loop.spec.fresh_context and self._has_replied), "a stale context"
        self._has_replied |= event.HasField("assistant_message")
        self._has_replied &= not (
            event.HasField("context_reset") or event.HasField("turns_rewound")
        )
        self._has_replied &= not event.HasField("session_faulted")

    def turn_finished(self, event, body):
        for loop in self._iterating(event):
            if loop.spec.workflow and body.result.status == pb.TURN_STATUS_COMPLETED:
                result = self._results.get(event.turn, pb.TurnResult())
                assert result.status == pb.TURN_STATUS_COMPLETED, "a workflow passes for finished"
                assert result.output_json == body.result.output_json, "another output"
            loop.turn, loop.needs_plan = 0, True
            loop.iterations += 1

    def loop_planned(self, event, body):
        loop = self._live[body.loop]
        assert loop.needs_plan, "an iteration got two plans"
        loop.plan, loop.needs_plan = body.plan, False
        if not body.plan.stop and loop.spec.WhichOneof("policy") in ("every", "cron"):
            earliest_ms = millis(event.time) + (millis(loop.spec.every) or 1)
            assert millis(body.plan.due_time) >= earliest_ms, "a schedule is due too early"

    def loop_signalled(self, event, body):
        self._live[body.loop].signals.append(body.signal)

    def loop_paused(self, event, body):
        self._live[body.loop].held = True

    loop_interrupted = loop_paused

    def loop_resumed(self, event, body):
        self._live[body.loop].held = False

    def session_forked(self, event, body):
        for loop in self._live.values():
            loop.inherited = True

    def loop_finished(self, event, body):
        loop = self._live.pop(body.loop)
        assert list(body.final.signals) == loop.signals, "a signal was dropped unseen"
        assert body.final.iterations == loop.iterations, "iterations were miscounted"

    def acked(self, command, ack):
        if command.HasField("signal") and not ack.HasField("failure"):
            kept = self._disk.events[ack.seq - 1].loop_signalled.signal
            assert kept.payload_json == command.signal.payload_json, "an acked signal is lost"

    def rested(self, state):
        for number, loop in self._live.items():
            assert not loop.inherited, "a fork goes on with its parent's loop"
            assert not (loop.asleep and loop.wanted), "a loop sleeps through its signal"
            if loop.needs_plan and not loop.held:
                assert state.loops[number].plan_effect or state.due_ms, "an iteration gets no plan"

    def nothing_due(self, now_ms):
        for loop in self._live.values():
            due_ms = millis(loop.plan.due_time)
            assert not (loop.asleep and 0 < due_ms <= now_ms), "a loop sleeps through its time"
