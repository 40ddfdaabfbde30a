"""One call erases all of an owner or a label, and nothing of anyone else."""

import asyncio

import grpc
import pytest

from sojourn_server.api.transfer import Transfers
from sojourn_server.engine.deletion import Eraser
from sojourn_server.store.census import Census
from sojourn_server.testing import Gate, Reply, ScriptedModel
from tests.erasure.support import (
    MARK,
    at_rest,
    call,
    location,
    memories,
    obedient,
    running,
    stored,
)
from tests.harness import Client, ServerProcess, command, model_config, reason, refusal, send, until
from tests.operations.support import flaws, ids

HERS = {"owner": MARK, "metadata": {"user": MARK}}
SELECTORS = [{"owner": MARK}, {"label": {"key": "user", "value": MARK}}]


async def gone(folder):
    """A node gives up its leases a moment after their sessions have gone."""
    await until(lambda: MARK.encode() not in stored(folder))


@pytest.mark.parametrize("selector", SELECTORS)
async def test_all_that_is_theirs_goes_and_a_dry_run_only_counts_it(tmp_path, selector):
    gate = Gate()

    def script(request):
        return Reply([MARK, gate]) if request.text == "story" else obedient(request)

    async with running(tmp_path, script) as client:
        await client.run(
            call("remember", text="kept"), "his", owner="bob", metadata={"user": "bob"}
        )
        await client.run(call("remember", text=MARK), f"chat-{MARK}", **HERS)
        await client.submit(command(annotate={"values": {"title": MARK}}), f"chat-{MARK}")
        await client.submit(command(feedback={"turn": 1, "rating": 1}), f"chat-{MARK}")
        await client.ForkSession(session_id=f"chat-{MARK}", new_session_id="fork")
        await client.run(call("helper", task=call("remember", text=MARK)), "parent", **HERS)
        await client.run(call("helper", task=call("pay", text=MARK)), "waiting", **HERS)
        await client.run(call("fetch", times=20_000), "large", **HERS)
        await client.StartWorkflow(name="job", session_id="flow", input_json="{}", **HERS)
        await at_rest(client, "flow")
        await client.run("Hello", f"deleted-{MARK}", **HERS)
        await client.DeleteSession(session_id=f"deleted-{MARK}")
        await client.CreateSession(session_id="running", **HERS)
        await client.submit(send("story"), "running")
        await gate.reached
        everyone = await ids(client)

        counted = await client.Erase(dry_run=True, **selector)
        assert (counted.sessions, counted.memories) == (10, 2)
        assert set(counted.session_ids) == everyone - {"his"}
        assert await ids(client) == everyone
        assert await client.Erase(**selector) == counted
        assert ServerProcess.stand_ins or MARK.encode() not in stored(tmp_path)
        await gone(tmp_path)
        await gate.aborted
        assert (await ids(client), await memories(client)) == ({"his"}, ["kept"])
        assert reason(await refusal(client.run("late", f"chat-{MARK}"))) == "SESSION_DELETED"
        assert not (await client.Erase(**selector)).ListFields()


async def test_a_fork_under_another_label_is_named_and_kept(tmp_path):
    async with running(tmp_path) as client:
        await client.run("Hello", **HERS)
        await client.ForkSession(session_id="s", new_session_id="his", metadata={"user": "bob"})
        assert not (
            await client.Erase(label={"key": "user", "value": "bob"}, dry_run=True)
        ).kept_session_ids
        assert (await client.Erase(**SELECTORS[1])).kept_session_ids == ["his"]
        assert await ids(client) == {"his"}


@pytest.mark.parametrize(
    "selector",
    [
        {},
        {"owner": ""},
        {"owner": "a\0"},
        {"label": {}},
        {"label": {"key": "user"}},
        {"label": {"value": "a"}},
    ],
)
async def test_an_empty_selector_is_refused(tmp_path, selector):
    async with running(tmp_path) as client:
        await client.run("Hello", metadata={"user": ""})
        assert (await refusal(client.Erase(**selector))).code() == grpc.StatusCode.INVALID_ARGUMENT
        assert await ids(client) == {"s"}


async def test_it_goes_on_after_a_hang_up_and_takes_what_was_forked_meanwhile(
    tmp_path, monkeypatch
):
    gate = Gate()

    async def remove_late(*args, remove=Eraser.remove_asleep):
        await gate.hold(None)
        return await remove(*args)

    monkeypatch.setattr(Eraser, "remove_asleep", remove_late)
    async with running(tmp_path) as client:
        await client.run("Hello", **HERS)
        erasing = client.Erase(owner=MARK)
        await gate.reached
        erasing.cancel()
        await client.ForkSession(session_id="s")
        gate.open()
        await gone(tmp_path)


async def test_a_repeat_finishes_what_a_kill_cut_short(tmp_path):
    async def some_are_gone():
        return (await client.Erase(owner=MARK, dry_run=True)).sessions < 2000

    with ScriptedModel(obedient) as model, ServerProcess(tmp_path, model_config(model)) as server:
        async with Client(server.address) as client:
            for _ in range(40):
                await asyncio.gather(*(client.CreateSession(**HERS) for _ in range(50)))
            erasing = client.Erase(owner=MARK)
            await until(some_are_gone)
            server.kill()
            await asyncio.gather(erasing, return_exceptions=True)
            await asyncio.to_thread(server.start)
            await client.Erase(owner=MARK)
            assert ServerProcess.stand_ins or MARK.encode() not in stored(tmp_path)
            await gone(tmp_path)
    assert await flaws(location(tmp_path)) == []


async def test_it_waits_for_a_fork_that_has_copied_a_session_and_has_yet_to_appear(
    tmp_path, monkeypatch
):
    gate = Gate()

    async def unveil_late(*args, unveil=Transfers.unveil):
        await gate.hold(None)
        return await unveil(*args)

    async def open_once_asked(*args, staged=Census._staged):
        found = await staged(*args)
        gate.open()
        return found

    monkeypatch.setattr(Transfers, "unveil", unveil_late)
    monkeypatch.setattr(Census, "_staged", open_once_asked)
    async with running(tmp_path) as client:
        await client.run("Hello", **HERS)
        forking = client.ForkSession(session_id="s", new_session_id="fork")
        await gate.reached
        assert (await client.Erase(owner=MARK)).session_ids == ["s", "fork"]
        await asyncio.gather(forking, return_exceptions=True)
        await gone(tmp_path)
