"""The scheduler: with no client, switched off, and across restarts."""

import asyncio
import contextlib
import signal

import pytest

from sojourn import v1 as pb
from sojourn_server import Plan
from sojourn_server.testing import Gate, Reply, ScriptedModel, ScriptedServer
from tests.harness import PATIENCE, Client, ServerProcess, model_config
from tests.loops.support import Loop, start_loop

MINUTE = {"seconds": 60}


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
def restart(model, tmp_path):
    @contextlib.asynccontextmanager
    async def start(**config):
        async with (
            ScriptedServer(model, store=str(tmp_path / "sojourn.db"), **config) as server,
            Client(server.address) as client,
        ):
            yield client

    return start


async def sleeping_loops(client, names):
    for name in names:
        await client.CreateSession(session_id=name)
        await client.submit(start_loop(every=MINUTE), name)
        await client.until(lambda session: session.loops[0].iterations, name)


async def test_a_loop_comes_back_by_itself_from_hibernation(serve):
    client, model = await serve(hibernate_after=0)
    await client.CreateSession(session_id="s")
    await client.submit(start_loop(every={"nanos": 50_000_000}, limits={"max_iterations": 3}))
    await model.request(2)
    await client.until(lambda session: session.hibernated and not session.loops)
    wakes = [event.turn_queued.wake.cause for event in await client.events()]
    assert list(filter(None, wakes)) == [pb.WAKE_CAUSE_START, *[pb.WAKE_CAUSE_TIME] * 2]


async def test_with_the_scheduler_off_only_deliver_due_starts_iterations(restart, model, clock):
    async with restart(scheduler=False) as client:
        assert await client.DeliverDue() == pb.DeliverDueResponse()
        await sleeping_loops(client, "abc")
        early = await client.DeliverDue()
        assert (early.delivered, clock.until(early.next_due_time)) == (0, 60)
    clock.advance(60)
    async with restart(scheduler=False) as client:
        some = await client.DeliverDue(max_sessions=2)
        assert (some.delivered, clock.until(some.next_due_time)) == (2, 0)
        await asyncio.gather(client.DeliverDue(), client.DeliverDue())
        for name in "abc":
            session = await client.until(lambda s: not s.active_turn, name)
            assert session.loops[0].iterations == 2
    assert len(model.requests) == 6


async def test_after_downtime_each_loop_runs_once_and_few_start_at_a_time(restart, model, clock):
    names = "abcdef"
    async with restart() as client:
        await sleeping_loops(client, names)
    clock.advance(86_400)
    gates = [Gate() for _ in names]
    model.add(*(Reply("Ok.", hold=gate) for gate in gates))
    async with restart(max_waking_sessions=2) as client:
        for gate, following in zip(gates, [*gates[1:], gates[-1]], strict=True):
            await following.reached
            running = await client.ListSessions(status=pb.SESSION_STATUS_RUNNING)
            assert len(running.sessions) <= 2
            gate.open()
        for name in names:
            session = await client.until(lambda s: not s.active_turn, name)
            assert clock.until(session.loops[0].plan.due_time) == 60
    assert len(model.requests) == 12


async def test_an_iteration_and_its_kept_signal_survive_kill_9(restart, model, tmp_path):
    gate = Gate()
    model.add(Reply("Lost.", hold=gate))
    with ServerProcess(tmp_path, model_config(model)) as server:
        async with Client(server.address) as client:
            await client.CreateSession(session_id="s")
            await client.submit(start_loop(every={"seconds": 3600}, signal_key="k"))
            await gate.reached
            await Loop(client, model, None).signal("k", id="once")
    async with restart() as client:
        await model.request(2)
        loop = Loop(client, model, None)
        assert (await loop.signal("k", id="once")).duplicate
        assert (await loop.settled()).iterations == await loop.count("loop_planned") == 2


async def test_a_planner_cut_by_a_crash_counts_as_failed_and_the_work_is_not_repeated(
    restart, model, tmp_path, clock
):
    (tmp_path / "fatal.py").write_text("import os\ndef plan(iteration): os.kill(os.getpid(), 9)")
    config = f'{model_config(model)}\n[planners.mine]\npython = "fatal:plan"'
    with ServerProcess(tmp_path, config) as server:
        async with Client(server.address) as client:
            await client.CreateSession(session_id="s")
            await client.submit(start_loop(planner="mine"))
        assert await asyncio.to_thread(server.process.wait, PATIENCE) == -signal.SIGKILL
    mended = {"mine": {"python": lambda iteration: Plan(iteration.result.text, stop=True)}}
    async with restart(scheduler=False, planners=mended) as client:
        loop = Loop(client, model, clock)
        assert (await loop.after(600)).reason == "You said: Check."
        assert len(model.requests) == await loop.count("loop_plan_failed") == 1
