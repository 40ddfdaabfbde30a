"""No tenant takes all of anything, and limits bind work whoever or whatever started it."""

import asyncio
import threading

import pytest

from sojourn import v1 as pb
from sojourn_server.access import quotas
from sojourn_server.engine.waker import Waker
from sojourn_server.shares import Slots
from sojourn_server.store import SessionRef
from sojourn_server.testing import Call, Gate, Reply
from tests.access import conftest
from tests.access.support import TWO_TENANTS, workflow
from tests.delegation.support import ask, everyone, play, together
from tests.harness import command, refusal, send, until
from tests.history.support import file_of, import_
from tests.workers.support import RawWorker, paying, with_workers

site = conftest.start
SELF = {"subagents": ["default"]}


async def begin(client, text, session_id="s"):
    await client.CreateSession(session_id=session_id)
    await client.submit(send(text), session_id)


async def result(client):
    return (await client.until(lambda s: s.last_result.status and not s.active_turn)).last_result


def fan_out(width):
    def script(request):
        if request.messages[-1].role == "tool":
            return Reply("Done.", usage=(100, 0))
        return Reply(calls=[ask(f"part {n}", "default") for n in range(width)], usage=(100, 0))

    return script


@pytest.mark.parametrize(("tokens", "share"), [(TWO_TENANTS, 4), ({"acme": {}}, 5)])
async def test_provider_slots_are_kept_only_for_other_tenants(site, monkeypatch, tokens, share):
    monkeypatch.setattr("sojourn_server.models.endpoint.Slots", lambda _: Slots(5))
    gate = Gate()
    up = await site(lambda r: Reply("Ok.", hold=gate if r.text == "slow" else None), tokens)
    for n in range(10):
        await begin(up["acme"], "slow", f"s{n}")
    await until(lambda: len(up.model.requests) == share)
    if "rival" in tokens:
        assert (await up["rival"].run("quick")).turn.result.text == "Ok."
    assert len(up.model.requests) == 5
    gate.open()
    await until(lambda: len(up.model.requests) == 9 + len(tokens))


async def test_tenants_take_turns_in_a_line():
    slots, served = Slots(1), []

    async def use(tenant):
        await slots.acquire(tenant, holder := object())
        served.append(tenant)
        await asyncio.sleep(0)
        slots.leave(tenant, holder)

    await asyncio.gather(*map(use, "aaaaabb"))
    assert "".join(served) == "aababaa" and slots.free == 1


async def test_a_backlog_is_woken_a_tenant_at_a_time():
    refs, woken = [SessionRef(key, tenant, "s") for key, tenant in enumerate("aaaabb")], []

    async def visit(ref):
        woken.append(ref.tenant)

    await Waker(None, 1).each(refs, visit)
    assert "".join(woken) == "ababaa"


async def test_one_tenants_hangs_leave_the_tool_to_others(site, monkeypatch, caplog):
    monkeypatch.setattr("sojourn_server.tools.threads.MAX_THREADS", 20)
    release = threading.Event()

    def pay(amount: int) -> str:
        return "Paid." if not amount or release.wait() else ""

    tools = {"pay": {"python": pay, "timeout": 1}}
    up = await site(paying, TWO_TENANTS, tools=tools, agents={"default": {"tools": ["pay"]}})
    try:
        await up["acme"].run(" ".join(map(str, range(1, 31))))
        assert (await up["rival"].run("0")).turn.result.text == "Paid."
    finally:
        release.set()
    assert "pay: 16 calls hang" in caplog.text and "'acme' wait for a thread" in caplog.text


async def test_a_workers_slots_are_shared(site):
    tokens = TWO_TENANTS | {"hand": {"scopes": ["work"]}}
    up = await site(paying, tokens, **with_workers(tokens=["hand"]))
    worker = await RawWorker.connect(up["hand"], slots=5)
    await begin(up["acme"], "1 2 3 4 5 6 7 8")
    calls = [await worker.next("call") for _ in range(4)]
    await begin(up["rival"], "99")
    theirs = await worker.next("call")
    assert theirs.context.tenant == "rival"
    await worker.answer(theirs)
    assert (await result(up["rival"])).text == "Paid."
    await worker.answer(calls[0])
    await worker.next("call")
    worker.die()


async def test_a_turn_waits_for_tokens_and_then_goes_on(site):
    script = [Reply(calls=[Call("missing")], usage=(200, 0)), Reply("Done.", usage=(1, 0))]
    up = await site(script, tenant_defaults={"tokens_per_period": 100, "token_period": 1})
    await begin(client := up.bearing(None), "hi")
    assert (await result(client)).text == "Done."
    waits = [e.wait_started.wait for e in await client.events() if e.HasField("wait_started")]
    assert {wait.outage.failure.reason for wait in waits} == {"TOKEN_QUOTA"}


