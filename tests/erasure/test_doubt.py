"""A call whose outcome is unknown stays in doubt through redactions, rewinds and subagents."""

import asyncio
import json

import pytest

from sojourn import v1 as pb
from sojourn_server.core.calls import doubt
from sojourn_server.core.context.tail import Runs
from sojourn_server.core.inputs import GiveUp
from sojourn_server.core.schemas import fingerprint
from sojourn_server.engine.host import Host
from sojourn_server.testing import Call
from tests.erasure.support import (
    CONFIG,
    MARK,
    at_rest,
    call,
    keep,
    obedient,
    redact,
    running,
    stored,
)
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


@pytest.mark.parametrize("redacted", [False, True])
async def test_a_background_outcome_that_outlasts_a_rewind_stays_in_doubt(
    tmp_path, config, ran, redacted
):
    script = [Call("wire", {"text": MARK}), "Begun.", "Noted.", Call("wire", {"text": MARK}), "Ok."]
    async with running(tmp_path, script, **config(background=True)) as client:
        (pending,) = (await client.run("Wire it.")).session.background_calls
        await until(lambda: ran)
        await client.submit(command(cancel_call={"call_id": pending.id}))
        await client.run("How did it go?")
        if redacted:
            await redact(client, "tool_started")
        await client.submit(command(rewind={}))
        await check_reviewed(client, ran)


async def test_a_call_whose_outcome_is_still_queued_cannot_be_redacted(tmp_path):
    """Until the model has the outcome, only the arguments tell a second call from a repeat."""
    tools = CONFIG["tools"] | {"later": {"python": keep, "review": "always", "background": True}}
    async with running(tmp_path, tools=tools) as client:
        (review,) = (await client.run(call("later", text=MARK))).session.waits
        await client.run(call("ask_user", question="Which?"))
        await client.submit(command(review={"wait_id": review.id, "decision": "DECISION_APPROVE"}))
        await client.until(lambda session: session.queued_turns)
        error = await refusal(redact(client, "tool_started"))
        assert reason(error) == "SESSION_BUSY" and "yet to be told" in error.details()


@pytest.mark.parametrize("whose", ["own", "a subagent's"])
async def test_a_new_subagents_repeat_after_a_rewind_needs_a_review(tmp_path, config, ran, whose):
    async with running(tmp_path, **config()) as client:
        await client.CreateSession(session_id="s")
        await client.submit(send(WIRE if whose == "own" else call("helper", task=WIRE)))
        await until(lambda: ran)
        await client.submit(command(rewind={}))
        await at_rest(client)
        await client.run(call("helper", task=f"In other words:\n{WIRE}"))
        waits = (await at_rest(client)).waits
        assert len(ran) == 1
        assert waits[0].child_session_id and "may already have taken effect" in waits[0].reason


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("order", ["own, child", "child, own", "child, child"])
async def test_a_doubt_passes_between_a_turn_and_its_subagents(
    tmp_path, config, ran, order, background
):
    wire, settings = Call("wire", {"text": MARK}), config(timeout=0.05)
    settings["agents"]["helper"]["background"] = background
    calls = [
        wire if whose == "own" else Call("helper", {"task": f"{number}\n{WIRE}"})
        for number, whose in enumerate(order.split(", "))
    ]

    def script(request):
        if "helper" not in request.tools:
            return obedient(request)
        is_pending = request.results and request.results[0].text.startswith("Pending")
        return calls.pop(0) if calls and not is_pending else "Ok."

    async with running(tmp_path, script, **settings) as client:
        await client.run("Go.")
        waits = (await client.until(lambda session: session.waits or len(ran) > 1)).waits
        assert len(ran) == 1 and "may already have taken effect" in waits[0].reason


async def test_a_subagent_does_not_widen_the_doubt_that_it_was_given(tmp_path, config, ran):
    first, other = Call("wire", {"text": "first"}), Call("wire", {"text": "other"})
    script = [first, Call("helper", {"task": "Look."}), "Nothing.", other, "Done."]
    async with running(tmp_path, script, **config(timeout=0.05)) as client:
        assert (await client.run("Go.")).turn.result.text == "Done."
        assert ran == ["first", "other"]


