import asyncio

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.access import meters
from sojourn_server.clock import Pace
from sojourn_server.errors import Code
from sojourn_server.hooks import Block, Review
from sojourn_server.shares import Places
from sojourn_server.store.leases import Leases
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import TWO_TENANTS, fault, why, workflow
from tests.harness import command, insist, reason, send, steer

SLOW = 0.001  # requests a second: nothing comes back during a test


def held_at(gate):
    return lambda _: Reply("Done.", hold=gate)


async def begin(client, session_id):
    """Starts a turn in a new session. Gives the reason for which that is refused, or "OK"."""
    await client.CreateSession(session_id=session_id)
    try:
        await client.submit(send("work"), session_id)
    except grpc.aio.AioRpcError as error:
        return reason(error)
    return "OK"


async def test_the_rate_counts_calls_and_a_streams_commands_for_each_tenant(start):
    site = await start(
        tokens=TWO_TENANTS,
        tenant_defaults={"requests_per_second": SLOW, "request_burst": 1},
        tenants={"acme": {"request_burst": 3}},
    )
    acme = site["acme"]
    stream = await acme.attach("s", agent={})
    await acme.submit(command(cancel={}))
    assert not (await stream.submit(command(cancel={}))).HasField("failure")
    failure = (await stream.submit(command(cancel={}))).failure
    assert failure.reason == "RATE_LIMIT" and 900 < failure.retry_delay.seconds <= 1000
    refused = await fault(acme.session())
    assert refused.code == Code.RESOURCE_EXHAUSTED and 900 < refused.retry_delay <= 1000
    await site["rival"].CreateSession()
    assert await why(site["rival"].CreateSession()) == "RATE_LIMIT"


def test_a_bucket_refills_by_the_time_it_names_and_saves_up_no_more_than_its_size(monkeypatch):
    now, buckets = 100.0, meters.Buckets()
    monkeypatch.setattr(meters, "time", type("Clock", (), {"monotonic": lambda: now}))
    for _ in range(2):
        for _ in range(4):
            assert buckets.wait("a", rate=2, size=4) <= 0
            buckets.spend("a", rate=2, units=1)
        assert buckets.wait("a", rate=2, size=4) == 0.5
        now += 0.5
        assert buckets.wait("a", rate=2, size=4) == 0
        now += 3600


def test_countless_tenants_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(meters, "REMEMBERED_TENANTS", 100)
    buckets, places = meters.Buckets(), Places(10)
    for tenant in map(str, range(1000)):
        for spender in (tenant, "busy"):
            buckets.spend(spender, SLOW, 1)
        places.take(tenant, "s")
        places.leave(tenant, "s")
    assert len(buckets._full_at) == 100 and not places._holders
    assert buckets.wait("busy", SLOW, 1) > 999 / SLOW


async def test_a_call_that_another_node_forwards_is_not_charged_again(start, monkeypatch):
    monkeypatch.setattr(Leases, "secret", "between-nodes")
    client = (await start(tenant_defaults={"requests_per_second": SLOW})).bearing(None)
    await client.CreateSession(session_id="s")
    client.metadata = [("sojourn-node", "wrong")]
    assert await why(client.session()) == "RATE_LIMIT"
    client.metadata = [("sojourn-node", "between-nodes")]
    assert (await client.session()).id == "s"


async def test_a_closed_stream_frees_its_place(start):
    site = await start(tokens=TWO_TENANTS, tenants={"acme": {"max_streams": 2}})
    acme = site["acme"]
    assert await why(acme.attach("absent")) == "SESSION_NOT_FOUND"
    stream, watch = await acme.attach("s", agent={}), acme.WatchSession(session_id="s")
    await watch.read()
    refused = await fault(acme.WatchSession(session_id="s").read())
    assert refused.reason == "STREAM_LIMIT" and refused.retry_delay
    await acme.run("a call that is no stream")
    await site["rival"].attach()
    stream.call.cancel()
    await insist(
        lambda: acme.WatchSession(session_id="s").read(), grpc.StatusCode.RESOURCE_EXHAUSTED
    )


async def test_running_turns_are_limited_and_what_runs_can_be_steered_and_cancelled(start):
    site = await start(
        held_at(Gate()),
        TWO_TENANTS,
        tenants={"acme": {"max_running_turns": 1}},
        workflows={"flow": workflow("default")},
    )
    acme, first = site["acme"], send("work")
    await acme.CreateSession(session_id="s")
    await acme.submit(first)
    refused = await fault(acme.run("more", "new"))
    assert refused.reason == "TURN_LIMIT" and refused.retry_delay
    assert await why(acme.session("new")) == "SESSION_NOT_FOUND"
    assert await why(acme.StartWorkflow(name="flow")) == "TURN_LIMIT"
    assert await begin(site["rival"], "theirs") == "OK"
    for allowed in (send("queued"), steer("faster"), command(cancel={"clear_queue": True})):
        await acme.submit(allowed)
    assert await begin(acme, "next") == "OK"
    assert (await acme.submit(first)).duplicate
    await acme.DeleteSession(session_id="next")
    assert await begin(acme, "last") == "OK"


