"""Reports and answers between a parent and its child get through whatever goes wrong."""

import asyncio

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.core.turn import turns
from sojourn_server.engine.host import Host
from sojourn_server.errors import Code, Fault
from sojourn_server.store import StoreError
from sojourn_server.store.directory import Directory
from sojourn_server.testing import Call
from tests.acting.support import approve, deny, give, waits
from tests.conversation.support import refused
from tests.delegation.support import (
    ask,
    chain,
    children,
    everyone,
    objection,
    play,
    released,
    start,
    team,
    together,
)
from tests.faults.support import assert_takes_a_message, count, plant, spy
from tests.harness import command, refusal, send, until

REFUND = Call("refund", {"amount": 5})


def hold_deliveries(monkeypatch, picked):
    """Gives two events: that such a message is on its way, and that it may arrive."""
    receive, reached, opened = Host.receive, asyncio.Event(), asyncio.Event()

    async def slow(host, request):
        if picked(request):
            reached.set()
            await opened.wait()
        return await receive(host, request)

    monkeypatch.setattr(Host, "receive", slow)
    return reached, opened


async def test_a_report_that_meets_an_internal_error_is_sent_again(serve, disk):
    client, _ = await serve(chain(1, "Done."), **team()[0])
    trap = disk.poison("child_reported", times=1)
    await start(client)
    assert (await released(client)).last_result.text == "Done." and trap.caught


async def test_a_child_that_has_finished_cannot_be_deleted_until_it_has_reported(
    serve, monkeypatch
):
    client, _ = await serve(chain(1, "Done."), **team()[0])
    reached, opened = hold_deliveries(monkeypatch, lambda request: request.HasField("report"))
    await start(client)
    await reached.wait()
    (child,) = await children(client)
    assert child.last_result.text == "Done."
    assert (await refused(client.DeleteSession(session_id=child.id)))[1] == "SESSION_BUSY"
    opened.set()
    assert (await released(client)).last_result.text == "Done."
    await client.until(lambda s: s.status == pb.SESSION_STATUS_FINISHED, child.id)
    await client.DeleteSession(session_id=child.id)


async def test_no_ack_overtakes_that_of_an_answer_to_a_child(serve, monkeypatch):
    config, paid = team(review="always")
    client, _ = await serve(chain(2, REFUND), **config)
    await start(client)
    (wait,) = await waits(client)
    stream = await client.attach("s")
    reached, opened = hold_deliveries(monkeypatch, lambda request: request.HasField("answer"))
    sent = [send("before"), approve(wait), send("after"), deny(wait), command(resume={})]
    for each in sent:
        await stream.call.write(pb.ConverseRequest(command=each))
    await reached.wait()
    # This command's event comes after any ack that was let out too soon.
    await client.submit(command(set_client_tools={"tools": [{"name": "t"}]}))
    await stream.next("client_tools_set")
    assert [ack.command_id for ack in stream.acks] == [sent[0].id]
    opened.set()
    await stream.until(lambda: len(stream.acks) == len(sent))
    assert [ack.command_id for ack in stream.acks] == [each.id for each in sent]
    assert [ack.failure.reason for ack in stream.acks] == ["", "", "", "WAIT_NOT_PENDING", ""]
    await released(client)
    assert paid == [5]


async def test_the_parents_events_do_not_hold_what_the_child_was_told(serve):
    def script(request):
        cues = {"top": ask("work"), "work": Call("locate")}
        return "Done." if request.results else cues[request.text]

    client, _ = await serve(script, **team()[0])
    await start(client, client_tools=[{"name": "locate"}])
    (wait,) = await waits(client)
    stream = await client.attach("s", after_seq=0)
    await stream.submit(command(claim_tool={"wait_id": wait.id}))
    # This is too large to be sent whole, so that it would also be on offer as a blob.
    await client.submit(give(wait, "in Samarkand " * 100_000))
    assert (await stream.result()).text == "Done."
    events = [*stream.events, *await client.events()]
    assert await count(client, "order_given") == 3
    for event in await client.events():
        if event.order_given.order.HasField("answer"):
            whole = client.ReadBlob(session_id="s", blob_id=f"event-{event.seq}")
            events += [piece async for piece in whole]
    assert not any(b"Samarkand" in event.SerializeToString() for event in events)
    assert not (await client.SearchSession(session_id="s", query="Samarkand")).hits
    assert (await client.SearchSession(session_id=wait.child_session_id, query="Samarkand")).hits


async def test_of_thousands_of_waits_those_that_are_listed_can_be_answered(serve):
    calls = [Call("refund", f'{{"amount": {n}{" " * 300}}}') for n in range(100)]
    script = play(top=together(*[ask(f"work {n}") for n in range(32)]))
    config, paid = team(review="always")
    client, _ = await serve(lambda r: script(r) if r.text == "top" else together(*calls), **config)
    await client.run("top")
    session = await client.session()
    assert session.clipped and 1000 < len(session.waits) < 3200
    real = {child.id: {wait.id for wait in child.waits} for child in await children(client)}
    assert set(session.child_session_ids) <= set(real)
    for wait in session.waits:
        assert wait.id.removeprefix(f"{wait.child_session_id}/") in real[wait.child_session_id]
    for wait in (session.waits[0], session.waits[-1]):
        await client.submit(approve(wait))
    await until(lambda: len(paid) == 2)


