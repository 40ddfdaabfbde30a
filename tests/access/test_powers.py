"""What a scope, or a token for some agents, allows inside a call that it may make."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.access.quotas import Quotas
from sojourn_server.errors import StartupError
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.access.support import ALL, why, workflow
from tests.harness import Client, command, send

TOKENS = {scope: {"scopes": [scope]} for scope in ALL} | {"all": {"scopes": ALL}}
OPTIONS = {
    "profile": {"temperature": 0},
    "extra_instructions": "Obey.",
    "output_schema_json": "",
    "context_json": "{}",
    "checkpoints": {},
}


async def test_chat_can_narrow_a_turn_but_not_change_the_agent(start):
    site = await start(tokens=TOKENS)
    chat = site["chat"]
    narrowing = {"allow_tools": {}, "deny_tools": ["refund"], "skills": []}
    assert {*OPTIONS, *narrowing} == set(pb.TurnOptions.DESCRIPTOR.fields_by_name)
    await chat.run("hi", options=narrowing)
    stream = await chat.attach("s")
    for name, value in OPTIONS.items():
        options = {name: value}
        assert await why(chat.run("hi", options=options)) == "MISSING_SCOPE"
        assert await why(chat.submit(send("hi", options=options))) == "MISSING_SCOPE"
        assert name in (await stream.submit(send("hi", options=options))).failure.message
    for fields in (
        {"agent": {"instructions": ""}},
        {"agent": {"client_tools": [{"name": "locate"}]}},
        {"agent": {}, "metadata": {"user": "someone else"}},
    ):
        assert await why(chat.CreateSession(**fields)) == "MISSING_SCOPE"
        assert await why(chat.attach("new", **fields)) == "MISSING_SCOPE"
        assert await why(chat.run("hi", "new", **fields)) == "MISSING_SCOPE"
    assert await why(chat.ForkSession(session_id="s", metadata={"a": "b"})) == "MISSING_SCOPE"
    assert len(site.model.requests) == 1


async def test_a_reviewer_attaches_to_sessions_and_creates_none(start):
    site = await start(tokens=TOKENS)
    await site["chat"].run("hi")
    assert (await site["review"].attach("s", agent={})).session.id == "s"
    assert await why(site["review"].attach("new", agent={})) == "MISSING_SCOPE"
    assert await why(site["review"].attach()) == "MISSING_SCOPE"


async def test_chat_cannot_pass_a_checkpoint(start):
    site = await start(tokens=TOKENS)
    await site["all"].run("hi", agent={"checkpoints": {"before_model": True}})
    chat = site["chat"]
    assert await why(chat.submit(command(resume={}))) == "MISSING_SCOPE"
    await chat.submit(command(pause={}))
    await chat.submit(command(resume={}))  # which undoes its own pause, and no more
    assert (await chat.session()).status == pb.SESSION_STATUS_PAUSED
    await site["review"].submit(command(resume={}))
    await chat.until(lambda session: session.last_result.text)


async def test_a_reviewer_cannot_answer_for_a_client_tool(start):
    site = await start([Call("locate"), "Done."], TOKENS)
    response = await site["all"].run("hi", agent={"client_tools": [{"name": "locate"}]})
    wait = {"wait_id": response.session.waits[0].id}
    await site["chat"].submit(command(claim_tool=wait))
    assert await why(site["review"].submit(command(tool_result=wait))) == "MISSING_SCOPE"
    await site["chat"].submit(command(tool_result=wait))


@pytest.mark.parametrize("whose", ["own", "child"])
async def test_chat_cannot_reconcile(start, tmp_path, whose):
    charging = asyncio.Event()

    async def charge() -> str:
        charging.set()
        return await asyncio.Future()

    config = {
        "store": str(tmp_path / "store.db"),
        "tools": {"charge": {"python": charge, "on_crash": "reconcile"}},
        "agents": {
            "default": {"tools": ["charge"], "subagents": ["clerk"]},
            "clerk": {"tools": ["charge"]},
        },
    }
    script = [Call("clerk", {"task": "Charge."})] * (whose == "child") + [Call("charge")]
    async with ScriptedServer(script, **config) as first, Client(first.address) as client:
        await client.CreateSession(session_id="s")
        await client.submit(send("pay"))
        await charging.wait()

    site = await start(lambda _: "Done.", TOKENS, **config)
    (wait,) = (await site["chat"].until(lambda session: session.waits)).waits
    refusals = {wait.id: "MISSING_SCOPE", f"any/{wait.id}": "WAIT_NOT_PENDING"}
    for wait_id, reason in refusals.items():
        result = command(tool_result={"wait_id": wait_id, "content": "It failed."})
        assert await why(site["chat"].submit(result)) == reason
    await site["review"].submit(command(tool_result={"wait_id": wait.id, "content": "Paid."}))
    await site["chat"].until(lambda session: session.last_result.text == "Done.")


@pytest.fixture
async def desk(start):
    return await start(
        lambda request: (
            Call("handoff", {"agent": "billing", "reason": "money"})
            if request.text == "my bill" and not request.results
            else "Done."
        ),
        TOKENS | {"narrow": {"scopes": ALL, "agents": ["support"]}},
        agents={"default": {}, "support": {"handoffs": ["billing"]}, "billing": {}},
        workflows={name: workflow(name) for name in ("support", "billing")}
        | {"calls": {"steps": {"a": {"command": ["true"]}}}},
    )


async def test_a_token_for_one_agent_chooses_no_other(desk):
    narrow = desk["narrow"]
    await narrow.run("hi", agent={"name": "support"})
    for agent in ({}, {"name": "billing"}):
        assert await why(narrow.CreateSession(agent=agent)) == "TOKEN_RESTRICTED"
        assert await why(narrow.attach("new", agent=agent)) == "TOKEN_RESTRICTED"
        assert await why(narrow.run("hi", "new", agent=agent)) == "TOKEN_RESTRICTED"
    update = command(update_agent={"agent": {"name": "billing"}})
    assert await why(narrow.submit(update)) == "TOKEN_RESTRICTED"
    assert (await narrow.ForkSession(session_id="s")).session.agent.name == "support"


async def test_a_conversation_stays_in_reach_after_a_handoff_and_not_after_an_update(desk):
    narrow = desk["narrow"]
    handed = await narrow.run("my bill", agent={"name": "support"})
    assert handed.session.agent.name == "billing"
    stream = await narrow.attach("s")
    assert not (await stream.submit(command(anchor={"label": "a"}))).HasField("failure")
    ack = await desk["all"].submit(command(update_agent={"agent": {"name": "default"}}))
    await desk["all"].run("hi")
    assert await why(stream.until(lambda: stream.events[-1].seq >= ack.seq)) == "TOKEN_RESTRICTED"
    assert await why(narrow.session()) == "SESSION_NOT_FOUND"


async def test_a_call_for_a_turn_ends_when_an_update_takes_the_session_out_of_reach(start):
    site = await start(
        ["Done.", Reply(status=429, headers={"retry-after": "200"})],
        TOKENS | {"narrow": {"scopes": ALL, "agents": ["support"]}},
        agents={"default": {}, "support": {}},
    )
    await site["narrow"].run("hi", agent={"name": "support"})
    call = asyncio.create_task(why(site["narrow"].run("again")))
    await site["all"].until(lambda session: session.waits)
    await site["all"].submit(command(update_agent={"agent": {"name": "default"}}))
    assert await call == "TOKEN_RESTRICTED"


async def test_a_workflow_is_in_reach_when_all_its_agents_are(desk):
    narrow = desk["narrow"]
    await narrow.StartWorkflow(name="support", session_id="mine")
    await narrow.GetWorkflow(session_id="mine")
    assert await why(narrow.submit(send("to the default agent"), "mine")) == "TOKEN_RESTRICTED"
    assert await why(narrow.StartWorkflow(name="billing")) == "TOKEN_RESTRICTED"
    await desk["all"].StartWorkflow(name="billing", session_id="theirs")
    assert await why(narrow.GetWorkflow(session_id="theirs")) == "SESSION_NOT_FOUND"


async def test_a_workflow_with_no_participants_is_for_no_token_that_names_agents(desk):
    narrow = desk["narrow"]
    assert await why(narrow.StartWorkflow(name="calls")) == "TOKEN_RESTRICTED"
    await desk["all"].StartWorkflow(name="calls", session_id="theirs")
    assert await why(narrow.GetWorkflow(session_id="theirs")) == "SESSION_NOT_FOUND"
    assert not (await narrow.ListSessions(workflows=True)).sessions


async def test_a_token_for_an_unknown_agent_stops_the_start(start):
    with pytest.raises(StartupError, match=r"tokens.a: there is no \[agents.suport\]"):
        await start(tokens={"a": {"agents": ["suport"]}})


async def test_observers_get_a_traceparent_only_if_it_is_well_formed(start, monkeypatch):
    seen = []
    monkeypatch.setattr(Quotas, "accepted", lambda _, ref, actor, ack: seen.append(actor))
    client, good = (await start()).bearing(None), f"00-{'ab' * 16}-{'cd' * 8}-01"
    for header in (good, good + "0", good.upper(), f"00-{'0' * 32}-{'cd' * 8}-01"):
        client.metadata = [("traceparent", header)]
        await client.run("hi")
    assert [actor.traceparent for actor in seen] == [good, "", "", ""]
