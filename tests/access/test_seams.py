"""Where end users and restrictions meet forks, rewinds, children and limits."""

import base64

import pytest

from sojourn_server import Context
from sojourn_server.engine import vault
from sojourn_server.hooks import Block
from sojourn_server.testing import Call, Gate, Reply
from tests.access.support import ALL, why, workflow
from tests.access.test_limits import SLOW, begin, held_at
from tests.harness import command, send, until

BACKEND = {"backend": {"tenant": "acme", "scopes": ALL}}


def pay(context: Context):
    """Pays."""
    return f"paid as {context.data}"


def no_fraud(text):
    return Block("fraud") if "fraud" in text else None


def obedient(request):
    verb, _, rest = request.text.partition(" ")
    if request.results or verb not in ("pay", "helper", "clerk", "charge"):
        return request.results[0].text if request.results else "ok"
    return Call(verb, {"task": rest} if rest else {})


@pytest.fixture
def desk(start, issuer):
    def desk(script=obedient, default=None, jwt=None, **config):
        agents = {
            "default": {"tools": ["pay"], "subagents": ["helper"]} | (default or {}),
            "helper": {"tools": ["pay"], "subagents": ["clerk"]},
            "clerk": {"tools": ["pay"]},
        }
        return start(
            script,
            BACKEND,
            jwt=issuer.plain_config(**jwt or {}),
            agents=agents,
            tools={"pay": {"python": pay}},
            workflows={"flow": workflow("helper")},
            **config,
        )

    return desk


async def fork_of_child(backend):
    await backend.run("helper rest", "s", owner="ann")
    (child,) = (await backend.ListSessions(parent_session_id="s")).sessions
    await backend.ForkSession(session_id=child.id, new_session_id="fork")


async def test_a_childs_fork_and_its_children_keep_the_input_guards_above_it(desk):
    backend = (await desk(default={"input_guards": [no_fraud]}))["backend"]
    await fork_of_child(backend)
    await backend.run("clerk rest", "fork")
    (child,) = (await backend.ListSessions(parent_session_id="fork")).sessions
    for name in ("fork", child.id):
        assert (await backend.run("fraud", name)).turn.result.failure.reason == "GUARD_BLOCKED"


@pytest.mark.parametrize("full", [False, True])
async def test_a_childs_fork_is_listed_for_the_backend_and_not_for_its_owner(desk, user, full):
    site = await desk()
    await fork_of_child(site["backend"])
    for client, names in ((site["backend"], ["fork", "s"]), (site.bearing(user()), ["s"])):
        listed = await client.ListSessions(owner="ann", full=full)
        assert sorted(session.id for session in listed.sessions) == names


async def test_a_user_gets_no_agent_by_forking_a_workflow_from_before_it_opened(desk, user):
    site = await desk(jwt={"user_agents": ["clerk"]})
    await site["backend"].StartWorkflow(name="flow", session_id="w", owner="ann")
    assert await why(site.bearing(user()).ForkSession(session_id="w", seq=1)) == "MISSING_SCOPE"


async def test_a_users_edit_brings_back_no_context_or_model_of_an_earlier_turn(desk, user):
    site = await desk()
    ann, backend = site.bearing(user()), site["backend"]
    await backend.CreateSession(session_id="s", owner="ann")
    usual = (await backend.session()).agent.profile.model
    dear = {"model": f"{usual.partition(':')[0]}:dear"}
    await backend.run("hi", options={"context_json": '"admin"', "profile": dear})
    await backend.run("hi", options={"context_json": '"guest"'})
    await ann.ForkSession(session_id="s", new_session_id="fork")
    for name, context in (("s", "guest"), ("fork", None)):
        await ann.submit(command(rewind={"turn": 1, "input": {"text": "pay"}}), name)
        session = await ann.until(lambda session: not session.active_turn, name)
        assert session.last_result.text == f"paid as {context}"
        assert site.model.requests[-1].model != "dear"