def test_a_running_call_that_is_withdrawn_stays_in_doubt_without_its_arguments():
    runs, wire = Runs(), pb.ToolCall(id="call_4_0", name="wire", arguments_json='{"text": "a"}')
    runs.take(pb.Event(seq=5, tool_started={"call": wire}))
    runs.take(pb.Event(seq=6, content_withdrawn={"seqs": [4]}))
    runs.close()
    assert doubt.reason(wire, runs.in_doubt) and fingerprint(wire) not in str(runs)


async def test_a_cancelled_background_subagent_leaves_its_running_call_in_doubt(
    tmp_path, config, ran
):
    wire, settings = Call("wire", {"text": MARK}), config()
    settings["agents"]["helper"]["background"] = True
    calls = [Call("helper", {"task": "Wire it."}), "Begun.", wire]

    def script(request):
        if "helper" not in request.tools:
            return wire
        return calls.pop(0) if calls else "Ok."

    async with running(tmp_path, script, **settings) as client:
        (pending,) = (await client.run("Go.")).session.background_calls
        await until(lambda: ran)
        await client.submit(command(cancel_call={"call_id": pending.id}))
        await client.until(lambda session: not session.child_session_ids)
        await check_reviewed(client, ran)


@pytest.mark.parametrize(
    ("step", "order"),
    [
        ({"participant": "helper", "task": "Wire it."}, "own, flow"),
        ({"participant": "helper", "task": "Wire it."}, "flow, own"),
        ({"participant": "helper", "task": "Wire it."}, "flow, flow"),
        ({"tool": "wire", "inputs": {"text": "input"}}, "own, flow"),
        ({"tool": "wire", "inputs": {"text": "input"}}, "flow, own"),
        ({"tool": "wire", "inputs": {"text": "input"}, "allow_failure": True}, "flow, flow"),
    ],
)
async def test_a_doubt_passes_between_a_turn_and_its_workflows(tmp_path, config, ran, step, order):
    wire, settings = Call("wire", {"text": MARK}), config(timeout=0.05)
    settings["agents"]["default"]["workflows"] = ["flow"]
    settings["workflows"] = {"flow": {"steps": {"only": step}}}
    calls = [wire if each == "own" else Call("flow", {"input": MARK}) for each in order.split(", ")]

    def script(request):
        if "flow" not in request.tools:
            return "Ok." if request.results else wire
        return calls.pop(0) if calls else "Ok."

    async with running(tmp_path, script, **settings) as client:
        await client.run("Go.")
        waits = (await client.until(lambda session: session.waits or len(ran) > 1)).waits
        words = "give its result" if "allow_failure" in step else "may already have taken effect"
        assert len(ran) == 1 and words in waits[0].reason


@pytest.mark.parametrize("how", ["cancel_call", "retry"])
async def test_a_call_waits_for_the_doubts_of_a_child_that_is_stopping(
    tmp_path, config, ran, monkeypatch, how
):
    deliver, reachable, parents = Host.deliver, asyncio.Event(), []

    async def slowly(host, request):
        parents.append(host.session(request.tenant, "s"))
        if request.order.cancel:
            await reachable.wait()
        return await deliver(host, request)

    monkeypatch.setattr(Host, "deliver", slowly)
    settings, steps = config(), {"only": {"tool": "wire", "inputs": {"text": "input"}}}
    settings["workflows"] = {"flow": {"steps": steps, "background": how == "cancel_call"}}
    settings["agents"]["default"]["workflows"] = ["flow"]
    begun = ["Begun."] if how == "cancel_call" else []
    replies = [Call("flow", {"input": MARK}), *begun, Call("wire", {"text": MARK})]

    def has_asked(events):
        return any(c.name == "wire" for e in events for c in e.assistant_message.tool_calls)

    async with running(tmp_path, replies, **settings) as client:
        await client.CreateSession(session_id="s")
        await client.submit(send("Go."))
        await until(lambda: ran)
        if how == "cancel_call":
            session = await client.until(lambda session: not session.active_turn)
            await client.submit(command(cancel_call={"call_id": session.background_calls[0].id}))
            await client.submit(send("Do it yourself."))
        else:
            await parents[0].ask(GiveUp())
            await client.submit(command(retry={}))
        await until(client.events, has_asked)
        reachable.set()
        waits = (await client.until(lambda session: session.waits or len(ran) > 1)).waits
        assert len(ran) == 1 and "may already have taken effect" in waits[0].reason