async def answer_on_its_way(serve, monkeypatch):
    """Gives a client, its approval of a child's call, that call's RPC, and what lets it arrive."""
    client, _ = await serve(chain(1, REFUND), **team(review="always")[0])
    await start(client)
    (wait,) = await waits(client)
    reached, opened = hold_deliveries(monkeypatch, lambda request: request.HasField("answer"))
    call = asyncio.ensure_future(client.submit(approval := approve(wait)))
    await reached.wait()
    return client, approval, call, opened


async def test_an_answer_on_its_way_is_not_refused_for_another_commands_fault(
    serve, disk, monkeypatch
):
    client, approval, call, opened = await answer_on_its_way(serve, monkeypatch)
    disk.poison("anchor_set")
    assert (await refused(client.submit(command(anchor={"label": "a"}))))[1] == "INTERNAL"
    assert (await refusal(call)).code() == grpc.StatusCode.UNAVAILABLE
    opened.set()
    assert (await client.submit(approval)).duplicate
    assert (await released(client)).last_result.text == "Refunded 5."


async def test_an_answer_on_its_way_does_not_hang_on_a_deletion_that_fails(serve, monkeypatch):
    async def down(*_):
        raise StoreError("the connection was lost")

    client, approval, call, opened = await answer_on_its_way(serve, monkeypatch)
    monkeypatch.setattr(Directory, "children", down)
    assert (await refused(client.DeleteSession(session_id="s")))[1] == "STORE_UNAVAILABLE"
    opened.set()
    assert (await refusal(asyncio.wait_for(call, 5))).code() == grpc.StatusCode.UNAVAILABLE
    assert (await client.submit(approval)).duplicate


async def test_an_answer_that_is_delivered_twice_is_no_duplicate_to_its_sender(serve, disk):
    config, paid = team(review="always")
    client, _ = await serve(chain(1, REFUND), **config)
    await start(client)
    (wait,) = await waits(client)
    trap = disk.fail("wait_ended", landed=True)
    assert not (await client.submit(approve(wait))).duplicate and trap.caught
    assert not (await client.session()).waits
    await released(client)
    assert paid == [5]


async def test_a_parent_that_drops_its_work_stops_its_children(serve, monkeypatch):
    client, _ = await serve(chain(2, REFUND), **team(review="always")[0])
    await start(client)
    await waits(client)
    plant(monkeypatch, turns, "end_turn", lambda draft, *_: draft.session_id == "s", 100)
    assert (await refused(client.submit(command(cancel={}))))[1] == "INTERNAL"
    assert any(event.session_faulted.dropped for event in await client.events())
    for child in await everyone(client):
        await client.until(lambda s: not s.active_turn, child.id)
    monkeypatch.undo()
    await assert_takes_a_message(client)


async def test_a_late_copy_of_a_refused_answer_is_refused_after_a_claim(serve, monkeypatch):
    client, _ = await serve(chain(2, Call("locate")), **team()[0])
    await start(client, client_tools=[{"name": "locate"}])
    (wait,) = await waits(client)
    arrived = spy(monkeypatch, Host, "receive")
    assert await objection(client, give(wait, "too early")) == "NOT_CLAIMED"
    copies = [(host, request) for host, request in arrived if request.HasField("answer")]
    claim = command(claim_tool={"wait_id": wait.id.rpartition("/")[2]})
    await client.submit(claim, wait.child_session_id)
    assert len(copies) == 2
    for host, request in copies:
        with pytest.raises(Fault, match="claim the call"):
            await host.receive(request)
    await client.submit(give(wait, "in time"))
    assert (await released(client)).last_result.text == "in time"


async def test_a_late_assignment_creates_no_child_for_a_deleted_parent(serve, monkeypatch):
    client, _ = await serve(chain(1, "Done."), **team()[0])
    reached, opened = hold_deliveries(monkeypatch, lambda request: request.HasField("order"))
    arrived = spy(monkeypatch, Host, "receive")
    await start(client)
    await reached.wait()
    await client.DeleteSession(session_id="s")
    opened.set()
    host, assignment = arrived[0]
    with pytest.raises(Fault, match="deleted"):
        await host.receive(assignment)
    assert not await everyone(client)


@pytest.mark.parametrize("forgotten", [False, True])
async def test_an_order_that_outlives_its_deleted_parent_creates_no_child(
    serve, monkeypatch, forgotten
):
    receive, held = Host.receive, []

    async def lost(host, request):
        if not request.HasField("order"):
            return await receive(host, request)
        held.append((host, request))
        if forgotten and len(held) == 1:
            raise Fault(Code.INTERNAL, "INTERNAL", "The child may or may not exist.")
        return await asyncio.Event().wait()

    client, _ = await serve(play(top=ask("work")), **team()[0])
    monkeypatch.setattr(Host, "receive", lost)
    await start(client)
    await until(lambda: len(held) > forgotten)
    assert bool((await client.session()).child_session_ids) != forgotten
    await client.DeleteSession(session_id="s")
    for late in held:
        with pytest.raises(Fault):
            await receive(*late)
    assert not await everyone(client)
