"""Turns end once, messages reach the model, a cancel stops everything, and idle is idle."""

from sojourn import v1 as pb
from sojourn_server.core import snapshot, views
from sojourn_server.core.context.messages import text_of
from sojourn_server.core.machine import Machine
from sojourn_server.core.units import millis
from tests.simulation.models import shown

_ENDINGS = (pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH)


class Turns:
    def __init__(self, session):
        self._session = session
        self._count = self._active = 0
        self._queue = []
        self._waits = {}  # when each expires, or 0
        self._aside = set()  # the waits of background calls
        self._offers = {}  # by call: the wait for a client or a worker
        self._paused = None
        self._dropped = 0  # where a fault last dropped all work
        self._open_before = {}  # by position: the active turn, and the queue
        self._inherited = 0  # how many turns came with a fork
        self._worked_ms = self._time_ms = 0  # at most; downtime is left out

    def event(self, event):
        self._open_before[event.seq] = self._active, tuple(self._queue)
        if event.WhichOneof("kind") not in ("turn_recovered", "session_imported"):
            self._worked_ms += max(0, millis(event.time) - self._time_ms)
        self._time_ms = millis(event.time)

    def turn_queued(self, event, body):
        self._count += 1
        assert event.turn == self._count, "turns are numbered out of order"
        self._queue.append(event.turn)

    def turn_started(self, event, body):
        assert not self._active and event.turn == self._queue.pop(0), "a turn began out of order"
        self._active, self._worked_ms = event.turn, 0
        self._check_not_paused(event, body)

    def turn_finished(self, event, body):
        if event.turn != self._active:
            assert event.turn in self._queue, "a turn ended twice"
            self._queue.remove(event.turn)
            return
        assert self._waits.keys() <= self._aside, "a wait outlived its turn"
        self._active = 0
        if self._paused == "checkpoint":
            self._paused = None

    def wait_started(self, event, body):
        self._waits[body.wait.id] = millis(body.wait.expire_time)
        self._offers[body.wait.worker.call.id or body.wait.client_tool.call.id] = body.wait.id
        if not body.wait.turn:
            self._aside.add(body.wait.id)

    def wait_ended(self, event, body):
        expiry_ms = self._waits.pop(body.wait_id)
        if body.outcome == pb.WAIT_OUTCOME_APPROVED:
            assert not 0 < expiry_ms <= millis(event.time), "an expired review was approved"

    def session_faulted(self, event, body):
        if body.dropped:
            self._waits.clear()
            self._dropped = event.seq

    def nothing_due(self, now_ms):
        assert not any(0 < ms <= now_ms for ms in self._waits.values()), "a wait never expires"

    def session_paused(self, event, body):
        self._paused = "checkpoint" if body.checkpoint else "command"

    def session_resumed(self, event, body):
        self._paused = None

    def _check_not_paused(self, event, body):
        assert not self._paused, "work began during a pause"

    reply_started = guard_started = attempt_entered = check_started = _check_not_paused

    def tool_started(self, event, body):
        if body.HasField("expire_time"):
            self._waits[self._offers[body.call.id]] = millis(body.expire_time)
        # A client may claim what it was offered before.
        if body.worker_id or not body.HasField("expire_time"):
            self._check_not_paused(event, body)

    def acked(self, command, ack):
        if command.HasField("cancel") and ack.seq:
            active, queue = self._open_before[ack.seq]
            doomed = {command.cancel.turn or active, *(queue if command.cancel.clear_queue else ())}
            left = doomed & {active, *queue} & {self._active, *self._queue}
            assert left <= {0}, "a cancelled turn goes on"

    def session_forked(self, event, body):
        self._inherited = self._count

    def stopped(self, work):
        if work.text and work.began.seq > self._dropped:
            replies = (e.assistant_message for e in self._session.disk.events[work.began.seq :])
            assert any(r.text.startswith(work.text) for r in replies), "text that was seen is lost"

    def rested(self, state):
        for turn in (self._active, *self._queue):
            assert not 0 < turn <= self._inherited, "a fork goes on with its parent's turn"
        for work in self._session.running.values():
            assert work.began.turn in (0, self._active), "an effect outlived its turn"
        if self._active:
            assert state.turn.active_ms <= self._worked_ms, "downtime was counted as work"

    def healed(self):
        assert not self._active and not self._queue, "a turn never ended"


class Crashes:
    """Only work that was found to have crashed the server is given up for it."""

    def __init__(self, session):
        self._session = session

    def turn_finished(self, event, body):
        if body.result.failure.reason == "CRASH_LOOP" and event.seq > self._session.copied:
            assert self._session.culprits, "an innocent turn was given up"


