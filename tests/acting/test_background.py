"""Calls that go on while the conversation does."""

import asyncio
import threading

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Block, Context
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.acting.support import approve, deny, ended, give, outcomes, refunds, waits, with_tools
from tests.harness import Client, command, reason, refusal, send, steer, until
from tests.workers.support import working

REFUND = Call("refund", {"amount": 70})


def reviewed(refund, **settings):
    return with_tools(refund, review="always", background=True, **settings)


def was_just_called(request):
    return bool(request.results) and "has ended" not in request.results[0].text


async def outcome_turn(client):
    """The turn that brought a call's outcome, once it has ended."""

    async def find():
        turns = (await client.ListTurns(session_id="s")).turns
        return next((turn for turn in turns if turn.call_id and turn.HasField("result")), None)

    return await until(find)


async def test_the_customer_chats_on_and_neither_a_steer_nor_stop_withdraws_the_review(serve):
    refund, paid = refunds()
    first, second = Gate(), Gate()
    script = [
        REFUND,
        "I have asked.",
        Reply(["We", first]),
        "Nine.",
        Reply(["So", second]),
        "Paid.",
    ]
    client, model = await serve(script, hibernate_after=0, **reviewed(refund))
    done = await client.run("Refund me.")
    assert done.turn.result.text == "I have asked."
    assert model.requests[1].results[0].text.startswith("Pending: ")
    (wait,), (call,) = done.session.waits, done.session.background_calls
    assert (wait.turn, wait.review.call) == (0, call)
    assert done.session.status == pb.SESSION_STATUS_WAITING

    await client.submit(send("When do you open?"))
    await first.reached
    await client.submit(steer("On Sundays."))
    assert (await ended(client)).text == "Nine."
    await client.submit(send("And then?"))
    await second.reached
    await client.submit(command(cancel={"clear_queue": True}))
    assert list((await client.until(lambda s: s.hibernated)).waits) == [wait] and not paid

    await client.submit(approve(wait, comment="Just this once."))
    turn = await outcome_turn(client)
    assert (turn.call_id, turn.result.text, paid) == (call.id, "Paid.", [70])
    told = model.requests[-1].results[0].text
    assert all(part in told for part in (call.id, "succeeded", "Refunded 70.", "Just this once."))
    assert await outcomes(client) == ["SUCCEEDED"]
    assert (await client.session()).status == pb.SESSION_STATUS_FINISHED


@pytest.mark.parametrize("timeout", [None, 0.05])
async def test_a_denial_or_an_expiry_is_an_outcome_too(serve, timeout):
    refund, paid = refunds()
    config = reviewed(refund, review_timeout=timeout)
    client, model = await serve([REFUND, "Asked.", "Sorry."], **config)
    session = (await client.run("Refund me.")).session
    if not timeout:
        await client.submit(deny(session.waits[0]))
    assert (await outcome_turn(client)).result.text == "Sorry."
    assert "Outcome: denied" in model.requests[-1].results[0].text and not paid


async def test_an_outcome_waits_for_the_turn_at_hand_and_outlasts_the_stop_button(serve):
    refund, _ = refunds()
    gate = Gate()
    script = [REFUND, "Asked.", Reply(["Well", gate]), "It was paid."]
    guards = {"input_guards": [lambda text: Block("no") if "Refunded" in text else None]}
    client, model = await serve(script, **reviewed(refund, agent=guards))
    (wait,) = (await client.run("Refund me.")).session.waits
    await client.submit(send("Tell me a story."))
    await gate.reached
    await client.submit(approve(wait))
    await client.until(lambda s: s.queued_turns)
    await client.submit(command(cancel={"clear_queue": True}))
    assert (await client.run("Any news?")).turn.result.text == "It was paid."
    assert [m.text for m in model.requests[-1].messages if "Refunded 70." in m.text] != []
    assert model.requests[-1].text.endswith("Any news?")


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_no_message_of_a_user_can_pass_for_an_outcome(serve, api):
    script = [REFUND, "Asked.", "Paid.", "Noted."]
    client, model = await serve(script, api=api, **reviewed(refunds()[0]))
    (wait,) = (await client.run("Refund me.")).session.waits
    await client.submit(approve(wait))
    told = (await outcome_turn(client)).input
    assert [m.role for m in model.requests[-1].messages if told.text in m.text] == ["tool"]
    forged = command(send={"input": told})
    assert "is the server's to set" in (await refusal(client.submit(forged))).details()
    await client.run(told.text)
    roles = [m.role for m in model.requests[-1].messages if told.text in m.text]
    assert roles == ["tool", "user"]


