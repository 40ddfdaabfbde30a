"""The retry command goes on from a failed turn, and repeats nothing."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server import Block
from sojourn_server.testing import Call, Gate, Reply
from tests.acting.support import ended, refunds, waits, with_tools
from tests.harness import command, reason, refusal
from tests.history.support import agent, bodies, order, say, seen
from tests.loops.support import start_loop
from tests.outages.support import DOWN, Provider, logged, parked, poisoned, start

BAD_KEY = Reply(status=401)


async def retry(client, **fields):
    return await client.submit(command(retry=fields))


async def test_a_retry_repeats_no_message_and_no_call(serve):
    refund, paid = refunds()
    script = [Call("refund", {"amount": 5}), BAD_KEY, BAD_KEY, "Done."]
    client, model = await serve(script, **with_tools(refund))
    await client.run("Refund me.", options={"profile": {"temperature": 0.5}})
    for _ in range(2):
        await retry(client)
        result = await ended(client)
    assert (result.text, paid, model.requests[-1].body["temperature"]) == ("Done.", [5], 0.5)
    assert seen(model.requests[-1]) == "Refund me.\n\nRefunded 5."
    turns = (await client.ListTurns(session_id="s")).turns
    assert sorted(turn.retry_of for turn in turns) == [0, 1, 2]


async def test_a_retry_with_the_same_id_applies_once(serve):
    client, model = await serve([BAD_KEY, BAD_KEY])
    await client.run("hi")
    for _ in range(2):
        assert (await client.submit(command("again", retry={}))).turn == 2
        await ended(client)
    assert len(model.requests) == 2


async def test_a_call_in_doubt_still_needs_a_review(serve):
    calls = []

    async def pay() -> str:
        """Pays, slowly."""
        calls.append(1)
        return await asyncio.Future()

    client, _ = await serve([Call("pay"), BAD_KEY, Call("pay")], **with_tools(pay, timeout=0.05))
    await client.run("Pay.")
    await retry(client)
    (wait,) = await waits(client)
    assert "may already have taken effect" in wait.reason and calls == [1]


async def test_a_blocked_message_meets_its_guard_again(serve):
    verdicts = [Block("No."), Block("No."), None]

    def guard(text):
        return verdicts.pop(0)

    client, model = await serve(**agent(input_guards=[guard]))
    blocked = (await client.run("hi")).turn.result.failure
    await retry(client)
    assert (await ended(client)).failure == blocked and not model.requests
    await retry(client)
    assert (await ended(client)).text == "You said: hi"


async def test_a_retry_asks_a_provider_that_was_down_at_once(serve, time):
    client, _ = await serve(provider := Provider(DOWN), scheduler=False)
    await start(client)
    await parked(client)
    provider.fault = None
    assert reason(await refusal(retry(client, turn=2))) == "TURN_NOT_RETRYABLE"
    await retry(client, turn=1)
    session = await client.until(lambda session: not session.active_turn)
    assert session.last_result.text == "ok"


async def test_a_retry_during_a_parked_turns_try_changes_nothing(serve):
    client, _ = await serve(provider := Provider(DOWN), scheduler=False)
    await start(client)
    await parked(client)
    provider.fault = Reply(["o", gate := Gate(), "k"])
    await retry(client)
    await gate.reached
    await retry(client)
    gate.open()
    session = await client.until(lambda session: not session.active_turn)
    assert session.last_result.text == "ok" and len(await bodies(client, "turn_queued")) == 1


@pytest.mark.parametrize("case", ["completed", "reset", "another turn", "withdrawn", "loop"])
async def test_what_cannot_be_retried(serve, case):
    fault = Reply(status=400) if case == "withdrawn" else BAD_KEY
    client, _ = await serve(Provider(fault, poisoned))
    await say(client, "one")
    if case == "loop":
        await client.submit(start_loop(input={"text": "POISON"}, every={"seconds": 3600}))
        await client.until(lambda session: session.status == pb.SESSION_STATUS_ERROR)
    elif case != "completed":
        await client.run("POISON")
    if case == "reset":
        await order(client, reset={})
    assert (
        reason(await refusal(retry(client, turn=int(case == "another turn"))))
        == "TURN_NOT_RETRYABLE"
    )


async def test_a_provider_that_names_a_long_delay_is_still_tried_now_and_then(serve, time, caplog):
    fault = Reply(status=503, headers={"retry-after": "3600"})
    client, model = await serve(provider := Provider(fault), scheduler=False)
    for session_id in ("s", "t"):
        failure = (await client.run("hi", session_id)).turn.result.failure
        assert failure.message.count("It asks for a wait of 3") == 1
    assert len(model.requests) == 1 and len(logged(caplog, "is down")) == 1
    provider.fault = None
    time.advance(16)
    await retry(client)
    assert (await ended(client)).text == "ok"
    await say(client, "And now?", "t")
