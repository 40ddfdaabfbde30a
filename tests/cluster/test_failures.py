"""Nodes that die, freeze, leave or lose the database."""

import asyncio
import signal

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.acting.support import approve, ended, outcomes
from tests.chaos.wire import Wire
from tests.cluster.support import SHORT_LEASE, address_of, blocked, blocking, holders
from tests.conversation.support import (
    assert_goes_on,
    failure,
    held_reply,
    mid_reply,
    refused,
    to_end,
)
from tests.harness import insist, kinds, send, until
from tests.postgres import Postgres, sql

NEVER_EXPIRES = "lease = 600\n"


async def about_to_count(node, model):
    """Starts a turn whose reply, once its gate is opened, calls the counting tool."""
    model.add(Reply(calls=[Call("count", {"token": "stale"})], hold=(gate := Gate())))
    stream = await node.client.attach("s", agent={}, after_seq=0)
    await stream.submit(send("count fresh"))
    await gate.reached
    return stream, gate


async def test_a_dead_nodes_turn_goes_on_elsewhere_with_no_client(nodes, model, store):
    a, b = await nodes(SHORT_LEASE)
    await mid_reply(a.client, model, first := send("one"))
    forwarded = await b.client.attach("s")
    a.kill()
    assert await refused(to_end(forwarded)) == ("UNAVAILABLE", "NODE_UNREACHABLE")
    assert (await ended(b.client)).text == "You said: one"
    assert (await b.client.submit(first)).duplicate and holders(store) == {"s": b.address}
    await assert_goes_on(b.client, "one")


async def test_a_frozen_node_wakes_to_write_nothing_start_no_tool_and_join_again(nodes, model):
    a, b = await nodes(SHORT_LEASE)
    stream, gate = await about_to_count(a, model)
    a.freeze()
    gate.open()
    assert (await ended(b.client)).text == "Got: fresh"
    journal = await b.client.events()
    resuming = asyncio.create_task(insist(lambda: a.client.attach("s", after_seq=len(journal))))
    a.thaw()
    assert await refused(to_end(stream)) == ("UNAVAILABLE", "SESSION_MOVING")
    assert (await resuming).session.last_seq == len(journal)
    assert stream.events == journal[: len(stream.events)] and a.counted == ["fresh"]
    assert (await insist(lambda: a.client.run("hi", "new"))).turn.number == 1


async def test_the_fence_holds_before_a_node_knows_and_where_no_other_has_written(
    nodes, model, store
):
    a, _ = await nodes(NEVER_EXPIRES)
    stream, gate = await about_to_count(a, model)
    journal = await a.client.events()
    sql(store, "DELETE FROM nodes WHERE address = $1", a.address)
    gate.open()
    await until(lambda: "taken for dead" in a.log)
    assert failure(await stream.submit(send("late"))) == ("UNAVAILABLE", "STORE_UNAVAILABLE")
    assert await refused(a.client.attach("s", after_seq=99)) == ("UNAVAILABLE", "STORE_UNAVAILABLE")
    assert await a.client.events() == journal and not a.counted


async def test_a_node_frozen_in_the_middle_of_a_commit_holds_nobody_up(nodes, store):
    a, b = await nodes(SHORT_LEASE)
    await a.client.run("one")
    async with blocking(store, "LOCK events IN SHARE MODE"):
        doomed = asyncio.ensure_future(a.client.submit(send("never acked")))
        await blocked(store)
        a.freeze()
    assert (await insist(lambda: b.client.run("two", command_id="two"))).turn.number == 2
    a.thaw()
    assert (await refused(doomed))[0] == "UNAVAILABLE"
    await assert_goes_on(b.client, "one", "two")


async def test_a_node_that_is_cut_off_from_the_database_gives_no_stale_answer(nodes, model, store):
    direct = address_of(store)
    async with Wire(direct) as wire:
        a, b = await nodes(SHORT_LEASE, stores=(store.replace(direct, wire.address), store))
        _, gate = await about_to_count(a, model)
        await a.client.run("hi", "idle")
        wire.connected = False
        wire.cut()
        gate.open()
        assert (await ended(b.client)).text == "Got: fresh"
        seen = (await b.client.run("again", "idle")).session.last_seq
        assert (await refused(a.client.attach("idle", after_seq=seen)))[0] == "UNAVAILABLE"
        wire.connected = True
        assert (await insist(lambda: a.client.run("back", command_id="back"))).turn.number == 2
        assert a.counted == ["fresh"]


