"""What a webhook is told, and of what."""

import json
import os
import threading
import tomllib
from http.server import HTTPServer

import httpx
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply, ScriptedServer
from tests.harness import Client, command, send, until
from tests.manual.pages import blocks
from tests.operations.support import AGENTS, approve, respond, running, settled
from tests.operations.support import SECRET as CONTENT
from tests.webhooks.support import all_sent, is_signed, owed

PAGE = "docs/webhooks.md"
HELLO = {"text": "hello"}
PAYING_HELPER = {"agents": AGENTS["agents"] | {"helper": {"tools": ["pay"]}}}


def helper_pays(request):
    is_helper = "helper" not in request.tools
    return Call("pay", {}) if is_helper and not request.results else respond(request)


async def test_a_review_and_each_end_of_a_turn_are_signed_and_hold_no_content(receiver, store):
    async with running(respond, store, webhooks={"hook": receiver.section()}) as client:
        await client.run(f"pay {CONTENT}")
        (wait,) = (await client.session()).waits
        (review,) = await receiver.got(1)
        await approve(client)
        failure = (await client.run("fail")).turn.result.failure
        await client.run("pay")
        await client.submit(command(cancel={}))
        await all_sent(store)
        events = await client.events()
    event = events[review.data["seq"] - 1]
    assert (event.wait_started.wait, event.time.ToJsonString()) == (wait, review.timestamp)
    (documented,) = map(json.loads, blocks(PAGE, "json"))
    own = {"session_id": "s", "seq": event.seq, "wait_id": wait.id, "tool": "pay"}
    assert review.data == documented["data"] | own
    in_order = sorted(receiver.requests, key=lambda each: each.data["seq"])
    assert [(each.type, each.data["turn"], each.data.get("reason")) for each in in_order] == [
        ("wait.review", 1, None),
        ("turn.completed", 1, None),
        ("turn.failed", 2, failure.reason),
        ("wait.review", 3, None),
        ("turn.cancelled", 3, None),
    ]
    assert len({each.id for each in in_order}) == 5
    assert all(is_signed(each) and CONTENT.encode() not in each.raw for each in in_order)


async def test_a_wait_that_nobody_answers_is_not_sent(receiver, store):
    script = ["Hello.", Reply(status=503, headers={"retry-after": "3600"})]
    agents = {"default": {"patience": "1d"}, "helper": {}}
    async with running(script, store, agents=agents, webhooks={"a": receiver.section()}) as client:
        await client.run("hello")
        await client.submit(send("again"))
        await client.until(lambda session: session.waits)
        await all_sent(store)
    assert receiver.told == [("turn.completed", "s")]


async def test_a_childs_review_is_sent_once_as_the_topmost_sessions(receiver, store):
    webhooks = {"hook": receiver.section()}
    async with running(helper_pays, store, webhooks=webhooks, **PAYING_HELPER) as client:
        await client.run("delegate")
        (review,) = await receiver.got(1)
        answer = {"wait_id": review.data["wait_id"], "decision": pb.DECISION_APPROVE}
        await client.submit(command(review=answer), review.data["session_id"])
        await settled(client)
        await all_sent(store)
        assert receiver.told == [("turn.completed", "s"), ("wait.review", "s")]
        # No parent shows what a child does for a client of its own.
        await client.RunTurn(session_id=(child := review.data["child_session_id"]), input=HELLO)
        await approve(client, child)
        await all_sent(store)
    assert sorted(each.type for each in receiver.requests[2:]) == ["turn.completed", "wait.review"]
    assert {each.data["session_id"] for each in receiver.requests[2:]} == {child}


async def test_a_workflow_tells_of_its_steps_waits_and_of_its_end(receiver, store):
    webhooks = {"hook": receiver.section(workflows=["job"])}
    async with running(helper_pays, store, webhooks=webhooks, **PAYING_HELPER) as client:
        await client.run("hello")
        await client.StartWorkflow(name="job", session_id="flow", input_json="{}")
        (review,) = await receiver.got(1)
        await approve(client, "flow")
        await all_sent(store)
    assert receiver.told == [("wait.review", "flow"), ("workflow.completed", "flow")]
    assert [review.data[key] for key in ("agent", "workflow", "step")] == [None, "job", "only"]


