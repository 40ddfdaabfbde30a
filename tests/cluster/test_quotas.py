"""What a tenant has spent on one node is spent on all."""

import asyncio
import itertools

import pytest

from sojourn_server.testing import Call, Gate, Reply
from tests import postgres
from tests.access.support import why
from tests.acting.support import approve
from tests.cluster.support import SHORT_LEASE, blocking, holders
from tests.harness import Client, send, until
from tests.ledger.support import total

PRICES = "prices.scripted = { input = 1000000, output = 0 }"
# A call reserves 32,000 tokens of output.
A_DOLLAR_A_CALL = """prices.scripted = { input = 0, output = 31.25 }
agents.hasty = { model = "scripted:model", patience = 0 }"""


@pytest.mark.parametrize(
    ("quota", "reason"), [("tokens_per_period", "TOKEN_QUOTA"), ("cost_per_period", "COST_QUOTA")]
)
async def test_a_quota_that_one_node_used_up_binds_the_other(nodes, model, quota, reason):
    a, b = await nodes(f"{PRICES}\ntenant_defaults.{quota} = 1000")
    model.add(*[Reply("Ok.", usage=(600, 0))] * 2)
    await b.client.run("one", "on-b")
    await a.client.run("two", "on-a")
    assert await why(b.client.run("three", "on-b")) == reason
    assert (await total(b.client)).cost == 1200


async def outcomes(client, names):
    ended = [await client.until(lambda s: s.HasField("last_result"), name) for name in names]
    return [each.last_result.failure.reason for each in ended]


async def held_back(store, model):
    """Returns once a call that has not reached the model waits for another node's."""
    await until(lambda: len(reserves(store)) > len(model.requests))


def reserves(store):
    return postgres.sql(store, "SELECT id FROM reserves")


@pytest.mark.parametrize("limit", ["owner_cost_per_period", "cost_per_period"])
async def test_calls_at_once_on_two_nodes_pass_a_quota_by_one_call(nodes, model, store, limit):
    pair = await nodes(f"{A_DOLLAR_A_CALL}\ntenant_defaults.{limit} = 2.5")
    gate, names = Gate(), [f"s{number}" for number in range(12)]
    model.add(*[Reply("Done.", usage=(0, 32_000), hold=gate)] * 12)

    async def ask(node, name):
        await node.client.CreateSession(session_id=name, owner="ann", agent={"name": "hasty"})
        await node.client.submit(send("hi"), name)

    await asyncio.gather(*map(ask, itertools.cycle(pair), names))
    await model.request(2)
    await held_back(store, model)
    gate.open()
    assert (await outcomes(pair[0].client, names)).count("COST_QUOTA") == 9
    assert (await total(pair[0].client)).cost == 3
    await until(lambda: not reserves(store))


@pytest.mark.parametrize("end", ["kill", "delete"])
async def test_a_reserve_binds_the_other_node_for_as_long_as_its_call(nodes, model, store, end):
    config = f"{SHORT_LEASE if end == 'kill' else ''}recover = false\n{A_DOLLAR_A_CALL}"
    a, b = await nodes(f"{config}\ntenant_defaults.cost_per_period = 0.5")
    model.add(Reply("One.", hold=Gate()), "Two.")
    for index, (node, name) in enumerate([(a, "first"), (b, "second")]):
        await node.client.CreateSession(session_id=name)
        await node.client.submit(send(name), name)
        await (held_back(store, model) if index else model.request(0))
    assert len(model.requests) == 1
    if end == "kill":
        a.kill()
    else:
        await b.client.DeleteSession(session_id="first")
    assert await outcomes(b.client, ["second"]) == [""]
    await until(lambda: not reserves(store))


async def test_forks_on_two_nodes_ask_one_at_a_time(nodes, model, store):
    tokens = "tokens.backend = { token_env = 'ALL', scopes = ['chat', 'configure', 'admin'] }"
    config, env = f"{tokens}\ntokens.weak.token_env = 'WEAK'", {"ALL": "a" * 32, "WEAK": "w" * 32}
    pair = await nodes(config, env=env, token=env["WEAK"])
    async with Client(pair[0].address, token=env["ALL"]) as backend:
        await backend.CreateSession(session_id="s", agent={"max_session_tokens": 100})
    model.add(*[Reply("Done.", usage=(100, 0), hold=(gate := Gate()))] * 2)
    forks = [(await node.client.ForkSession(session_id="s")).session.id for node in pair]
    for node, name in zip(pair, forks, strict=True):
        await node.client.submit(send("hi"), name)
        await model.request(0)
    await held_back(store, model)
    gate.open()
    assert await outcomes(pair[0].client, forks) == ["", "SESSION_BUDGET"]
    await until(lambda: not reserves(store))


async def test_a_child_on_another_node_spends_its_parents_budget(nodes, model, store):
    a, b = await nodes("hibernate_after = 0\n")
    calls = Call("helper", {"task": "Pay."}), Call("pay", {"token": "1"})
    model.add(*[Reply(calls=[call], usage=(10, 0)) for call in calls], Reply("Ok.", usage=(90, 0)))
    parent = await a.client.attach("s", agent={"max_session_tokens": 100})
    await parent.submit(send("Go."))
    wait = (await parent.next("wait_started")).wait
    await a.client.until(lambda session: session.hibernated, wait.child_session_id)
    child = await b.client.attach(wait.child_session_id)
    assert holders(store) == {"s": a.address, wait.child_session_id: b.address}
    await a.client.submit(approve(wait))
    assert (await child.result()).text == "Ok."
    assert (await parent.result()).failure.reason == "SESSION_BUDGET" and len(model.requests) == 3
    await until(lambda: not reserves(store))


async def test_a_tenant_with_no_quota_in_money_reserves_nothing(nodes, model, store):
    a, _ = await nodes(f"{A_DOLLAR_A_CALL}\ntenants.other.cost_per_period = 1")
    async with blocking(store, "LOCK TABLE reserves"):
        assert (await a.client.run("hi")).turn.result.text == "You said: hi"
