"""One worker holds a call at a time, is given it once, and alone can speak for it."""

from sojourn import v1 as pb
from sojourn_server.core.calls.workers import LoseWorker
from tests.simulation.fleet import signature


class Holders:
    def __init__(self, session):
        self._offers = {}  # the call of each open wait, by its ticket
        self._tickets = {}  # by call
        self._holders = {}  # by ticket
        self._answered = {}  # by call: the ticket whose result comes next
        self._given = set()
        self._keys = {}  # by call, or by the workflow's step that it is an attempt at
        self._steps = {}  # by call
        self._lost = set()  # each worker and ticket, in the latest round

    def wait_started(self, event, body):
        if body.wait.HasField("worker"):
            call = self._offers[body.wait.id] = body.wait.worker.call
            self._tickets[call.id] = body.wait.id

    def call_made(self, event, call):
        self._steps[call.id] = event.attempt_opened.step

    def tool_started(self, event, body):
        if body.worker_id:
            ticket = self._tickets[body.call.id]
            assert ticket not in self._holders, "two workers hold one call"
            self._holders[ticket] = body.worker_id

    def wait_ended(self, event, body):
        call = self._offers.pop(body.wait_id, None)
        if call and body.outcome == pb.WAIT_OUTCOME_SATISFIED:
            self._answered[call.id] = body.wait_id

    def tool_finished(self, event, body):
        if ticket := self._answered.pop(body.result.call_id, None):
            signed = ticket in self._holders and signature(self._holders[ticket], ticket)
            assert signed and signed in body.result.content, "a result is not the holder's"

    def session_faulted(self, event, body):
        if body.dropped:
            self._offers.clear()

    def session_forked(self, event, body):
        self._holders, self._answered = {}, {}

    session_imported = session_forked

    def decided(self, before, inputs, facts, decided):
        losses = (item for item in inputs if isinstance(item, LoseWorker))
        self._lost = {(item.worker_id, item.wait_id) for item in losses}

    def written(self, event):
        ended = event.wait_ended
        if ended.outcome == pb.WAIT_OUTCOME_LOST and "/" not in ended.wait_id:
            holder = self._holders.get(ended.wait_id)
            assert (holder, ended.wait_id) in self._lost, "a call is taken from a live worker"

    def given(self, worker_id, call):
        assert self._holders.get(call.ticket) == worker_id, "a worker is given another's call"
        assert call.ticket not in self._given, "a worker is given one call twice"
        self._given.add(call.ticket)
        key, effect = call.context.idempotency_key, self._steps.get(call.call.id, call.call.id)
        assert self._keys.setdefault(effect, key) == key, "a retry has another key"
        assert list(self._keys.values()).count(key) == 1, "two calls have one key"

    def settled(self, worker_id, ticket):
        held = ticket in self._offers and self._holders.get(ticket) == worker_id
        assert not held, "the holder's result is dropped"

    def progressed(self, worker_id, ticket, progress):
        assert self._holders.get(ticket) == worker_id, "progress is not the holder's"
