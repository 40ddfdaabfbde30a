"""Tools that a client runs: claim, result, timeout."""

import pytest

from sojourn import v1 as pb
from sojourn_server.core.calls.answers import MAX_RELEASES
from sojourn_server.testing import Call
from tests.acting.support import (
    approve,
    ended,
    give,
    outcomes,
    refunds,
    shown,
    waits,
    with_agent,
    with_tools,
)
from tests.harness import command, reason, refusal

LOCATE = {"name": "locate", "parameters_json": '{"type": "object", "required": ["id"]}'}
CALL = Call("locate", {"id": 2**53 + 1})


def claim(wait):
    return command(claim_tool={"wait_id": wait.id})


async def asked(client, **settings):
    response = await client.run("Go.", agent={"client_tools": [LOCATE | settings]})
    return response.session.waits[0]


async def test_one_claim_and_one_result_are_taken_even_after_hibernation(serve):
    client, model = await serve([Call("locate"), CALL, "Done."], hibernate_after=0)
    wait = await asked(client)
    assert wait.client_tool.call.arguments_json == CALL.arguments_json
    assert reason(await refusal(client.submit(give(wait, "Early.")))) == "NOT_CLAIMED"
    await client.submit(claim(wait))
    await client.until(lambda session: session.hibernated)
    assert reason(await refusal(client.submit(claim(wait)))) == "ALREADY_CLAIMED"
    await client.submit(give(wait, "Oslo"))
    assert reason(await refusal(client.submit(give(wait, "Rome")))) == "WAIT_NOT_PENDING"
    assert (await ended(client)).text == "Done." and shown(model) == ["Oslo"]
    assert await outcomes(client) == ["FAILED", "SUCCEEDED"]


async def test_a_claim_that_times_out_is_unknown_and_its_repeat_needs_a_review(serve):
    client, _ = await serve([CALL, CALL])
    wait = await asked(client, timeout={"nanos": 50_000_000})
    await client.submit(claim(wait))
    session = await client.until(lambda s: any(wait.HasField("review") for wait in s.waits))
    assert "may already have taken effect" in session.waits[0].reason
    assert reason(await refusal(client.submit(give(wait, "Late.")))) == "WAIT_NOT_PENDING"
    assert await outcomes(client) == ["UNKNOWN"]


async def test_a_client_tool_can_need_a_review_and_can_fail(serve):
    client, model = await serve([CALL, "Done."])
    review = await asked(client, needs_review=True)
    assert reason(await refusal(client.submit(claim(review)))) == "WRONG_WAIT_KIND"
    await client.submit(approve(review))
    (wait,) = await waits(client)
    await client.submit(claim(wait))
    await client.submit(give(wait, "No signal.", is_error=True))
    await ended(client)
    assert await outcomes(client) == ["FAILED"] and "No signal." in shown(model)[0]


@pytest.mark.parametrize("claimed", [True, False])
async def test_replacing_the_tools_ends_a_call_only_if_nobody_has_claimed_it(serve, claimed):
    client, model = await serve([CALL, "Done."])
    wait = await asked(client)
    if claimed:
        await client.submit(claim(wait))
    await client.submit(command(set_client_tools={"tools": [{"name": "ring"}]}))
    if claimed:
        await client.submit(give(wait, "Oslo"))
    assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
    assert await outcomes(client) == ["SUCCEEDED" if claimed else "FAILED"]
    assert list(model.requests[-1].tools) == ["ring", "read_result"]


async def test_a_bad_declaration_is_refused_naming_the_tool(serve):
    client, _ = await serve(**with_tools(refunds()[0]))
    await client.CreateSession(session_id="s")
    for tool, cause in [
        ({"name": "refund"}, "another tool"),
        ({"name": "read_result"}, "another tool"),
        ({"name": "two words"}, "needs a name"),
        ({"name": "a", "parameters_json": '{"type": "objet"}'}, "JSON Schema"),
        ({"name": "a", "parameters_json": '{"type": "array"}'}, "an object"),
        ({"name": "a", "timeout": {"seconds": -1}}, "timeout"),
    ]:
        error = await refusal(client.submit(command(set_client_tools={"tools": [tool]})))
        assert repr(tool["name"]) in error.details() and cause in error.details()


async def take_and_give_back(client):
    (wait,) = await waits(client)
    await client.submit(taken := claim(wait))
    await client.submit(command(claim_tool={"wait_id": wait.id, "release_of": taken.id}))


async def test_a_call_is_given_back_only_so_often(serve):
    """Each time adds to the journal, and no quota holds up an answer."""
    client, model = await serve([CALL, "Done."], hibernate_after=0)
    await asked(client)
    for _ in range(MAX_RELEASES):
        await take_and_give_back(client)
    assert reason(await refusal(take_and_give_back(client))) == "TOO_MANY_RELEASES"
    (wait,) = await waits(client)
    await client.submit(give(wait, "Oslo"))
    assert (await ended(client)).text == "Done." and shown(model) == ["Oslo"]


async def test_a_rewind_does_not_tell_of_a_call_that_was_given_back(serve):
    client, model = await serve([CALL, "Done."])
    await asked(client)
    await take_and_give_back(client)
    await client.submit(command(rewind={"turn": 1, "input": {"text": "Stay."}}))
    assert (await ended(client)).text == "Done."
    assert [message.text for message in model.requests[-1].messages] == ["Stay."]


async def test_the_config_gives_a_tool_its_review_and_its_timeout(serve):
    tools = {"locate": {"review": "always", "timeout": 0.05, "description": "Finds the user."}}
    client, model = await serve([CALL, "Done."], **with_agent(client_tools=tools))
    (review,) = (await client.run("Go.")).session.waits
    assert "locate" in model.requests[-1].tools
    await client.submit(approve(review))
    (wait,) = await waits(client)
    assert not wait.client_tool.for_user
    await client.submit(claim(wait))
    await ended(client)
    assert await outcomes(client) == ["UNKNOWN"]


async def test_a_sessions_own_tool_goes_before_the_configs(serve):
    client, _ = await serve([CALL], **with_agent(client_tools={"locate": {"for_user": True}}))
    wait = await asked(client)
    assert wait.HasField("client_tool") and not wait.client_tool.for_user
