"""Tools that the server runs, from the model's call to its next request."""

import asyncio
import json
import re
import sys
import threading
from pathlib import Path

import pytest

from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.testing import Call, Reply
from tests.acting.support import (
    approve,
    ended,
    outcomes,
    refunds,
    results,
    shown,
    with_tools,
)
from tests.harness import command, send, steer


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_typed_function_is_offered_called_and_keeps_large_integers(serve, api):
    refund, paid = refunds()
    amounts = [2**53 + 1, 10**30]
    calls = [Call("refund", {"amount": amount}) for amount in amounts]
    client, model = await serve([Reply(calls=calls), "Done."], api=api, **with_tools(refund))
    assert (await client.run("Go.")).turn.result.text == "Done."
    assert model.requests[0].tools["refund"]["properties"] == {"amount": {"type": "integer"}}
    assert sorted(paid) == amounts
    assert shown(model) == [f"Refunded {amount}." for amount in amounts]
    assert [c.arguments for c in model.requests[1].messages[1].calls] == [
        c.arguments for c in calls
    ]


async def test_a_tool_gets_a_context_that_the_model_neither_sees_nor_sets(serve):
    seen = []

    async def whoami(context: Context) -> str:
        seen.append(context)
        return "ok"

    forged = Call("whoami", {"context": {"tenant": "other"}})
    script = [Reply(calls=[Call("whoami"), Call("whoami"), forged]), "Done."]
    client, model = await serve(script, **with_tools(whoami))
    await client.run("Go.", metadata={"user": "u-17"}, options={"context_json": '{"cart": "c-9"}'})
    first, second = seen
    assert (first.session_id, first.tenant, first.agent, first.turn) == ("s", *["default"] * 2, 1)
    assert (dict(first.metadata), first.data) == ({"user": "u-17"}, {"cart": "c-9"})
    assert "" != first.idempotency_key != second.idempotency_key
    assert not any(word in r.raw for r in model.requests for word in (b"u-17", b"c-9"))


async def test_fifty_blocking_calls_run_at_once_and_are_answered_in_order(serve):
    everyone = threading.Barrier(50, timeout=20)

    def meet(n: int) -> int:
        everyone.wait()
        return n

    calls = [Call("meet", {"n": n}) for n in range(50)]
    client, model = await serve([Reply(calls=calls), "Done."], **with_tools(meet))
    await client.run("Go.")
    assert shown(model) == [str(n) for n in range(50)]


def concurrency(events):
    """For each call as it starts, the names of those running, itself included."""
    running, seen = {}, []
    for event in events:
        running.pop(event.tool_finished.result.call_id, None)
        if event.HasField("tool_started"):
            running[event.tool_started.call.id] = event.tool_started.call.name
            seen.append(list(running.values()))
    return seen


async def test_parallel_calls_are_bounded_and_a_tool_can_run_alone(serve):
    async def read() -> None: ...

    async def write() -> None: ...

    config = with_tools(read, write, agent={"max_parallel_calls": 2})
    config["tools"]["write"]["alone"] = True
    calls = [Call(name) for name in ["read"] * 5 + ["write", "write", "read"]]
    client, _ = await serve([Reply(calls=calls), "Done."], **config)
    await client.run("Go.")
    seen = concurrency(await client.events())
    assert len(seen) == 8 and max(map(len, seen)) == 2
    assert [names for names in seen if "write" in names] == [["write"], ["write"]]


async def test_calls_that_run_alone_keep_their_order_behind_a_slow_guard(serve):
    refund, paid = refunds()
    release = asyncio.Event()

    async def slow_at_first(name, arguments):
        if arguments["amount"] == 1:
            await release.wait()

    calls = [Call("refund", {"amount": amount}) for amount in (1, 2)]
    config = with_tools(refund, alone=True, agent={"tool_guards": [slow_at_first]})
    client, _ = await serve([Reply(calls=calls), "Done."], **config)
    stream = await client.attach("s", agent={})
    await stream.submit(send("Go."))
    await stream.next("guard_decided")
    release.set()
    await stream.result()
    assert paid == [1, 2]


