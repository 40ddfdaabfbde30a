"""Between a session's state and the store: loads the one, and derives the other's rows."""

from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.core import fold, snapshot
from sojourn_server.core.state import State
from sojourn_server.runtime.faults import not_found
from sojourn_server.store import Listing, Stored
from sojourn_server.store.journal import Journal

_NOTABLE = frozenset({"turn_finished", "wait_started", "loop_interrupted"})


async def fold_rest(journal: Journal, stored: Stored, state: State, through: int) -> State:
    async for events in journal.pages(stored.ref.key, state.last_seq, through):
        for event in events:
            fold.apply(state, event)
    if state.last_seq < through:
        raise not_found(stored.ref.id, deleted=True)
    return state


async def load_state(journal: Journal, stored: Stored, through: int | None = None) -> State:
    """The state after the event at `through`, or after the newest."""
    through = stored.last_seq if through is None else through
    state = snapshot.decode(stored.snapshot)
    return await fold_rest(
        journal, stored, state if state.last_seq <= through else State(), through
    )


def listing_of(state: State) -> Listing:
    return Listing(
        state.status,
        state.needs_server,
        bool(state.loops),
        state.due_ms,
        state.workflow is not None,
        state.link.parent.ancestors[-1] if state.link else None,
    )


def is_notable(events: Sequence[pb.Event], state: State) -> bool:
    """Whether these events put their session on the tenant's feed."""
    if events and state.pause is not None and state.status == pb.SESSION_STATUS_PAUSED:
        return True
    return any(event.WhichOneof("kind") in _NOTABLE for event in events)
