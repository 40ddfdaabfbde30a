"""Bugs in a node's own jobs, and a lease that is lost in the middle of a deletion."""

import asyncio

import pytest

from sojourn_server import background
from sojourn_server.store.cluster import Cluster
from sojourn_server.store.directory import Directory
from sojourn_server.testing import Gate, Reply, ScriptedServer
from tests import postgres
from tests.acting.support import ended
from tests.conversation.support import refused
from tests.faults.support import assert_takes_a_message, logged, plant, spy
from tests.harness import Client, send, until


@pytest.fixture(autouse=True)
def _quick_restarts(monkeypatch):
    monkeypatch.setattr(background, "RESTART_DELAY", 0.01)


async def test_the_lease_is_renewed_again_after_a_bug(serve, store, monkeypatch, caplog):
    client, _ = await serve(store=store, lease=2)
    plant(monkeypatch, Cluster, "_extend")
    beats = spy(monkeypatch, Cluster, "_extend")
    await until(lambda: len(beats) > 2)
    await assert_takes_a_message(client)
    assert logged(caplog) == 1


async def test_a_lease_is_released_after_a_bug(serve, store, monkeypatch, caplog):
    client, _ = await serve(store=store, hibernate_after=0)
    plant(monkeypatch, Cluster, "_release_batch")
    await client.run("first")
    await until(lambda: not postgres.sql(store, "SELECT id FROM leases"))
    assert logged(caplog) == 1


async def test_a_takeover_is_finished_after_a_bug(serve, store, monkeypatch, caplog):
    survivor, _ = await serve(["Done."], store=store)
    async with (
        ScriptedServer([Reply("Cut.", hold=(gate := Gate()))], store=store) as leaving,
        Client(leaving.address) as client,
    ):
        await client.CreateSession(session_id="s")
        await client.submit(send("first"))
        await gate.reached
        # The node that leaves says so twice: for its session, and for itself.
        plant(monkeypatch, Directory, "needing_server", times=2)
    assert (await ended(survivor)).text == "Done." and logged(caplog) == 2


async def test_a_deletion_stops_when_its_node_has_lost_the_lease(serve, store, monkeypatch):
    client, _ = await serve(store=store, lease=2)
    await client.run("first")
    children, reached, opened = Directory.children, asyncio.Event(), asyncio.Event()

    async def held(*arguments):
        reached.set()
        await opened.wait()
        return await children(*arguments)

    monkeypatch.setattr(Directory, "children", held)
    deletion = asyncio.create_task(refused(client.DeleteSession(session_id="s")))
    await reached.wait()
    postgres.sql(store, "DELETE FROM nodes")
    await until(lambda: postgres.sql(store, "SELECT id FROM nodes"))
    other, _ = await serve(store=store)
    await other.run("second")
    opened.set()
    assert await deletion == ("UNAVAILABLE", "SESSION_MOVING")
    assert len((await other.ListTurns(session_id="s")).turns) == 2