class Messages:
    """What a user says reaches the model, unless a guard, a reviewer or a reset stops it."""

    def __init__(self, session):
        self._policy = lambda: session.world.policy
        self._queued = {}  # by turn
        self._unseen = {}  # text by position
        self._owed = {}  # to the model call that has just begun
        self._given = set()  # to the model
        self._outcomes = set()  # of background calls, which are not for the input guards
        self._texts, self._steers = {}, {}  # by position: the text, and a steer's turn
        self._stopped, self._brought_in = set(), set()
        self._reviews = {}
        self._judged = set()
        self._in_question = set()
        self._approved = set()
        self._answered = False
        self._workflow = 0  # its turn, which no model sees
        self._iterations_instance = ""

    def child_reported(self, event, body):
        if body.done and body.report.child_session_id == self._iterations_instance:
            self._workflow = event.turn or self._workflow

    def order_given(self, event, body):
        if body.order.assignment.HasField("workflow") and not body.order.call_id:
            self._iterations_instance = body.order.child_session_id

    def workflow_turn(self, event):
        self._workflow = event.turn

    def turn_queued(self, event, body):
        own = event.seq, body.input.text
        self._texts[event.seq] = body.input.text
        if body.brought_in:
            self._given.add(event.seq)
            self._brought_in.add(event.turn)
        self._queued[event.turn] = self._queued[body.retry_of] if body.retry_of else own
        if body.call_id:
            self._outcomes.add(event.seq)

    def turn_started(self, event, body):
        seq, text = self._queued[event.turn]
        if seq not in self._given:
            # A retry's message faces the guards afresh, as it would if it were sent again.
            self._unseen[seq] = text
            self._stopped.discard(seq)
            for books in (self._judged, self._in_question, self._approved):
                books.discard(seq)
        self._answered = False

    def turn_steered(self, event, body):
        self._unseen[event.seq] = self._texts[event.seq] = body.input.text
        self._steers[event.seq] = event.turn

    def turns_rewound(self, event, body):
        if not body.HasField("context"):
            return
        left = {unseen.seq for unseen in body.context.unseen}
        earlier = {seq for seq in self._unseen if self._steers.get(seq, event.turn) < event.turn}
        assert earlier <= left, "a rewind takes an earlier turn's steer along"
        for seq in left - self._unseen.keys():
            assert seq not in self._stopped, "a rewind brings back what was blocked"
            for books in (self._judged, self._in_question, self._approved):
                books.discard(seq)
        self._unseen = {seq: self._texts[seq] for seq in left - self._outcomes}

    def guard_decided(self, event, body):
        self._judged.add(body.subject_seq)
        self._in_question.discard(body.subject_seq)
        if body.verdict == pb.VERDICT_BLOCK:
            self._stopped.add(body.subject_seq)
            self._approved.discard(body.subject_seq)
            self._unseen.pop(body.subject_seq, None)
        if body.verdict != pb.VERDICT_ALLOW:
            self._in_question.add(body.subject_seq)

    def wait_started(self, event, body):
        self._reviews[body.wait.id] = body.wait.review.subject_seq

    def wait_ended(self, event, body):
        subject = self._reviews.pop(body.wait_id)
        if body.outcome == pb.WAIT_OUTCOME_APPROVED:
            self._approved.add(subject)
        elif body.outcome == pb.WAIT_OUTCOME_DENIED:
            self._unseen.pop(subject, None)

    def session_imported(self, event, body):
        for books in (self._judged, self._in_question, self._approved):
            books.difference_update(self._unseen)

    def context_reset(self, event, body):
        if not body.for_iteration:
            self._unseen.clear()

    def reply_started(self, event, body):
        self._owed, self._unseen, self._answered = self._unseen, {}, False
        self._given.update(self._owed)

    def assistant_message(self, event, body):
        self._answered = not body.tool_calls and body.finish_reason in _ENDINGS

    def started(self, work, state):
        if work.kind != "reply_started":
            return
        texts = {text_of(message) for message in shown(work).values()}
        assert texts >= set(self._owed.values()), "the model was not shown a message"
        stopped = self._in_question - self._approved
        assert stopped.isdisjoint(work.effect.selection.seqs), "a message got past its guard"
        if self._policy().agent(state).input_guards:
            assert self._judged >= self._owed.keys() - self._outcomes, "no guard judged a message"

    def turn_finished(self, event, body):
        seq, _ = self._queued[event.turn]
        asked = event.turn != self._workflow and event.turn not in self._brought_in
        if body.result.status == pb.TURN_STATUS_COMPLETED and asked:
            assert not self._unseen, "a turn completed before the model saw its steer"
            assert self._answered, "a turn completed with no answer"
        self._unseen.pop(seq, None)


class Idleness:
    """A session that asks for no server would do nothing with one."""

    def __init__(self, session):
        self._session = session

    def rested(self, state):
        if not views.listing_of(state).needs_server:
            assert not state.effects, "an effect would not be resumed after a crash"
            machine = Machine("tenant", self._session.id)
            machine.load(snapshot.decode(snapshot.encode(state)))
            facts = self._session.facts(machine.lookup([]))
            facts.draining = False  # The next server would not be.
            events = machine.decide([], facts).events
            assert not events, f"a sleeping session had work to do: {events}"
