"""A round that cannot be looked up, stored or carried out costs its own session, and briefly."""

import asyncio
import contextlib

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.core.inputs import Settle
from sojourn_server.effects.history import History
from sojourn_server.engine import session as live
from sojourn_server.engine.facts import FactFinder
from sojourn_server.engine.feed import Feed
from sojourn_server.engine.session import LiveSession
from sojourn_server.store import Conflict
from sojourn_server.store.directory import Directory
from sojourn_server.store.journal import Journal
from sojourn_server.testing import Gate, Reply
from tests.acting.support import ended
from tests.conversation.support import refused, to_end
from tests.delegation.support import chain, children, released, start, team
from tests.faults.support import assert_takes_a_message, count, logged, plant, spy
from tests.harness import command, insist, send, until

INTERNAL = ("INTERNAL", "INTERNAL")


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(live, "STORE_RETRY", 0.05)


async def replying(serve, text="Done."):
    """A client, its model, and the gate that holds the reply of the session's first turn."""
    client, model = await serve()
    model.add(Reply(text, hold=(gate := Gate())))
    await client.CreateSession(session_id="s")
    await client.submit(send("first"))
    await gate.reached
    return client, model, gate


async def test_one_bad_write_in_a_shared_commit_tells_only_its_session(serve, disk, monkeypatch):
    client, _ = await serve()
    held, poisoned = disk.hold("ahead"), disk.poison("poison")
    ahead = asyncio.create_task(client.run("ahead", "ahead"))
    await held.sprung.wait()
    queued = spy(monkeypatch, Journal, "append")
    others = [asyncio.create_task(client.run("fine", name)) for name in "ab"]
    guilty = asyncio.create_task(refused(client.run("poison")))
    await until(lambda: len(queued) == 3)
    held.lift()

    assert await guilty == INTERNAL
    assert sum(event.HasField("turn_queued") for event in poisoned.caught[0]) == 3
    for response in await asyncio.gather(ahead, *others):
        assert response.turn.status == pb.TURN_STATUS_COMPLETED
    await assert_takes_a_message(client)


async def test_a_command_that_cannot_be_stored_leaves_the_running_turn_alone(serve, disk):
    client, _, gate = await replying(serve)
    disk.poison("poison")
    for _ in range(3):
        assert await refused(client.submit(send("poison"))) == INTERNAL
    gate.open()
    assert (await ended(client)).text == "Done."
    assert await count(client, "session_faulted") == 0


async def share_a_round(client, disk, monkeypatch, gate, sent):
    """Puts the held reply and a command into one round. Gives how the command was refused."""
    held = disk.hold("client_tools_set")
    ahead = asyncio.create_task(client.submit(command(set_client_tools={"tools": [{"name": "t"}]})))
    await held.sprung.wait()
    outcomes, posted = spy(monkeypatch, Settle, "__init__"), spy(monkeypatch, LiveSession, "post")
    gate.open()
    answer = asyncio.create_task(refused(client.submit(sent)))
    await until(lambda: outcomes and posted)
    held.lift()
    await ahead
    return await answer


async def test_an_outcome_is_kept_when_a_command_spoils_its_commit(serve, disk, monkeypatch):
    client, model, gate = await replying(serve)
    disk.poison("poison")
    assert await share_a_round(client, disk, monkeypatch, gate, send("poison")) == INTERNAL
    assert (await ended(client)).text == "Done." and len(model.requests) == 1


async def test_an_outcome_is_kept_when_a_command_spoils_its_lookup(serve, disk, monkeypatch):
    client, model, gate = await replying(serve)
    plant(monkeypatch, FactFinder, "find", lambda _, __, lookup, ___: lookup.blob_ids)
    named = {"attachments": [{"media_type": "image/png", "blob_id": "0" * 64}]}
    sent = command(send={"input": named})
    assert await share_a_round(client, disk, monkeypatch, gate, sent) == INTERNAL
    assert (await ended(client)).text == "Done." and len(model.requests) == 1


async def test_an_outcome_that_can_never_be_stored_fails_its_turn(serve, disk, caplog):
    client, model = await serve()
    model.add("poison")
    disk.poison("poison")
    assert (await client.run("first")).turn.result.failure.reason == "INTERNAL"
    assert await count(client, "session_faulted") == logged(caplog, Exception) == 1
    await assert_takes_a_message(client)


async def test_a_client_that_insists_does_not_keep_the_session_from_giving_up(
    serve, disk, monkeypatch
):
    client, _, gate = await replying(serve, "poison")
    disk.poison("poison")
    assert await share_a_round(client, disk, monkeypatch, gate, send("next")) == INTERNAL
    await insist(lambda: client.submit(send("next")), grpc.StatusCode.INTERNAL)
    assert (await ended(client)).text.endswith("next")


