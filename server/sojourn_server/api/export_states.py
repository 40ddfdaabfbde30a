"""Loads the states that an export must look at, each within the memory budget and only briefly."""

from collections.abc import Callable
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core import faults, snapshot
from sojourn_server.core.calls.idempotency import keys_in_use
from sojourn_server.core.delegation import pauses, ties
from sojourn_server.core.state import State
from sojourn_server.memory import Claim, Pool, no_room
from sojourn_server.slices import paced, sliced
from sojourn_server.store import SessionRef, Store, Stored
from sojourn_server.store.journal import PAGE_BYTES

_COPIES = 3
_SHEDDING = 0.5
_WHAT = "more exports"


class Outline(NamedTuple):
    """All that an export keeps of a state."""

    ref: SessionRef
    last_seq: int
    is_unsound: bool
    needs_pause: bool
    """Whether it is paused, and has children or may yet have some."""
    is_pausing_children: bool
    children: list[str]
    unconfirmed: list[str]
    keys: dict[str, str]


async def outline(
    store: Store,
    work: Pool,
    name: tuple[str, str],
    check: Callable[[State], None],
    through: int | None = None,
) -> Outline:
    with work.claim(name[0]) as claim:
        stored = await store.directory.get(*name)
        if not claim.grow(size := _COPIES * len(stored.snapshot or b"")):
            # Nothing counts the snapshot while the export waits.
            del stored
            await claim.need(size, _WHAT)
            stored = await store.directory.get(*name)
        check(state := await _state(store, claim, stored, through or stored.last_seq))
        return Outline(
            stored.ref,
            state.last_seq,
            bool(state.unsound),
            state.pause is not None and (state.runs_workflow or bool(state.children)),
            pauses.is_on_its_way(state),
            list(state.children),
            ties.unconfirmed(state),
            keys_in_use(*name, state),
        )


async def _state(store: Store, claim: Claim, stored: Stored, through: int) -> State:
    store.journal.check_not_quarantined(stored.ref)
    state, folded_bytes, count_at = snapshot.decode(stored.snapshot), 0, PAGE_BYTES // 2
    if through < state.last_seq <= stored.last_seq:
        state = State()
    async for events in store.journal.pages(stored.ref.key, state.last_seq, through):
        # To measure the state costs as much as its size, so that is done less and less often.
        if (folded_bytes := folded_bytes + await sliced(_fold, state, events)) >= count_at:
            size, count_at = _COPIES * len(await sliced(snapshot.encode, state)), 2 * folded_bytes
            # It holds the state already, so it waits only for idle sessions to be shed.
            if size > claim.size and not (claim.grow(size) or await claim.take(size, _SHEDDING)):
                raise no_room(_WHAT)
    # This refuses a journal that is damaged, or was deleted meanwhile.
    return await store.journal.fold_rest(stored, state, through)


def _fold(state: State, events: list[pb.Event]) -> int:
    for event in paced(events):
        faults.salvage(state, event)
    return sum(event.ByteSize() for event in events)
