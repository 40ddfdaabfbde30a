"""Limits in money and in tokens, which stopping a reply or lacking a price does not escape."""

import asyncio
import math

import pytest

from sojourn_server import clock
from sojourn_server.access import quotas
from sojourn_server.errors import StartupError
from sojourn_server.models.tabs import TAB
from sojourn_server.store import StoreError
from sojourn_server.store.meter import Meter
from sojourn_server.store.totals import Totals
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import fault, why
from tests.harness import command, send
from tests.ledger.support import PRICES, costing, total

DAY = 86_400


def failure(done):
    return done.turn.result.failure.reason


@pytest.mark.parametrize("budget", [{"max_session_tokens": 1000}, {"max_session_cost": 10}])
async def test_replies_that_are_stopped_use_up_a_sessions_budget(serve, budget):
    client, model = await serve(
        lambda _: Reply(["word " * 1000, Gate()]), prices=PRICES, agents={"default": budget}
    )
    stream = await client.attach("s", agent={})
    await stream.submit(send("hi"))
    await stream.until(lambda: stream.preview)
    await stream.submit(command(cancel={}))
    assert failure(await client.run("more")) == "SESSION_BUDGET" and len(model.requests) == 1


@pytest.mark.parametrize(
    ("quota", "reason"),
    [({"tokens_per_period": 1000}, "TOKEN_QUOTA"), ({"cost_per_period": 10}, "COST_QUOTA")],
)
async def test_replies_that_are_stopped_use_up_a_tenants_quota(serve, quota, reason):
    script = [Reply(["word " * 1000, Gate()])]
    client, _ = await serve(script, prices=PRICES, tenant_defaults=quota)
    stream = await client.attach("s", agent={})
    await stream.submit(send("hi"))
    await stream.until(lambda: stream.preview)
    await stream.submit(command(cancel={}))
    assert await why(client.run("more", "other")) == reason


async def test_a_budget_in_money_covers_children_and_forks(serve):
    def script(request):
        calls = [Call("clerk" if request.text == "top" else "missing", {"task": "Go."})]
        return costing(0.25, "", calls=calls)

    agents = {"default": {"subagents": ["clerk"]}, "clerk": {}}
    client, model = await serve(script, prices=PRICES, agents=agents)
    assert failure(await client.run("top", agent={"max_session_cost": 1})) == "SESSION_BUDGET"
    await client.ForkSession(session_id="s", new_session_id="f", seq=1)
    assert failure(await client.run("top", "f")) == "SESSION_BUDGET"
    assert len(model.requests) == 4 and (await total(client)).cost == 1


@pytest.mark.parametrize("budget", [-1, math.nan, math.inf, 2])
async def test_a_client_can_only_lower_a_budget(serve, budget):
    client, _ = await serve(prices=PRICES, agents={"default": {"max_session_cost": 1}})
    refused = await fault(client.CreateSession(agent={"max_session_cost": budget}))
    assert "max_session_cost" in refused.message


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {"agent": {"max_session_cost": 5}}),
        ({"tenant_defaults": {"cost_per_period": 5}}, {}),
        ({"tenant_defaults": {"owner_cost_per_period": 5}}, {"owner": "ann"}),
    ],
    ids=["session", "tenant", "owner"],
)
async def test_a_model_with_no_price_is_not_asked_under_a_limit_in_money(serve, settings, fields):
    client, model = await serve(**settings)
    done = await client.run("hi", **fields)
    assert failure(done) == "PRICE_UNKNOWN" and not model.requests
    assert "scripted:model" in done.turn.result.failure.message


async def test_nor_does_a_child_ask_one_under_its_parents_budget(serve):
    agents = {"default": {"subagents": ["clerk"]}, "clerk": {"model": "scripted:unpriced"}}
    script = [Call("clerk", {"task": "Go."}), "It failed."]
    client, model = await serve(
        script, agents=agents, prices={"scripted:model": PRICES["scripted"]}
    )
    await client.run("hi", agent={"max_session_cost": 5})
    assert [request.model for request in model.requests] == ["model", "model"]


async def test_a_configured_budget_with_no_price_stops_the_start(serve):
    with pytest.raises(StartupError, match="max_session_cost needs a price for 'scripted:model'"):
        await serve(agents={"default": {"max_session_cost": 1}})


async def test_an_owners_budget_binds_that_owner_until_the_period_ends(serve, monkeypatch):
    limits = {"owner_cost_per_period": 0.5, "cost_period": "day"}
    client, _ = await serve(lambda _: costing(0.5), prices=PRICES, tenant_defaults=limits)
    for owner in ("ann", "bob", "", ""):
        assert not failure(await client.run("hi", owner or "s", owner=owner))
    for session_id in ("ann", "new"):
        refused = await fault(client.run("more", session_id, owner="ann"))
        assert refused.reason == "COST_QUOTA" and 0 < refused.retry_delay <= DAY
    monkeypatch.setattr(clock, "_offset_ms", round(refused.retry_delay * 1000))
    assert not failure(await client.run("more", "ann"))


