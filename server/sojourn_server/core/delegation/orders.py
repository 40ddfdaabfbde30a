"""Gives a child an order. It goes out once it is on disk, and is repeated until it is taken."""

import hashlib

from sojourn import v1 as pb
from sojourn_server.core import waits
from sojourn_server.core.delegation.allowances import depth_of
from sojourn_server.core.draft import Draft
from sojourn_server.core.session.spec import Pinned
from sojourn_server.core.state import State


def new_child_id(draft: Draft) -> str:
    """The id follows from the journal alone, and is written to it before the child exists."""
    identity = f"{draft.session_id}\0{draft.state.created_ms}\0{draft.next_seq}"
    return f"child-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"


def give(draft: Draft, order: pb.Order) -> None:
    order.number = draft.next_seq
    # The event has no turn, so that neither the turn's end nor its recovery drops the delivery.
    draft.emit(pb.OrderGiven(order=order), turn=0)


def assignment(
    draft: Draft,
    text: str,
    pinned: Pinned,
    options: pb.TurnOptions,
    allowance: pb.Allowance | None,
) -> pb.Assignment:
    state = draft.state
    above = state.link.parent.ancestors if state.link else ()
    parent = pb.Parent(ancestors=[*above, draft.session_id], unattended=state.is_unattended)
    parent.inherited_depth = min(depth_of(state) - len(above), 2**32 - 1)
    given = pb.Assignment(
        input=pb.Input(text=text),
        options=options,
        agent=pinned.agent,
        restrictions=pinned.restrictions,
        parent=parent,
        metadata=state.metadata,
        owner=state.owner,
        allowance=allowance,
    )
    if state.runs_workflow and state.born_under:
        _pass_through(state, state.born_under, given)
    return given


def _pass_through(state: State, above: pb.Parent, given: pb.Assignment) -> None:
    """An instance has no agent of its own, so what binds it from above binds its participants."""
    given.parent.max_depth = above.max_depth
    given.parent.agents.extend(above.agents)
    given.options.context_json = state.turn.options.context_json
    given.by_user = state.turn.number in state.user_turns
    given.in_doubt.extend(state.context.in_doubt)


def dismissal(last: pb.Order) -> pb.Order:
    """The cancel for a child that is forgotten, and that may never have got this order."""
    overtaken = last.assignment if last.HasField("assignment") else None
    return pb.Order(child_session_id=last.child_session_id, cancel=True, overtaken=overtaken)


def dismissals(state: State) -> dict[str, pb.Order]:
    """By child, the cancels that are owed once the session has forgotten all of its children."""
    owed = dict(state.strays)
    for child_id in state.children:
        given = state.outboxes.get(child_id)
        on_its_way = given[0].order_given.order if given else pb.Order(child_session_id=child_id)
        owed[child_id] = dismissal(on_its_way)
    return owed


def cancel(draft: Draft, child_id: str) -> None:
    child = draft.state.children.get(child_id)
    if child is not None and not child.cancelled:
        for wait_id in list(child.waits):
            waits.withdraw(draft, wait_id)
        give(draft, pb.Order(child_session_id=child_id, cancel=True))
