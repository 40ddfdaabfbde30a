"""New work gets the new config, running work keeps its own, and unchanged parts live on."""

import asyncio
import gc
import json
import weakref
from pathlib import Path

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Server
from sojourn_server.effects.generation import Generation
from sojourn_server.models.remote import Remote
from sojourn_server.providers import Pass
from sojourn_server.testing import Gate, Reply, ScriptedModel, ScriptedServer
from tests.access.support import why
from tests.faults.support import spy
from tests.harness import command, send, until
from tests.reload.support import said, still_works
from tests.tools.support import SDK_SERVER, is_gone


async def test_new_sessions_get_new_agents_and_an_open_stream_goes_on(start):
    site = await start(agent={"instructions": "Old."}, agents={"gone": {}})
    stream = await site.client.attach("s", agent={})
    answer = await site.reload(agent={"instructions": "New."}, agents={"added": {}})
    assert answer.generation == 2
    assert answer.changed == ["agents.added", "agents.default", "agents.gone"]
    assert await said(site.client) == "Told: New."
    assert await said(site.client, agent={"name": "added"})
    assert await why(site.client.run("hi", "", agent={"name": "gone"})) == "AGENT_NOT_FOUND"
    assert await still_works(stream)
    assert site.server.config.agents["default"].instructions == "New."


async def test_a_reply_ends_at_the_provider_and_price_that_it_began_with(start, monkeypatch):
    gate, closed = Gate(), spy(monkeypatch, Remote, "close")
    script = [Reply(["Begun ", gate, "and ended."], usage=(1_000_000, 0))]
    site = await start(script, prices={"scripted": {"input": 1, "output": 0}})
    stream = await site.client.attach("s", agent={})
    await stream.submit(send("hi"))
    await gate.reached
    with ScriptedModel([Reply("Elsewhere.", usage=(1_000_000, 0))]) as other:
        prices = {"scripted": {"input": 5, "output": 0}}
        await site.reload(providers={"scripted": other.provider()}, prices=prices)
        new = (await site.client.run("hi", "")).turn.result
        assert new.text == "Elsewhere." and not closed
        gate.open()
        old = await stream.result()
        assert old.text == "Begun and ended."
        assert new.usage.cost_nanos == 5 * old.usage.cost_nanos > 0
        await until(lambda: len(closed) == 1)


async def test_an_unchanged_provider_keeps_its_key_and_its_limit_on_requests(start, model):
    asked, gate = [], Gate()

    def key():
        asked.append(1)
        return "a-key"

    site = await start(lambda request: Reply("Hi.", hold=gate))
    providers = {"scripted": site.model.provider(api_key=key, max_concurrent=1)}
    await site.reload(providers=providers)
    first = asyncio.create_task(said(site.client))
    await gate.reached
    await site.reload(providers=providers, agent={"instructions": "New."})
    stream = await site.client.attach("second", agent={})
    await stream.submit(send("hi"))
    await stream.next("reply_started")
    for _ in range(5):
        await site.client.session("second")
    assert len(site.model.requests) == 1
    gate.open()
    assert await first == (await stream.result()).text == "Hi."
    assert len(asked) == 1


async def test_a_tool_that_is_removed_as_it_runs_ends_and_a_new_policy_holds(start):
    began, go_on = asyncio.Event(), asyncio.Event()

    async def slow() -> str:
        """Takes its time."""
        began.set()
        await go_on.wait()
        return "Done."

    def pay() -> str:
        """Pays."""
        return "Paid."

    tools = {"slow": {"python": slow}, "pay": {"python": pay}}
    site = await start(agent={"tools": ["slow", "pay"]}, tools=tools)
    running = asyncio.create_task(said(site.client, "slow"))
    await began.wait()
    await site.reload(agent={"tools": ["pay"]}, tools={"pay": {"python": pay, "review": "always"}})
    go_on.set()
    assert await running == "Done."
    stream = await site.client.attach("s", agent={})
    await stream.submit(send("pay"))
    assert (await stream.next("wait_started")).wait.HasField("review")


async def test_a_turn_that_waits_for_its_agent_goes_on_when_a_reload_brings_it_back(start):
    def pay() -> str:
        """Pays."""
        return "Paid."

    config = {"tools": {"pay": {"python": pay, "review": "always"}}, "hibernate_after": 0}
    site = await start(agents={"clerk": {"tools": ["pay"]}}, **config)
    await site.client.CreateSession(session_id="s", agent={"name": "clerk"})
    await site.client.submit(send("pay"))
    (review,) = (await site.client.until(lambda session: session.waits)).waits
    await site.reload(**config)
    approval = {"wait_id": review.id, "decision": pb.DECISION_APPROVE}
    await site.client.submit(command(review=approval))
    await site.client.until(lambda session: any(w.HasField("provider") for w in session.waits))
    await site.reload(agents={"clerk": {"tools": ["pay"]}}, **config)
    await site.client.until(lambda session: session.status == pb.SESSION_STATUS_FINISHED)


def with_mcp(**section):
    return {"agent": {"tools": ["s"]}, "mcp": {"s": {"command": SDK_SERVER, **section}}}


async def mcp_pid(site, tool="s_about"):
    return json.loads(await said(site.client, tool))["pid"]


