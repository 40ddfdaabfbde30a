"""A call is not lost to a worker that is stuck, a store that is stuck, or a result too large."""

import asyncio
import contextlib
import sqlite3

import grpc
import pytest

from sojourn import v1 as pb
from sojourn.adapter.values import MAX_RESULT_BYTES
from sojourn_server.engine.workers.desk import Desk
from sojourn_server.engine.workers.pool import Pool
from sojourn_server.engine.workers.roster import Roster
from sojourn_server.store.workers import WorkerRecords
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.acting.support import ended, outcomes, results
from tests.harness import Client, send, until
from tests.workers.support import RawWorker, paying, with_workers, working


def spy(monkeypatch, owner, name):
    """Gives a list that gains an entry as each call of the method begins."""
    calls, method = [], getattr(owner, name)

    def noted(*given):
        calls.append(given)
        return method(*given)

    monkeypatch.setattr(owner, name, noted)
    return calls


async def test_a_frozen_worker_whose_socket_is_full_takes_no_call_after_its_lease(
    shop, monkeypatch
):
    def script(request):
        if request.messages[-1].role == "user" and request.text == "Flood.":
            return Reply(calls=[Call("pay", {"memo": str(n) * 2_500_000}) for n in range(3)])
        return paying(request)

    client = await shop(script, lease=2, agent={"context_window": 100_000_000})
    closed = spy(monkeypatch, Desk, "close")
    narrow = [("grpc.http2.bdp_probe", 0)]
    async with grpc.aio.insecure_channel(client.address, narrow) as channel:
        async with Client(client.address) as own:
            own.stub = type(own.stub)(channel)
            frozen = await RawWorker.connect(own, slots=100)
        await client.submit(send("Flood."))
        await client.until(lambda s: s.waits and all(wait.worker.worker_id for wait in s.waits))
        frozen.fall_silent()
        await until(lambda: closed)

        sound = await RawWorker.connect(client)
        await client.CreateSession(session_id="t")
        await client.submit(send("5"), "t")
        taken = await client.until(lambda s: s.waits and s.waits[0].worker.worker_id, "t")
        assert taken.waits[0].worker.worker_id == sound.welcome.worker_id
        sound.die()


async def test_a_store_that_can_be_read_but_not_written_costs_no_worker_its_call(
    tmp_path, monkeypatch
):
    go, sweeps = asyncio.Event(), spy(monkeypatch, WorkerRecords, "forget_expired")
    given_up = spy(monkeypatch, Pool, "give_up_on")

    async def pay(amount: int) -> str:
        await go.wait()
        return "Paid."

    server = ScriptedServer(paying, store=str(tmp_path / "db"), **with_workers(lease=1))
    async with server, Client(server.address) as client, working(server.address, pay):
        await client.CreateSession(session_id="s")
        await client.submit(send("5"))
        await client.until(lambda s: s.waits and s.waits[0].worker.worker_id)
        await until(lambda: given_up)
        with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            ((expiry,),) = db.execute("SELECT expire_ms FROM workers")
            await until(lambda: any(calls for _, calls in given_up) or sweeps[-1][1] > expiry)
        go.set()
        await ended(client)
        assert await outcomes(client) == ["SUCCEEDED"]


async def test_a_worker_that_connects_as_the_server_stops_is_sent_away(monkeypatch):
    async def stop_meanwhile(pool, desk, compare=Pool.compare):
        if not pool.desks:
            rosters[0][0].close()
        await compare(pool, desk)

    rosters = spy(monkeypatch, Roster, "admit")
    monkeypatch.setattr(Pool, "compare", stop_meanwhile)
    async with ScriptedServer(paying, **with_workers()) as server, Client(server.address) as client:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await (await RawWorker.connect(client)).next(None)
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("kind", ["text", "file"])
async def test_a_result_that_secrets_push_past_the_limit_is_cut_and_says_so(shop, kind):
    def pay(amount: int):
        if kind == "text":
            return ("abcdef" + " " * 94) * (MAX_RESULT_BYTES // 100)
        return bytes(MAX_RESULT_BYTES - 2**16 - 10)

    client = await shop()
    async with working(client.address, pay):
        done = await client.run("5", secrets={"pin": "abcdef", "key": "k" * (2**16 - 6)})
    assert done.turn.status == pb.TURN_STATUS_COMPLETED
    (result,) = await results(client)
    end = result.content.encode()
    for file in result.attachments:
        end = b"".join(
            [p.data async for p in client.ReadBlob(session_id="s", blob_id=file.blob_id)]
        )
    assert end[-100:].endswith(b"a result holds at most 32 MiB and 100 files]")
    assert result.outcome == pb.TOOL_OUTCOME_SUCCEEDED


async def test_of_two_sections_that_offer_one_name_at_once_only_one_is_admitted(shop):
    client = await shop(config={"workers": {"shop": {}, "bank": {}}})
    offers = (RawWorker.connect(client, name=name) for name in ("shop", "bank"))
    ends = await asyncio.gather(*offers, return_exceptions=True)
    (refusal,) = [end for end in ends if isinstance(end, grpc.aio.AioRpcError)]
    assert "has the name of another tool" in refusal.details()
