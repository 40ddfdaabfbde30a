"""Workers, and the nodes that speak for them. Any message may come late, twice or not at all."""

from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core import inputs
from sojourn_server.errors import Fault
from tests.simulation.configs import SECTION, WORKER_TOOLS

_FILES = [None] * 10 + [{"data": b"label"}, {"blob_id": "0" * 64}]


def signature(worker_id, ticket):
    """Each result begins with this, so the journal shows whose it was."""
    return f"[{worker_id} on {ticket}]"


@dataclass(eq=False)
class Worker:
    id: str
    tools: tuple
    calls: list = field(default_factory=list)  # each session and ticket, until it is settled
    takes: list = field(default_factory=list)


class Fleet:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self._live = [self._start(WORKER_TOOLS), self._start(WORKER_TOOLS[:1])]
        self._dead = []  # They were only cut off, and still answer.
        self._sent = []
        self._miss_rate = world.chance.choice([0, 0.3])
        mishaps = {self._lose: 3, self._meddle: 2, self._repeat: 1, self._tell_progress: 1}
        self._actions = world.vary(mishaps) | {self._take: 8, self._answer: 4, self._reap: 4}

    def _start(self, tools):
        return Worker(f"worker{self._world.word()}", tools)

    def _rows(self):
        """A node finds calls in the store's table, and never in a session's state."""
        sessions = self._world.sessions.values()
        return [(each, *row) for each in sessions for row in each.disk.worker_calls.items()]

    def act(self):
        """Gives whether there was anything to do."""
        busy = bool(self._rows()) or any(worker.calls for worker in self._live)
        if busy:
            self._world.pick(self._actions)()
        return busy

    def serve(self):
        """In the calm, does what the table asks for, and gives whether there was anything."""
        self._miss_rate = 0
        live = {worker.id: worker for worker in self._live}
        for session, ticket, row in (rows := self._rows()):
            worker = live.get(row.worker_id or self._live[0].id)
            if worker is None:
                self._send(session, row.worker_id, lost=ticket)
            elif (session, ticket) in worker.calls:
                self._give_result(worker, session, ticket)
            else:
                self._ask_for_calls(worker, session)
        return bool(rows)

    def _send(self, session, worker_id, caller=lambda answer: None, **kind):
        message = pb.WorkerMessage(worker_id=worker_id, **kind)
        self._world.trace += [f"to {session.id}", message]
        session.post(item := inputs.delivered(pb.DeliverRequest(worker=message)), caller)
        return item

    def _take(self):
        """The newest session is asked even if the table has nothing, as after a stale read."""
        found = [session for session, *_ in self._rows()] or self._world.stored()[-1:]
        self._ask_for_calls(self._chance.choice(self._live), self._chance.choice(found))

    def _ask_for_calls(self, worker, session):
        def given(calls):
            if isinstance(calls, Fault):
                return
            if calls and self._chance.random() < self._miss_rate:
                self._world.trace.append("a missed call")
                return
            for call in calls:
                session.checkers.tell("given", worker.id, call)
                worker.calls.append((session, call.ticket))

        # A node has one such request on its way for each worker and session.
        if not any(item in session.callers for item in worker.takes):
            known = [ticket for at, ticket in worker.calls if at is session]
            most = self._chance.choice([0, 1, 1, 1, 3])
            take = pb.TakeCalls(name=SECTION, tools=worker.tools, most=most, known=known)
            worker.takes = [*worker.takes[-20:], self._send(session, worker.id, given, take=take)]

    def _answer(self):
        if begun := [(each, *call) for each in (*self._live, *self._dead) for call in each.calls]:
            worker, session, ticket = self._chance.choice(begun)
            if ticket not in session.disk.worker_calls:
                self._world.trace.append("a worker's late result")
            self._give_result(worker, session, ticket)

    def _give_result(self, worker, session, ticket):
        def settled(answer):
            if not isinstance(answer, Fault) and (session, ticket) in worker.calls:
                worker.calls.remove((session, ticket))
                session.checkers.tell("settled", worker.id, ticket)
                self._sent.append((worker, session, ticket))

        if session.id in self._world.deleted:
            worker.calls = [call for call in worker.calls if call[0] is not session]
            return
        result = pb.WorkerResult(ticket=ticket, content=signature(worker.id, ticket))
        result.is_error = self._chance.random() < 0.2
        if file := self._chance.choice(_FILES):
            result.attachments.add(media_type="text/plain", **file)
        self._send(session, worker.id, settled, result=result)

    def _repeat(self):
        if self._sent:
            self._world.trace.append("a worker's second result")
            self._give_result(*self._chance.choice(self._sent[-3:]))

    def _meddle(self):
        """A worker, or one with no id, speaks of a call that it does not hold."""
        for session, ticket, row in self._rows()[:1]:
            other = self._chance.choice([*(w.id for w in self._live if w.id != row.worker_id), ""])
            result = {"ticket": ticket, "content": signature(other, ticket)}
            kind = self._chance.choice([{"result": result}] * 2 + [{"lost": ticket}])
            self._world.trace.append("a result from another worker")
            self._send(session, other, **kind)

    def _tell_progress(self):
        for session, ticket, _ in self._rows()[:1]:
            worker_id = self._chance.choice(self._live).id

            def shown(progress, details=(session, worker_id, ticket)):
                if isinstance(progress, pb.ToolProgress):
                    details[0].checkers.tell("progressed", *details[1:], progress)

            self._send(session, worker_id, shown, progress={"ticket": ticket})

    def _lose(self):
        holders = {row.worker_id for _, _, row in self._rows()}
        for index, worker in enumerate(self._live):
            if worker.id in holders:
                self._dead.append(worker)
                self._live[index] = self._start(worker.tools)

    def _reap(self):
        dead = {worker.id for worker in self._dead}
        for session, ticket, row in self._rows():
            if row.worker_id in dead:
                self._send(session, row.worker_id, lost=ticket)
