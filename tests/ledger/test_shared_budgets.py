"""A budget binds all who spend from it: children, forks, a workflow's steps and its judges."""

import pytest

from sojourn import v1 as pb
from sojourn_server.access import quotas
from sojourn_server.store import Store
from sojourn_server.testing import Call, Gate, Reply
from tests.access.conftest import start  # noqa: F401
from tests.access.support import ALL
from tests.harness import PATIENCE, command, send, until
from tests.ledger.support import PRICES, costing, total
from tests.store.support import count
from tests.workflows.support import Instance, one_step, step

TOKENS = {"backend": {"scopes": ALL}, "weak": {}}
JUDGE = {"c": {"judge": "scripted:judge", "criteria": "It rhymes."}}
PASSED = '{"feedback": "", "passed": true}'


async def fork(client):
    return (await client.ForkSession(session_id="s")).session.id


async def failure(client, session_id="s"):
    session = await client.until(lambda each: each.HasField("last_result"), session_id)
    return session.last_result.failure.reason


async def budgeted_instance(client, gate, dollars):
    instance = await Instance.open(client)
    await gate.reached
    await client.submit(command(update_agent={"agent": {"max_session_cost": dollars}}), "i")
    gate.open()
    return instance


async def test_a_workflows_budget_stops_its_steps(serve):
    steps = {"0": step()} | {str(n): step(after=[str(n - 1)]) for n in range(1, 6)}
    gate = Gate()
    client, _ = await serve(
        lambda _: costing(0.5, hold=gate), prices=PRICES, workflows={"w": {"steps": steps}}
    )
    await budgeted_instance(client, gate, 1)
    assert await failure(client, "i") == "SESSION_BUDGET" and (await total(client)).cost == 1


async def test_a_workflows_budget_stops_its_judge(serve):
    script = [costing(1, hold=(gate := Gate())), PASSED]
    client, model = await serve(
        script, prices=PRICES, checks=JUDGE, workflows=one_step(checks=["c"])
    )
    await budgeted_instance(client, gate, 1)
    assert await failure(client, "i") == "SESSION_BUDGET" and len(model.requests) == 1


async def test_a_workflows_max_tokens_stops_a_judge_that_gives_no_verdict(serve):
    workflows = {"w": one_step(checks=["c"])["w"] | {"max_tokens": 100}}
    script = [Reply("Cat.", usage=(10, 0)), Reply("Hm.", usage=(100, 0)), PASSED]
    client, model = await serve(script, checks=JUDGE, workflows=workflows)
    await Instance.open(client)
    assert await failure(client, "i") == "MAX_TOKENS" and len(model.requests) == 2


async def test_the_default_agents_budget_does_not_bind_a_workflow(serve):
    client, _ = await serve(
        [costing(2), PASSED],
        prices={"scripted:model": PRICES["scripted"]},
        agents={"default": {"max_session_cost": 1}},
        checks=JUDGE,
        workflows=one_step(checks=["c"]),
    )
    await Instance.open(client)
    session = await client.until(lambda each: each.waits or each.HasField("last_result"), "i")
    assert session.last_result.status == pb.TURN_STATUS_COMPLETED


@pytest.mark.parametrize("spender", ["fork", "fork's child", "original"])
async def test_a_reply_that_a_deletion_cuts_is_not_free(start, spender):  # noqa: F811
    gate = Gate()

    def script(request):
        if request.text == "fork's child":
            return Reply(calls=[Call("clerk", {"task": "Go."})], usage=(1, 0))
        return "Fine." if request.text == "more" else Reply(["word " * 1000, gate])

    agents = {"default": {"max_session_tokens": 1000, "subagents": ["clerk"]}, "clerk": {}}
    site = await start(script, TOKENS, agents=agents)
    backend = site["backend"]
    await backend.CreateSession(session_id="s")
    kept, other = await fork(site["weak"]), await fork(site["weak"])
    writer = deleted = "s" if spender == "original" else other
    await backend.submit(send(spender), deleted)
    await gate.reached
    if spender == "fork's child":
        writer = (await backend.ListSessions(parent_session_id=deleted)).sessions[0].id
    stream = await backend.attach(writer)
    await stream.until(lambda: len(stream.preview) > 4900)
    await backend.DeleteSession(session_id=deleted)
    await backend.run("more", kept)
    assert await failure(backend, kept) == "SESSION_BUDGET"


async def test_forks_do_not_wait_for_each_other_over_the_last_place(start, monkeypatch):  # noqa: F811
    """One has the place and wants its turn to ask, while the other has it the other way round."""
    monkeypatch.setattr(quotas, "LONGEST_HOLD", 10 * PATIENCE)
    gate = Gate()

    def pay() -> str:
        """Pays."""
        return "paid"

    def script(request):
        if request.results:
            return "Done."
        return Call("pay") if request.text == "first" else Reply(calls=[Call("no")], hold=gate)

    site = await start(
        script,
        TOKENS,
        agents={"default": {"max_session_tokens": 100_000, "tools": ["pay"]}},
        tools={"pay": {"python": pay, "review": "always"}},
        tenant_defaults={"max_running_turns": 1},
    )
    backend, weak = site["backend"], site["weak"]
    await backend.CreateSession(session_id="s")
    first, second = await fork(weak), await fork(weak)
    await weak.submit(send("first"), first)
    (wait,) = (await weak.until(lambda each: each.waits, first)).waits
    await weak.submit(send("second"), second)
    await gate.reached
    review = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE}
    await backend.submit(command(review=review), first)
    await until(lambda: weak.events(first), lambda events: events[-1].HasField("reply_started"))
    gate.open()
    assert [await failure(weak, each) for each in (first, second)] == ["", ""]


async def test_a_budgets_sum_goes_with_the_last_session_that_draws_on_it(start, monkeypatch):  # noqa: F811
    stores, begin = [], Store._start
    monkeypatch.setattr(Store, "_start", lambda store: stores.append(store) or begin(store))
    agents = {"default": {"max_session_tokens": 1000}}
    site = await start(lambda _: costing(1), TOKENS, agents=agents)
    backend = site["backend"]
    await backend.CreateSession(session_id="s")
    asleep, spender = await fork(site["weak"]), await fork(site["weak"])
    await backend.run("hi", spender)
    for name in (spender, "s"):
        await backend.DeleteSession(session_id=name)
    await backend.run("hi", asleep)
    assert await failure(backend, asleep) == "SESSION_BUDGET"
    await backend.DeleteSession(session_id=asleep)
    assert await count(stores[0], "budgets") == await count(stores[0], "budget_users") == 0
