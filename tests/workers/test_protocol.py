"""The Work stream, as a worker in any language meets it."""

import asyncio
import json

import pytest

from sojourn import v1 as pb
from tests.acting.support import approve, ended, give, outcomes, results, waits
from tests.harness import command, reason, refusal, send, steer, until
from tests.workers.support import PAY, RawWorker

OTHER = pb.ToolDefinition(name="other")


def amount(call):
    return json.loads(call.call.arguments_json)["amount"]


async def queued(client, count=1, session_id="s"):
    session = await client.until(lambda s: len(s.waits) == count, session_id)
    assert not any(wait.worker.worker_id for wait in session.waits)
    return session


async def progress_on(stream):
    (shown,) = await stream.until(lambda: [u.progress for u in stream.updates if u.progress.done])
    return shown


async def offered_once(client):
    """Leaves the section with its tools, and with no worker."""
    worker = await RawWorker.connect(client)
    await worker.send(drain={})
    await worker.next(None)


async def test_a_worker_is_given_the_call_with_its_context(shop):
    client = await shop()
    worker = await RawWorker.connect(client)
    options = {"context_json": '{"plan": "pro"}'}
    turn = asyncio.ensure_future(client.run("5", "t", metadata={"user": "7"}, options=options))
    call = await worker.next("call")
    context = call.context
    assert (call.call.name, amount(call)) == ("pay", 5)
    assert (context.session_id, context.tenant, context.agent) == ("t", "default", "default")
    assert (context.turn, dict(context.metadata)) == (1, {"user": "7"})
    assert context.context_json == '{"plan": "pro"}' and len(context.idempotency_key) == 32
    session = await client.session("t")
    assert session.status == pb.SESSION_STATUS_RUNNING
    assert session.waits[0].worker.worker_id == worker.welcome.worker_id
    assert worker.welcome.resume_key not in str(await client.events("t"))
    await worker.answer(call)
    assert (await turn).turn.result.text == "Paid."


async def test_a_turn_waits_for_the_first_worker_ever_to_offer_its_tools(shop):
    client = await shop()
    (wait,) = (await client.run("5")).session.waits
    assert wait.provider.name == "workers.shop" and not client.model.requests
    worker = await RawWorker.connect(client)
    await worker.answer(await worker.next("call"))
    assert (await ended(client)).text == "Paid."


async def test_a_call_waits_on_disk_while_no_worker_is_there(shop):
    client = await shop(config={"hibernate_after": 0})
    await offered_once(client)
    await client.CreateSession(session_id="s")
    await client.submit(send("5"))
    await client.until(lambda s: s.waits and s.hibernated)
    worker = await RawWorker.connect(client)
    await worker.answer(await worker.next("call"))
    assert (await ended(client)).text == "Paid."


async def test_a_worker_gets_no_more_calls_than_it_has_slots_and_the_oldest_first(shop):
    client = await shop()
    await offered_once(client)
    for number in range(1, 6):
        await client.CreateSession(session_id=f"s{number}")
        await client.submit(send(str(number)), f"s{number}")
        await queued(client, session_id=f"s{number}")
    worker = await RawWorker.connect(client, slots=2)
    first, second = await worker.next("call"), await worker.next("call")
    assert {amount(first), amount(second)} == {1, 2}
    for expected in (3, 4, 5):
        await worker.answer(first)
        first = await worker.next("call")
        assert amount(first) == expected


async def test_calls_are_shared_between_workers_and_go_only_to_one_that_has_the_tool(shop):
    client = await shop()
    unable = await RawWorker.connect(client, tools=[OTHER], slots=100)
    workers = [await RawWorker.connect(client, slots=2) for _ in range(2)]
    await client.submit(send("1 2 3 4"))
    calls = [(worker, await worker.next("call")) for worker in workers for _ in range(2)]
    assert sorted(amount(call) for _, call in calls) == [1, 2, 3, 4]
    for worker, call in calls:
        await worker.answer(call)
    await unable.send(drain={})
    await unable.next(None)


async def test_only_the_holder_can_answer(shop):
    client = await shop()
    holder = await RawWorker.connect(client)
    await client.submit(send("5"))
    call = await holder.next("call")
    (wait,) = (await client.session()).waits
    assert reason(await refusal(client.submit(give(wait, "Forged.")))) == "WRONG_WAIT_KIND"
    await (await RawWorker.connect(client)).answer(call, "Forged.")
    claiming = await RawWorker.connect(
        client, resume_key=wait.worker.worker_id, tickets=[call.ticket]
    )
    assert await claiming.next("cancel") == call.ticket
    await claiming.answer(call, "Forged.")
    await holder.answer(call)
    await holder.answer(call, "Again.")
    assert (await ended(client)).text == "Paid."


