"""What a reload does to work that it finds begun, and to work that it must leave alone."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server import Context, Server
from sojourn_server.engine.upkeep import Upkeep
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import why
from tests.harness import command, send, until
from tests.reload.support import said


@pytest.mark.parametrize("held", ["input_guard", "model", "tool_guard", "tool", "output_guard"])
async def test_a_turn_outlasts_its_agent_going_and_coming_back_at_any_step(start, held):
    reached, go_on, ran = asyncio.Event(), asyncio.Event(), []

    async def step(name):
        if name == held:
            reached.set()
            await go_on.wait()

    async def input_guard(text):
        await step("input_guard")

    async def tool_guard(name, arguments):
        await step("tool_guard")

    async def output_guard(text):
        await step("output_guard")

    async def pay() -> str:
        """Pays."""
        await step("tool")
        ran.append(1)
        return "Paid."

    gate = Gate()
    guards = {f"{g.__name__}s": [g] for g in (input_guard, tool_guard, output_guard)}
    config = {"agents": {"clerk": {"tools": ["pay"], **guards}}, "tools": {"pay": {"python": pay}}}
    site = await start([Reply(calls=[Call("pay", {})], hold=gate), "Done."], **config)
    if held != "model":
        gate.open()
    stream = await site.client.attach("s", agent={"name": "clerk"})
    await stream.submit(send("hi"))
    await (gate.reached if held == "model" else reached.wait())
    await site.reload()
    gate.open()
    go_on.set()
    await site.client.until(lambda session: session.status != pb.SESSION_STATUS_RUNNING)
    await site.reload(**config)
    assert (await stream.result()).text == "Done." and ran == [1]


@pytest.mark.parametrize(
    ("tokens", "reason"), [({"b": {}}, "TOKEN_REVOKED"), ({"a": {}, "b": {}}, "TOKEN_CHANGED")]
)
async def test_a_call_that_waits_for_its_turn_ends_with_its_token(start, tokens, reason):
    gate = Gate()
    before = {"a": {"scopes": ["chat", "review"]}, "b": {}}
    site = await start(lambda _: Reply("Hi.", hold=gate), tokens=before)
    lost = asyncio.create_task(why(site.bearing("a").run("hi", "s")))
    kept = asyncio.create_task(said(site.bearing("b")))
    await until(lambda: len(site.model.requests) == 2)
    await site.reload(tokens=tokens)
    gate.open()
    assert (await lost, await kept) == (reason, "Hi.")
    await site.bearing("b").until(lambda session: session.status == pb.SESSION_STATUS_FINISHED)


async def test_without_recover_a_reload_wakes_who_waits_for_it_and_no_cut_turn(start, monkeypatch):
    gate, passes, wake = Gate(), [], Upkeep._wake_needy

    async def counted(*given):
        await wake(*given)
        passes.append(1)

    config = {"recover": False, "hibernate_after": 0}
    site = await start(lambda r: Reply("Hi.", hold=gate), agents={"clerk": {}}, **config)
    for session_id, agent in (("cut", "default"), ("waiting", "clerk")):
        await site.client.CreateSession(session_id=session_id, agent={"name": agent})
        await site.client.submit(send("hi"), session_id)
    await until(lambda: len(site.model.requests) == 2)
    await site.server.stop()

    monkeypatch.setattr(Upkeep, "_wake_needy", counted)
    gate.open()
    async with Server(site.config(**config)) as site.server:
        client = site.bearing(None)
        await client.attach("waiting")
        await client.until(lambda session: session.waits, "waiting")
        before = (await client.session("cut")).last_seq
    async with Server(site.config(**config)) as site.server:
        client = site.bearing(None)
        await site.reload(agents={"clerk": {}}, **config)
        await client.until(lambda s: s.status == pb.SESSION_STATUS_FINISHED, "waiting")
        await until(lambda: passes)
        assert (await client.session("cut")).last_seq == before


async def test_a_shorter_hibernate_after_reaches_the_sessions_that_are_idle(start):
    site = await start(hibernate_after="1h")
    await said(site.client, session_id="s")
    await site.reload(hibernate_after=0)
    await site.client.until(lambda session: session.hibernated)


async def test_a_running_tool_can_ask_after_its_agent_has_gone(start):
    began, go_on = asyncio.Event(), asyncio.Event()

    async def pay(context: Context) -> str:
        """Pays."""
        began.set()
        await go_on.wait()
        return (await context.line.ask(pb.QuestionWait(text="How much?"))).answer

    tools = {"pay": {"python": pay}}
    site = await start(agents={"clerk": {"tools": ["pay", "ask_user"]}}, tools=tools)
    stream = await site.client.attach("s", agent={"name": "clerk"})
    await stream.submit(send("pay"))
    await began.wait()
    await site.reload()
    go_on.set()
    session = await site.client.until(lambda s: any(w.HasField("question") for w in s.waits))
    assert session.active_turn == 1


async def test_a_summary_is_kept_and_sealed_after_its_agent_has_gone(start):
    gate = Gate()
    site = await start(["Hi.", Reply("Notes.", hold=gate)], agents={"clerk": {}})
    await said(site.client, session_id="s", agent={"name": "clerk"})
    await site.client.submit(command(reset={"summarize": True}))
    await gate.reached
    await site.reload()
    gate.open()
    await site.client.until(lambda session: session.status != pb.SESSION_STATUS_RUNNING)
    assert (await site.client.events())[-1].context_reset.sealed


@pytest.mark.parametrize("api", ["anthropic", "openai-responses"])
async def test_a_live_session_s_messages_follow_its_provider_to_another_dialect(start, model, api):
    site = await start(tools={"now": {"python": now}}, agent={"tools": ["now"]})
    await site.client.CreateSession(session_id="s")
    await said(site.client, "now", "s")
    await site.reload(providers={"scripted": model.provider(api)})
    await said(site.client, "hi", "s")
    assert model.requests[-1].api == api and not model.faults


def now() -> str:
    """Tells the time."""
    return "Noon."
