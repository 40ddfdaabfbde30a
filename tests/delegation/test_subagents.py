import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.acting.support import ended, outcomes, results, waits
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
from tests.harness import command, reason, refusal, steer


async def test_a_child_sees_only_its_task_and_the_parent_only_its_answer(serve):
    config, _ = team(helper={"instructions": "Help.", "description": "Pays."})
    client, model = await serve(chain(1, Call("refund", {"amount": 5})), **config)
    await client.run("A secret.", metadata={"user": "7"})
    assert (await client.run("top")).turn.result.text == "Refunded 5."
    _, asking, first, _, last = model.requests
    assert list(asking.tools) == ["helper", "read_result"] and b"Pays." in asking.raw
    assert (first.instructions, [m.text for m in first.messages]) == ("Help.", ["work"])
    assert b"amount" not in last.raw
    (child,) = await children(client)
    assert (child.agent.name, child.parent.ancestors) == ("helper", ["s"])
    assert child.metadata == {"user": "7"}


async def test_children_run_at_once_and_answer_in_the_order_asked(serve):
    gates = {name: Gate() for name in "abc"}
    parts = {name: Reply(name.upper(), hold=gate) for name, gate in gates.items()}
    client, _ = await serve(play(top=together(*map(ask, gates)), **parts), **team()[0])
    await start(client)
    await asyncio.gather(*(gate.reached for gate in gates.values()))
    for left, name in zip((2, 1, 0), "cba", strict=True):
        gates[name].open()
        await client.until(lambda s, left=left: len(s.child_session_ids) == left)
    assert (await ended(client)).text == "A + B + C"


@pytest.mark.parametrize(("lead", "helper", "depth"), [(3, 3, 3), (3, 2, 2), (1, 3, 1)])
async def test_no_agent_above_has_its_max_depth_exceeded(serve, lead, helper, depth):
    config, _ = team({"max_depth": lead}, {"max_depth": helper})
    client, _ = await serve(play(top=ask("top")), **config)
    assert "max_depth" in (await client.run("top")).turn.result.text
    assert len(await everyone(client)) == 1 + depth


async def test_max_children_bounds_each_turn(serve):
    client, _ = await serve(play(top=together(*map(ask, "abc"))), **team({"max_children": 2})[0])
    for total in (2, 4):
        text = (await client.run("top")).turn.result.text
        assert text.startswith("Did a. + Did b. + Not run") and "max_children" in text
        assert len(await children(client)) == total


async def test_usage_adds_up_through_every_level(serve):
    script = play(top=together(ask("middle"), ask("a")), middle=together(ask("b"), ask("c")))
    client, model = await serve(script, **team()[0])
    done = await client.run("top")
    assert done.turn.result.usage == done.session.usage
    assert done.session.usage.output_tokens == len(model.requests) == 7


async def test_what_children_spend_counts_against_the_parents_budget(serve):
    client, _ = await serve(chain(2, "Done."), **team({"max_session_tokens": 40})[0])
    assert (await client.run("top")).turn.result.failure.reason == "SESSION_BUDGET"


async def test_a_child_cannot_spend_more_than_its_parent_has_left(serve):
    client, _ = await serve(chain(1, "Done."), **team({"max_session_tokens": 100})[0])
    await client.run("top")
    (child,) = await children(client)
    assert child.agent.limits.max_tokens == 100 - 11


async def test_a_cancel_reaches_every_descendant_and_what_they_spent_still_counts(serve):
    client, _ = await serve(chain(2, Reply(hold=(gate := Gate()))), **team()[0])
    await start(client)
    await gate.reached
    await client.submit(command(cancel={}))
    await gate.aborted
    assert (await released(client)).usage.output_tokens == 2
    assert [s.last_result.status for s in await everyone(client)] == [pb.TURN_STATUS_CANCELLED] * 3
    again = await client.run("more")
    assert (again.turn.result.text, again.turn.result.usage.output_tokens) == ("Did more.", 1)


async def test_a_cancel_right_behind_the_call_leaves_no_child_running(serve):
    script = play(top=together(*[ask("middle", "helper")] * 5), middle=Reply(hold=Gate()))
    client, _ = await serve(script, **team()[0])
    stream = await client.attach("s", agent={})
    await stream.submit(steer("top"))
    await stream.next("order_given")
    await stream.submit(command(cancel={}))
    await released(client)
    assert not any(session.active_turn for session in await everyone(client))