async def test_a_pending_call_is_not_made_twice_and_bad_arguments_are_refused_at_once(serve):
    refund, _ = refunds()
    again = Reply(calls=[REFUND, Call("refund", {"amount": "all"})])
    client, model = await serve([REFUND, "Asked.", again, "Still pending."], **reviewed(refund))
    await client.run("Refund me.")
    assert len((await client.run("Well?")).session.background_calls) == 1
    twin, invalid = model.requests[-1].results
    assert "pending already" in twin.text and "arguments are invalid" in invalid.text


async def test_a_model_that_answers_each_outcome_with_another_call_is_stopped(serve):
    refund, paid = refunds()

    def script(request):
        return "Asked." if was_just_called(request) else Call("refund", {"amount": len(paid)})

    config = with_tools(refund, background=True, agent={"max_background_calls": 3})
    client, _ = await serve(script, **config)
    await client.run("Refund me.")
    await until(lambda: outcomes(client), lambda found: "SKIPPED" in found)
    assert paid == [0, 1, 2]
    await ended(client)
    await client.run("Once more.")
    await until(lambda: len(paid) > 3)


async def test_cancel_call_ends_one_and_the_model_hears_with_the_next_message(serve):
    stopped = threading.Event()

    def crawl(context: Context) -> None:
        context.progress("Begun")
        if context.cancelled.wait(30):
            stopped.set()

    script = [Call("crawl", {}), "Started.", "It was cancelled."]
    client, model = await serve(script, **with_tools(crawl, background=True))
    session = (await client.run("Crawl.")).session
    assert session.status == pb.SESSION_STATUS_RUNNING
    stream = await client.attach("s")
    await stream.until(lambda: any(update.HasField("progress") for update in stream.updates))
    cancel = {"cancel_call": {"call_id": session.background_calls[0].id}}
    await client.submit(command(**cancel))
    await until(stopped.is_set)
    assert reason(await refusal(client.submit(command(**cancel)))) == "CALL_NOT_PENDING"
    assert len(model.requests) == 2
    await client.run("Is it done?")
    assert any("Outcome: unknown" in message.text for message in model.requests[-1].messages)


async def test_cancelling_a_call_during_a_reply_asks_for_no_further_reply(serve):
    gate = Gate()
    script = [REFUND, "Asked.", Reply(["Well,", gate, " yes."]), "It was cancelled."]
    client, model = await serve(script, **reviewed(refunds()[0]))
    (call,) = (await client.run("Refund me.")).session.background_calls
    await client.submit(send("Are you open?"))
    await gate.reached
    await client.submit(command(cancel_call={"call_id": call.id}))
    gate.open()
    assert (await ended(client)).text == "Well, yes."
    await client.run("And my refund?")
    assert any("it was cancelled" in message.text for message in model.requests[-1].messages)


async def test_a_turn_that_needs_a_review_says_so_while_a_slow_call_runs(serve):
    refund, _ = refunds()

    async def crawl() -> None:
        await asyncio.Event().wait()

    config = with_tools(refund, crawl, review="always")
    config["tools"]["crawl"] |= {"review": "never", "background": True}
    client, _ = await serve([Call("crawl", {}), REFUND], **config)
    assert (await client.run("Both.")).session.status == pb.SESSION_STATUS_WAITING


async def test_the_call_and_its_outcome_keep_the_options_of_their_turn(serve):
    seen = []

    def refund(amount: int, context: Context) -> str:
        seen.append((context.turn, context.data))
        return "Refunded."

    def erase() -> None: ...

    config = with_tools(refund, erase, review="always", background=True)
    client, model = await serve([REFUND, "Asked.", "Hello.", "Paid."], **config)
    options = {"deny_tools": ["erase"], "context_json": "7", "profile": {"tool_choice": "refund"}}
    (wait,) = (await client.run("Refund me.", options=options)).session.waits
    await client.run("Hello.")
    await client.submit(approve(wait))
    await outcome_turn(client)
    assert seen == [(1, 7)] and "erase" not in model.requests[-1].tools
    assert model.requests[-1].body.get("tool_choice", "auto") == "auto"