async def test_connections_that_fall_silent_in_a_commit_are_replaced(nodes, store):
    async with Wire(direct := address_of(store)) as wire:
        a, _ = await nodes("lease = 4", stores=(store.replace(direct, wire.address), store))
        await a.client.run("one")
        async with blocking(store, "LOCK events IN SHARE MODE"):
            doomed = asyncio.ensure_future(a.client.submit(two := send("two")))
            await blocked(store)
            wire.silence()
        assert await refused(doomed) == ("UNAVAILABLE", "STORE_UNAVAILABLE")
        assert not (await insist(lambda: a.client.submit(two))).duplicate
        await ended(a.client)
        await assert_goes_on(a.client, "one", "two")


async def test_a_draining_node_hands_over_without_waiting_for_its_lease(nodes, model, store):
    a, b = await nodes(NEVER_EXPIRES + "shutdown_grace = 600")
    await a.client.run("pay 1", "waiting")
    stream, gate = await mid_reply(a.client, model, send("one"))
    await stream.submit(send("two"))
    _, last = await mid_reply(a.client, model, send("slow"), "slow")
    a.process.send_signal(signal.SIGTERM)

    (wait,) = (await b.client.until(lambda s: s.hibernated, "waiting")).waits
    await b.client.submit(approve(wait), "waiting")
    gate.open()
    assert (await ended(b.client)).text == "You said: two"
    assert holders(store) == {"waiting": b.address, "s": b.address, "slow": a.address}
    assert [request.text for request in model.requests].count("one") == 1
    last.open()
    assert await asyncio.to_thread(a.process.wait) == 0
    assert sql(store, "SELECT address FROM nodes") == [(b.address,)]


async def test_a_reply_that_outlasts_the_grace_goes_on_at_the_other_node(nodes, model):
    a, b = await nodes(NEVER_EXPIRES + "shutdown_grace = 0")
    await mid_reply(a.client, model, send("one"))
    assert await asyncio.to_thread(a.stop) == 0
    assert (await ended(b.client)).text == "You said: one"
    assert kinds(await b.client.events())[4:6] == ["work_suspended", "turn_recovered"]


async def test_a_node_that_restarts_at_its_address_does_not_wait_for_its_old_lease(nodes, model):
    a, b = await nodes(NEVER_EXPIRES)
    await mid_reply(a.client, model, send("one"))
    a.kill()
    await asyncio.to_thread(a.start)
    assert (await ended(b.client)).text == "You said: one"


async def store_health(node):
    check = health_pb2_grpc.HealthStub(node.client.channel).Check
    answer = await check(health_pb2.HealthCheckRequest(service="store"))
    return answer.status == answer.SERVING


@pytest.mark.parametrize("outlasts_lease", [False, True])
async def test_a_database_restart_loses_nothing_and_moves_no_session(nodes, model, outlasts_lease):
    with Postgres() as database:
        a, b = await nodes("lease = 3", stores=(database.url, database.url))
        stream, gate = await about_to_count(a, model)
        reading, reply = await mid_reply(b.client, model, send("one"), "t")
        before = holders(database.url)
        await asyncio.to_thread(database.crash)

        gate.open()
        reply.open()
        assert await refused(b.client.submit(two := send("two"), "t")) == (
            "UNAVAILABLE",
            "STORE_UNAVAILABLE",
        )
        if outlasts_lease:
            beats = "the lease could not be renewed"
            await until(lambda: min(node.log.count(beats) for node in (a, b)) > 11)
            assert not await store_health(a)
        await asyncio.to_thread(database.start)

        assert (await stream.result()).text == "Got: stale"
        assert (await reading.result()).text == "Once upon a time."
        assert not (await insist(lambda: a.client.submit(two, "t"))).duplicate
        assert await outcomes(b.client) == ["SUCCEEDED"] and a.counted == ["stale"]
        assert holders(database.url) == before
        await until(lambda: store_health(a))
        await assert_goes_on(a.client, "one", "two", session_id="t")


async def test_after_an_outage_the_first_node_back_gives_the_others_time(nodes, model, store):
    direct = address_of(store)
    async with Wire(direct) as first, Wire(direct) as second:
        urls = [store.replace(direct, wire.address) for wire in (first, second)]
        a, b = await nodes("lease = 4", stores=urls)
        gate = held_reply(model)
        await b.client.CreateSession(session_id="s")
        await b.client.submit(send("one"))
        for wire in (first, second):
            wire.connected = False
            wire.cut()
        alive = "SELECT address FROM nodes WHERE expire_ms > extract(epoch FROM now()) * 1000"
        await until(lambda: not sql(store, alive))
        first.connected = True
        await until(lambda: sql(store, alive))
        await insist(lambda: a.client.run("hi", "other"))
        second.connected = True
        gate.open()
        assert (await ended(a.client)).status == pb.TURN_STATUS_COMPLETED
        assert "turn_recovered" not in kinds(await a.client.events())