async def test_a_session_that_cannot_even_give_up_tells_its_clients_and_comes_back(
    serve, disk, caplog
):
    client, model = await serve()
    model.add("poison", "Done.")
    traps = disk.poison("poison"), disk.poison("session_faulted")
    assert await refused(client.run("first")) == INTERNAL
    assert all(trap.caught for trap in traps)
    assert caplog.text.count("a round failed") == 2
    await assert_takes_a_message(client)
    assert (await client.ListTurns(session_id="s")).turns[0].result.text == "Done."


async def test_giving_up_leaves_no_order_stuck_in_the_outbox(serve, disk):
    client, _ = await serve(chain(1, Reply("Never.", hold=Gate())), **team()[0])
    disk.poison("order_delivered", times=1)
    await start(client)
    assert (await released(client)).last_result.failure.reason == "INTERNAL"
    (child,) = await children(client)
    assert child.last_result.status == pb.TURN_STATUS_CANCELLED


async def test_an_outcome_waits_out_an_outage_while_commands_are_refused(serve, disk, caplog):
    client, model, gate = await replying(serve)
    outage = disk.fail("assistant_message", times=10**6)
    gate.open()
    await until(lambda: len(outage.caught) >= 2)
    assert await refused(client.submit(send("next"))) == ("UNAVAILABLE", "STORE_UNAVAILABLE")
    outage.lift()
    assert (await ended(client)).text == "Done." and len(model.requests) == 1
    assert not logged(caplog, Exception)


async def test_a_command_that_landed_though_it_was_refused_runs_by_itself(serve, disk):
    client, _ = await serve(["Done."])
    await client.CreateSession(session_id="s")
    disk.fail("turn_queued", landed=True)
    assert (await refused(client.submit(sent := send("first"))))[0] == "UNAVAILABLE"
    assert (await ended(client)).text == "Done."
    assert (await client.submit(sent)).duplicate


async def test_run_turn_gives_a_result_whose_commit_reported_failure_but_landed(serve, disk):
    client, model = await serve(["Done."])
    trap = disk.fail("turn_finished", landed=True)
    turn = (await client.run("first")).turn
    assert (turn.status, turn.result.text) == (pb.TURN_STATUS_COMPLETED, "Done.")
    assert len(trap.caught) == len(model.requests) == 1


async def test_a_conflict_stops_the_effects_and_reads_the_journal_again(serve, monkeypatch):
    client, _, gate = await replying(serve)
    append, conflicts = Journal.append, [Conflict("another writer was first")]

    def conflicting(*arguments):
        if conflicts:
            raise conflicts.pop()
        return append(*arguments)

    monkeypatch.setattr(Journal, "append", conflicting)
    assert (await refused(client.submit(send("next"))))[0] == "UNAVAILABLE"
    await gate.aborted
    assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
    assert await count(client, "turn_recovered") == 1


async def test_a_session_that_cannot_be_loaded_is_not_tried_again_unasked(
    serve, monkeypatch, caplog
):
    client, _ = await serve(hibernate_after=0)
    await client.run("first")
    await client.until(lambda session: session.hibernated)
    plant(monkeypatch, Directory, "find")
    assert await refused(client.submit(send("next"))) == INTERNAL
    await assert_takes_a_message(client)
    assert logged(caplog) == 1 and await count(client, "session_faulted") == 0


@pytest.mark.parametrize("times", [1, 2])
async def test_a_bug_after_the_commit_keeps_the_ack_and_leaves_no_turn_hanging(
    serve, monkeypatch, caplog, times
):
    client, _ = await serve()
    await client.CreateSession(session_id="s")
    plant(monkeypatch, History, "note", times=times)
    assert (await client.submit(send("first"))).turn == 1
    assert (await ended(client)).failure.reason == "INTERNAL"
    await assert_takes_a_message(client)
    assert logged(caplog) == times and await count(client, "session_faulted") == 1


@pytest.mark.parametrize("hook", ["published", "previewed"])
async def test_a_bug_in_one_stream_ends_that_stream_alone(serve, monkeypatch, caplog, hook):
    client, _ = await serve(["Done."])
    streams = [await client.attach("s", agent={}) for _ in range(2)]
    plant(monkeypatch, Feed, hook)
    assert (await client.run("first")).turn.result.text == "Done."
    for stream in streams:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await stream.call.done_writing()
    ends = await asyncio.gather(*map(to_end, streams), return_exceptions=True)
    assert [end.code().name for end in ends if end] == ["INTERNAL"] and logged(caplog) == 1