async def test_a_call_that_hangs_or_blocks_times_out_with_its_outcome_unknown(serve):
    release = threading.Event()

    async def hang() -> None:
        await asyncio.Event().wait()

    def block() -> None:
        release.wait()

    script = [Reply(calls=[Call("hang"), Call("block")]), "Done."]
    client, model = await serve(script, **with_tools(hang, block, timeout=0.1))
    assert (await client.run("Go.")).turn.result.text == "Done."
    release.set()
    assert await outcomes(client) == ["UNKNOWN"] * 2
    assert all("timed out after 0.1 s" in text for text in shown(model))


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_each_bad_call_gets_one_result_that_names_the_cause(serve, api):
    refund, paid = refunds()
    causes = [
        (Call("invented"), "There is no tool 'invented'. The tools are: refund, read_result."),
        (Call("refund", '{"amount": '), "not JSON"),
        (Call("refund", "[5]"), "must be a JSON object"),
        (Call("refund", {"amount": "five"}), "/amount"),
        (Call("refund", ""), "amount"),
        (Call("refund", {"amount": 1, "to": "me"}), "'to'"),
        (Call("refund", {"amount": 2}, id=""), "Refunded 2."),
        (Call("refund", {"amount": 3}, id="same"), "Refunded 3."),
        (Call("refund", {"amount": 4}, id="same"), "Refunded 4."),
    ]
    script = [Reply(calls=[call for call, _ in causes]), "Done.", "Still here."]
    client, model = await serve(script, api=api, **with_tools(refund))
    await client.run("Go.")
    for text, (_, cause) in zip(shown(model), causes, strict=True):
        assert cause in text
    assert sorted(paid) == [2, 3, 4]
    assert len({result.call_id for result in await results(client)}) == len(causes)
    assert (await client.run("And?")).turn.result.text == "Still here."


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_call_cut_off_by_the_output_limit_never_runs(serve, api):
    refund, paid = refunds()
    cut = Reply(calls=[Call("refund", '{"amount": 1')], finish="length")
    client, model = await serve([cut, "Done."], api=api, **with_tools(refund))
    await client.run("Go.")
    assert not paid and "output limit" in shown(model)[0]


async def test_whatever_a_tool_raises_or_returns_the_turn_goes_on(serve):
    def odd(case: int):
        return [lambda: 1 / 0, sys.exit, lambda: b"\xff\0", object, lambda: "\ud800\0"][case]()

    calls = [Call("odd", {"case": case}) for case in range(5)]
    client, model = await serve([Reply(calls=calls), "Done."], **with_tools(odd, alone=True))
    assert (await client.run("Go.")).turn.result.text == "Done."
    assert await outcomes(client) == ["FAILED"] * 2 + ["SUCCEEDED"] * 3
    causes = ["ZeroDivisionError", "SystemExit", "2 bytes", "object", "\ufffd"]
    assert all(cause in text for cause, text in zip(causes, shown(model), strict=True))


def reading_on(request):
    if not request.results:
        return Call("dump")
    more = re.search(r'read_result\("(\w+)", (\d+)\)\]$', request.results[0].text)
    return Call("read_result", {"id": more[1], "offset": int(more[2])}) if more else "Read."


@pytest.mark.parametrize(
    "options", [{}, {"allow_tools": {"names": ["dump"]}}], ids=["plain", "narrowed"]
)
async def test_a_large_result_is_stored_whole_and_the_model_reads_on(serve, options):
    whole = "".join(f"{n} é漢🙂 " for n in range(6000))

    def dump() -> str:
        return whole

    client, model = await serve(reading_on, **with_tools(dump))
    await client.run("Go.", options=options)
    pieces = [request.results[0].text.split("\n[Shown")[0] for request in model.requests[1:]]
    assert len(pieces) == 3 and "".join(pieces) == whole


async def test_a_result_of_megabytes_reaches_clients_as_a_blob(serve):
    def dump() -> str:
        return "x" * 6_000_000

    client, model = await serve([Call("dump"), "Done."], **with_tools(dump))
    await client.run("Go.")
    (result,) = await results(client)
    blob = client.ReadBlob(session_id="s", blob_id=result.attachments[0].blob_id)
    assert b"".join([piece.data async for piece in blob]) == b"x" * 6_000_000
    assert len(shown(model)[0]) <= 32 * 1024


async def test_a_steer_lets_a_running_call_finish_and_a_cancel_stops_it(serve):
    began, release, cancelled = asyncio.Queue(), asyncio.Queue(), asyncio.Event()

    async def work() -> str:
        began.put_nowait(None)
        try:
            return await release.get()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    two = Reply(calls=[Call("work"), Call("work")])
    client, _ = await serve([two, two, "Still here."], **with_tools(work, alone=True))
    await client.CreateSession(session_id="s")
    await client.submit(send("Go."))
    await began.get()
    await client.submit(steer("Change of plan."))
    release.put_nowait("ok")
    await began.get()
    await client.submit(command(cancel={}))
    await cancelled.wait()
    assert await outcomes(client) == ["SKIPPED", "SUCCEEDED", "UNKNOWN", "SKIPPED"]
    assert (await client.run("And?")).turn.result.text == "Still here."


async def test_an_mcp_tool_runs_at_once_if_read_only_and_otherwise_after_a_review(serve):
    program = Path(__file__).parents[1] / "tools" / "sdk_server.py"
    calls = [Call("shop_echo", {"id": 2**53 + 1}), Call("shop_big", {"size": 3})]
    client, model = await serve(
        [Reply(calls=calls), "Done."],
        mcp={"shop": {"command": [sys.executable, str(program)]}},
        agents={"default": {"tools": ["shop"]}},
    )
    (wait,) = (await client.run("Go.")).session.waits
    assert wait.review.call.name == "shop_big" and await outcomes(client) == ["SUCCEEDED"]
    await client.submit(approve(wait))
    assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
    assert shown(model) == [json.dumps({"id": 2**53 + 1}), "xxx"]
    model.add("None.")
    await client.run("Again.", options={"deny_tools": ["shop"]})
    assert "shop_echo" not in model.requests[-1].tools
