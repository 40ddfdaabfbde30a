"""A parent's journal and its children's tell one story."""

import copy
import json
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.units import tokens
from tests.simulation.configs import WORKFLOW


def report_as_made(world, brief):
    """The whole of a report that a parent took, from the child's journal."""
    return world.find(brief.child_session_id).disk.events[brief.number - 1].report_made.report


@dataclass
class Assigned:
    order: pb.Order  # that gave the assignment
    last_order: int = 0
    last_report: int = 0
    cancelled: bool = False
    waits: dict = field(default_factory=dict)


class Parent:
    def __init__(self, session):
        self._session, self._world = session, session.world
        self._at_work = {}  # by child
        self._known = set()  # every child that it has had
        self._disowned = set()
        self._calls = {}  # open calls: their child, once they have one
        self._results = {}  # by call: how its child ended
        self._own_waits = {}
        self._tasks = {}
        self._makers = {}  # by background call: its agent
        self._agent = ""

    @property
    def waits(self):
        shown = (wait for child in self._at_work.values() for wait in child.waits.values())
        return [*self._own_waits.values(), *shown]

    def session_forked(self, event, body, kept=()):
        self._disowned |= self._known.difference(kept)
        self._at_work = {name: each for name, each in self._at_work.items() if name in kept}
        self._results.clear()

    def session_imported(self, event, body):
        self.session_forked(event, body, body.child_session_ids)

    def tool_started(self, event, body):
        if body.child_session_id:
            assert body.call.id not in self._calls, "a call has two children"
            assert body.child_session_id not in self._known, "a child serves two calls"
            self._calls[body.call.id] = body.child_session_id
            task = body.call.arguments_json
            self._tasks[body.call.id] = (
                task if body.call.name == WORKFLOW else json.loads(task)["task"]
            )

    def call_deferred(self, event, body):
        self._makers[body.result.call_id] = self._agent

    def order_given(self, event, body):
        order, child_id = body.order, body.order.child_session_id
        if order.HasField("answer"):
            return
        if order.HasField("assignment"):
            assert child_id not in self._at_work, "a child has two assignments"
            self._known.add(child_id)
            self._at_work[child_id] = Assigned(order)
        if order.call_id:
            assert self._calls[order.call_id] == child_id, "a call has two children"
            assert order.assignment.input.text == self._tasks[order.call_id], "another task"
        if order.HasField("overtaken") and child_id not in self._at_work:
            # Its assignment was refused on the way, and this keeps a late copy from starting work.
            return
        child = self._at_work[child_id]
        child.last_order = order.number
        child.cancelled |= order.cancel

    def order_delivered(self, event, body):
        if body.HasField("failure"):
            assert not self._at_work.pop(body.child_session_id).waits, "a wait outlived its child"

    def child_reported(self, event, body):
        report = report_as_made(self._world, body.report)
        child = self._at_work[report.child_session_id]
        is_news = report.number > child.last_report and report.order >= child.order.number
        assert is_news, "an old report was taken"
        child.last_report = report.number
        ended = report.HasField("result") and report.order == child.last_order
        assert body.done == ended, "a child is released before it has done all that it was told"
        if body.done:
            del self._at_work[report.child_session_id]
            self._results[child.order.call_id] = report.result

    def tool_finished(self, event, body):
        call_id = body.result.call_id
        if self._calls.pop(call_id, None) and (result := self._results.pop(call_id, None)):
            succeeded = body.result.outcome == pb.TOOL_OUTCOME_SUCCEEDED
            cut = result.finish_reason == pb.FINISH_REASON_LENGTH
            answered = result.status == pb.TURN_STATUS_COMPLETED and not cut
            assert succeeded == answered, "another outcome"
            assert not succeeded or body.result.content.endswith(
                result.text or result.output_json
            ), "another answer"

    def wait_started(self, event, body):
        self._own_waits[body.wait.id] = body.wait

    def wait_ended(self, event, body):
        del self._own_waits[body.wait_id]

    def shown_wait_started(self, event, body):
        child = self._at_work[body.wait.id.partition("/")[0]]
        assert not child.cancelled, "a cancelled child's wait is shown"
        child.waits[body.wait.id] = body.wait

    shown_wait_updated = shown_wait_started

    def shown_wait_ended(self, event, body):
        child_id, _, own_id = body.wait_id.partition("/")
        del self._at_work[child_id].waits[body.wait_id]
        if body.outcome != pb.WAIT_OUTCOME_WITHDRAWN:
            ends = (event.wait_ended for event in self._world.find(child_id).disk.events)
            outcomes = [end.outcome for end in ends if end.wait_id == own_id]
            assert outcomes == [body.outcome], "a wait ends otherwise than it did in the child"

    def written(self, event):
        order = event.order_given.order
        if order.call_id:
            agent = self._world.policy.config.agents[self._makers.get(order.call_id, self._agent)]
            levels = len(order.assignment.parent.ancestors) + order.assignment.HasField("workflow")
            assert levels <= agent.max_depth, "too deep"

    def started(self, work, state):
        to = work.began.order_given.order.child_session_id
        assert to not in self._disowned, "a copy gives orders to the original's child"

    def _pinned(self, event, body):
        self._agent = body.agent.name

    session_created = agent_updated = handed_off = _pinned

    def rested(self, state):
        for child in self._at_work.values():
            call_id = child.order.call_id
            wanted = (
                call_id in self._calls if call_id else state.runs_workflow or state.workflow_loop
            )
            assert wanted or child.cancelled, "a child is left at work for nobody"

    def quiet(self):
        """With no message on its way, a parent knows all that its children do."""
        waiting = True
        for child_id, child in self._at_work.items():
            assert not child.cancelled, "a cancelled child never stops"
            session = self._world.find(child_id)
            theirs = session.disk.load().all_waits
            shown = [_as_own(wait) for wait in child.waits.values()]
            assert sorted(shown) == sorted(map(_as_own, theirs)), "a child's waits are not shown"
            if session.disk.load().link.reported.HasField("wanted") and not theirs:
                waiting &= not session.disk.load().is_at_work
                continue
            pause = session.disk.load().pause
            if pause is not None and pause.with_children:
                waiting &= session.disk.listing.status != pb.SESSION_STATUS_RUNNING
                continue
            assert theirs or session.checkers[Parent].is_held_by_a_pause(), "a child is stuck"
            waiting &= bool(theirs) and session.disk.listing.status != pb.SESSION_STATUS_RUNNING
        # A call that a worker has, or one in the background, has its own say in the status.
        state = self._session.disk.load() if self._at_work else None
        waiting = waiting and bool(self.waits or (state and state.pause is not None))
        if state and not (state.worker_calls or (state.active and state.background)):
            running = self._session.disk.listing.status == pb.SESSION_STATUS_RUNNING
            assert running != waiting, "a parent's status is not its children's"

    def is_held_by_a_pause(self):
        below = (self._world.find(child_id).checkers[Parent] for child_id in self._at_work)
        paused = self._session.disk.load().pause is not None
        return paused or any(child.is_held_by_a_pause() for child in below)

    def healed(self):
        assert not self._at_work, "a child never ended"


