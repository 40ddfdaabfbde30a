"""What is taken from a session stays taken, and what a deliberate update gives back."""

import asyncio

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.engine import vault
from sojourn_server.testing import Call, Reply, ScriptedModel, ScriptedServer
from tests.access.support import ALL, why, workflow
from tests.harness import Client, command, send, steer, until

TOKENS = {"backend": {"scopes": ALL}, "weak": {}}


def pay(context: Context):
    """Pays."""
    return f"{context.data} {sorted(context.secrets)}"


TOOLS = {name: {"python": pay} for name in ("pay", "look", "new")}


def obedient(request):
    verb, _, rest = request.text.partition(" ")
    if request.results or verb not in request.tools:
        return Reply(request.results[0].text if request.results else "ok", usage=(100, 0))
    return Reply(calls=[Call(verb, {"task": rest} if rest else {})], usage=(100, 0))


async def outcome(client, session_id, text="hi"):
    return (await client.run(text, session_id)).turn.result.failure.reason or "ok"


async def fork(client, session_id="s", **fields):
    return (await client.ForkSession(session_id=session_id, **fields)).session


async def test_an_update_replaces_only_the_restrictions_that_it_names():
    agents = {"default": {"tools": ["pay", "look"]}, "other": {"tools": ["pay", "new"]}}
    async with (
        ScriptedServer(obedient, tools=TOOLS, agents=agents) as server,
        sojourn.AsyncClient(server.address) as client,
    ):
        few = pb.TurnLimits(max_steps=3)
        session = client.session(server_tools=["look"], limits=few, max_session_tokens=500)

        async def after(**update):
            await session.update(**update)
            spec = (await session.info()).agent
            tools = [tool.name for tool in await session.tools() if tool.name in TOOLS]
            return tools, spec.limits.max_steps, spec.max_session_tokens

        assert await after(agent="other") == (["new"], 3, 500)
        assert await after(agent="default") == (["look"], 3, 500)
        assert await after(max_session_tokens=900) == (["look"], 3, 900)
        assert await after(server_tools=["pay"]) == (["pay"], 3, 900)
        assert await after(agent="other") == (["pay", "new"], 3, 900)
        assert await after(agent="default", limits={"max_steps": 9}) == (["pay"], 9, 900)
        assert await after(lift_restrictions=True) == (["pay", "look"], 200, 0)


async def test_a_tool_that_the_config_adds_reaches_only_sessions_that_kept_all(tmp_path):
    settings = {"store": str(tmp_path / "sojourn.db"), "tools": TOOLS}
    async with (
        ScriptedServer(agents={"default": {"tools": ["pay"]}}, **settings) as server,
        Client(server.address) as client,
    ):
        await client.CreateSession(session_id="all")
        await client.CreateSession(session_id="listed", agent={"tools": {"names": ["pay"]}})
    async with (
        ScriptedServer(agents={"default": {"tools": ["pay", "new"]}}, **settings) as server,
        Client(server.address) as client,
    ):
        for name, tools in {"all": ["pay", "new"], "listed": ["pay"]}.items():
            await client.submit(command(update_agent={"agent": {"name": "default"}}), name)
            assert (await client.session(name)).agent.tools.names == tools


async def test_forks_of_a_weak_caller_spend_one_budget_even_all_at_once(start):
    site = await start(obedient, TOKENS, agents={"default": {"max_session_tokens": 500}})
    weak = site["weak"]
    assert await outcome(weak, "s") == "ok"
    forks = [await fork(weak, seq=1) for _ in range(20)]
    outcomes = await asyncio.gather(*(outcome(weak, each.id) for each in forks))
    assert sorted(outcomes) == ["SESSION_BUDGET"] * 16 + ["ok"] * 4
    for each in forks:
        await site["backend"].DeleteSession(session_id=each.id)
    assert await outcome(weak, "s") == "SESSION_BUDGET"
    assert await outcome(weak, (await fork(weak, seq=1)).id) == "SESSION_BUDGET"
    assert await why(weak.submit(command(compact={}))) == "SESSION_BUDGET"
    assert len(site.model.requests) == 5


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_a_fork_that_is_stopped_holds_up_no_other(start, how):
    site = await start([Reply(stall=True), "ok"], TOKENS)
    backend, weak = site["backend"], site["weak"]
    await backend.CreateSession(session_id="s", agent={"max_session_tokens": 500})
    first, second = await fork(weak), await fork(weak)
    await weak.submit(send("hi"), first.id)
    await until(lambda: site.model.requests)
    await weak.submit(send("hi"), second.id)
    if how == "cancel":
        await weak.submit(command(cancel={}), first.id)
    else:
        await backend.DeleteSession(session_id=first.id)
    await until(lambda: weak.session(second.id), lambda each: each.last_result.text == "ok")


