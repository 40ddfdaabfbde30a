"""A tree's work is refused only when its one budget is spent."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.acting.support import approve, ended
from tests.delegation.support import ask, children, everyone, released, start, team
from tests.delegation.test_restarts import running
from tests.harness import PATIENCE, Client, ServerProcess, command, model_config


def playing(**parts):
    """A task of that name gets these replies in turn. Any other reply is "Done.", for 10 tokens."""

    def script(request):
        task = next(message.text for message in request.messages if message.role == "user")
        number = sum(message.role == "assistant" for message in request.messages)
        replies = parts.get(task, [])
        return replies[number] if number < len(replies) else Reply("Done.", usage=(10, 0))

    return script


def asking(*tasks):
    return [Reply(calls=[ask(task) for task in tasks], usage=(10, 0))]


def costing(*amounts):
    """Replies that cost this much, and that each need another after them."""
    calls = (Call("refund", {"amount": n}) for n in range(len(amounts)))
    return [
        Reply(calls=[call], usage=(0, amount)) for call, amount in zip(calls, amounts, strict=True)
    ]


def light(count):
    return [f"light {n}" for n in range(count)]


async def grants(client, session_id="s"):
    orders = (event.order_given.order for event in await client.events(session_id))
    return [order.grant for order in orders if order.HasField("grant")]


async def all_completed(client):
    return {s.last_result.status for s in await everyone(client)} == {pb.TURN_STATUS_COMPLETED}


async def asker(client):
    """The child that has run out, once it has hibernated."""
    while True:
        for child in await children(client):
            if any(e.report_made.report.HasField("wanted") for e in await client.events(child.id)):
                return await client.until(lambda s: s.hibernated, child.id)


async def test_one_of_thirty_gets_the_tokens_that_it_needs(serve):
    script = playing(top=asking("heavy", *light(29)), heavy=costing(700_000))
    client, _ = await serve(script, **team()[0])
    result = (await client.run("top")).turn.result
    assert result.usage.output_tokens == 700_000 and await all_completed(client)
    assert len(await grants(client)) == 1


async def test_one_of_thirty_gets_the_subagents_that_it_needs(serve):
    script = playing(top=asking("wide", *light(29)), wide=asking(*light(40)))
    client, _ = await serve(script, **team()[0])
    await client.run("top")
    counts = [len(await children(client, child.id)) for child in await children(client)]
    assert sorted(counts) == [0] * 29 + [40]


async def test_nothing_is_asked_where_nobody_runs_out(serve):
    client, _ = await serve(playing(top=asking("middle", "b"), middle=asking("c")), **team()[0])
    await client.run("top")
    for session in await everyone(client):
        reports = [e for e in await client.events(session.id) if e.HasField("report_made")]
        assert len(reports) == session.HasField("parent")


async def test_a_grandchild_gets_what_its_parents_siblings_left_in_few_trips(serve):
    script = playing(
        top=asking("middle", *light(9)),
        middle=asking("heavy", *light(9)),
        heavy=costing(*[2000] * 45),
    )
    client, _ = await serve(script, **team({"max_tokens": 100_000})[0])
    result = (await client.run("top")).turn.result
    assert result.usage.output_tokens >= 90_000 and await all_completed(client)
    assert 1 <= len(await grants(client)) <= 15


async def test_a_tree_gets_exactly_its_subagents(serve):
    script = playing(top=asking("wide", "wide", "light"), wide=asking(*light(9)))
    client, _ = await serve(script, **team({"max_subagents": 12})[0])
    assert (await client.run("top")).turn.result.text == "Done."
    assert len(await everyone(client)) == 13 and await all_completed(client)


async def test_children_that_all_run_out_spend_the_budget_and_stop(serve):
    script = playing(top=asking(*["heavy"] * 4), heavy=costing(*[100] * 50))
    client, _ = await serve(script, **team({"max_tokens": 3000})[0])
    assert (await client.run("top")).turn.result.failure.reason == "MAX_TOKENS"
    assert 3000 <= (await released(client)).usage.output_tokens + 10 < 3000 + 4 * 100


@pytest.mark.parametrize("then", ["goes on", "is cancelled"])
async def test_a_child_hibernates_until_its_sibling_leaves_something(serve, then):
    slow = [Reply("Done.", usage=(10, 0), hold=(gate := Gate()))]
    script = playing(top=asking("heavy", "slow"), heavy=costing(600), slow=slow)
    client, _ = await serve(script, hibernate_after=0, **team({"max_tokens": 1000})[0])
    await start(client)
    child = await asker(client)
    assert child.status == (await client.session()).status == pb.SESSION_STATUS_RUNNING
    if then == "goes on":
        gate.open()
        assert (await ended(client)).text == "Done." and await all_completed(client)
    else:
        await client.submit(command(cancel={}))
        assert (await released(client)).usage.output_tokens == 600 and not await grants(client)


async def test_a_child_waits_for_what_a_sibling_under_review_holds(serve):
    heavy = [Reply(calls=[Call("missing")], usage=(0, 600))]
    script = playing(top=asking("heavy", "careful"), heavy=heavy, careful=costing(10))
    client, _ = await serve(script, **team({"max_tokens": 1000}, review="always")[0])
    stopped = (await client.run("top")).session
    assert stopped.status == pb.SESSION_STATUS_WAITING
    await client.submit(approve(stopped.waits[0]))
    assert (await ended(client)).text == "Done." and await all_completed(client)


@pytest.mark.parametrize(("calls", "status"), [(8, "COMPLETED"), (20, "FAILED")])
async def test_a_background_subagent_draws_on_a_turn_that_has_ended(serve, calls, status):
    first = Reply(calls=[Call("missing")], usage=(0, 100), hold=(gate := Gate()))
    script = playing(top=asking("heavy"), heavy=[first, *costing(*[100] * (calls - 1))])
    client, _ = await serve(script, **team({"max_tokens": 1000}, {"background": True})[0])
    assert (await client.run("top")).turn.result.text == "Done."
    gate.open()
    await released(client)
    (child,) = await children(client)
    assert child.last_result.status == pb.TurnStatus.Value(f"TURN_STATUS_{status}")
    assert child.usage.output_tokens == min(calls * 100, 1000)


async def test_a_turn_waits_for_what_its_background_subagent_holds(serve):
    slow = [Reply("Done.", usage=(10, 0), hold=(gate := Gate()))]
    top = [*asking("slow"), Reply(calls=[Call("missing")], usage=(0, 900))]
    config, _ = team({"max_tokens": 1000}, {"background": True})
    client, _ = await serve(playing(top=top, slow=slow), **config)
    await start(client)
    stalled = await client.until(lambda s: s.usage.output_tokens == 900)
    assert (stalled.status, stalled.active_turn) == (pb.SESSION_STATUS_RUNNING, 1)
    gate.open()
    await released(client)
    assert (await client.ListTurns(session_id="s")).turns[0].result.text == "Done."


async def test_a_step_gets_what_the_other_steps_left(serve):
    steps = {
        name: {"participant": "helper", "task": name, "attempts": 1} for name in ("heavy", "b")
    }
    flows = {"flow": {"steps": steps, "max_tokens": 1000}}
    client, _ = await serve(playing(heavy=costing(600, 300)), workflows=flows, **team()[0])
    await client.StartWorkflow(name="flow", session_id="s")
    assert (await ended(client)).usage.output_tokens == 900 and await all_completed(client)


@pytest.mark.parametrize("commit", range(4, 14))
async def test_a_kill_after_any_commit_loses_no_grant_and_repeats_none(tmp_path, commit):
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    env = {"KILL_AT": f"after {commit}", "PYTHONPATH": path}
    heavy = [Reply(calls=[Call("missing")], usage=(0, 600))]
    with ScriptedModel(playing(top=asking("heavy", "light"), heavy=heavy)) as model:
        config = f"""{model_config(model)}
            subagents = ["helper"]
            max_tokens = 1000
            [agents.helper]
            [tools.charge]
            python = "tests.acting.till:charge"
        """
        with ServerProcess(tmp_path, config, env) as server:
            async with Client(server.address) as client:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await client.run("top", command_id="once")
            assert await asyncio.to_thread(server.process.wait, PATIENCE) == -signal.SIGKILL
        async with running(model, tmp_path, tmp_path / "sojourn.toml") as client:
            result = (await client.run("top", command_id="once")).turn.result
            assert result.usage.output_tokens == 600 and await all_completed(client)
            assert len(await grants(client)) == 1