async def test_a_delete_erases_every_descendant_at_work_or_not(serve):
    gate = Gate()
    script = play(old=ask("a"), top=ask("middle"), middle=ask("work"), work=Reply(hold=gate))
    client, _ = await serve(script, **team()[0])
    await client.run("old")
    await start(client)
    await gate.reached
    assert len(await everyone(client)) == 4
    await client.DeleteSession(session_id="s")
    await gate.aborted
    assert not await everyone(client)


async def test_a_child_at_work_can_be_cancelled_and_only_then_deleted(serve):
    client, _ = await serve(chain(1, Reply(hold=(gate := Gate()))), **team()[0])
    await start(client)
    await gate.reached
    (child,) = await children(client)
    assert reason(await refusal(client.DeleteSession(session_id=child.id))) == "SESSION_BUSY"
    await client.submit(command(cancel={}), child.id)
    assert "the subagent was cancelled" in (await ended(client)).text
    await (await client.attach(child.id, after_seq=0)).next("report_delivered")
    await client.DeleteSession(session_id=child.id)
    await client.DeleteSession(session_id="s")


async def test_a_childs_failure_is_a_result_and_the_turn_goes_on(serve):
    script = play(top=together(ask("bad"), ask("good")), bad=Reply(status=400, error="No."))
    client, _ = await serve(script, **team()[0])
    text = (await client.run("top")).turn.result.text
    assert text.startswith("The subagent failed") and text.endswith("Did good.")
    assert sorted(await outcomes(client)) == ["FAILED", "SUCCEEDED"]


async def test_a_childs_output_schema_binds_and_a_large_answer_is_kept_whole(serve):
    answer = f'{{"text": "{"x" * 2_000_000}"}}'
    config, _ = team(helper={"output_schema": {"type": "object"}})
    client, _ = await serve(chain(1, Reply([f"```json\n{answer}\n```"])), **config)
    await client.run("top")
    (result,) = await results(client)
    pieces = client.ReadBlob(session_id="s", blob_id=result.attachments[0].blob_id)
    assert b"".join([piece.data async for piece in pieces]) == answer.encode()


@pytest.mark.parametrize(
    "narrowing",
    [{"options": {"deny_tools": ["refund"]}}, {"agent": {"tools": {"names": ["helper"]}}}],
    ids=["turn", "session"],
)
async def test_a_tool_taken_from_the_parent_is_taken_from_all_descendants(serve, narrowing):
    config, paid = team({"tools": ["refund"]})
    client, _ = await serve(chain(2, Call("refund", {"amount": 5})), **config)
    await client.run("top", **narrowing)
    assert not paid and len(await everyone(client)) == 3


async def test_a_steer_lets_the_child_finish(serve):
    client, model = await serve(chain(1, Reply("Done.", hold=(gate := Gate()))), **team()[0])
    await start(client)
    await gate.reached
    await client.submit(steer("also"))
    gate.open()
    await ended(client)
    assert [message.text for message in model.requests[-1].messages[-2:]] == ["Done.", "also"]


@pytest.mark.parametrize("copy", ["fork", "import"])
async def test_a_copy_of_a_parent_has_no_claim_on_its_children(serve, copy):
    config, paid = team(review="always")
    client, _ = await serve(chain(1, Call("refund", {"amount": 5})), **config)
    await start(client)
    (wait,) = await waits(client)
    if copy == "fork":
        await client.ForkSession(session_id="s", new_session_id="copy")
    else:
        pieces = client.ExportSession(session_id="s", without_children=True)
        data = b"".join([piece.data async for piece in pieces])
        await client.stub.ImportSession([pb.ImportSessionRequest(data=data, session_id="copy")])
    approval = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE}
    assert await objection(client, command(review=approval), "copy") == "WAIT_NOT_PENDING"
    done = await client.run("more", "copy")
    assert done.turn.result.text == "Did more." and not done.session.waits
    await client.DeleteSession(session_id="copy")
    assert not paid and len(await everyone(client)) == 2
    await client.submit(command(review=approval))
    assert (await ended(client)).text == "Refunded 5."


async def test_a_fork_of_a_child_reports_to_nobody(serve):
    client, _ = await serve(chain(1, "Done."), **team()[0])
    before = (await client.run("top")).session
    (child,) = await children(client)
    await client.ForkSession(session_id=child.id, new_session_id="copy")
    assert not (await client.run("more", "copy")).session.HasField("parent")
    assert (await client.session()).last_seq == before.last_seq
    await client.DeleteSession(session_id="s")
    assert [session.id for session in await everyone(client)] == ["copy"]
