"""Passes a client's answer down to the descendant whose wait it is.

The answer goes through the outbox like any order, so it can neither overtake a cancel nor be
overtaken by one. The descendant decides it, since only that knows who answered first, and keeps
its receipt. The client's ack is held back until the descendant's verdict has come.
"""

from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import repeats
from sojourn_server.core.authority import Actor
from sojourn_server.core.delegation import orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.input import Later
from sojourn_server.core.units import copied
from sojourn_server.errors import Fault, internal_fault


@dataclass(slots=True)
class Relay(Later):
    """An answer whose ack is still owed."""

    command_id: str
    child_id: str
    order: int
    wait: pb.Wait | None
    """The wait as it was shown. The ack also waits until that has changed."""
    repeat: bool = False
    verdict: pb.Ack | None = None

    def answer(self, draft: Draft) -> pb.Ack | Fault | None:
        """The ack or the refusal, once this round has made it known."""
        for event in draft.events:
            if event.order_delivered.number == self.order:
                self.verdict = event.order_delivered.ack
        if self.verdict is None:
            outbox = draft.state.outboxes.get(self.child_id, ())
            return None if any(given.seq == self.order for given in outbox) else internal_fault()
        if self.verdict.HasField("failure"):
            return Fault.of(self.verdict.failure)
        # A client that reads this session next must not find the wait as it was.
        if self.wait is not None and draft.state.shown_wait(self.wait.id) == self.wait:
            return None
        # The verdict also says "duplicate" where only the delivery was repeated.
        return pb.Ack(command_id=self.command_id, duplicate=self.repeat)


def passed_down(sent: pb.Command, wait_id: str) -> pb.Command:
    """The command with the id that its wait has in a descendant."""
    passed = copied(sent)
    getattr(passed, passed.WhichOneof("kind") or "").wait_id = wait_id
    return passed


def rejoin(draft: Draft, sent: pb.Command, wait_id: str) -> Relay | None:
    """A retry shares the verdict of a try that is on its way, even if the wait has gone since."""
    child_id, _, rest = wait_id.partition("/")
    passed = passed_down(sent, rest)
    for given in draft.state.outboxes.get(child_id, ()):
        earlier = pb.Command.FromString(given.order_given.order.answer)
        if earlier.id == passed.id and repeats.is_repeat(passed, repeats.digest_of(earlier)):
            return Relay(sent.id, child_id, given.seq, None, repeat=True)
    return None


def begin(draft: Draft, actor: Actor, sent: pb.Command, wait_id: str) -> Relay:
    child_id, _, rest = wait_id.partition("/")
    passed = passed_down(sent, rest)
    # Without an id, two like answers would be taken for one and its retry.
    passed.id = sent.id or f"relayed-{wait_id.count('/')}-{draft.next_seq}"
    order = pb.Order(child_session_id=child_id, answer=passed.SerializeToString())
    draft.cause = {"actor": actor.name}
    orders.give(draft, order)
    draft.cause = {}
    return Relay(sent.id, child_id, order.number, draft.state.shown_wait(wait_id))