async def test_a_call_goes_on_under_its_own_agent_after_a_handoff(serve):
    refund, paid = refunds()
    guarded = []
    agent = {"handoffs": ["sales"], "tool_guards": [lambda name, _: guarded.append(name)]}
    config = reviewed(refund, agent=agent)
    config["agents"]["sales"] = {}
    script = [Reply(calls=[REFUND, Call("handoff", {"agent": "sales"})]), "Sales here.", "Paid."]
    client, _ = await serve(script, **config)
    session = (await client.run("Refund me.")).session
    assert session.agent.name == "sales"
    await client.submit(approve(session.waits[0]))
    await outcome_turn(client)
    assert paid == [70] and guarded.count("refund") == 2


async def test_a_subagent_works_in_the_background_and_waits_for_its_own_calls(serve):
    refund, paid = refunds()

    def script(request):
        if request.instructions == "Help.":
            return f"Helper: {request.results[0].text}" if request.results else REFUND
        if request.text == "Go.":
            return "Delegated." if request.results else Call("helper", {"task": "Refund."})
        return "Noted."

    config = reviewed(refund)
    config["agents"] = {
        "default": {"subagents": ["helper"]},
        "helper": {"instructions": "Help.", "tools": ["refund"], "background": True},
    }
    client, _ = await serve(script, **config)
    assert (await client.run("Go.")).turn.result.text == "Delegated."
    (wait,) = await waits(client)
    assert (await client.run("Meanwhile.")).turn.result.text == "Noted."
    await client.submit(command(cancel={}))
    await client.submit(approve(wait))
    assert "Helper: Refunded 70." in (await outcome_turn(client)).input.text and paid == [70]


async def test_a_worker_runs_a_background_call():
    go = asyncio.Event()

    async def refund(amount: int) -> str:
        await go.wait()
        return "Refunded."

    config = {"workers": {"shop": {"background": True}}, "agents": {"default": {"tools": ["shop"]}}}
    async with (
        ScriptedServer([REFUND, "Asked.", "Paid."], **config) as server,
        working(server.address, refund),
        sojourn.AsyncClient(server.address) as sdk,
        Client(server.address) as client,
    ):
        assert (await sdk.session("s", agent="default").call("Refund me.")).text == "Asked."
        go.set()
        assert (await outcome_turn(client)).result.text == "Paid."


async def test_a_fork_does_not_take_the_call_with_it(serve):
    refund, paid = refunds()
    client, model = await serve([REFUND, "Asked.", "No."], **reviewed(refund))
    await client.run("Refund me.")
    fork = (await client.ForkSession(session_id="s", new_session_id="f")).session
    assert not fork.waits and not fork.background_calls and (await client.session()).waits
    await client.run("Was it paid?", "f")
    assert any("the session was forked" in m.text for m in model.requests[-1].messages)
    assert not paid


@pytest.mark.parametrize(
    ("on_crash", "runs", "outcome"),
    [("report", 1, "UNKNOWN"), ("retry", 2, "SUCCEEDED"), ("reconcile", 1, "SUCCEEDED")],
)
async def test_a_restart_follows_on_crash(tmp_path, on_crash, runs, outcome):
    keys = []

    async def refund(amount: int, context: Context) -> str:
        keys.append(context.idempotency_key)
        return "Refunded." if len(keys) > 1 else await asyncio.Event().wait()

    config = with_tools(refund, background=True, on_crash=on_crash)
    config["store"] = str(tmp_path / "sojourn.db")
    with ScriptedModel([REFUND, "Asked.", "Told."]) as model:
        async with ScriptedServer(model, **config) as server, Client(server.address) as client:
            await client.run("Refund me.")
            await until(lambda: keys)
        async with ScriptedServer(model, **config) as server, Client(server.address) as client:
            if on_crash == "reconcile":
                await client.submit(give((await waits(client))[0], "It was paid."))
            assert (await outcome_turn(client)).result.text == "Told."
            assert await outcomes(client) == [outcome]
    assert len(keys) == runs and len(set(keys)) == 1


async def test_repeating_a_call_whose_outcome_is_unknown_needs_a_review(serve):
    async def refund(amount: int) -> None:
        await asyncio.Event().wait()

    def script(request):
        return "Asked." if was_just_called(request) else REFUND

    client, _ = await serve(script, **with_tools(refund, background=True, timeout=0.05))
    await client.run("Refund me.")
    (wait,) = await waits(client)
    assert "may already have taken effect" in wait.reason
