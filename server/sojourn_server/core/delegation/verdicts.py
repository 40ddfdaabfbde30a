"""A child's side of a relay: it decides each answer that its parent passes on, and only once.

The network may bring a copy of an order at any later time, when the state would judge it otherwise.
So even a refusal is written down. A parent has one order on its way at a time, and so only the
latest verdict is kept: nobody waits for that of an earlier order.
"""

from dataclasses import replace
from functools import partial

from sojourn import v1 as pb
from sojourn_server.core import commands, faults
from sojourn_server.core.authority import Actor
from sojourn_server.core.delegation.relay import Relay
from sojourn_server.core.draft import Draft
from sojourn_server.errors import Code, Fault, internal_fault, not_found

Verdict = pb.Ack | Fault | Relay


def take_answer(
    draft: Draft, parent_id: str, number: int, actor: Actor, sent: pb.Command
) -> Verdict:
    """A refusal that is recorded is returned. To raise it would undo the record."""
    if (link := draft.state.link) is None or draft.state.parent_id != parent_id:
        raise not_found(draft.session_id)
    if number < max(link.order, link.answer.number):
        raise Fault(Code.ABORTED, "SUPERSEDED", "the parent has given a later order")
    if number == link.answer.number:
        return _as_before(link.answer, sent)
    decide = partial(commands.decide, actor=actor, sent=sent)
    verdict: Verdict = faults.attempt(draft, decide, refusable=True)
    decided = pb.AnswerDecided(number=number)
    if verdict is faults.FAILED:
        verdict = internal_fault()
    if isinstance(verdict, Fault):
        decided.failure.CopyFrom(verdict.failure)
    elif isinstance(verdict, Relay):
        decided.passed_on = verdict.order
        # Only the session that the client spoke to waits until it shows the change.
        verdict = replace(verdict, wait=None)
    draft.emit(decided, turn=0)
    return verdict


def _as_before(decided: pb.AnswerDecided, sent: pb.Command) -> Verdict:
    if decided.passed_on:
        child_id = getattr(sent, sent.WhichOneof("kind") or "").wait_id.partition("/")[0]
        return Relay(sent.id, child_id, decided.passed_on, None, repeat=True)
    if decided.HasField("failure"):
        return Fault.of(decided.failure)
    return pb.Ack(command_id=sent.id, duplicate=True)
