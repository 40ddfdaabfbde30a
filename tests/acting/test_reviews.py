"""Calls that wait for a person."""

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply, ScriptedModel, ScriptedServer
from tests.acting.support import (
    approve,
    deny,
    ended,
    outcomes,
    refunds,
    shown,
    waits,
    with_tools,
)
from tests.harness import Client, command, reason, refusal, steer


def asking_for(*amounts):
    return [Reply(calls=[Call("refund", {"amount": amount}) for amount in amounts]), "Done."]


async def test_several_reviews_are_approved_denied_and_edited_in_any_order(serve):
    refund, paid = refunds()
    client, model = await serve(asking_for(1, 2, 3), **with_tools(refund, review="always"))
    first, second, third = (await client.run("Go.")).session.waits
    assert not paid
    await client.submit(approve(third, arguments_json='{"amount": 30}', reviewer="desk-4"))
    await client.submit(deny(second, comment="Too late."))
    await client.submit(approve(first))
    assert (await ended(client)).text == "Done."
    assert sorted(paid) == [1, 30]
    approved, denied, edited = shown(model)
    assert approved == "Refunded 1." and "denied it. Too late." in denied
    assert 'changed the arguments to {"amount": 30}' in edited and "Refunded 30." in edited
    assert "desk-4" in [event.wait_ended.reviewer for event in await client.events()]


async def test_a_bad_late_or_second_answer_is_refused_and_changes_nothing(serve):
    refund, paid = refunds()
    client, _ = await serve(asking_for(1), **with_tools(refund, review="always"))
    (wait,) = (await client.run("Go.")).session.waits
    for answer, cause in [
        (command(review={"wait_id": wait.id}), "review.decision"),
        (approve(wait, arguments_json='{"amount": "all"}'), "review.arguments_json"),
        (deny(wait, arguments_json='{"amount": 2}'), "review.arguments_json"),
        (deny(wait, comment="x" * 4097), "review.comment"),
        (command(retry_tool={"wait_id": wait.id}), "is a review wait"),
    ]:
        assert cause in (await refusal(client.submit(answer))).details()
    await client.submit(answer := approve(wait))
    assert (await client.submit(answer)).duplicate
    assert reason(await refusal(client.submit(deny(wait)))) == "WAIT_NOT_PENDING"
    await ended(client)
    assert paid == [1]


async def test_a_review_expires_as_a_denial_while_the_session_hibernates(serve):
    refund, paid = refunds()
    config = with_tools(refund, review="always", review_timeout=0.2)
    client, model = await serve(asking_for(1), hibernate_after=0, **config)
    (wait,) = (await client.run("Go.")).session.waits
    assert (await ended(client)).text == "Done."
    assert reason(await refusal(client.submit(approve(wait)))) == "WAIT_NOT_PENDING"
    assert await outcomes(client) == ["DENIED"] and "in time" in shown(model)[0] and not paid


async def test_a_predicate_picks_the_calls_to_review_and_one_that_fails_picks_them_too(serve):
    refund, paid = refunds()
    config = with_tools(refund, review=lambda arguments: 100 / arguments["amount"] < 1)
    client, _ = await serve(asking_for(100, 101, 0), **config)
    pending = (await client.run("Go.")).session.waits
    assert paid == [100]
    asked = {wait.review.call.arguments_json for wait in pending}
    assert asked == {'{"amount": 101}', '{"amount": 0}'}


async def test_a_steer_or_a_cancel_withdraws_a_review(serve):
    refund, paid = refunds()
    call = Call("refund", {"amount": 1})
    client, _ = await serve([call, call, "Fine."], **with_tools(refund, review="always"))
    (first,) = (await client.run("Go.")).session.waits
    await client.submit(steer("Think again."))
    (second,) = await waits(client)
    await client.submit(command(cancel={}))
    for wait in (first, second):
        assert reason(await refusal(client.submit(approve(wait)))) == "WAIT_NOT_PENDING"
    assert await outcomes(client) == ["SKIPPED"] * 2 and not paid
    assert (await client.run("And?")).turn.result.text == "Fine."


async def test_a_review_outlives_a_restart_and_a_tightened_policy_binds_old_sessions(tmp_path):
    refund, paid = refunds()
    with ScriptedModel(["Hello.", *asking_for(1)]) as model:

        def server(review):
            config = with_tools(refund, review=review)
            return ScriptedServer(model, store=str(tmp_path / "db"), hibernate_after=0, **config)

        async with server("never") as lax, Client(lax.address) as client:
            await client.run("Hello.")
        async with server("always") as strict, Client(strict.address) as client:
            (wait,) = (await client.run("Go.")).session.waits
            await client.until(lambda session: session.hibernated)
        async with server("always") as strict, Client(strict.address) as client:
            session = await client.session()
            assert session.hibernated and session.status == pb.SESSION_STATUS_WAITING
            assert list(session.waits) == [wait] and not paid
            await client.submit(approve(wait))
            assert (await ended(client)).text == "Done." and paid == [1]