async def test_a_workflow_that_an_agent_starts_tells_of_its_end(receiver, store):
    agents = {"default": {"workflows": ["job"]}, "helper": {}}
    script = [Call("job", {"input": {}}), "Worked.", "Done."]
    async with running(script, store, agents=agents, webhooks={"a": receiver.section()}) as client:
        await client.run("hello")
        await all_sent(store)
    told = sorted((each.type, each.data["workflow"]) for each in receiver.requests)
    assert told == [("turn.completed", None), ("workflow.completed", "job")]


async def test_forks_imports_and_histories_send_only_what_happens_later(receiver, store):
    async with running(respond, store, webhooks={"hook": receiver.section()}) as client:
        await client.run("hello")
        await client.run("pay")
        await client.ForkSession(session_id="s", new_session_id="fork")
        data = b"".join([piece.data async for piece in client.ExportSession(session_id="s")])
        await client.stub.ImportSession(iter([pb.ImportSessionRequest(session_id="in", data=data)]))
        history = [{"role": role, "text": "hi"} for role in ("user", "assistant")]
        await client.CreateSession(session_id="old", history=history)
        await all_sent(store)
        assert receiver.told == [("turn.completed", "s"), ("wait.review", "s")]
        receiver.requests.clear()
        await client.run("hello", "fork")
        await approve(client, "in")
        await all_sent(store)
    assert receiver.told == [("turn.completed", "fork"), ("turn.completed", "in")]


async def test_a_webhook_is_kept_to_its_types_agents_and_tenants(receiver, store, monkeypatch):
    for tenant in ("acme", "zenith"):
        monkeypatch.setenv(tenant.upper(), tenant)
    tokens = {name: {"token_env": name.upper(), "tenant": name} for name in ("acme", "zenith")}
    filters = {
        "waits": {"events": ["wait"]},
        "failures": {"events": ["turn.failed"]},
        "helper": {"agents": ["helper"]},
        "acme": {"tenants": ["acme"]},
    }
    webhooks = {
        name: receiver.section(url=f"{receiver.url}&{name}", **keys)
        for name, keys in filters.items()
    }
    async with (
        running(respond, store, webhooks=webhooks, tokens=tokens) as client,
        Client(client.server.address, "acme") as acme,
        Client(client.server.address, "zenith") as zenith,
    ):
        await acme.run("hello", "a")
        await zenith.run("pay", "b")
        await zenith.run("fail", "c")
        await zenith.run("hello", "d", agent={"name": "helper"})
        await all_sent(store)
    told = [(each.data["session_id"], each.path.rpartition("&")[2]) for each in receiver.requests]
    assert sorted(told) == [("a", "acme"), ("b", "waits"), ("c", "failures"), ("d", "helper")]


@pytest.mark.parametrize("rpc", ["DeleteSession", "Erase"])
async def test_what_is_owed_goes_with_its_session(receiver, store, rpc):
    receiver.answer = 500
    async with running(respond, store, webhooks={"hook": receiver.section()}) as client:
        await client.run("hello", owner="ada")
        await receiver.got(1)
        await getattr(client, rpc)(**{"owner": "ada"} if rpc == "Erase" else {"session_id": "s"})
        assert not owed(store)


async def test_the_manuals_receiver_hears_of_a_refund(capsys):
    (sample,), (toml,), names = blocks(PAGE, "python"), blocks(PAGE, "toml"), {"__name__": "it"}
    exec(sample, names)
    with HTTPServer(("127.0.0.1", 0), names["Receiver"]) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            config = tomllib.loads(toml.replace(":8000", f":{http.server_port}"))
            async with (
                ScriptedServer(respond, config, send_webhooks=True, **AGENTS) as server,
                sojourn.AsyncClient(server.address) as client,
                httpx.AsyncClient(trust_env=False, verify=False) as stranger,
            ):
                unsigned = await stranger.post(config["webhooks"]["manager"]["url"], json={})
                assert unsigned.status_code == 401
                await client.session("order-7", agent="default").call("pay")
                await until(lambda: names["seen"])
                _, tool, session_id, wait_id = capsys.readouterr().out.split()
                await client.session(session_id).approve(wait_id)
        finally:
            http.shutdown()
    assert (tool, session_id) == ("pay:", "order-7")


async def test_a_test_of_the_real_config_notifies_nobody(receiver, store):
    del os.environ["WEBHOOK_SECRET"]
    config = {"webhooks": {"hook": receiver.section()}}
    async with (
        ScriptedServer(None, config, store=store) as server,
        Client(server.address) as client,
    ):
        await client.run("hello")
    assert (owed(store), receiver.requests) == ([("hook", 0)], [])