async def test_what_was_spent_before_a_budget_was_set_counts_against_it(start):
    site = await start(obedient, TOKENS)
    for _ in range(3):
        await outcome(site["weak"], "s")
    await site["backend"].submit(command(update_agent={"agent": {"max_session_tokens": 500}}))
    forks = [await fork(site["weak"], seq=1) for _ in range(4)]
    outcomes = [await outcome(site["weak"], each.id) for each in forks]
    assert outcomes == ["ok", "ok", "SESSION_BUDGET", "SESSION_BUDGET"]


async def test_a_backends_forks_each_go_on_from_what_has_been_spent(start):
    backend = (await start(obedient, TOKENS, tools=TOOLS, agents={"default": {"tools": ["pay"]}}))[
        "backend"
    ]
    await outcome(backend, "s")
    await backend.submit(command(update_agent={"agent": {"max_session_tokens": 200, "tools": {}}}))
    for each in [await fork(backend, seq=1), await fork(backend, seq=1)]:
        assert not each.agent.tools.names
        assert [await outcome(backend, each.id) for _ in range(2)] == ["ok", "SESSION_BUDGET"]


async def test_a_fork_cannot_go_back_to_earlier_labels_or_an_earlier_context(start):
    site = await start(obedient, TOKENS, tools=TOOLS, agents={"default": {"tools": ["pay"]}})
    backend, weak = site["backend"], site["weak"]
    await backend.run("hi", metadata={"role": "admin"}, options={"context_json": '"admin"'})
    guest = await fork(backend, metadata={"role": "guest"})
    earlier = await fork(weak, guest.id, seq=guest.forked_from.seq)
    assert earlier.metadata == {"role": "guest"}
    stream = await weak.attach(earlier.id)
    await stream.submit(steer("pay"))
    assert (await stream.result()).text == "None []"


async def test_a_child_that_is_messaged_directly_spends_its_parents_budget(start):
    agents = {"default": {"subagents": ["helper"], "max_session_tokens": 400}, "helper": {}}
    site = await start(obedient, TOKENS, agents=agents)
    weak = site["weak"]
    assert await outcome(weak, "s", "helper hi") == "ok"
    (child,) = (await site["backend"].ListSessions(parent_session_id="s")).sessions
    assert [await outcome(weak, child.id) for _ in range(2)] == ["ok", "SESSION_BUDGET"]
    assert await outcome(weak, "s") == "SESSION_BUDGET"


async def test_a_late_steer_keeps_the_context_and_for_a_while_the_secrets(start, monkeypatch):
    site = await start(obedient, TOKENS, tools=TOOLS, agents={"default": {"tools": list(TOOLS)}})
    options = {"context_json": "7", "deny_tools": ["new"]}
    await site["backend"].run("hi", options=options, secrets={"key": "a-long-secret"})
    stream = await site["weak"].attach("s")

    async def late():
        await stream.submit(steer("pay"))
        return (await stream.result()).text

    monkeypatch.setattr(vault, "LATE_STEER_SECONDS", 0)
    assert await late() == "7 ['key']"
    await until(late, lambda text: text == "7 []")
    assert not any("new" in request.tools for request in site.model.requests)
    assert (await site["weak"].run("pay")).turn.result.text == "None []"