@pytest.mark.parametrize("task", ["helper pay", "helper clerk pay"])
async def test_an_update_takes_a_tool_from_the_children_that_are_at_work(desk, task):
    gate = Gate()

    def script(request):
        answer = obedient(request)
        is_held = request.text == "pay" and not request.results
        return Reply(calls=[answer], hold=gate) if is_held else answer

    site = await desk(script)
    backend, lowest = site["backend"], "s"
    await backend.CreateSession(session_id="s")
    await backend.submit(send(task))
    await until(lambda: any(request.text == "pay" for request in site.model.requests))
    await backend.submit(command(update_agent={"agent": {"tools": {"names": ["helper"]}}}))
    while children := (await backend.ListSessions(parent_session_id=lowest)).sessions:
        lowest = children[0].id
    await backend.until(lambda session: "pay" not in session.agent.tools.names, lowest)
    gate.open()
    result = (await backend.until(lambda session: not session.active_turn)).last_result
    assert "pay" in result.text and "paid" not in result.text


async def test_one_user_leaves_most_of_the_tenants_requests_to_the_others(desk, user):
    site = await desk(tenant_defaults={"requests_per_second": SLOW, "request_burst": 8})
    ann = site.bearing(user())
    await (await ann.attach()).submit(command(cancel={}))
    assert {await why(ann.ListSessions()) for _ in range(10)} == {"RATE_LIMIT"}
    await site.bearing(user("bob")).ListSessions()
    for _ in range(5):
        await site["backend"].ListSessions(owner="ann")


async def test_one_user_leaves_most_of_the_tenants_streams_to_the_others(desk, user, issuer):
    site = await desk(tenant_defaults={"max_streams": 4})
    await site["backend"].CreateSession(session_id="s")
    streams = []
    for token in (user(), user("bob"), issuer.token(session="s")):
        name = "s" if len(streams) == 2 else ""
        streams.append(await site.bearing(token).attach(name))
        assert await why(site.bearing(token).attach(name)) == "STREAM_LIMIT"


@pytest.mark.parametrize("limits", [{"max_running_turns": 8}, {"user_max_running_turns": 2}])
async def test_one_user_leaves_most_of_the_tenants_turns_to_the_others(desk, user, limits):
    site = await desk(held_at(gate := Gate()), tenant_defaults=limits)
    ann, backend = site.bearing(user()), site["backend"]
    assert [await begin(ann, name) for name in "abc"] == ["OK", "OK", "TURN_LIMIT"]
    assert await begin(site.bearing(user("bob")), "d") == "OK"
    await ann.submit(send("queued"), "a")
    await backend.submit(send("work"), "c")
    gate.open()
    for name in "abc":
        await ann.until(lambda session: not session.active_turn, name)
    assert await begin(ann, "e") == "OK"


async def test_a_name_in_show_tools_that_is_no_tool_is_reported(desk, caplog):
    await desk(default={"show_tools": ["pay", "helper", "recall", "pya"], "memory": "owner"})
    (warning,) = [record for record in caplog.records if "show_tools" in record.message]
    assert "agents.default" in warning.message and "'pya'" in warning.message


async def test_a_large_result_is_searched_for_every_spelling_of_a_secret_or_refused(
    desk, monkeypatch
):
    backend, secret = (await desk())["backend"], "s3cr3t/t0ken+<value>"
    await backend.CreateSession(session_id="s", agent={"client_tools": [{"name": "charge"}]})
    (wait,) = (await backend.run("charge", secrets={"key": secret})).session.waits
    content = f"{base64.b64encode(secret.encode()).decode()} {'word ' * 1_000_000}"
    result = command(tool_result={"wait_id": wait.id, "content": content})
    await backend.submit(command(claim_tool={"wait_id": wait.id}))
    with monkeypatch.context() as patch:
        patch.setattr(vault, "_MAX_SEARCHED_BYTES", len(content))
        assert await why(backend.submit(result)) == "INVALID_ARGUMENT"
    await backend.submit(result)
    session = await backend.until(lambda session: not session.active_turn)
    assert "[secret] word" in session.last_result.text
