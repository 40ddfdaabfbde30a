"""Pauses a whole tree, so that nothing happens in it that its export does not hold.

An ordinary pause lets children finish their work. The export of a paused session extends that pause
to them, and it lasts until the session is resumed.
"""

from sojourn import v1 as pb
from sojourn_server.core.delegation import orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.input import Request
from sojourn_server.core.state import State
from sojourn_server.core.units import copied


class PauseChildren(Request[None]):
    def decide(self, draft: Draft) -> None:
        if draft.state.pause is not None:
            begin(draft)


def begin(draft: Draft) -> None:
    if draft.state.pause is None:
        draft.emit(pb.SessionPaused(with_children=True, by_parent=True), turn=0)
    else:
        _extend(draft, draft.state.pause, with_children=True)


def end(draft: Draft) -> None:
    """A pause that the child had of its own stays."""
    if (pause := draft.state.pause) is not None and pause.by_parent:
        draft.emit(pb.SessionResumed(), turn=0)
    elif pause is not None:
        _extend(draft, pause, with_children=False)


def _extend(draft: Draft, pause: pb.SessionPaused, *, with_children: bool) -> None:
    if pause.with_children != with_children:
        (changed := copied(pause)).with_children = with_children
        draft.emit(changed)


def holds_children(state: State) -> bool:
    return state.pause is not None and state.pause.with_children


def pass_on(draft: Draft) -> None:
    state = draft.state
    # A parent forgets a child that has answered, and so would never tell it to go on.
    if state.link and state.link.result and state.pause is not None and state.pause.by_parent:
        end(draft)
    wanted = holds_children(state)
    for child_id, child in list(state.children.items()):
        if child.paused != wanted and not child.cancelled:
            orders.give(draft, pb.Order(child_session_id=child_id, pause=wanted))


def is_on_its_way(state: State) -> bool:
    """Whether a child has yet to hear that it is to pause, or to stop, and so may begin work."""
    given = (event.order_given.order for outbox in state.outboxes.values() for event in outbox)
    return any(order.pause or order.cancel for order in given)
