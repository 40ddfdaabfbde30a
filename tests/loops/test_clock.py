"""The clock that users' tests move."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.testing import Call, Clock, Gate, Reply, ScriptedServer

NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)


def pay() -> str:
    return "Paid."


async def times_of(session, kind):
    return [e.time.ToDatetime(UTC) async for e in session.events() if e.HasField(kind)]


def test_a_daily_loop_runs_thirty_times_in_a_month():
    clock = Clock(NOON)
    with ScriptedServer(lambda _: "Fine.", clock=clock) as s, sojourn.Client(s.address) as client:
        session = client.session()
        session.start_loop("Check.", cron="0 9 * * *", unlimited=True)
        clock.advance_blocking("30d")
        ended = [e.time.ToDatetime(UTC) for e in session.events() if e.HasField("turn_finished")]
    assert ended == [NOON + timedelta(days=day, hours=-3) for day in range(1, 31)]
    assert clock.now == NOON + timedelta(days=30)


async def test_the_due_times_of_many_sessions_come_in_order(timed):
    rig = await timed(lambda _: "Fine.", hibernate_after=0)
    for text, hours in (("slow", 5), ("quick", 2)):
        session = rig.client.session()
        await session.start_loop(text, every=hours * 3600, fresh_context=True, unlimited=True)
        await rig.clock.advance(0)
    await rig.clock.advance("9h")
    asked = [request.messages[0].text for request in rig.model.requests[2:]]
    assert asked == ["quick", "quick", "slow", "quick", "quick"]


async def test_it_moves_no_other_server_on_the_same_loop(timed):
    rig = await timed(lambda _: "Fine.", clock=Clock(NOON))
    async with ScriptedServer(["Fine."]) as other, sojourn.AsyncClient(other.address) as client:
        session = client.session()
        await session.start_loop("Check.", cron="@yearly", unlimited=True)
        await rig.clock.advance("800d")
        await session.call("Hello.")
        (ended,) = await times_of(session, "turn_finished")
    assert abs(ended - datetime.now(UTC)) < timedelta(minutes=5)


async def test_a_review_expires_on_time(timed):
    tools = {"pay": {"python": pay, "review": "always", "review_timeout": "2d"}}
    agents = {"default": {"tools": ["pay"]}}
    rig = await timed([Call("pay"), "Never mind."], Clock(NOON), tools=tools, agents=agents)
    await rig.session.cast("Pay.")
    await rig.clock.advance("3d")
    assert await times_of(rig.session, "turn_finished") == [NOON + timedelta(days=2)]


async def test_a_tool_that_asks_the_user_is_at_rest(timed):
    async def confirm(context: Context) -> str:
        return str(await context.line.ask(pb.QuestionWait(text="Sure?")))

    config = {
        "tools": {"confirm": {"python": confirm}},
        "agents": {"default": {"tools": ["confirm", "ask_user"]}},
    }
    rig = await timed([Call("confirm"), "Never mind."], Clock(NOON), **config)
    await rig.session.cast("Go.")
    await rig.clock.advance("3d")
    assert await times_of(rig.session, "turn_finished") == [NOON + timedelta(days=1)]


async def test_a_parked_turn_tries_again(timed):
    replies = iter([Reply(status=503)] * 4)
    rig = await timed(lambda _: next(replies, "Back."), providers={"scripted": {"retries": 0}})
    await rig.session.start_loop("Check.", every="1d", max_iterations=1)
    await rig.clock.advance(0)
    assert (await rig.client.get_session("s")).waits
    await rig.clock.advance("1h")
    assert (await rig.client.get_session("s")).last_result.text == "Back."


async def test_it_waits_for_a_worker(timed):
    config = {"workers": {"bank": {}}, "agents": {"default": {"tools": ["bank"]}}}
    rig = await timed(lambda asked: "Done." if asked.results else Call("pay"), **config)
    worker = sojourn.Worker("bank", [pay], rig.server.address)
    serving = asyncio.create_task(worker.serve())
    assert await asyncio.to_thread(worker.connected.wait, 30)
    await rig.session.start_loop("Pay.", cron="@daily", fresh_context=True, unlimited=True)
    await rig.clock.advance("3d")
    worker.drain()
    await serving
    assert [asked.results[0].text for asked in rig.model.requests[1::2]] == ["Paid."] * 3


async def test_retention_takes_what_has_rested_and_leaves_a_loop(timed):
    rig = await timed(lambda _: "Fine.", retention="7d")
    await rig.session.start_loop("Check.", every="30d", unlimited=True)
    await rig.client.session("idle", agent="default").info()
    await rig.clock.advance("6d")
    await rig.client.get_session("idle")
    await rig.clock.advance("2d")
    assert [each.id async for each in rig.client.list_sessions()] == ["s"]


async def test_time_between_two_servers_is_downtime(timed, tmp_path):
    rig = await timed(lambda _: "Fine.", store=str(tmp_path / "db"))
    await rig.session.start_loop("Check.", cron="@daily", unlimited=True)
    with pytest.raises(ValueError, match="still running"):
        await timed([], rig.clock)
    await rig.server.stop()
    await rig.clock.advance("10d")
    rig = await timed(["Fine."], rig.clock, store=str(tmp_path / "db"))
    await rig.clock.advance(0)
    assert (await rig.loop()).iterations == 1


async def test_work_that_never_rests_is_named(timed):
    rig = await timed([Reply(["Half", gate := Gate()])], Clock(NOON))
    await rig.session.cast("Go.")
    await gate.reached
    moving = asyncio.create_task(rig.clock.advance("1d", timeout=0.05))
    with pytest.raises(TimeoutError, match="the session 's'"):
        await moving
    assert rig.clock.now == NOON
    with pytest.raises(ValueError, match="span"):
        await rig.clock.advance(-1)
    with pytest.raises(TypeError, match="await"):
        rig.clock.advance_blocking(1)


async def test_with_the_scheduler_off_only_the_time_moves(timed):
    rig = await timed([], scheduler=False)
    await rig.session.start_loop("Check.", cron="@daily", unlimited=True)
    await rig.clock.advance("3d")
    loop = await rig.loop()
    assert (loop.status, loop.iterations) == (pb.LOOP_STATUS_WAITING, 0)
