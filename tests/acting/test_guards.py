"""Guards at a turn's input, before each call, and at its output."""

import sys

import pytest

from sojourn import v1 as pb
from sojourn_server import Block, Context, Review, StartupError
from sojourn_server.testing import Call, Gate, Reply
from tests.acting.support import (
    approve,
    deny,
    ended,
    outcomes,
    refunds,
    shown,
    waits,
    with_agent,
    with_tools,
)
from tests.harness import send, steer


def screen(text):
    if "crash" in text:
        sys.exit(f"cannot judge {text}")
    if "forbidden" in text:
        return Block("not here")
    return Review("have a look") if "doubtful" in text else None


@pytest.mark.parametrize("stage", ["input_guards", "output_guards"])
async def test_a_guard_allows_blocks_or_asks_and_one_that_raises_blocks(serve, stage):
    client, model = await serve(
        lambda request: request.text.split("\n")[-1], **with_agent(**{stage: [screen]})
    )
    for text, cause in [("forbidden", "not here"), ("crash", "the guard screen failed")]:
        result = (await client.run(text)).turn.result
        assert result.failure.reason == "GUARD_BLOCKED" and cause in result.failure.message
        assert text not in str(result)

    (wait,) = (await client.run("doubtful 1")).session.waits
    assert wait.reason == "have a look"
    await client.submit(deny(wait, comment="No."))
    assert (await ended(client)).failure.reason == "GUARD_BLOCKED"

    (wait,) = (await client.run("doubtful 2")).session.waits
    await client.submit(approve(wait))
    assert (await ended(client)).text == "doubtful 2"
    assert (await client.run("fine")).turn.result.text == "fine"
    assert len(model.requests) == (2 if stage == "input_guards" else 5)


async def test_an_input_guard_keeps_blocked_messages_steers_and_files_from_the_model(serve):
    gate = Gate()
    script = [Reply(["One ", gate, "two."]), "Three."]
    client, model = await serve(script, **with_agent(input_guards=[screen]))
    await client.run("forbidden")
    file = {"media_type": "text/plain", "data": b"forbidden"}
    await client.RunTurn(session_id="s", input={"text": "Read.", "attachments": [file]})
    await client.submit(send("Count."))
    await gate.reached
    await client.submit(steer("forbidden"))
    assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
    assert not any(b"forbidden" in request.raw for request in model.requests)


async def test_a_tool_guard_judges_each_call_and_the_turn_goes_on(serve):
    refund, paid = refunds()

    async def limit(name, arguments, context: Context):
        assert (name, context.metadata["plan"]) == ("refund", "basic")
        return {1: None, 2: Block("too much"), 3: Review("ask first")}[arguments["amount"]]

    calls = [Call("refund", {"amount": amount}) for amount in (1, 2, 3, 4)]
    config = with_tools(refund, agent={"tool_guards": [limit]})
    client, model = await serve([Reply(calls=calls), "Done."], **config)
    (wait,) = (await client.run("Go.", metadata={"plan": "basic"})).session.waits
    assert wait.reason == "ask first" and paid == [1]
    await client.submit(approve(wait))
    assert (await ended(client)).text == "Done." and paid == [1, 3]
    assert "too much" in shown(model)[1] and "the guard limit failed" in shown(model)[3]


async def test_a_block_beats_a_review_and_binds_a_reviewers_edit(serve):
    refund, paid = refunds()
    guards = [lambda *_: Review("ask first"), lambda _, arguments: arguments["amount"] < 100]
    calls = [Call("refund", {"amount": amount}) for amount in (500, 5)]
    config = with_tools(refund, agent={"tool_guards": guards})
    client, _ = await serve([Reply(calls=calls), "Done."], **config)
    await client.run("Go.")
    (wait,) = await waits(client)
    await client.submit(approve(wait, arguments_json='{"amount": 900}'))
    await ended(client)
    assert await outcomes(client) == ["DENIED"] * 2 and not paid


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (with_agent(input_guards=[lambda: None]), "agents.default.input_guards"),
        (with_agent(tool_guards=[lambda arguments: None]), "agents.default.tool_guards"),
        (with_agent(output_guards=[lambda a, b: None]), "agents.default.output_guards"),
        ({"planners": {"p": {"python": lambda: None}}}, "planners.p.python"),
    ],
)
async def test_a_guard_or_planner_with_the_wrong_signature_stops_start_up(serve, config, key):
    with pytest.raises(StartupError, match=key):
        await serve(**config)