async def test_a_worker_that_connects_again_keeps_its_calls_and_gets_those_that_it_missed(shop):
    client = await shop()
    first = await RawWorker.connect(client, slots=2)
    await client.submit(send("1 2"))
    begun, missed = await first.next("call"), await first.next("call")
    first.die()
    key = first.welcome.resume_key
    again = await RawWorker.connect(client, slots=2, resume_key=key, tickets=[begun.ticket])
    assert await again.next("call") == missed
    await again.answer(begun)
    await again.answer(missed)
    assert (await ended(client)).text == "Paid. Paid."


@pytest.mark.parametrize("how", ["die", "fall_silent"])
async def test_a_lost_worker_leaves_the_outcome_unknown_and_its_late_result_is_dropped(shop, how):
    client = await shop(lease=1)
    worker = await RawWorker.connect(client)
    await client.submit(send("5"))
    call = await worker.next("call")
    getattr(worker, how)()
    assert "its worker was lost" in (await ended(client)).text
    key = worker.welcome.resume_key
    back = await RawWorker.connect(client, resume_key=key, tickets=[call.ticket])
    assert await back.next("cancel") == call.ticket
    await back.answer(call)
    assert await outcomes(client) == ["UNKNOWN"]


async def test_retry_keeps_the_key_and_gives_up_on_a_call_that_kills_every_worker(shop):
    client = await shop(lease=1, on_crash="retry")
    await client.submit(send("5"))
    calls = []
    for _ in range(3):
        worker = await RawWorker.connect(client)
        calls.append(await worker.next("call"))
        worker.die()
    await ended(client)
    assert await outcomes(client) == ["UNKNOWN"]
    assert len({call.ticket for call in calls}) == 3
    assert len({call.context.idempotency_key for call in calls}) == 1


async def test_reconcile_asks_a_person(shop):
    client = await shop(lease=1, on_crash="reconcile")
    worker = await RawWorker.connect(client)
    await client.submit(send("5"))
    await worker.next("call")
    worker.die()
    (wait,) = await waits(client)
    assert "its worker was lost" in wait.reason
    await client.submit(command(retry_tool={"wait_id": wait.id}))
    worker = await RawWorker.connect(client)
    await worker.answer(await worker.next("call"))
    assert (await ended(client)).text == "Paid."


async def test_the_timeout_counts_from_the_start_and_cancels_the_call(shop):
    client = await shop(timeout=0.2)
    await offered_once(client)
    await client.submit(send("5"))
    assert not (await queued(client)).waits[0].HasField("expire_time")
    worker = await RawWorker.connect(client)
    call = await worker.next("call")
    assert await worker.next("cancel") == call.ticket
    assert "its time ran out" in (await ended(client)).text
    assert await outcomes(client) == ["UNKNOWN"]


async def test_a_cancel_reaches_the_worker_and_the_slot_is_free_once_it_answers(shop):
    client = await shop()
    worker = await RawWorker.connect(client)
    await client.submit(send("1 2"))
    call = await worker.next("call")
    await client.submit(command(cancel={}))
    assert await worker.next("cancel") == call.ticket
    assert await outcomes(client) == ["UNKNOWN", "SKIPPED"]
    await client.submit(send("3"))
    await queued(client)
    await worker.answer(call, "Stopped.")
    assert amount(await worker.next("call")) == 3


async def test_deleting_the_session_cancels_its_call(shop):
    client = await shop(lease=1)
    worker = await RawWorker.connect(client)
    await client.submit(send("5"))
    call = await worker.next("call")
    await client.DeleteSession(session_id="s")
    assert await worker.next("cancel") == call.ticket
    await worker.answer(call)


async def test_a_steer_skips_a_waiting_call_and_lets_a_running_one_finish(shop):
    client = await shop()
    worker = await RawWorker.connect(client)
    await client.submit(send("1 2"))
    call = await worker.next("call")
    await client.submit(steer("Stop there."))
    await worker.answer(call)
    await ended(client)
    assert await outcomes(client) == ["SKIPPED", "SUCCEEDED"]


async def test_a_paused_session_gives_out_no_call(shop):
    client = await shop()
    await offered_once(client)
    await client.submit(send("1"))
    await queued(client)
    await client.submit(command(pause={}))
    worker = await RawWorker.connect(client)
    other = asyncio.ensure_future(client.run("2", "t"))
    call = await worker.next("call")
    assert amount(call) == 2
    await worker.answer(call)
    await other
    assert (await client.session()).status == pb.SESSION_STATUS_PAUSED
    await client.submit(command(resume={}))
    assert amount(await worker.next("call")) == 1


