"""What only nodes that write at the same time can meet."""

import asyncpg

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.core.units import blob_id_of
from sojourn_server.store import Commit, SessionRef, Store
from tests import postgres

SHARED = b"An agent's instructions."


def naming_it(key):
    events, blobs = [pb.Event(seq=1, turn_started={})], {blob_id_of(SHARED): (1, SHARED)}
    return Commit(SessionRef(key, "default", str(key)), events, blobs)


async def test_a_commit_keeps_a_shared_blob_that_another_node_sweeps_meanwhile():
    waiting = "SELECT FROM pg_locks WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid))"
    with postgres.schema() as url:
        store, other = await Store.open(load({}, store=url)), await asyncpg.connect(url)
        try:
            await store.journal.append(naming_it(1))
            async with other.transaction():
                await other.execute("SELECT FROM blobs FOR UPDATE")
                committed = store.journal.append(naming_it(2))
                while not await other.fetch(waiting):
                    assert not committed.done()
                await other.execute("DELETE FROM blobs; DELETE FROM blob_refs")
            await committed
            assert await store.journal.blob(2, blob_id_of(SHARED)) == (SHARED, len(SHARED))
        finally:
            await other.close()
            await store.close()
