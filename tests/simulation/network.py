"""Carries commands to sessions, and messages between them: late, twice, or with the answer lost."""

import copy

from sojourn import v1 as pb
from sojourn_server.core import inputs
from sojourn_server.core.authority import EVERY_SCOPE, Actor
from sojourn_server.core.commands import is_relayed
from sojourn_server.core.effects import Failed
from sojourn_server.core.facts import Facts
from sojourn_server.core.machine import Machine
from sojourn_server.core.state import State
from sojourn_server.engine.parcels import Sealed
from sojourn_server.errors import Code, Fault
from tests.simulation.session import TENANT, Session

_TOKEN = Sealed({"token": "a token"})


def _secrets_for(command):
    return _TOKEN if command.HasField("give_secrets") else None


def _end_user(actor, session):
    return Actor(TENANT, f"user-{actor.name}", frozenset({"user"}), session_id=session.id)


class Network:
    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self._sent = []
        self._taken = set()
        self._refused = []  # the answers that were refused, of which a copy is still on its way
        self.loss_rate = world.chance.choice([0, 0.2])

    def actor(self):
        """Each request has its own, so the journals show what became of it."""
        return Actor(TENANT, f"client{self._world.word()}", frozenset(EVERY_SCOPE))

    def _sender(self, session, command):
        """An end user sends some of the commands whose fate depends on who sends them."""
        actor = self.actor()
        is_contested = command.WhichOneof("kind") in ("pause", "resume", "claim_tool", "answer")
        if is_contested and not session.id.startswith("child-") and self._chance.random() < 0.25:
            return _end_user(actor, session)
        return actor

    def join_an_end_users_turn(self, session):
        """A backend gives its own secrets to a turn that an end user began."""
        backend, message = self.actor(), {"input": {"text": self._world.word()}}
        self._post(session, _end_user(self.actor(), session), pb.Command(send=message))
        steer = {"input": {"text": self._world.word()}, "after_step": True}
        self._post(session, backend, pb.Command(steer=steer), secrets=_TOKEN)

    def submit(self, session, command, create=None):
        self._post(session, self._sender(session, command), command, create, _secrets_for(command))

    def _post(self, session, sender, command, create=None, secrets=None):
        self._world.trace += [f"to {session.id}", command]
        item = inputs.Submit(sender, copy.deepcopy(command), create, secrets)
        if is_relayed(command):
            self._world.trace.append("an answer to a child's wait")
            session.checkers.tell("relaying", item)
        session.post(item, lambda answer: self._acked(session, item, answer))

    def _acked(self, session, item, answer):
        ack = pb.Ack(failure=answer.failure) if isinstance(answer, Fault) else answer
        self._world.trace.append(ack)
        if not ack.HasField("failure"):
            self._release_copies(session)
        if ack.failure.code in (Code.UNAVAILABLE, Code.INTERNAL):
            return  # The sender cannot tell what became of it.
        if isinstance(item, inputs.TakeAnswer):
            return  # It is judged by the ack that the client gets.
        if not is_relayed(item.command):
            session.checkers.tell("acked", item.command, ack)
            if item.command.HasField("claim_tool") and ack.command_id:
                self._maybe_give_back(session, item)
        else:
            session.checkers.tell("relay_acked", item, ack)
            if ack.failure.reason == "NOT_CLAIMED" and item.command.HasField("tool_result"):
                self._claim(session, item.command.tool_result.wait_id)
        if item.create and not session.disk.events:
            self._world.trace.append("a refused first message")

    def _maybe_give_back(self, session, item):
        """Only the claim's own sender can, so this request has no actor of its own."""
        claim = item.command.claim_tool
        if not claim.release_of and self._chance.random() < 0.2:
            release = {"wait_id": claim.wait_id, "release_of": item.command.id}
            self._post(session, item.actor, pb.Command(claim_tool=release))

    def _claim(self, session, wait_id):
        """The client does as the refusal says, where it spoke before or at the descendant."""
        *path, own_id = wait_id.split("/")
        if path[-1] in self._world.sessions and self._chance.random() < 0.5:
            session, wait_id = self._world.sessions[path[-1]], own_id
        self.submit(session, pb.Command(claim_tool={"wait_id": wait_id}))

    def carry(self, sender, work):
        """The effect goes on until its sender hears an answer that is final."""

        def answered(answer):
            alive = work in sender.running.values() or work in sender.stopped
            if not alive or work.done or self._chance.random() < self.loss_rate:
                return
            if not isinstance(answer, Fault):
                sender.post_outcome(work, answer or pb.Ack())
            elif work.effect.is_final(answer):
                sender.post_outcome(work, Failed(answer.failure))
                if work.effect.request.HasField("answer"):
                    self._refused.append(work.effect.request)

        if (task := work.effect.request.order.assignment).HasField("workflow") and not task.pins:
            if self._chance.random() < self.loss_rate / 2:
                answered(Fault(Code.ABORTED, "PROVIDER_MISSING", "it is not bound"))
                return
            task.pins.extend(
                pb.Pin(provider="lint", participant=name) for name in task.workflow.participants
            )
        self._sent.append(work.effect.request)
        self.deliver(work.effect.request, answered)

    def _release_copies(self, session):
        """A refused answer is most dangerous just after a command has changed its session."""
        for request in [each for each in self._refused if each.session_id == session.id]:
            if self._chance.random() < 0.7:
                self._refused.remove(request)
                self._world.trace.append("a late copy of a refused answer")
                self.deliver(request, lambda answer: None)

    def repeat(self):
        if self._sent:
            self._world.trace.append("an old message")
            self.deliver(self._chance.choice(self._sent[-12:]), lambda answer: None)
        for child in (each for each in self._world.stored() if each.view.parent.ancestors):
            wanted = any(wait.HasField("secret") for wait in child.view.waits)
            if wanted or self._chance.random() < 0.05:
                child.post(inputs.TakeSecrets(child.view.parent.ancestors[-1], _TOKEN))

    def deliver(self, request, caller):
        world, to = self._world, request.session_id
        wire = request.SerializeToString(deterministic=True)
        item = inputs.delivered(pb.DeliverRequest.FromString(wire), _secrets_for(request.answer))
        if to in world.deleted:
            caller(self._from_the_grave(to, item))
            return

        def answered(answer):
            if request.HasField("answer"):
                self._acked(session, item, answer)
            elif not isinstance(answer, Fault):
                self._taken.add(wire)
            caller(answer)

        session = world.sessions[to] = world.sessions.get(to) or Session(world, to)
        session.post(item, answered)
        if wire in self._taken:
            session.checkers.tell("stale", item)

    def _from_the_grave(self, session_id, item):
        machine = Machine(TENANT, session_id)
        machine.load(State())
        machine.deleted = True
        decided = machine.decide([item], Facts(self._world.now_ms, self._world.policy))
        assert not decided.events, "a deleted session came back"
        return decided.answers[0][1]