async def test_a_provider_that_is_taken_from_an_agent_gets_nothing_more(tmp_path):
    def server(**agent):
        providers = {name: {"base_url": "http://127.0.0.1/v1"} for name in ("ours", "theirs")}
        config = {"providers": providers, "agents": {"default": {"model": "theirs:own", **agent}}}
        return ScriptedServer(model, config, store=str(tmp_path / "sojourn.db"))

    async def models(client):
        before = len(model.requests)
        for session_id in ("s", (await fork(client, seq=1)).id):
            assert await outcome(client, session_id) == "ok"
        await client.submit(command(reset={"summarize": True}))
        await until(client.events, lambda events: events[-1].HasField("context_reset"))
        return {request.model for request in model.requests[before:]}

    with ScriptedModel(obedient) as model:
        async with server(providers=["ours"]) as granted, Client(granted.address) as client:
            await client.CreateSession(session_id="s", agent={"profile": {"model": "ours:big"}})
            assert await models(client) == {"big"}
        async with server() as withdrawn, Client(withdrawn.address) as client:
            assert await models(client) == {"own"}
            assert "theirs:own" in {each.reply_started.stand_in for each in await client.events()}
        async with server(providers=["ours"]) as granted, Client(granted.address) as client:
            assert await models(client) == {"big"}


async def test_a_session_with_none_of_its_agents_providers_asks_no_model(serve):
    client, model = await serve(obedient, agents={"default": {}, "echo": {"model": "demo:other"}})
    only_demo = {"providers": {"names": ["demo"]}}
    assert await why(client.CreateSession(agent=only_demo)) == "NOT_ALLOWED"
    await client.CreateSession(session_id="s", agent={"name": "echo", **only_demo})
    await client.submit(command(update_agent={"agent": {"name": "default"}}))
    assert await outcome(client, "s") == "NOT_ALLOWED"
    other = {"profile": {"model": "scripted:other"}}
    assert await why(client.run("hi", options=other)) == "NOT_ALLOWED"
    assert await why(client.CreateSession(agent={"providers": {"names": ["?"]}})) == "NOT_ALLOWED"
    assert not model.requests


async def test_a_workflows_participants_are_bound_by_its_session(serve):
    flow = workflow("default")
    flow["steps"]["second"] = {"participant": "default", "task": "Again.", "after": ["only"]}
    client, model = await serve(
        [Reply(stall=True), "first", "second"],
        tools=TOOLS,
        agents={"default": {"tools": ["pay", "look"]}},
        workflows={"flow": flow},
    )
    await client.StartWorkflow(name="flow", session_id="s")
    await until(lambda: model.requests)
    await client.submit(command(update_agent={"agent": {"tools": {"names": ["look"]}}}))
    await client.submit(command(replace_participant={"step": "only"}))
    await until(client.session, lambda session: session.HasField("last_result"))
    assert ["pay" in request.tools for request in model.requests] == [True, False, False]


async def test_an_import_keeps_the_restrictions(tmp_path):
    agents = {"default": {"tools": ["pay", "look"]}, "other": {"tools": ["pay"]}}
    async with (
        ScriptedServer(obedient, tools=TOOLS, agents=agents) as server,
        sojourn.AsyncClient(server.address) as client,
    ):
        session = client.session(server_tools=["look"], max_session_tokens=100)
        await session.call("hi")
        await session.export(tmp_path / "export")
        copy = await client.import_session(tmp_path / "export", id="copy")
        await copy.update(agent="other")
        assert not await copy.tools()
        with pytest.raises(sojourn.TurnFailedError, match="max_session_tokens"):
            await copy.call("hi")


async def test_a_session_does_not_follow_its_agent_to_the_demo(start):
    site = await start(lambda request: "Real.")
    client = site.bearing(None)
    await client.run("hi")
    await site.server.server.reload(model="demo:echo", agents={"default": {"instructions": "New."}})
    assert (await client.run("again")).turn.result.text == "Real."
    assert site.model.requests[-1].instructions == "New."
    assert "demo:echo" in (await client.run("hi", "new")).turn.result.text
    chosen = {"profile": {"model": "scripted:model"}}
    assert await why(client.CreateSession(agent=chosen)) == "NOT_ALLOWED"