async def test_workflows_that_start_together_do_not_pass_the_limit_together(start, monkeypatch):
    # On a busy machine, any decision can be interrupted.
    monkeypatch.setattr(Pace, "is_due", lambda _: True)
    site = await start(
        held_at(Gate()),
        tenant_defaults={"max_running_turns": 3},
        workflows={"flow": workflow("default")},
    )
    client = site.bearing(None)
    starts = [client.StartWorkflow(name="flow") for _ in range(20)]
    results = await asyncio.gather(*starts, return_exceptions=True)
    assert 1 <= sum(isinstance(result, pb.StartWorkflowResponse) for result in results) <= 3


async def test_a_tenant_at_its_limits_can_still_review_and_give_results(start):
    site = await start(
        [Reply(calls=[Call("locate")], usage=(500, 0)), Reply("Done.", usage=(1, 1))],
        tenant_defaults={"tokens_per_period": 100, "max_running_turns": 1},
    )
    client = site.bearing(None)
    tool = {"name": "locate", "needs_review": True}
    (wait,) = (await client.run("hi", agent={"client_tools": [tool]})).session.waits
    assert await why(client.submit(send("more"))) == "TOKEN_QUOTA"
    await client.submit(command(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE}))
    (wait,) = (await client.session()).waits
    await client.submit(command(claim_tool={"wait_id": wait.id}))
    await client.submit(command(tool_result={"wait_id": wait.id}))
    # The result is kept, but the tokens for the next model call are days away.
    await client.until(lambda session: session.last_result.failure.reason == "TOKEN_QUOTA")
    await client.submit(command(cancel={}))


@pytest.mark.parametrize("how", ["plain", "allowed", "blocked", "reviewed", "delegated"])
async def test_every_token_is_charged_once(start, how):
    def guard(text):
        return {"blocked": Block("no"), "reviewed": Review("look")}.get(how)

    script, agent = [Reply("Done.", usage=(200, 100))], {}
    if how == "delegated":
        steps = [{"calls": [Call("clerk", {"task": "Go."})]}, {"text": "Gone."}, {"text": "Done."}]
        usages = [(20, 20), (20, 20), (120, 100)]
        script = [Reply(**step, usage=usage) for step, usage in zip(steps, usages, strict=True)]
        agent = {"subagents": ["clerk"]}
    elif how != "plain":
        agent = {"output_guards": [guard]}
    site = await start(
        script,
        TWO_TENANTS,
        agents={"default": agent, "clerk": {}},
        tenant_defaults={"tokens_per_period": 100, "token_period": 100_000},
        hibernate_after=0,
    )
    acme = site["acme"]
    for wait in (await acme.run("hi")).session.waits:
        await acme.submit(command(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE}))
    refused = await fault(acme.run("again"))
    # 200 tokens of debt and one to spend, at one token every 1,000 s.
    assert (refused.reason, round(refused.retry_delay / 1000)) == ("TOKEN_QUOTA", 201)
    assert await begin(site["rival"], "theirs") == "OK"


async def test_at_twice_its_capacity_the_server_refuses_the_excess_and_serves_the_rest(start):
    gate = Gate()
    client = (await start(held_at(gate), max_running_turns=20, max_streams=20)).bearing(None)
    # The gate is shut, so no refusal can have waited for a place.
    outcomes = await asyncio.gather(*(begin(client, f"s{n}") for n in range(40)))
    assert sorted(outcomes) == ["OK"] * 20 + ["OVERLOADED"] * 20
    watches = [client.WatchSession(session_id=f"s{n}") for n in range(40)]
    firsts = await asyncio.gather(*(watch.read() for watch in watches), return_exceptions=True)
    assert [reason(f) for f in firsts if isinstance(f, Exception)] == ["OVERLOADED"] * 20
    gate.open()
    for n, outcome in enumerate(outcomes):
        if outcome == "OK":
            await client.until(lambda session: session.last_result.text == "Done.", f"s{n}")
    assert (await client.run("again")).turn.result.text == "Done."


async def test_a_busy_tenant_leaves_room_and_yields_more_as_its_turns_end(start):
    site = await start(held_at(Gate()), TWO_TENANTS, max_running_turns=18)
    clients, running = {name: site[name] for name in TWO_TENANTS}, {"acme": [], "rival": []}
    ids = map(str, range(1000))

    async def fill(name):
        while await begin(clients[name], session_id := next(ids)) == "OK":
            running[name].append(session_id)

    await fill("acme")
    await fill("rival")
    assert (len(running["acme"]), len(running["rival"])) == (15, 2)
    for _ in range(15):
        await clients["acme"].submit(command(cancel={}), running["acme"].pop(0))
        await fill("acme")  # it asks first, and still loses ground
        await fill("rival")
    assert abs(len(running["acme"]) - len(running["rival"])) <= 4
