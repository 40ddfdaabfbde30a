"""Reads what a rewind must know, from the journals of a session and of its subagents."""

from sojourn import v1 as pb
from sojourn_server.core.context.state import is_rewound
from sojourn_server.core.context.tail import Runs, Tail
from sojourn_server.core.state import State
from sojourn_server.slices import paced, sliced
from sojourn_server.store import SessionRef, Store, Stored
from sojourn_server.store.journal import LAST


async def read_tail(store: Store, ref: SessionRef, state: State, turn: int) -> Tail | None:
    """It reads from the turn on, unless only the journal's start can give the earlier context."""
    if state.link or not 0 < turn <= state.turn_count or is_rewound(state.rewound, turn):
        return None
    while True:
        if not (found := await store.journal.landmarks(ref.key, "turn_queued", turn - 1, 1)):
            return None
        if not 0 < found[0].turn_queued.retry_of < turn:
            break
        turn = found[0].turn_queued.retry_of
    tail = Tail(found[0], tuple(state.rewound))
    async for events in store.journal.pages(ref.key, found[0].seq - 1, state.last_seq):
        await sliced(_feed, tail, events)
    if state.earlier and state.earlier.seq == tail.turning_point:
        tail.earlier = state.earlier
    elif point := tail.turning_point:
        stored = Stored(ref, state.last_seq, None)
        tail.earlier = (await store.journal.fold_rest(stored, State(), point - 1)).as_earlier(point)
    await _add_children(store, ref, tail.runs)
    return tail


async def _add_children(store: Store, ref: SessionRef, runs: Runs) -> None:
    waiting = [(parent or ref.id, child_id) for child_id, parent in runs.children.items()]
    while waiting:
        parent, child_id = waiting.pop(0)
        if key := await store.directory.descendant(ref._replace(id=parent), [child_id]):
            theirs = Runs()
            async for events in store.journal.pages(key, 0, LAST):
                await sliced(_feed, theirs, events)
            await sliced(runs.add_child, child_id, theirs)
            waiting += ((child_id, below) for below in theirs.children)


def _feed(reader: Tail | Runs, events: list[pb.Event]) -> None:
    for event in paced(events):
        reader.take(event)