def _as_own(wait):
    """What stays the same of a wait on its way up."""
    own = copy.deepcopy(wait)
    own.id, own.turn, own.step, own.child_session_id = wait.id.rpartition("/")[2], 0, "", ""
    return own.SerializeToString(deterministic=True)


class Child:
    def __init__(self, session):
        self._world = session.world
        self.parent = None
        self._order = self.assignment = 0
        self._open, self._doomed = set(), set()  # turns
        self._owed = None  # the text of the order just taken
        self.turn = 0  # which was given the last text
        self._results = {}  # by turn

    def session_created(self, event, body):
        if body.HasField("parent"):
            self.parent = self._world.find(body.parent.ancestors[-1])

    def session_forked(self, event, body):
        self.parent, self._owed, self._doomed = None, None, set()

    def session_imported(self, event, body):
        if not body.with_parent:
            self.session_forked(event, body)

    def order_taken(self, event, body):
        assert body.number > self._order, "an order was taken twice"
        journal = self.parent.disk.events
        order = journal[body.number - 1].order_given.order
        if body.assignment and not order.HasField("assignment"):
            order = pb.Order(assignment=journal[body.number].order_given.order.overtaken)
        between = journal[self._order : body.number - 1]
        # A client's answer is decided as a command, and so is not taken as an order.
        given = (e.order_given.order for e in between if not e.order_given.order.answer)
        skipped = (each.child_session_id == order.child_session_id for each in given)
        assert self._is_dismissed(body) or not any(skipped), "an order was passed over"
        self._order, self._owed = body.number, order.assignment.input.text or order.steer.text
        if order.HasField("assignment"):
            self.assignment = body.number
        if order.cancel:
            self._doomed = set(self._open)

    def _is_dismissed(self, taken):
        """A cancel that creates its child brings the assignment under the number before its own."""
        near = self.parent.disk.events[taken.number - 1 : taken.number + 1]
        return any(event.order_given.order.HasField("overtaken") for event in near)

    def turn_queued(self, event, body):
        self._open.add(event.turn)
        self.turn_steered(event, body)

    def turn_steered(self, event, body):
        if self._owed and self._owed == body.input.text:
            self._owed, self.turn = None, event.turn

    def turn_finished(self, event, body):
        self._open.remove(event.turn)
        self._results[event.turn] = body.result

    def report_made(self, event, body):
        if self.parent and body.report.HasField("result"):
            assert body.report.result == self._results.get(self.turn), "another turn's result"

    def started(self, work, state):
        assert work.kind != "report_made" or self.parent, "a copy reports to the original's parent"

    def rested(self, state):
        assert not self._owed, "an order's words are lost"
        assert self._doomed.isdisjoint(self._open), "a cancelled child goes on"


