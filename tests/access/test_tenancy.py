"""To a tenant, the agents, providers and workflows of another do not exist."""

import pytest

import sojourn
from sojourn_server.config import load
from sojourn_server.errors import StartupError
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.access.support import TWO_TENANTS, fault, secret_of, why, workflow
from tests.harness import Client, command, until

ACME = {"tenants": ["acme"]}
PROVIDER = {"base_url": "http://127.0.0.1/v1", "retries": 0}
SHARED = {"model": "open:open", "patience": 0}
OPEN = {"providers": {"open": PROVIDER}, "agents": {"front": SHARED}}
BOUND = {
    "providers": {"open": PROVIDER, "private": PROVIDER | ACME},
    "agents": {
        "front": SHARED
        | {"subagents": ["inner"], "handoffs": ["inner"], "fallback_models": ["private:private"]},
        "inner": {"model": "private:private", **ACME},
    },
    "workflows": {"audit": workflow("inner") | ACME},
}


async def answers(client):
    """All that a tenant learns by trying the names."""
    front, private = {"name": "front"}, {"profile": {"model": "private:private"}}
    await client.CreateSession(session_id="s", agent=front)
    tries = [
        lambda: client.CreateSession(agent={"name": "inner"}),
        lambda: client.CreateSession(agent={"name": "typo"}),
        lambda: client.CreateSession(agent=front | private),
        lambda: client.CreateSession(agent=front | {"tools": {"names": ["inner"]}}),
        lambda: client.CreateSession(agent=front | {"providers": {"names": ["private"]}}),
        lambda: client.submit(command(update_agent={"agent": {"name": "inner"}})),
        lambda: client.run("hi", options=private),
        lambda: client.submit(
            command(start_loop={"spec": {"input": {"text": "x"}, "options": private}})
        ),
        lambda: client.StartWorkflow(name="audit"),
    ]
    refusals = [(await fault(each())).failure for each in tries]
    (agent := (await client.session()).agent).ClearField("revision_time")
    return refusals, agent, await client.ListTools(session_id="s")


async def test_another_tenants_names_are_answered_as_missing_ones_are(start):
    bound = await start(tokens=TWO_TENANTS, config=BOUND)
    without = await start(tokens=TWO_TENANTS, config=OPEN)
    assert await answers(bound["rival"]) == await answers(without["rival"])
    assert (await bound["acme"].run("hi", agent={"name": "inner"})).turn.result.text


async def test_no_subagent_handoff_or_fallback_leads_to_another_tenant(start):
    def script(request):
        if request.text == "fail" and request.model == "open":
            return Reply(status=503)
        if request.results or request.model == "private":
            return "ok"
        return Reply(calls=[Call("inner", {"task": "Go."}), Call("handoff", {"agent": "inner"})])

    site = await start(script, TWO_TENANTS, config=BOUND)
    for tenant, models in {"rival": {"open"}, "acme": {"open", "private"}}.items():
        for text in ("go", "fail"):
            before = len(site.model.requests)
            await site[tenant].run(text, text, agent={"name": "front"})
            assert {request.model for request in site.model.requests[before:]} == models


async def test_an_export_does_not_bring_its_agent_to_another_tenant(start, tmp_path):
    site = await start(tokens=TWO_TENANTS, config=BOUND)
    async with (
        sojourn.AsyncClient(site.server.address, token=secret_of("acme")) as acme,
        sojourn.AsyncClient(site.server.address, token=secret_of("rival")) as rival,
    ):
        for options, refusal in [
            ({"agent": "inner"}, "AGENT_NOT_FOUND"),
            ({"agent": "front", "model": "private:private"}, "NOT_ALLOWED"),
        ]:
            await acme.session(**options).export(tmp_path / refusal)
            with pytest.raises(sojourn.SojournError) as refused:
                await rival.import_session(tmp_path / refusal)
            assert refused.value.reason == refusal


async def test_a_workflow_under_way_stops_asking_a_judge_that_is_no_longer_its_tenants(tmp_path):
    def server(script, bound):
        flow = workflow("front") | bound
        flow["steps"]["only"]["checks"] = ["judge"]
        config = OPEN | {
            "providers": {"open": PROVIDER, "private": PROVIDER | bound},
            "checks": {"judge": {"judge": "private:private", "criteria": "Good."}},
            "workflows": {"audit": flow},
            "tenants": {"acme": {}},
        }
        return ScriptedServer(script, config, store=str(tmp_path / "sojourn.db"))

    async with server([Reply(stall=True)], {}) as before, Client(before.address) as client:
        await client.StartWorkflow(name="audit", session_id="s")
        await until(lambda: before.model.requests)
    async with server(["done"], ACME) as after, Client(after.address) as client:
        (wait,) = (await until(client.session, lambda session: session.waits)).waits
        assert wait.provider.name == "judge"
        assert [request.model for request in after.model.requests] == ["open"]


async def test_no_names_are_listed_where_a_caller_may_not_know_them_all(start, issuer):
    site = await start(config=BOUND, jwt=issuer.config())
    client = site.bearing(issuer.token(agents=["typo"], scope="chat configure"))
    assert "front" not in (await fault(client.CreateSession(agent={"name": "typo"}))).message
    assert "audit" not in (await fault(client.StartWorkflow(name="typo"))).message


async def test_where_all_agents_are_named_a_request_must_name_one(serve):
    client, model = await serve(agents={"support": {}}, workflows={"flow": workflow("support")})
    refused = await fault(client.run("hi"))
    assert refused.reason == "AGENT_NOT_FOUND" and "only support" in refused.message
    assert await why(client.attach()) == "AGENT_NOT_FOUND" and not model.requests
    await client.StartWorkflow(name="flow", session_id="s")
    assert (
        await until(client.session, lambda s: s.HasField("last_result"))
    ).last_result.output_json
    assert "default" in load({}).agents and "default" in load(OPEN, model="demo:echo").agents


JUDGED = {"steps": {"only": {"participant": "front", "task": "Do it.", "checks": ["judge"]}}}
MISTAKES = [
    ({"agents": {"all": {"model": "private:m"}}}, r"agents.all: it needs \[providers.private\]"),
    ({"agents": {"typo": {"tenants": ["acne"]}}}, "agents.typo: no token .* 'acne'"),
    ({"agents": {"none": {"tenants": []}}}, "agents.none: .*tenants"),
    (
        {"agents": {"theirs": {"tenants": ["rival"], "handoffs": ["inner"]}}},
        r"agents.theirs: it names \[agents.inner\]",
    ),
    ({"workflows": {"all": workflow("inner")}}, r"workflows.all: it needs \[agents.inner\]"),
    (
        {
            "workflows": {"all": JUDGED},
            "checks": {"judge": {"judge": "private:m", "criteria": "?"}},
        },
        r"workflows.all: it needs \[providers.private\]",
    ),
    ({"tokens": {"rival": {"agents": ["inner"]}}}, r"tokens.rival: \[agents.inner\] is not for"),
]


@pytest.mark.parametrize(("mistake", "complaint"), MISTAKES)
def test_a_binding_that_cannot_work_is_refused_at_start_up(mistake, complaint):
    tokens = {name: {"token_env": "TOKEN", "tenant": name} for name in TWO_TENANTS}
    with pytest.raises(StartupError, match=complaint):
        load(BOUND | {"tokens": tokens}, **mistake)
