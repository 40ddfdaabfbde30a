"""Carries orders, reports and answers between sessions: late, twice, or with the receipt lost."""

import copy

from sojourn_server.core.outcomes import Delivered, Failed
from sojourn_server.engine.courier import child_wait_id

from sojourn import v1 as pb
from sojourn_server.core import delegation
from tests.simulation.session import Session

MESSAGES = ("order_given", "report_made")


class Courier:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self._sent = []
        self.loss_rate = world.chance.choice([0, 0.2])

    def carry(self, sender, work):
        """The step goes on until its sender hears that the message is on the other's disk."""

        def answer(outcome):
            alive = work in sender.running.values() or work in sender.stopped
            if alive and not work.done and self._chance.random() >= self.loss_rate:
                sender.post_outcome(work, outcome)

        self._sent.append((sender, work.began))
        self._deliver(sender, work.began, answer)

    def repeat(self):
        if self._sent:
            self._world.trace.append("an old message")
            self._deliver(*self._chance.choice(self._sent[-12:]), lambda outcome: None)

    def _deliver(self, sender, began, answer):
        world, order, report = self._world, began.order_given.order, began.report_made.report
        to = order.child_session_id or sender.disk.events[0].session_created.parent.ancestors[-1]
        if to in world.deleted:
            answer(Failed(pb.Failure(reason="SESSION_DELETED", message="it was deleted")))
            return

        def take(draft):
            if order.number:
                delegation.take_order(draft, sender.id, order)
            else:
                delegation.take_report(draft, report)

        if to not in world.sessions:
            world.sessions[to] = Session(world, to)
        world.sessions[to].post(take, lambda: answer(Delivered()))

    def submit(self, session, command):
        """An answer to a child's wait is decided by the child."""
        if wait_id := child_wait_id(command):
            *_, child_id, own_id = wait_id.split("/")
            if child_id in self._world.deleted:
                return
            self._world.trace.append("an answer to a child's wait")
            session, command = self._world.sessions[child_id], copy.deepcopy(command)
            getattr(command, command.WhichOneof("kind")).wait_id = own_id
        self._world.trace += [f"to {session.id}", command]
        session.post_command(command)
