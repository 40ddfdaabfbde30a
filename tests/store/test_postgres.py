"""What only nodes that write at the same time can meet."""

import asyncio
from types import SimpleNamespace

import asyncpg

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.core.session.budgets import Charge
from sojourn_server.core.units import blob_id_of
from sojourn_server.store import Commit, SessionRef, Store
from sojourn_server.store.budgets import Budgets
from sojourn_server.store.postgres import _numbered
from sojourn_server.turnstile import Turnstile
from tests import postgres
from tests.harness import PATIENCE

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


async def test_nodes_that_open_the_same_budgets_in_either_order_do_not_wait_for_each_other():
    def writes(node, *names):
        spent = pb.Usage(input_tokens=5)
        charges = [Charge(name, pb.AgentSpec(), pb.Usage(input_tokens=1), spent) for name in names]
        return Budgets(None, SimpleNamespace(node=node)).writes("default", node, charges)

    with postgres.schema() as url:
        store, other = await Store.open(load({}, store=url)), await asyncpg.connect(url)
        try:
            async with other.transaction():
                for sql, rows in writes(1, "a", "b"):
                    await other.executemany(_numbered(sql), rows)
                await asyncio.wait_for(store.database.transact(writes(2, "b", "a")), PATIENCE)
            assert (await store.budgets.spent("default", "a")).input_tokens == 7
        finally:
            await other.close()
            await store.close()


async def test_readers_that_stand_in_line_hold_no_connection(monkeypatch):
    monkeypatch.setattr(Turnstile, "_walks", lambda *_: False)
    monkeypatch.setattr(Turnstile, "_look", lambda _: None)
    with postgres.schema() as url:
        store, stile = await Store.open(load({}, store=url)), Turnstile(shared=True)
        readers = [
            asyncio.create_task(stile.run("a", store.directory.find, "a", "s", entered=True))
            for _ in range(50)
        ]
        try:
            await asyncio.sleep(0)
            async with asyncio.timeout(PATIENCE):
                assert await store.directory.find("b", "s") == (None, False)
            assert not any(reader.done() for reader in readers)
        finally:
            for reader in readers:
                reader.cancel()
            await asyncio.wait(readers)
            await store.close()