async def test_an_mcp_server_outlives_new_rules_and_closes_only_once_unused(start, tmp_path):
    site = await start()
    await site.reload(**with_mcp(review="never"))
    first = await mcp_pid(site)
    renamed = with_mcp(review="never", prefix="x_", exclude=["die"])
    await site.reload(**renamed, tools={"other": {"python": "os:getcwd"}})
    assert await mcp_pid(site, "x_about") == first
    assert "x_die" not in site.model.requests[-1].tools

    log, stream = tmp_path / "log", await site.client.attach("s", agent={})
    await stream.submit(send(f"x_hang {json.dumps({'log': str(log)})}"))
    await until(log.exists)
    await site.reload(**with_mcp(review="never", env={"A": "b"}))
    second = await mcp_pid(site)
    assert second != first and not is_gone(first) and "cancelled" not in log.read_text()
    await stream.submit(command(cancel={}))
    await until(lambda: is_gone(first))

    assert await site.faults(agent={"tools": ["none"]})
    assert await mcp_pid(site) == second
    await site.reload()
    await until(lambda: is_gone(second))


async def test_an_mcp_server_that_is_down_is_a_warning(start):
    site = await start()
    answer = await site.reload(mcp={"s": {"command": ["false"]}})
    assert [warning.split(",")[0] for warning in answer.warnings] == ["mcp.s is unavailable"]


async def test_limits_that_bind_no_tenant_are_a_warning(start):
    answer = await (await start()).reload(tenants={"defualt": {"max_streams": 1}})
    (warning,) = answer.warnings
    assert warning.startswith("tenants.defualt: no token has this tenant") and "default" in warning


def flow(check, task="Do it."):
    step = {"participant": "default", "task": task, "checks": ["check"]}
    return {"workflows": {"flow": {"steps": {"only": step}}}, "checks": {"check": check}}


async def finished(site, session_id):
    await site.client.until(lambda s: s.status == pb.SESSION_STATUS_FINISHED, session_id)
    workflow = (await site.client.GetWorkflow(session_id=session_id)).workflow
    return workflow.status == pb.TURN_STATUS_COMPLETED


async def test_a_check_under_way_is_not_cut_and_new_instances_get_the_new_workflow(start):
    runs, go_on = [], asyncio.Event()

    async def old(answer):
        runs.append("old")
        await go_on.wait()
        return Pass()

    async def new(answer):
        runs.append("new")
        return Pass()

    site = await start()
    await site.reload(**flow({"python": old}))
    await site.client.StartWorkflow(name="flow", session_id="a")
    await until(lambda: runs)
    await site.reload(**flow({"python": new}, "Do it better."))
    await site.client.StartWorkflow(name="flow", session_id="b")
    assert await finished(site, "b") and "Do it better." in site.model.requests[-1].text
    go_on.set()
    assert await finished(site, "a") and runs == ["old", "new"]


async def test_what_the_program_has_bound_outlasts_a_reload(start):
    site = await start(**flow({"bind_later": True}))
    site.server.providers.bind("check", lambda answer: Pass())
    await site.reload(**flow({"bind_later": True}, "Again."))
    await site.client.StartWorkflow(name="flow", session_id="a")
    assert await finished(site, "a")


async def test_old_generations_are_freed(start, monkeypatch):
    made, construct = weakref.WeakSet(), Generation.__init__
    monkeypatch.setattr(Generation, "__init__", lambda g, *a: made.add(g) or construct(g, *a))
    site = await start()
    stream = await site.client.attach("s", agent={})
    for number in range(10):
        await site.reload(agent={"instructions": str(number)})
        assert await site.faults(agent={"tools": ["none"]})
        assert await still_works(stream)
    await until(lambda: gc.collect() >= 0 and len(made) == 1)


async def test_reloads_at_once_take_turns(start):
    site = await start()
    answers = await asyncio.gather(*(site.server.reload() for _ in range(5)))
    assert [answer.generation for answer in answers] == [2, 3, 4, 5, 6]


def test_a_server_on_a_thread_is_reloaded_by_a_blocking_call(model):
    with ScriptedServer(model) as scripted, sojourn.Client(scripted.address) as client:
        scripted.server.reload_blocking({"agents": {"default": {"instructions": "New."}}})
        assert client.reload_config().nodes[0].generation == 3
        assert client.session().call("hi").text == "Told: New."


async def test_a_reload_needs_a_running_server_and_does_not_block_its_loop(start):
    with pytest.raises(RuntimeError, match="not running"):
        await Server({}).reload()
    with pytest.raises(TypeError, match="await"):
        (await start()).server.reload_blocking()


async def test_reloads_leave_no_task_descriptor_or_process_behind(start):
    def held():
        gc.collect()
        return len(asyncio.all_tasks()), len([*Path("/dev/fd").iterdir()])

    site, pids = await start(), []
    await site.reload()
    await said(site.client)
    before = held()
    for number in range(3):
        providers = {"scripted": site.model.provider(max_concurrent=number + 1)}
        config = with_mcp(review="never", env={"N": str(number)}) | {"workers": {f"w{number}": {}}}
        await site.reload(providers=providers, **config)
        assert await site.faults(colour="red", **with_mcp(env={"N": "refused"}))
        pids.append(await mcp_pid(site))
    await site.reload()
    await until(lambda: all(map(is_gone, pids)))
    await until(held, lambda now: now[0] <= before[0] and now[1] <= before[1])
