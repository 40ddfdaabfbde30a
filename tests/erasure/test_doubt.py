"""A call whose outcome is unknown stays in doubt when its arguments are redacted."""

import asyncio
import json

import pytest

from sojourn import v1 as pb
from sojourn_server.core.schemas import fingerprint
from tests.erasure.support import MARK, at_rest, call, redact, running, stored
from tests.harness import command, reason, refusal, send, until

WIRE = call("wire", text=MARK)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def config(ran):
    async def wire(text: str) -> str:
        """Its first call never ends."""
        ran.append(text)
        if len(ran) == 1:
            await asyncio.Event().wait()
        return "Sent."

    def config(**tool):
        agent = {"tools": ["wire"], "subagents": ["helper"]}
        agents = {"default": agent, "helper": {"tools": ["wire"]}}
        return {"tools": {"wire": {"python": wire, **tool}}, "agents": agents}

    return config


async def check_reviewed(client, ran):
    await client.run(WIRE)
    waits = (await at_rest(client)).waits
    assert len(ran) == 1
    assert "may already have taken effect" in waits[0].reason


@pytest.mark.parametrize("whose", ["own", "a subagent's"])
@pytest.mark.parametrize("first", ["rewind", "redaction"])
async def test_its_repeat_after_a_rewind_needs_a_review(tmp_path, config, ran, whose, first):
    async with running(tmp_path, **config()) as client:
        await client.CreateSession(session_id="s")
        await client.submit(send(WIRE if whose == "own" else call("helper", task=WIRE)))
        await until(lambda: ran)
        (caller,) = (await client.session()).child_session_ids or ["s"]
        await client.submit(command(**{"rewind" if first == "rewind" else "cancel": {}}))
        for name in ("s", caller):
            await at_rest(client, name)
        await redact(client, "tool_started", caller)
        if first != "rewind":
            await client.submit(command(rewind={}))
        guess = fingerprint(pb.ToolCall(name="wire", arguments_json=json.dumps({"text": MARK})))
        assert guess.encode() not in stored(tmp_path)
        await check_reviewed(client, ran)


async def in_the_background(client, ran):
    await client.run(WIRE)
    await until(lambda: ran)
    (pending,) = (await client.session()).background_calls
    return command(cancel_call={"call_id": pending.id})


@pytest.mark.parametrize("redacted", [False, True])
async def test_an_outcome_that_a_rewind_tells_again_is_in_doubt_again(
    tmp_path, config, ran, redacted
):
    async with running(tmp_path, **config(background=True)) as client:
        await client.submit(await in_the_background(client, ran))
        await client.until(lambda session: session.status == pb.SESSION_STATUS_FINISHED)
        if redacted:
            await redact(client, "tool_started")
        await client.submit(command(rewind={}))
        await check_reviewed(client, ran)


async def test_a_call_whose_outcome_is_still_queued_cannot_be_redacted(tmp_path, config, ran):
    """Until the model has the outcome, only the arguments tell a second call from a repeat."""
    async with running(tmp_path, **config(background=True)) as client:
        cancel = await in_the_background(client, ran)
        await client.submit(command(pause={}))
        await client.submit(cancel)
        await at_rest(client)
        assert reason(await refusal(redact(client, "tool_started"))) == "SESSION_BUSY"