async def test_a_loop_without_tokens_waits_without_limit(site):
    limits = {"tokens_per_period": 100}
    up = await site(lambda _: Reply("Ok.", usage=(500, 0)), tenant_defaults=limits)
    await (client := up.bearing(None)).CreateSession(session_id="s")
    spec = {"input": {"text": "Go"}, "every": {"seconds": 1}, "limits": {"max_iterations": 9}}
    await client.submit(command(start_loop={"spec": spec}))
    (wait,) = (await client.until(lambda session: session.waits)).waits
    assert wait.outage.failure.reason == "TOKEN_QUOTA" and not wait.outage.HasField("give_up_time")
    assert len(up.model.requests) == 1


async def test_a_tree_works_through_one_place(site):
    up = await site(
        fan_out(3),
        agents={"default": SELF | {"max_depth": 2}},
        tenant_defaults={"max_running_turns": 1},
    )
    await begin(client := up.bearing(None), "top")
    assert (await result(client)).text == "Done." and len(await everyone(client)) == 13


async def test_a_child_with_no_place_is_parked_and_says_why(site, monkeypatch):
    monkeypatch.setattr(quotas, "LONGEST_HOLD", 0.01)
    held = Reply("Ok.", hold=(gate := Gate()))
    up = await site(
        play(top=together(ask("a", "default"), ask("b", "default")), a=held, b=held),
        agents={"default": SELF},
        tenant_defaults={"max_running_turns": 1},
    )
    await begin(client := up.bearing(None), "top")
    await gate.reached
    (wait,) = (await client.until(lambda session: session.waits)).waits
    assert wait.outage.failure.reason == "TURN_LIMIT" and len(up.model.requests) == 2
    gate.open()
    assert (await result(client)).text == "Ok. + Ok."


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("limit", ["max_tokens", "max_session_tokens"])
async def test_a_tree_has_one_budget(site, limit, background):
    agent = SELF | {limit: 5000, "background": background, "max_background_calls": 20}
    up = await site(fan_out(20), agents={"default": agent})
    await begin(client := up.bearing(None), "top")
    top = await client.until(
        lambda s: s.last_result.status and s.status != pb.SESSION_STATUS_RUNNING
    )
    assert top.usage.input_tokens + top.usage.output_tokens >= 5000
    # Each turn that brings an outcome has a `max_tokens` of its own, and makes one call.
    outcomes = 20 if limit == "max_tokens" else 0
    # The budget pays for 50 calls, and each session can pass it by one.
    assert len(up.model.requests) <= 50 + len(await everyone(client)) + outcomes


async def test_a_tree_has_a_bounded_size(site):
    up = await site(fan_out(5), agents={"default": SELF | {"max_subagents": 30}})
    await begin(client := up.bearing(None), "top")
    assert (await result(client)).text == "Done." and 5 < len(await everyone(client)) - 1 <= 30


async def test_a_workflow_has_one_budget(site):
    flow = workflow("default") | {"max_tokens": 250}
    up = await site(
        lambda _: Reply(calls=[Call("missing")], usage=(100, 0)), workflows={"flow": flow}
    )
    await (client := up.bearing(None)).StartWorkflow(name="flow", session_id="s")
    assert (await result(client)).failure.reason == "MAX_TOKENS" and len(up.model.requests) == 3


def queued(count, **fields):
    return [
        pb.Event(turn=n + 1, turn_queued={"input": {"text": "x"}, **fields}) for n in range(count)
    ]


STARTED = [*queued(1), pb.Event(turn=1, turn_started={})]
WAITS = [{"id": f"wait_{n}", "turn": 1, "provider": {"name": "p"}} for n in range(50)]
FORGED = {
    "queued turns": queued(101),
    "steers": [*STARTED, *[pb.Event(turn=1, turn_steered={"input": {"text": "x"}})] * 101],
    "waits": [*STARTED, *(pb.Event(turn=1, wait_started={"wait": wait}) for wait in WAITS)],
    "effects": [*STARTED, *[pb.Event(turn=1, reply_started={})] * 50],
}


@pytest.mark.parametrize("what", FORGED)
async def test_an_import_meets_the_limits_of_commands(serve, what):
    client, _ = await serve()
    await client.CreateSession(session_id="s")
    await client.submit(command(pause={}))
    await import_(client, file_of([*(events := await client.events()), *queued(100)]), "full")
    said = (await refusal(import_(client, file_of([*events, *FORGED[what]]), "over"))).details()
    assert what in said and "the limit is" in said
