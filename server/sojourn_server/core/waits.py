"""The table of waits. A wait is something from outside that a turn needs, such as a review.

A wait is state and holds no task, so a session can hibernate for as long as it lasts. A command
answers it, or its time runs out, or a cancel withdraws it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb
from sojourn_server.config.access import Scope
from sojourn_server.core import fold, late_answers
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls.state import call_of
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import State
from sojourn_server.core.units import millis, timestamp
from sojourn_server.errors import Code, Fault
from sojourn_server.text import quoted


@dataclass(frozen=True, slots=True)
class WaitKind:
    scope: Scope | None
    """The scope that may answer it. With None no client can, and the server looks after it."""
    started: Callable[[State, pb.Wait], None]
    """Marks whatever the wait holds up. It is part of the fold."""
    ended: Callable[[State, pb.Wait, pb.WaitEnded], None]
    """Frees that again. It is part of the fold."""
    expired: Callable[[Draft, pb.Wait], None] | None = None
    """Decides what follows once its time has run out, where more must happen than its end."""


WAITS: dict[str | None, WaitKind] = {}
"""By the name of each in `Wait.kind`."""


def kind_of(wait: pb.Wait) -> WaitKind:
    return WAITS[wait.WhichOneof("kind")]


def start(draft: Draft, wait: pb.Wait, usage: pb.Usage | None = None) -> None:
    call_id = call_of(wait).id
    wait.id, wait.turn = f"wait_{draft.next_seq}", draft.state.turn_of(call_id)
    if call_id and draft.state.workflow:
        wait.step = draft.state.call(call_id).step
    draft.emit(pb.WaitStarted(wait=wait, usage=usage), turn=wait.turn)


def end(draft: Draft, wait_id: str, outcome: pb.WaitOutcome.ValueType) -> None:
    wait = draft.state.shown_wait(wait_id)
    assert wait is not None, "no such wait"
    draft.emit(pb.WaitEnded(wait_id=wait_id, outcome=outcome), turn=wait.turn)


def withdraw(draft: Draft, wait_id: str) -> None:
    end(draft, wait_id, pb.WAIT_OUTCOME_WITHDRAWN)


def expiry(draft: Draft, seconds: float | None) -> Timestamp | None:
    return None if seconds is None else timestamp(draft.now_ms + round(seconds * 1000))


def not_pending(wait_id: str, fate: str = late_answers.UNKNOWN_FATE) -> Fault:
    message = f"no wait {quoted(wait_id)} is pending: {fate}"
    return Fault(Code.FAILED_PRECONDITION, "WAIT_NOT_PENDING", message)


def check_answer(draft: Draft, actor: Actor, wait_id: str, kinds: tuple[str, ...]) -> None:
    """Refuses an answer unless the wait is open, is of one of these kinds, and is the actor's."""
    if (wait := draft.state.shown_wait(wait_id)) is None or _has_expired(draft, wait):
        raise not_pending(wait_id, late_answers.fate(draft, wait_id, to_reviewer="review" in kinds))
    if (name := wait.WhichOneof("kind")) not in kinds or (scope := WAITS[name].scope) is None:
        message = f"{wait_id} is a {name} wait, which this command does not answer"
        raise Fault(Code.FAILED_PRECONDITION, "WRONG_WAIT_KIND", message)
    if not (actor.is_end_user and is_for_user(wait)):
        actor.require(f"answering this {name} wait", scope)


def is_for_user(wait: pb.Wait) -> bool:
    return wait.HasField("question") or wait.client_tool.for_user or wait.secret.for_user


def _has_expired(draft: Draft, wait: pb.Wait) -> bool:
    return wait.HasField("expire_time") and millis(wait.expire_time) <= draft.now_ms


def expire(draft: Draft) -> None:
    for wait in list(draft.state.waits.values()):
        if wait.id in draft.state.waits and _has_expired(draft, wait):
            end(draft, wait.id, pb.WAIT_OUTCOME_EXPIRED)
            if expired := kind_of(wait).expired:
                expired(draft, wait)


@fold.transition
def wait_started(state: State, event: pb.Event, body: pb.WaitStarted) -> None:
    wait = body.wait
    child = state.child_showing(wait.id)
    call_id = child.call_id if child else call_of(wait).id
    assert wait.turn == state.turn_of(call_id), "a wait outside the active turn"
    if child:
        child.waits[wait.id] = wait
        return
    assert wait.id not in state.waits, "two waits with one id"
    state.waits[wait.id], kind = wait, kind_of(wait)
    if wait.HasField("expire_time"):
        state.expiries[wait.id] = millis(wait.expire_time)
    if kind.scope is None:
        state.server_waits.append(wait.id)
    kind.started(state, wait)


@fold.transition
def wait_ended(state: State, event: pb.Event, body: pb.WaitEnded) -> None:
    if state.link and any(wait.id == body.wait_id for wait in state.link.reported.waits):
        state.link.ended_waits[body.wait_id] = body.outcome
    if child := state.child_showing(body.wait_id):
        del child.waits[body.wait_id]
    else:
        wait = state.waits.pop(body.wait_id)
        state.expiries.pop(wait.id, None)
        if (kind := kind_of(wait)).scope is None:
            state.server_waits.remove(wait.id)
        kind.ended(state, wait, body)
