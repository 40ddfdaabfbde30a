"""A failure names its request, and holds none of that request's secrets."""

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply
from tests.history.support import agent, lookup, with_tools
from tests.models.support import chunk, sse
from tests.outages.support import Provider

TOKEN = "tok-0123456789abcdef"
NAMED = {"x-request-id": "req_7"}
SERVERS = {
    "anthropic": {"mcp_servers": [{"name": "crm", "authorization_token": TOKEN}]},
    "openai-responses": {
        "tools": [{"type": "mcp", "server_label": "crm", "headers": {"X-Crm": f"Bearer {TOKEN}"}}]
    },
}


def allow(text):
    return None


@pytest.mark.parametrize(
    ("reply", "guards"),
    [
        (Reply("I cannot", finish="refused", headers=NAMED), []),
        (Reply("I cannot", finish="refused", headers=NAMED), [allow]),
        (Reply(raw=sse({"error": {"code": "content_filter"}}), headers=NAMED), []),
        (Reply(raw=sse(chunk("neu", content="The dose"), "[DONE]"), headers=NAMED), []),
    ],
)
async def test_a_failure_with_http_200_has_its_request_id(serve, reply, guards):
    client, _ = await serve(Provider(reply), **agent(output_guards=guards))
    assert (await client.run("hi")).turn.result.failure.provider_request_id == "req_7"


@pytest.mark.parametrize("api", SERVERS)
async def test_a_hosted_tools_token_is_in_no_failure_and_no_preview(serve, api):
    fault = Reply(status=400, error=f"Invalid server: {{'token': '{TOKEN}'}}")
    client, model = await serve(Provider(fault), api=api, **agent(extra_body=SERVERS[api]))
    assert "Invalid server" in (await client.run("hi")).turn.result.failure.message
    assert TOKEN.encode() in model.requests[0].raw
    assert TOKEN not in str(await client.events())
    preview = (await client.PreviewRequest(session_id="s")).body_json
    assert "crm" in preview and TOKEN not in preview


@pytest.mark.parametrize(
    ("script", "text", "finish"),
    [
        ([], "", pb.FINISH_REASON_UNSPECIFIED),
        ([Reply("Looking.", calls=[Call("lookup")])], "Looking.", pb.FINISH_REASON_TOOL_CALLS),
    ],
)
async def test_a_failed_turn_says_why_its_last_reply_ended(serve, script, text, finish):
    client, _ = await serve([*script, Reply(status=401)], **with_tools(lookup))
    result = (await client.run("hi")).turn.result
    assert result.failure.reason == "BAD_API_KEY"
    assert (result.text, result.finish_reason) == (text, finish)
