"""A session with an event that cannot be folded still opens whole, and no forger gains by that."""

import re

import pytest

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.core import fold
from sojourn_server.store.maintenance.verify import verify
from sojourn_server.testing import Call, ScriptedModel, ScriptedServer
from tests.acting.support import waits
from tests.conversation.support import refused
from tests.delegation.support import chain, everyone, play, start, team
from tests.faults.support import Bug, assert_takes_a_message, count
from tests.harness import Client, command
from tests.history.support import export, file_of, first, import_, say
from tests.operations.support import flaws, no_bar, query, store_at

REFUND = Call("refund", {"amount": 5})
DROPPED = {"session_faulted": {"dropped": True}}
FAILED = {"turn": 1, "turn_finished": {"result": {"status": pb.TURN_STATUS_FAILED}}}
INVALID = ("INVALID_ARGUMENT", "INVALID_EXPORT")


def break_fold(monkeypatch, kind, seq):
    real = fold.TRANSITIONS[kind]

    def buggy(state, event, body):
        if event.seq == seq and state.link is None:
            raise Bug(kind)
        real(state, event, body)

    monkeypatch.setitem(fold.TRANSITIONS, kind, buggy)


@pytest.fixture
async def unsound(tmp_path, monkeypatch):
    """The settings of a store in which "s" has descendants at work, and an event that raises."""
    config = team(review="always")[0] | {"store": str(tmp_path / "unsound.db")}
    with ScriptedModel(chain(2, REFUND)) as model:
        async with ScriptedServer(model, **config) as server, Client(server.address) as client:
            await start(client)
            await waits(client)
            for each in await everyone(client):
                await client.until(lambda s: s.status == pb.SESSION_STATUS_WAITING, each.id)
            events = await client.events()
    query(config["store"], "DELETE FROM snapshots")
    break_fold(monkeypatch, "order_given", first(events, "order_given").seq)
    return config


async def test_its_descendants_are_cancelled(serve, unsound):
    client, _ = await serve(play(), **unsound)
    await assert_takes_a_message(client)
    below = [each.id for each in await everyone(client) if each.id != "s"]
    assert len(below) == 2
    for child_id in below:
        child = await client.until(lambda s: not s.active_turn, child_id)
        assert child.last_result.status == pb.TURN_STATUS_CANCELLED and not child.waits


def without_child_ids(event):
    return re.sub(rb"child-[0-9a-f]{24}", b"", event.SerializeToString(deterministic=True))


@pytest.mark.parametrize("woken", [False, True], ids=["asleep", "woken"])
@pytest.mark.parametrize("mended", [False, True], ids=["with-the-bug", "mended"])
async def test_its_export_can_be_imported(serve, unsound, monkeypatch, woken, mended):
    source, _ = await serve(play(), **unsound)
    if woken:
        await say(source, "Hello")
    data = await export(source)
    if mended:
        monkeypatch.undo()
    target, model = await serve(play(), **team()[0])
    await import_(target, data)
    events = await target.events()
    copied = events[: [e.HasField("session_imported") for e in events].index(True)]
    originals = (await source.events())[: len(copied)]
    assert list(map(without_child_ids, copied)) == list(map(without_child_ids, originals))
    await assert_takes_a_message(target)
    assert await count(target, "session_faulted") == 1
    assert not model.faults


async def test_verify_takes_it_for_damaged_only_until_it_has_recorded_the_fault(unsound):
    store = store_at(unsound["store"])
    (flaw,) = await flaws(store)
    assert "does not follow" in flaw.problem and not flaw.mend
    async with ScriptedServer(play(), **unsound) as server, Client(server.address) as client:
        await assert_takes_a_message(client)
    tally = await verify(load({}, store=store), no_bar, print, rebuild=False)
    assert (tally.sessions, tally.salvaged, tally.flaws) == (3, 1, 0)

    query(unsound["store"], "UPDATE sessions SET status = 1 WHERE id = 's'")
    (flaw,) = await flaws(store, rebuild=True)
    assert "wrong status" in flaw.problem
    assert not await flaws(store)


@pytest.fixture
async def forge(serve):
    """Gives a client, its model, and a journal whose last event, a call, is folded only in part."""
    client, model = await serve(play(top=REFUND), **team(lead={"tools": ["refund"]})[0])
    await say(client, "top", "original")
    events = await client.events("original")
    reply = first(events, "assistant_message")
    reply.assistant_message.tool_calls[0].id = "forged"
    return client, model, events[: reply.seq]


def file_with(events, *added):
    return file_of([*events, *(pb.Event(**each) for each in added)])


@pytest.mark.parametrize(
    "added",
    [
        pytest.param([], id="no fault"),
        pytest.param([{"session_faulted": {}}, FAILED], id="a fault that dropped nothing"),
        pytest.param([DROPPED], id="a turn that goes on"),
        pytest.param([DROPPED, FAILED, FAILED], id="more damage after the fault"),
        pytest.param([{"anchor_set": {"label": "x" * 257}}, DROPPED, FAILED], id="past a limit"),
    ],
)
async def test_a_forged_salvage_is_refused(forge, added):
    client, _, events = forge
    assert await refused(import_(client, file_with(events, *added))) == INVALID


async def test_a_forged_salvage_keeps_no_loop_going(forge):
    client, _, events = forge
    spec = {"input": {"text": "Again"}, "every": {"seconds": 60}, "limits": {"unlimited": True}}
    loop = {"loop_started": {"loop": 1, "spec": spec}}
    assert await refused(import_(client, file_with(events, loop, DROPPED, FAILED))) == INVALID


async def test_a_forged_salvage_gets_no_more_than_the_config_grants(forge):
    client, _, events = forge
    events[0].session_created.agent.profile.model = "demo:echo"
    assert (await refused(import_(client, file_with(events, DROPPED, FAILED))))[1] == "NOT_ALLOWED"


async def test_a_forged_salvage_leaves_the_model_no_call_without_a_result(forge):
    client, model, events = forge
    await import_(client, file_with(events, DROPPED, FAILED))
    await assert_takes_a_message(client)
    assert not model.faults


async def test_a_failed_turn_in_a_file_cannot_be_retried_beyond_the_config(forge):
    client, _, events = forge
    events[1].turn_queued.options.profile.model = "demo:echo"
    await import_(client, file_with(events[:3], FAILED))
    assert (await refused(client.submit(command(retry={}))))[1] == "NOT_ALLOWED"
