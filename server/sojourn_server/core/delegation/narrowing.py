"""Passes a new restriction down to the children that exist already."""

from sojourn import v1 as pb
from sojourn_server.core.calls import lost_tools, workers
from sojourn_server.core.delegation import orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.restrictions import narrow
from sojourn_server.core.session import spec


def for_children(draft: Draft) -> pb.Restrictions:
    return spec.for_child(draft.policy, draft.session_id, draft.state, pb.TurnOptions())


def tell_children(draft: Draft, before: pb.Restrictions) -> None:
    """`before` is what `for_children` gave before the change. Nothing is ever given back."""
    if not _adds_to(before, now := for_children(draft)):
        return
    for child_id, child in list(draft.state.children.items()):
        if not child.cancelled:
            orders.give(draft, pb.Order(child_session_id=child_id, restrictions=now))


def take(draft: Draft, more: pb.Restrictions) -> None:
    if not _adds_to(held := spec.restrictions_of(draft.state, draft.policy), more):
        return
    before = for_children(draft)
    agent, restrictions = spec.within(draft.policy, draft.state.agent, narrow(held, more))
    draft.emit(pb.AgentUpdated(agent=agent, restrictions=restrictions))
    workers.withdraw_stale(draft)
    lost_tools.end_their_reviews(draft)
    tell_children(draft, before)


def _adds_to(held: pb.Restrictions, more: pb.Restrictions) -> bool:
    # Narrowing also puts the lists in order, so both sides go through it.
    return narrow(held, more) != narrow(held, held)
