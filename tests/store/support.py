"""What the store's tests share."""

import contextlib

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.store import Store
from sojourn_server.store.bodies import event_of, pointed_to
from sojourn_server.store.meter import count_afresh


@contextlib.asynccontextmanager
async def opened(folder):
    """The folder's store, with no server on it."""
    store = await Store.open(load({}, store=str(folder / "sojourn.db")))
    try:
        yield store
    finally:
        await store.close()


def events_in(bodies):
    """The events of rows that follow each other, but for those that lie in blobs."""
    events = [pb.Event()]
    for body in bodies:
        if not pointed_to(body):
            events.append(event_of(body, events[-1]))
    return events[1:]


async def miscounted(store):
    """The tenants whose running count differs from what their rows add up to."""
    afresh = await count_afresh(store.database)
    counted = await store.database.fetch("SELECT DISTINCT tenant FROM stored_bytes")
    tenants = {*afresh, *(tenant for (tenant,) in counted)}
    pairs = {name: (await store.meter.used(name), afresh.get(name, 0)) for name in tenants}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


async def count(store, table):
    return (await store.database.fetch(f"SELECT count(*) FROM {table}"))[0][0]