async def test_a_review_comes_first_and_the_worker_gets_the_edit(shop):
    client = await shop(review=lambda arguments, tool: tool == "pay" and arguments["amount"] > 9)
    worker = await RawWorker.connect(client, slots=2)
    await client.submit(send("1 10"))
    await worker.answer(await worker.next("call"))
    (wait,) = await waits(client)
    await client.submit(approve(wait, arguments_json='{"amount": 9}'))
    assert amount(await worker.next("call")) == 9


async def test_calls_that_run_alone_keep_their_order(shop):
    client = await shop(alone=True)
    worker = await RawWorker.connect(client, slots=10)
    await client.submit(send("1 2 3"))
    for expected in (1, 2, 3):
        call = await worker.next("call")
        assert amount(call) == expected
        assert len((await client.session()).waits) == 1
        await worker.answer(call)


async def test_a_draining_worker_finishes_its_calls_and_gets_no_more(shop):
    client = await shop()
    worker = await RawWorker.connect(client, slots=5)
    await client.submit(send("1"))
    call = await worker.next("call")
    await worker.send(drain={})
    await worker.answer(pb.WorkerCall(ticket="none"))
    await client.CreateSession(session_id="t")
    await client.submit(send("2"), "t")
    await queued(client, session_id="t")
    await worker.answer(call)
    await worker.next(None)
    await queued(client, session_id="t")


async def test_the_newest_start_defines_the_tools_and_a_call_of_a_removed_one_ends(shop):
    client = await shop()
    old = await RawWorker.connect(client)
    await old.send(drain={})
    await old.next(None)
    await client.submit(send("5"))
    await queued(client)
    await RawWorker.connect(client, tools=[OTHER])
    assert "There is no tool" in (await ended(client)).text
    await RawWorker.connect(client, resume_key=old.welcome.resume_key)
    listed = (await client.ListTools(session_id="s")).tools
    assert [tool.name for tool in listed] == ["other", "read_result"]


@pytest.mark.parametrize("how", ["drains", "dies"])
async def test_calls_go_to_the_newest_version_and_back_to_the_old_once_that_has_left(shop, how):
    client = await shop(lease=1)
    old = await RawWorker.connect(client, slots=10)
    wider = PAY.parameters_json.replace('{"amount"', '{"reason": {}, "amount"')
    new = await RawWorker.connect(client, tools=[{"name": "pay", "parameters_json": wider}, OTHER])
    await client.submit(send("1 2"))
    for _ in range(2):
        await new.answer(await new.next("call"))
    await ended(client)
    if how == "drains":
        await new.send(drain={})
    else:
        new.die()
    await until(lambda: client.ListTools(session_id="s"), lambda listed: PAY in listed.tools)
    await client.submit(send("3"))
    assert amount(await old.next("call")) == 3


async def test_a_copy_of_the_session_never_runs_the_call_that_a_worker_holds(shop):
    client = await shop(lease=1)
    worker = await RawWorker.connect(client, slots=5)
    await client.submit(send("5"))
    call = await worker.next("call")
    pieces = [piece.data async for piece in client.ExportSession(session_id="s")]
    requests = [pb.ImportSessionRequest(session_id="copy", data=b"".join(pieces))]
    await client.stub.ImportSession(iter(requests))
    await client.ForkSession(session_id="s", new_session_id="fork")
    copy = await client.until(lambda s: s.last_result.text, "copy")
    assert "Outcome unknown" in copy.last_result.text
    await worker.next("heartbeat")
    await worker.next("heartbeat")
    await worker.answer(call)


async def test_files_and_errors_reach_the_model_and_bad_files_are_named(shop):
    client = await shop()
    worker = await RawWorker.connect(client, slots=2)
    await client.submit(send("1 2"))
    first, second = await worker.next("call"), await worker.next("call")
    await worker.answer(first, "No funds.", is_error=True)
    await worker.answer(second, attachments=[{"media_type": "image/png", "blob_id": "0" * 64}])
    await ended(client)
    failed, ran = await results(client)
    assert (failed.outcome, failed.content) == (pb.TOOL_OUTCOME_FAILED, "No funds.")
    assert ran.outcome == pb.TOOL_OUTCOME_SUCCEEDED and "its files were refused" in ran.content


async def test_progress_reaches_clients_and_is_not_stored(shop):
    client = await shop()
    worker, stream = await RawWorker.connect(client), await client.attach("s")
    await stream.submit(send("5"))
    call = await worker.next("call")
    told = {"message": "Halfway" + "!" * 5000, "done": 1, "total": 2, "call_id": "another"}
    await worker.send(progress={"ticket": call.ticket, "progress": told})
    for reader in (stream, await client.attach("s")):
        shown = await progress_on(reader)
        assert (shown.call_id, shown.total, len(shown.message)) == (call.call.id, 2, 1000)
    await worker.answer(call)
    await stream.result()
    assert "Halfway" not in str(await client.events())
