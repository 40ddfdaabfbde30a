"""A descendant's waits, as the topmost session shows and answers them."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server import Review
from sojourn_server.testing import Call, Gate, Reply
from tests.acting.support import approve, deny, ended, give, waits
from tests.delegation.support import (
    ask,
    chain,
    everyone,
    objection,
    play,
    released,
    start,
    team,
    together,
)
from tests.harness import command, reason, refusal

REFUND = Call("refund", {"amount": 5})
depths = pytest.mark.parametrize("depth", [1, 2], ids=["child", "grandchild"])


def claim(wait):
    return command(claim_tool={"wait_id": wait.id})


async def outcomes_of_waits(client):
    return [e.wait_ended.outcome for e in await client.events() if e.HasField("wait_ended")]


@depths
async def test_all_hibernate_over_a_review_that_is_answered_at_the_top(serve, depth):
    config, paid = team(review="always")
    client, _ = await serve(chain(depth, REFUND), hibernate_after=0, **config)
    stopped = (await client.run("top")).session
    (wait,) = stopped.waits
    assert stopped.status == pb.SESSION_STATUS_WAITING and wait.review.call.name == "refund"
    assert len((await client.session(wait.child_session_id)).parent.ancestors) == depth
    for session in await everyone(client):
        await client.until(lambda s: s.hibernated, session.id)
    await client.submit(approve(wait, arguments_json='{"amount": 4}'))
    assert not (await client.session()).waits
    assert (await ended(client)).text.endswith("Refunded 4.") and paid == [4]


@depths
async def test_a_repeated_answer_is_a_duplicate_and_a_second_one_is_too_late(serve, depth):
    config, paid = team(review="always")
    client, _ = await serve(chain(depth, REFUND), **config)
    (wait,) = (await client.run("top")).session.waits
    answer = deny(wait, comment="Too much.")
    first = await client.submit(answer)
    assert "Too much." in (await ended(client)).text
    again = await client.submit(answer)
    assert (first.duplicate, again.duplicate, again.turn) == (False, True, first.turn)
    assert await objection(client, approve(wait)) == "WAIT_NOT_PENDING" and not paid


async def test_of_answers_racing_at_every_level_one_wins(serve):
    config, paid = team(review="always")
    client, _ = await serve(chain(2, REFUND), **config)
    await client.run("top")
    answers = [objection(client, approve(s.waits[0]), s.id) for s in [*await everyone(client)] * 2]
    reasons = sorted(await asyncio.gather(*answers))
    assert reasons == ["", *["WAIT_NOT_PENDING"] * 5]
    assert (await ended(client)).text == "Refunded 5." and paid == [5]


@depths
@pytest.mark.parametrize("answer", [approve, deny])
async def test_the_parent_is_told_how_a_review_ended(serve, depth, answer):
    client, _ = await serve(chain(depth, REFUND), **team(review="always")[0])
    await client.submit(answer((await client.run("top")).session.waits[0]))
    outcome = pb.WAIT_OUTCOME_APPROVED if answer is approve else pb.WAIT_OUTCOME_DENIED
    assert await outcomes_of_waits(client) == [outcome]


@depths
async def test_a_review_expires_while_all_are_hibernated(serve, depth):
    config, paid = team(review="always", review_timeout=0.3)
    client, _ = await serve(chain(depth, REFUND), hibernate_after=0, **config)
    await start(client)
    assert "in time" in (await ended(client)).text and not paid


@depths
async def test_a_client_tool_is_claimed_once_and_answered_at_the_top(serve, depth):
    client, _ = await serve(chain(depth, Call("look")), **team()[0])
    await start(client, client_tools=[{"name": "look"}])
    (wait,) = await waits(client)
    assert await objection(client, give(wait, "Early.")) == "NOT_CLAIMED"
    claims = await asyncio.gather(*(objection(client, claim(wait)) for _ in range(2)))
    assert sorted(claims) == ["", "ALREADY_CLAIMED"]
    (claimed,) = (await client.session()).waits
    assert claimed.client_tool.claimed and claimed.HasField("expire_time")
    await client.submit(give(wait, "Blue."))
    assert (await ended(client)).text == "Blue."


async def test_a_claim_that_runs_out_ends_as_expired_at_the_top(serve):
    client, _ = await serve(chain(2, Call("look")), **team()[0])
    await start(client, client_tools=[{"name": "look", "timeout": {"nanos": 50_000_000}}])
    (wait,) = await waits(client)
    await client.submit(claim(wait))
    assert "Outcome unknown" in (await ended(client)).text
    assert await objection(client, give(wait, "Late.")) == "WAIT_NOT_PENDING"
    assert await outcomes_of_waits(client) == [pb.WAIT_OUTCOME_EXPIRED]


@depths
async def test_a_held_reply_is_read_at_the_top_and_is_in_no_event_until_approved(serve, depth):
    def guard(text):
        return Review("Is it fair?") if "private" in text else None

    client, _ = await serve(chain(depth, "private"), **team(helper={"output_guards": [guard]})[0])
    await start(client)
    for _ in range(depth):
        (wait,) = await waits(client)
        assert (await client.GetHeldReply(session_id="s", wait_id=wait.id)).reply.text == "private"
        assert "private" not in str(await client.events())
        await client.submit(approve(wait))
    assert (await ended(client)).text == "private"


async def test_the_parent_waits_only_once_no_child_can_work(serve):
    gate = Gate()
    script = play(top=together(ask("pay"), ask("slow")), pay=REFUND, slow=Reply("Ok.", hold=gate))
    client, _ = await serve(script, **team(review="always")[0])
    await start(client)
    assert (await client.until(lambda s: s.waits)).status == pb.SESSION_STATUS_RUNNING
    gate.open()
    await client.submit(approve((await waits(client))[0]))
    assert (await ended(client)).text == "Refunded 5. + Ok."


async def test_an_approval_after_a_cancel_runs_nothing(serve):
    config, paid = team(review="always")
    client, _ = await serve(chain(2, REFUND), **config)
    (wait,) = (await client.run("top")).session.waits
    stream = await client.attach("s")
    for each in (command(cancel={}), approve(wait)):
        await stream.call.write(pb.ConverseRequest(command=each))
    await stream.until(lambda: len(stream.acks) == 2)
    assert [ack.failure.reason for ack in stream.acks] == ["", "WAIT_NOT_PENDING"]
    await released(client)
    assert not paid and not any(session.waits for session in await everyone(client))


async def test_a_session_cannot_answer_for_anothers_child(serve):
    config, paid = team(review="always")
    client, _ = await serve(chain(1, Call("refund", {"amount": 5})), **config)
    (wait,) = (await client.run("top")).session.waits
    await client.run("hello", "other")
    for wait_id in (wait.id, "nobody/wait_1"):
        why = await objection(client, approve(pb.Wait(id=wait_id)), "other")
        assert why == "WAIT_NOT_PENDING" and not paid
    held = client.GetHeldReply(session_id="other", wait_id=wait.id)
    assert reason(await refusal(held)) == "WAIT_NOT_PENDING"
