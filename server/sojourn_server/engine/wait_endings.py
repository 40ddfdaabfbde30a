"""Finds the event that ended a wait, for an answer that comes too late."""

from sojourn import v1 as pb
from sojourn_server.core.late_answers import start_of
from sojourn_server.store import SessionRef, Store

# A wait that outlasted so many events is refused without its story, so that looking is cheap.
_MOST_EVENTS = 10_000
# Most waits end before many others do, so the first read is small.
_READS = 8, 1000


async def ending_of(store: Store, ref: SessionRef, wait_id: str) -> pb.Event | None:
    """A descendant's wait is looked up in its own journal, which alone says who answered."""
    *path, own_id = wait_id.split("/")
    if (start := start_of(own_id)) is None:
        return None
    if not (key := await store.directory.descendant(ref, path) if path else ref.key):
        return None
    for limit in _READS:
        ends = await store.journal.of_kind(key, "wait_ended", start, start + _MOST_EVENTS, limit)
        if found := next((end for end in ends if end.wait_ended.wait_id == own_id), None):
            return found
        if len(ends) < limit:
            break
    return None
