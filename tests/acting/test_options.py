"""A turn's options and limits, pauses and checkpoints."""

import asyncio
import itertools

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.acting.support import approve, ended, outcomes, refunds, with_agent, with_tools
from tests.harness import command, kinds, reason, refusal, send
from tests.loops.support import Clock


async def a() -> None: ...


async def b() -> None: ...


async def c() -> None: ...


async def d() -> None: ...


async def test_allow_lists_intersect_and_deny_wins(serve):
    script = [Reply(calls=[Call(name) for name in "abcd"]), "Done.", "Next."]
    client, model = await serve(script, **with_tools(a, b, c, d))
    options = {"allow_tools": {"names": ["a", "b", "d"]}, "deny_tools": ["b"]}
    await client.run("Go.", agent={"tools": {"names": ["a", "b", "c"]}}, options=options)
    assert list(model.requests[0].tools) == ["a", "read_result"]
    started = [event.tool_started.call.name for event in await client.events()]
    assert list(filter(None, started)) == ["a"]
    await client.run("Go.")
    assert list(model.requests[-1].tools) == ["a", "b", "c", "read_result"]


async def test_options_hold_for_one_turn_and_a_forced_tool_for_one_model_call(serve):
    config = with_tools(a, agent={"temperature": 1, "instructions": "Be brief."})
    client, model = await serve([Call("a"), "Done.", "Next."], **config)
    profile = {"model": "scripted:other", "temperature": 0, "tool_choice": "a"}
    await client.run("Go.", options={"profile": profile, "extra_instructions": "Rhyme."})
    await client.run("Go.")
    assert [
        (r.model, r.body["temperature"], r.tool_choice, r.instructions) for r in model.requests
    ] == [
        ("other", 0, "a", "Be brief.\n\nRhyme."),
        ("other", 0, "", "Be brief.\n\nRhyme."),
        ("model", 1, "", "Be brief."),
    ]


async def test_a_client_can_narrow_an_agent_but_not_widen_it(serve):
    config = with_tools(a, b, agent={"tools": ["a"], "max_steps": 5, "max_session_tokens": 900})
    client, _ = await serve(**config)
    for agent in (
        {"tools": {"names": ["b"]}},
        {"limits": {"max_steps": 6}},
        {"max_session_tokens": 901},
        {"profile": {"model": "demo:echo"}},
    ):
        assert reason(await refusal(client.CreateSession(agent=agent))) == "NOT_ALLOWED"
    created = await client.CreateSession(agent={"limits": {"max_steps": 4}})
    assert created.session.agent.limits == pb.TurnLimits(
        max_steps=4, max_tool_calls=1000, max_tokens=20_000_000, max_active_time={"seconds": 7200}
    )


@pytest.mark.parametrize(
    ("settings", "amounts", "failure", "runs"),
    [
        ({"max_steps": 3}, range(99), "MAX_STEPS", 2),
        ({"max_tool_calls": 3}, range(99), "MAX_TOOL_CALLS", 3),
        ({"max_tokens": 300}, range(99), "MAX_TOKENS", 2),
        ({}, [1] * 99, "REPEATED_CALL", 10),
        ({}, "abcdefghijk", "REPEATED_FAILURE", 0),
    ],
)
async def test_a_runaway_turn_is_stopped_with_a_reason(serve, settings, amounts, failure, runs):
    (refund, paid), amounts = refunds(), iter(amounts)

    def script(request):
        if request.text == "Stop.":
            return "Fine."
        return Reply(calls=[Call("refund", {"amount": next(amounts)})], usage=(90, 10))

    client, _ = await serve(script, **with_tools(refund, agent=settings))
    assert (await client.run("Go.")).turn.result.failure.reason == failure
    assert len(paid) == runs
    assert (await client.run("Stop.")).turn.result.text == "Fine."


async def test_a_session_stops_at_its_token_budget_until_that_is_raised(serve):
    client, model = await serve(lambda _: Reply("Hello.", usage=(50, 10)))
    await client.CreateSession(session_id="s", agent={"max_session_tokens": 100})
    failures = [(await client.run("Go.")).turn.result.failure.reason for _ in range(3)]
    assert failures == ["", "", "SESSION_BUDGET"] and len(model.requests) == 2
    await client.submit(command(update_agent={"agent": {"max_session_tokens": 200}}))
    assert (await client.run("Go.")).turn.result.text == "Hello."


async def test_active_time_cuts_work_short(serve):
    gate = Gate()
    client, _ = await serve([Reply(["So ", gate])], **with_agent(max_active_time=0.3))
    assert (await client.run("Go.")).turn.result.failure.reason == "MAX_ACTIVE_TIME"


async def test_waiting_for_a_person_is_not_active_time(serve, monkeypatch):
    client, _ = await serve([Call("a"), "Done."], **with_tools(a, review="always"))
    (wait,) = (await client.run("Go.")).session.waits
    Clock(monkeypatch).advance(86_400)
    await client.submit(approve(wait))
    assert (await ended(client)).text == "Done."


async def paused(client):
    return await client.until(lambda s: s.status == pb.SESSION_STATUS_PAUSED and s.hibernated)


async def test_a_pause_lets_the_running_call_finish_and_the_session_hibernate(serve):
    began, release = asyncio.Event(), asyncio.Event()

    async def work() -> None:
        began.set()
        await release.wait()

    script = [Call("work"), "Done.", "Next."]
    client, model = await serve(script, hibernate_after=0, **with_tools(work))
    await client.CreateSession(session_id="s")
    await client.submit(send("Go."))
    await began.wait()
    await client.submit(command(pause={}))
    await client.submit(send("Then this."))
    release.set()
    assert (await paused(client)).queued_turns == [2]
    assert await outcomes(client) == ["SUCCEEDED"] and len(model.requests) == 1
    await client.submit(command(resume={}))
    assert (await ended(client)).text == "Next."


async def test_each_resume_takes_a_turn_past_one_checkpoint(serve):
    script = [Reply(calls=[Call("a"), Call("b")]), "Done.", "Next."]
    client, _ = await serve(script, hibernate_after=0, **with_tools(a, b))
    await client.run("Go.", options={"checkpoints": {"before_model": True, "before_tool": True}})
    for _ in range(4):
        await paused(client)
        await client.submit(command(resume={}))
    assert (await ended(client)).text == "Done."
    steps = ["reply_started", "tool_started", "tool_started", "reply_started"]
    seen = [kind for kind in kinds(await client.events()) if kind in (*steps, "session_paused")]
    assert seen == [*itertools.chain(*(("session_paused", step) for step in steps))]
    assert (await client.run("Go.")).turn.result.text == "Next."


async def test_cancelling_at_a_checkpoint_leaves_the_session_ready(serve):
    client, _ = await serve([Call("a"), "Next."], **with_tools(a))
    await client.run("Go.", options={"checkpoints": {"before_tool": True}})
    await client.submit(command(cancel={}))
    assert await outcomes(client) == ["SKIPPED"]
    assert (await client.run("Go.")).turn.result.text == "Next."
