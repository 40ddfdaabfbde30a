"""A probe has no effect of its own, and what it proves holds only for what it tried."""

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Reply
from tests.history.support import APIS, agent, say, words
from tests.models.support import chunk, sse
from tests.outages.support import Provider, poisoned, untouched

NO = Reply(status=400, error="不支持的内容")
HOSTED = {"extra_body": {"tools": [{"type": "web_search", "name": "web_search"}]}}


def may_run_hosted(request):
    forbidden = request.body.get("tool_choice") in ("none", {"type": "none"})
    return bool(request.hosted_tools) and not forbidden


@pytest.mark.parametrize("api", APIS)
async def test_a_search_for_refused_content_runs_no_hosted_tool(serve, api):
    client, model = await serve(Provider(NO, poisoned), api=api, **agent(**HOSTED))
    await say(client, "Send the invoice")
    assert may_run_hosted(model.requests[0])
    assert (await client.run("POISON")).turn.result.failure.reason == "REQUEST_REJECTED"
    again = [r for r in model.requests[1:] if b"invoice" in r.raw and not poisoned(r)]
    assert again and not any(map(may_run_hosted, again))


async def test_a_check_for_truncation_runs_no_hosted_tool(serve):
    client, model = await serve(Provider(), api="anthropic", **agent(**HOSTED))
    await say(client, words(3000))
    assert model.probes and not any(map(may_run_hosted, model.probes))


async def test_a_refused_description_costs_no_other_session_its_tool(serve):
    client, model = await serve(Provider(NO, poisoned))
    for session_id, description in (("a", "POISON"), ("b", "Finds an order.")):
        tool = {"name": "find", "description": description, "parameters_json": "{}"}
        await client.CreateSession(session_id=session_id)
        await client.submit(pb.Command(set_client_tools={"tools": [tool]}), session_id)
        await say(client, "hi", session_id)
    assert "find" in model.requests[-1].tools


async def test_input_that_cannot_be_parsed_is_not_taken_for_the_models_output(serve):
    fault = Reply(status=400, error="Failed to parse input: unsupported character")
    client, _ = await serve(Provider(fault, poisoned))
    await say(client, "one")
    assert (await client.run("POISON")).turn.result.failure.reason == "REQUEST_REJECTED"
    await say(client, "two")


async def test_content_that_meets_an_unknown_ending_and_no_reply_is_withdrawn(serve):
    client, _ = await serve(Provider(Reply(raw=sse(chunk("verboten"), "[DONE]")), poisoned))
    await say(client, "one")
    assert "verboten" in (await client.run("POISON")).turn.result.failure.message
    await say(client, "two")


async def test_an_unknown_ending_for_every_request_costs_no_context(serve):
    client, _ = await serve(Provider(Reply(raw=sse(chunk("verboten"), "[DONE]"))))
    assert (await client.run("hi")).turn.result.failure.reason == "UNFINISHED_REPLY"
    assert await untouched(client)
