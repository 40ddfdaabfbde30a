"""A bug in an observer or a background job is logged, and the job's work is still done."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.access.quotas import Quotas
from sojourn_server.engine.preview import Preview
from sojourn_server.engine.scheduler import Scheduler
from sojourn_server.store import Store, StoreError
from sojourn_server.store.directory import Directory
from sojourn_server.store.sweeper import Sweeper
from sojourn_server.testing import Gate, Reply, ScriptedModel
from sojourn_server.transports.grpc import health
from tests.acting.support import ended
from tests.conversation.support import refused, running
from tests.faults.support import logged, plant, spy
from tests.harness import command, send, until


def start_loop():
    spec = {"input": {"text": "x"}, "every": {"seconds": 1}, "limits": {"max_iterations": 2}}
    return command(start_loop={"spec": spec})


@pytest.mark.parametrize("hook", ["accepted", "committed", "first_token", "released"])
async def test_an_observer_that_raises_fails_no_commit(serve, monkeypatch, caplog, hook):
    raised = plant(monkeypatch, Quotas, hook, times=100)
    client, _ = await serve(["Done."], hibernate_after=0)
    assert (await client.run("first")).turn.result.text == "Done."
    await client.until(lambda session: session.hibernated)
    assert logged(caplog) == len(raised) > 0


async def test_the_observers_after_one_that_raises_are_still_told(serve, monkeypatch):
    raised = plant(monkeypatch, Quotas, "committed", times=100)
    client, model = await serve()
    await client.CreateSession(session_id="s")
    # The scheduler learns of the second iteration's time as an observer.
    await client.submit(start_loop())
    await client.until(lambda session: not session.loops)
    assert len(model.requests) == 2 and raised


async def test_the_scheduler(serve, monkeypatch, caplog):
    client, model = await serve()
    await client.CreateSession(session_id="s")
    plant(monkeypatch, Scheduler, "_tick")
    await client.submit(start_loop())
    await client.until(lambda session: not session.loops)
    assert len(model.requests) == 2 and logged(caplog) == 1


async def test_the_backlog_at_start_up(tmp_path, monkeypatch, caplog):
    with ScriptedModel([Reply("Cut.", hold=(gate := Gate())), "Done."]) as model:
        async with running(model, tmp_path) as client:
            await client.CreateSession(session_id="s")
            await client.submit(send("first"))
            await gate.reached
        plant(monkeypatch, Directory, "needing_server")
        async with running(model, tmp_path) as client:
            assert (await ended(client)).text == "Done." and logged(caplog) == 1


async def test_the_sweeper(serve, monkeypatch, caplog):
    client, _ = await serve()
    await client.run("first")
    sweep, failures, swept = Sweeper._sweep, [RuntimeError(), StoreError("it is down")], []

    async def flaky(sweeper, key, **options):
        if failures:
            raise failures.pop()
        done = await sweep(sweeper, key, **options)
        swept.append(key)
        return done

    monkeypatch.setattr(Sweeper, "_sweep", flaky)
    assert (await refused(client.DeleteSession(session_id="s")))[0] == "UNAVAILABLE"
    await until(lambda: swept)
    assert logged(caplog, RuntimeError) == 1


async def test_retention(serve, monkeypatch, caplog):
    plant(monkeypatch, Directory, "resting_since")
    client, _ = await serve(retention="1s")
    await client.run("first")
    await until(client.ListSessions, lambda page: not page.sessions)
    assert logged(caplog) == 1


async def test_the_health_probe(serve, monkeypatch, caplog):
    monkeypatch.setattr(health, "_PROBE_EVERY", 0.01)
    plant(monkeypatch, Store, "probe")
    probes = spy(monkeypatch, Store, "probe")
    await serve()
    await until(lambda: len(probes) > 1)
    assert logged(caplog) == 1


async def test_the_pacer_goes_on_to_the_other_previews(serve, monkeypatch, caplog):
    start, end = Gate(), Gate()
    client, _ = await serve(lambda _: Reply(["Once ", start, "upon ", end, "a time."]))
    streams = [await client.attach(name, agent={}) for name in "abc"]
    for stream in streams:
        await stream.submit(send("A story."))
        await stream.until(lambda: stream.preview == "Once ")  # noqa: B023
    raised = plant(monkeypatch, Preview, "_on_beat")
    start.open()
    reads = [asyncio.create_task(s.until(lambda s=s: s.preview == "Once upon ")) for s in streams]
    await until(lambda: sum(read.done() for read in reads) == 2)
    end.open()
    for read in reads:
        read.cancel()
    for name in "abc":
        done = await client.until(lambda s: s.status == pb.SESSION_STATUS_FINISHED, name)
        assert done.last_result.text == "Once upon a time."
    assert logged(caplog) == len(raised) == 1