@pytest.mark.parametrize("limit", ["owner_cost_per_period", "cost_per_period"])
async def test_calls_in_parallel_pass_a_quota_by_one_call_at_most(serve, limit):
    gate, names = Gate(), [f"s{number}" for number in range(12)]
    client, model = await serve(
        lambda _: Reply("Done.", usage=(1, 100), hold=gate),
        prices=PRICES,
        tenant_defaults={limit: 2.5},
        agents={"default": {"patience": 0, "max_output_tokens": 100}},
    )
    for name in names:
        await client.CreateSession(session_id=name, owner="ann")
        await client.submit(send("hi"), name)
    # Those that the quota has room for do run at once.
    await model.request(2)
    gate.open()
    ended = [await client.until(lambda s: s.HasField("last_result"), name) for name in names]
    assert [each.last_result.failure.reason for each in ended].count("COST_QUOTA") == 9
    assert (await total(client)).calls == 3


async def test_calls_in_parallel_reserve_their_hosted_tools_fees(serve):
    names = [f"s{number}" for number in range(12)]
    searching = {"patience": 0, "extra_body": {"tools": [{"type": "web_search"}]}}
    client, _ = await serve(
        lambda _: Reply("Done.", hold=gate),
        prices={"scripted": {"input": 0, "output": 0, "hosted_tools": {"web_search": 1}}},
        tenant_defaults={"cost_per_period": 2.5},
        agents={"default": searching},
    )
    gate = Gate()
    for name in names:
        await client.CreateSession(session_id=name)
        await client.submit(send("hi"), name)
    gate.open()
    for name in names:
        await client.until(lambda session: session.HasField("last_result"), name)
    assert (await total(client)).cost == 3


async def test_a_turn_under_way_stops_at_the_tenants_budget(serve):
    limits, agents = {"cost_per_period": 1}, {"default": {"patience": 0}}
    script = lambda _: costing(0.5, "", calls=[Call("missing")])  # noqa: E731
    client, model = await serve(script, prices=PRICES, tenant_defaults=limits, agents=agents)
    assert failure(await client.run("hi")) == "COST_QUOTA" and len(model.requests) == 2


async def test_tokens_refill_evenly_however_long_nobody_asks(serve, monkeypatch):
    client, _ = await serve(
        lambda _: Reply("Ok.", usage=(900, 0)), tenant_defaults={"tokens_per_period": 300}
    )
    await client.run("one")
    for days, left in [(0, 2), (0.5, 1.5), (1.75, 0.25)]:
        monkeypatch.setattr(clock, "_offset_ms", round(days * DAY * 1000))
        assert (await fault(client.run("more"))).retry_delay / DAY == pytest.approx(left, abs=0.01)
    monkeypatch.setattr(clock, "_offset_ms", round(2.01 * DAY * 1000))
    assert not failure(await client.run("more"))


async def test_a_budget_that_is_spent_refuses_a_compaction_in_money_as_in_tokens(serve):
    client, _ = await serve(lambda _: costing(1), prices=PRICES)
    for name, budget in ("max_session_cost", 1), ("max_session_tokens", 1000):
        await client.run("hi", name, agent={name: budget})
        assert await why(client.submit(command(compact={}), name)) == "SESSION_BUDGET"


async def test_a_turn_outlasts_a_failure_to_read_the_tenants_stored_bytes(serve, monkeypatch):
    refusal, failures = Meter.refusal, [StoreError("it is away")]

    async def flaky(meter, tenant):
        if failures and TAB.get() and model.requests and not asked_by_a_round():
            raise failures.pop()
        return await refusal(meter, tenant)

    def asked_by_a_round():
        return asyncio.current_task().get_coro().__name__ == "_drain"

    monkeypatch.setattr(Meter, "refusal", flaky)
    client, model = await serve([Call("missing"), "Done."])
    assert (await client.run("hi")).turn.result.text == "Done." and not failures


async def test_a_plain_turn_reads_a_quota_once(serve, monkeypatch):
    spent, reads = Totals.spent, []
    monkeypatch.setattr(quotas, "FRESH_MS", 60_000)
    monkeypatch.setattr(Totals, "spent", lambda *given: reads.append(1) or spent(*given))
    client, _ = await serve(prices=PRICES, tenant_defaults={"cost_per_period": 1000})
    for _ in range(3):
        await client.run("hi")
    assert len(reads) == 3


async def test_a_handoff_is_no_way_out_of_an_agents_budget(serve):
    script = [costing(0.25, "", calls=[Call("handoff", {"agent": "free"})]), costing(0.25, "Hi.")]
    agents = {"default": {"handoffs": ["free"], "max_session_cost": 0.4}, "free": {}}
    client, _ = await serve(script, prices=PRICES, agents=agents)
    assert (await client.run("hi")).session.agent.name == "free"
    assert failure(await client.run("more")) == "SESSION_BUDGET"
