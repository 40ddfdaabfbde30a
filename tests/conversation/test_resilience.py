"""One bad reply, journal or moment of the store's must not spread."""

import asyncio
import contextlib
import sqlite3
from types import SimpleNamespace

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server import clock
from sojourn_server.engine.scheduler import Alarm, Scheduler
from sojourn_server.store import StoreError
from sojourn_server.store.journal import Journal
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.harness import Client, command, refusal, send

HOURS_MS = 3_600_000


def look(query: str) -> str:
    """Looks something up."""
    return "found"


def start_loop(**policy):
    spec = {"input": {"text": "check"}, "limits": {"max_iterations": 2}, **policy}
    return command(start_loop={"spec": spec})


@contextlib.asynccontextmanager
async def running(model, folder):
    server = ScriptedServer(model, store=str(folder / "sojourn.db"))
    async with server, Client(server.address) as client:
        yield client


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
@pytest.mark.parametrize("flagged", ["FLAGGED", Call("look", {"query": "FLAGGED"})])
async def test_a_provider_that_refuses_its_own_reply_bricks_nothing(serve, api, flagged):
    def script(request):
        if b"FLAGGED" in request.raw:
            return Reply(status=400, error="the content filter objects")
        return flagged if request.text == "one" and not request.results else "fine"

    config = {"tools": {"look": {"python": look}}, "agents": {"default": {"tools": ["look"]}}}
    client, _ = await serve(script, api=api, **config)
    turns = [(await client.run(text)).turn for text in ("one", "two", "three")]
    assert {turn.status for turn in turns} == {pb.TURN_STATUS_COMPLETED}
    assert turns[-1].result.text == "fine"


async def test_a_file_named_again_has_its_size_and_a_bound(serve):
    client, _ = await serve()

    def again(*files):
        return client.RunTurn(session_id="s", agent={}, input={"text": "x", "attachments": files})

    first = await again({"media_type": "image/png", "data": b"x" * 400_000})
    named = {"media_type": "image/png", "blob_id": first.turn.input.attachments[0].blob_id}
    assert (await again(named)).turn.input.attachments[0].size == 400_000
    preview = client.PreviewRequest(session_id="s", input={"attachments": [named] * 100})
    for call in (again(*[named] * 100), preview):
        error = await refusal(call)
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT and "32 MiB" in error.details()


async def test_an_effect_that_needs_the_store_waits_for_it(serve, monkeypatch):
    client, _ = await serve(["seen"])
    read, failures = Journal.blob, [StoreError("it is restarting")]

    async def flaky(*arguments):
        if failures:
            raise failures.pop()
        return await read(*arguments)

    monkeypatch.setattr(Journal, "blob", flaky)
    message = {"attachments": [{"media_type": "text/plain", "data": b"notes"}]}
    answer = await client.RunTurn(input=message)
    assert (answer.turn.result.text, failures) == ("seen", [])


async def test_a_damaged_session_holds_up_no_other_and_can_be_deleted(tmp_path, monkeypatch):
    gate = Gate()
    with ScriptedModel(lambda r: Reply("x", hold=gate) if r.text == "hold" else "ok") as model:
        async with running(model, tmp_path) as client:
            for name in ("damaged", "s"):
                await client.CreateSession(session_id=name)
            await client.submit(send("hold"), "damaged")
            await gate.reached
            await client.submit(start_loop(every={"seconds": 60}))
            await client.until(lambda session: session.loops[0].HasField("plan"))
        with contextlib.closing(sqlite3.connect(tmp_path / "sojourn.db")) as db, db:
            db.execute("DELETE FROM snapshots")
            key = "(SELECT key FROM sessions WHERE id = 'damaged')"
            db.execute(f"UPDATE events SET body = x'ff' WHERE seq = 2 AND session = {key}")
        monkeypatch.setattr(clock, "_offset_ms", HOURS_MS)
        async with running(model, tmp_path) as client:
            await client.until(lambda session: not session.loops)
            await client.DeleteSession(session_id="damaged")
            assert [session.id for session in (await client.ListSessions()).sessions] == ["s"]


async def test_downtime_is_not_active_time_though_a_planner_was_cut_too(tmp_path, monkeypatch):
    first, later = Gate(), Gate()
    with ScriptedModel(lambda r: Reply("ok", hold=first if r.text == "check" else later)) as model:
        async with running(model, tmp_path) as client:
            await client.CreateSession(session_id="s")
            await client.submit(start_loop(model_planner={}))
            await client.submit(send("mine"))
            first.open()
            await model.request(2)  # the planner's and the user's have both come
        monkeypatch.setattr(clock, "_offset_ms", 3 * HOURS_MS)
        async with running(model, tmp_path) as client:
            await model.request(3)
            later.open()
            session = await client.until(lambda session: not session.active_turn)
            assert session.last_result.status == pb.TURN_STATUS_COMPLETED


async def test_a_fork_inherits_no_command_ids_even_through_an_export(serve):
    client, _ = await serve()
    await client.run("hello", command_id="first")
    await client.ForkSession(session_id="s", new_session_id="fork")
    data = b"".join([piece.data async for piece in client.ExportSession(session_id="fork")])
    await client.stub.ImportSession(iter([pb.ImportSessionRequest(data=data, session_id="copy")]))
    assert (await client.run("hello", "copy", command_id="first")).turn.number == 2


async def test_a_command_behind_a_refused_attach_is_not_applied(serve, caplog):
    client, _ = await serve()
    await client.CreateSession(session_id="s")
    frames = [{"attach": {"session_id": "s", "after_seq": 9}}, {"command": send("too soon")}]
    for _ in range(20):  # it only sometimes arrives in time to share the attach's round
        call = client.stub.Converse(iter([pb.ConverseRequest(**frame) for frame in frames]))
        assert await call.code() != grpc.StatusCode.OK
    assert (await client.run("hello")).turn.number == 1
    assert not [record for record in caplog.records if record.name.startswith("sojourn")]


async def test_a_stop_is_not_lost_when_the_scheduler_is_woken_with_it():
    async def nothing_due(*_):
        asked.set()
        return []

    asked = asyncio.Event()
    scheduler = Scheduler(SimpleNamespace(due=nothing_due), None, Alarm(), None)
    task = asyncio.create_task(scheduler.keep_time())
    await asked.wait()
    await asyncio.sleep(0)
    scheduler.look_again()
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=5)
    assert task.cancelled()