class Usage:
    """A session has spent what its own events say, and what its children's journals do."""

    def __init__(self, session):
        self._world = session.world
        self._spent = self._before_assignment = 0
        self._by_turn = {}
        self._counted = {}  # by child, for its assignment
        self._stopping = set()  # children
        self._held = False
        self._unbilled = 0

    def spent(self, turn=None):
        return self._spent if turn is None else self._by_turn.get(turn, 0)

    def _spend(self, event, amount):
        self._spent += amount
        self._by_turn[event.turn] = self._by_turn.get(event.turn, 0) + amount

    def _own(self, event, body):
        self._spend(event, tokens(body.usage))
        self._unbilled += tokens(body.usage)

    def session_forked(self, event, body):
        self._unbilled = 0

    session_imported = session_forked

    def committed(self, decided):
        billed, spent, self._unbilled = sum(map(tokens, decided.costs)), self._unbilled, 0
        assert billed == spent, "a round's costs are not the session's own usage"

    guard_decided = check_decided = wait_started = loop_plan_failed = _own
    context_compacted = compaction_failed = context_reset = usage_noted = _own
    turn_recovered = work_suspended = _own

    def loop_planned(self, event, body):
        self._own(event, body.plan)

    def reply_started(self, event, body):
        self._held = False

    def reply_held(self, event, body):
        self._own(event, body.reply)
        self._held = True

    def assistant_message(self, event, body):
        if not self._held:
            self._own(event, body)

    def order_given(self, event, body):
        if body.order.HasField("assignment"):
            self._counted[body.order.child_session_id] = 0
        if body.order.cancel and body.order.child_session_id in self._counted:
            self._stopping.add(body.order.child_session_id)

    def order_delivered(self, event, body):
        if body.HasField("failure"):
            self._stopping.discard(body.child_session_id)
            # It is forgotten, so the cancel that follows leads to no report.
            self._counted.pop(body.child_session_id, None)

    def child_reported(self, event, body):
        child_id = body.report.child_session_id
        total = tokens(report_as_made(self._world, body.report).usage)
        self._spend(event, total - self._counted[child_id])
        self._counted[child_id] = total
        if body.done:
            self._stopping.discard(child_id)

    def order_taken(self, event, body):
        if body.assignment:
            self._before_assignment = self._spent

    def report_made(self, event, body):
        cost = self._spent - self._before_assignment
        assert tokens(body.report.usage) == cost, "a report's usage does not add up"
        last = body.report.HasField("result")
        assert not (last and self._stopping), "a child reports its end before its children stop"

    def turn_finished(self, event, body):
        spent = self._by_turn.get(event.turn, 0)
        assert tokens(body.result.usage) == spent, "a turn's usage does not add up"

    def rested(self, state):
        assert tokens(state.usage) == self._spent, "a session's usage does not add up"
