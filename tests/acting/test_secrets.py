"""Secrets reach the work of their own turn, and a call that lacks one waits for it."""

import asyncio
import os
import sys

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.errors import StartupError
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel, ScriptedServer
from tests.access.support import why
from tests.acting.keyholders import mark, obedient, pay, use
from tests.acting.support import approve, ended, outcomes, results, waits
from tests.harness import Client, ServerProcess, command, model_config, refusal, send, steer, until

OLD, NEW = {"token": "old-token-1"}, {"token": "new-token-2"}


def config(agent=None, **settings):
    """`use` declares nothing, and `pay` declares the token. Agents can delegate twice."""
    tools = {"use": {"python": use}, "pay": {"python": pay, "secrets": ["token"], **settings}}
    agents = {
        "default": {"tools": list(tools), "subagents": ["helper"], **(agent or {})},
        "helper": {"tools": list(tools), "subagents": ["junior"], "description": "Helps."},
        "junior": {"tools": list(tools), "description": "Helps too."},
    }
    return {"tools": tools, "agents": agents}


def bringing(secrets, sent):
    sent.secrets.update(secrets)
    return sent


def give(wait, secrets):
    return command(give_secrets={"wait_id": wait.id}, secrets=secrets)


async def secret_wait(client):
    session = await client.until(lambda s: any(wait.HasField("secret") for wait in s.waits))
    return session.waits[0]


async def test_a_tool_gets_all_of_its_turns_secrets_or_those_that_it_lists(serve):
    client, _ = await serve(obedient, **config())
    done = await client.run("use pay", secrets=OLD | {"other": "another-one"})
    assert done.turn.result.text == f"{mark(**OLD, other='another-one')} | {mark(**OLD)}"
    assert (await client.run("use")).turn.result.text == "none"


async def test_queued_turns_keep_their_own_and_a_steer_replaces_only_the_active_turns(serve):
    gate = Gate()
    script = [Reply([gate]), *[Call("use", {}), "Done."] * 3]
    client, _ = await serve(script, **config())
    stream = await client.attach("s", agent={})
    await stream.submit(bringing(OLD | {"a": "kept-value"}, send("One.")))
    await gate.reached
    await stream.submit(send("Two."))
    await stream.submit(bringing({"b": "third-value"}, send("Three.")))
    await stream.submit(bringing(NEW, steer("Now.")))
    await ended(client)
    got = [result.content for result in await results(client)]
    assert got == [mark(**NEW, a="kept-value"), "none", mark(b="third-value")]


async def test_a_secret_that_was_never_sent_is_named_and_one_command_ends_every_wait_for_it(serve):
    client, _ = await serve(obedient, **config())
    first, second = (await client.run("pay pay", secrets={"tokn": "mistyped"})).session.waits
    assert list(first.secret.names) == ["token"] and second.secret.call.name == "pay"
    assert "'token', which was not sent" in first.reason and "it has 'tokn'" in first.reason
    for wrong in ({}, {"other": "another-one"}):
        assert "waited for: 'token'" in (await refusal(client.submit(give(first, wrong)))).details()
    await client.submit(give(first, NEW))
    assert (await ended(client)).text == f"{mark(**NEW)} | {mark(**NEW)}"


async def test_a_wait_that_nobody_answers_expires_and_the_model_is_told(serve):
    client, _ = await serve(obedient, **config({"question_timeout": 0.05}))
    await client.run("pay")
    assert (await ended(client)).text == "Not run: nobody gave the secret 'token' in time."


@pytest.mark.parametrize("text", ["pay", "helper pay", "helper junior pay"])
@pytest.mark.parametrize("by", ["approval", "give_secrets", "repeat", "steer"])
async def test_hibernation_drops_them_and_fresh_ones_reach_any_depth(serve, text, by):
    client, _ = await serve(obedient, hibernate_after=0, **config(review="always"))
    await client.CreateSession(session_id="s")
    await client.submit(bringing(OLD, send(text, id="first")))
    (review,) = await waits(client)
    for session_id in ("s", *review.id.split("/")[:-1]):
        await client.until(lambda s: s.hibernated, session_id)
    await client.submit(bringing(NEW if by == "approval" else {}, approve(review)))
    if by == "give_secrets":
        await client.submit(give(await secret_wait(client), NEW))
    elif by == "repeat":
        await secret_wait(client)
        assert (await client.submit(bringing(NEW, send(text, id="first")))).duplicate
    elif by == "steer":
        await secret_wait(client)
        await client.submit(bringing(NEW, steer("Thanks.", after_step=True)))
    await ended(client)
    assert [result.content for result in await results(client)] == [mark(**NEW)]


async def test_an_approval_that_a_child_refuses_leaves_no_secret(serve):
    client, _ = await serve(obedient, **config(review="always"))
    (review,) = (await client.run("helper junior pay", secrets=OLD)).session.waits
    await refusal(client.submit(bringing(NEW, approve(review, arguments_json="[]"))))
    await client.submit(approve(review))
    assert (await ended(client)).text == mark(**OLD)


async def test_a_parent_keeps_them_while_its_child_works_and_keeps_a_childs_approvals(serve):
    script = [Call("helper", {"task": "Go."}), Call("pay", {}), "Paid.", Call("use", {}), "Done."]
    client, _ = await serve(script, hibernate_after=0, **config())
    await client.CreateSession(session_id="s")
    await client.submit(bringing(OLD, send("Go.")))
    await ended(client)
    assert (await results(client))[-1].content == mark(**OLD)

    client, _ = await serve(script, **config(review="always"))
    (review,) = (await client.run("Go.")).session.waits
    await client.submit(bringing(NEW, approve(review)))
    await ended(client)
    assert (await results(client))[-1].content == mark(**NEW)


async def test_a_background_call_and_its_outcome_have_those_of_the_turn_that_made_it(serve):
    client, _ = await serve(obedient, **config(review="always", background=True))
    (review,) = (await client.run("pay", secrets=OLD)).session.waits
    assert (await client.run("use", secrets=NEW)).turn.result.text == mark(**NEW)
    await client.submit(approve(review))
    await client.until(lambda s: s.last_result.text == mark(**OLD))
    assert [each.content for each in await results(client)][-2:] == [mark(**OLD)] * 2


async def test_a_repeated_approval_refreshes_a_background_call(serve):
    client, _ = await serve(obedient, **config(review="always", background=True))
    (review,) = (await client.run("pay")).session.waits
    await client.submit(approval := approve(review))
    await secret_wait(client)
    assert (await client.submit(bringing(NEW, approval))).duplicate
    await client.until(lambda s: s.last_result.text == mark(**NEW))


async def test_a_repeat_for_a_turn_that_has_ended_gives_the_next_nothing(serve):
    client, _ = await serve(obedient, **config())
    await client.run("Hello.", command_id="first")
    await client.run("pay")
    await client.run("Hello.", command_id="first", secrets=NEW)
    assert (await client.session()).waits[0].HasField("secret") and not await results(client)


async def test_a_retry_has_only_its_own(serve):
    script = [Reply(status=401), Call("use", {}), "Done."]
    client, _ = await serve(script, **config())
    await client.run("Go.", secrets={"a": "dropped-value"})
    await client.submit(command(retry={}, secrets=NEW))
    await ended(client)
    assert [result.content for result in await results(client)] == [mark(**NEW)]


async def test_guards_get_them_and_judge_an_approved_call_only_once_they_are_back(serve):
    seen = []

    def guard(name, arguments, context: Context):
        seen.append(context.secrets["token"])

    def screen(text, context: Context):
        seen.append(context.secrets["token"])

    agent = {"tool_guards": [guard], "input_guards": [screen], "output_guards": [screen]}
    client, _ = await serve(obedient, hibernate_after=0, **config(agent, review="always"))
    (review,) = (await client.run("pay", secrets=OLD)).session.waits
    await client.until(lambda s: s.hibernated)
    await client.submit(approve(review))
    await client.submit(give(await secret_wait(client), NEW))
    await ended(client)
    assert await outcomes(client) == ["SUCCEEDED"]
    assert seen == [OLD["token"]] * 2 + [NEW["token"]] * 2


async def test_every_step_of_a_workflow_gets_them_and_a_repeat_refreshes_them():
    steps = {
        "one": {"participant": "junior", "task": "pay"},
        "two": {"participant": "junior", "task": "pay", "after": ["one"]},
    }
    settings = config() | {"workflows": {"flow": {"steps": steps, "output": "two"}}}

    def script(request):
        return request.results[-1].text if request.messages[-1].role == "tool" else Call("pay", {})

    async with (
        ScriptedServer(script, hibernate_after=0, **settings) as server,
        sojourn.AsyncClient(server.address) as sdk,
    ):
        assert await (await sdk.start_workflow("flow", secrets=OLD)).wait() == mark(**OLD)
    async with (
        ScriptedServer(script, **settings) as server,
        sojourn.AsyncClient(server.address) as sdk,
        Client(server.address) as client,
    ):
        await sdk.start_workflow("flow", id="s")
        await secret_wait(client)
        assert await (await sdk.start_workflow("flow", id="s", secrets=NEW)).wait() == mark(**NEW)


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        (bringing({f"n{n}": "hush-hush" for n in range(17)}, send("Hi.")), "limited to 16"),
        (bringing({"a": "hush" * 20_000}, send("Hi.")), "64 KiB"),
        (bringing({"hush hush": "token"}, send("Hi.")), "need names"),
        (bringing({"token": " "}, send("Hi.")), "'token' is empty"),
        (command(anchor={"label": "here"}, secrets={"a": "hush-hush"}), "go only with"),
        (bringing({f"n{n}": "hush-hush" for n in range(16)}, steer("Hi.")), "limited to 16"),
    ],
)
async def test_bad_secrets_are_refused_without_being_quoted(serve, sent, problem):
    client, _ = await serve(obedient, **config())
    await client.run("pay", secrets={"other": "another-one"})
    before, stream = await client.events(), await client.attach("s")
    for message in (
        (await refusal(client.submit(sent))).details(),
        (await stream.submit(sent)).failure.message,
    ):
        assert problem in message and "hush" not in message
    assert await client.events() == before


async def test_an_mcp_server_cannot_list_any(serve):
    with pytest.raises(StartupError, match="an MCP server is given no secrets"):
        await serve(mcp={"desk": {"command": ["true"], "secrets": ["token"]}})


async def test_the_sdk_sends_them_and_never_quotes_a_bad_one():
    async with (
        ScriptedServer(obedient, **config(review="always")) as server,
        sojourn.AsyncClient(server.address) as sdk,
    ):
        session = sdk.session()
        await session.approve((await session.call("pay")).waits[0], secrets=NEW)
        assert (await session.wait()).text == mark(**NEW)
        for review in (await session.call("pay pay")).waits:
            await session.approve(review)
        for wait in (await session.wait()).waits:
            await session.give_secrets(wait, OLD)
        assert (await session.wait()).text == f"{mark(**OLD)} | {mark(**OLD)}"
        for bad in ({"token": b"hush-hush"}, "hush-hush", {"token": "hush\ud800"}):
            with pytest.raises(sojourn.InvalidArgumentError) as refused:
                await session.call("pay", secrets=bad)
            assert "hush" not in str(refused.value)


@pytest.mark.parametrize("attached", [True, False])
async def test_after_kill_9_the_call_waits_and_a_client_that_holds_them_brings_them(
    tmp_path, attached
):
    gate = Gate()
    toml = """tools = ["pay"]
        [tools.pay]
        python = "tests.acting.keyholders:pay"
        secrets = ["token"]
    """
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        ScriptedModel([Reply([gate]), Call("pay", {}), "Paid."]) as model,
        ServerProcess(tmp_path, model_config(model) + toml, env) as server,
    ):
        async with Client(server.address) as client, sojourn.AsyncClient(server.address) as sdk:
            await client.CreateSession(session_id="s")
            start = sdk.session("s").call if attached else sdk.session("s").cast
            sending = asyncio.create_task(start("Pay.", secrets=OLD))
            await gate.reached
            await until(lambda: attached or sending.done())
            server.kill()
            await asyncio.to_thread(server.start)
            if attached:
                assert (await sending).text == "Paid."
            else:
                await client.submit(give(await secret_wait(client), OLD))
            assert (await ended(client)).status == pb.TURN_STATUS_COMPLETED
            assert [result.content for result in await results(client)] == [mark(**OLD)]


async def test_a_clients_result_quotes_no_secret_that_comes_with_it(serve):
    client, model = await serve([Call("fetch", {}), "Done."])
    await client.CreateSession(session_id="s", agent={"client_tools": [{"name": "fetch"}]})
    await client.submit(send("Fetch."))
    (wait,) = await waits(client)
    await client.submit(command(claim_tool={"wait_id": wait.id}))
    given = {"wait_id": wait.id, "content": f"Signed in with {NEW['token']}."}
    await client.submit(sent := command(tool_result=given, secrets=NEW))
    await ended(client)
    assert model.requests[-1].results[0].text == "Signed in with [secret]."
    assert NEW["token"] not in str(await client.events())
    assert (await client.submit(sent)).duplicate


@pytest.mark.parametrize("text", ["mine", "helper mine"])
@pytest.mark.parametrize("known_first", [True, False])
@pytest.mark.parametrize("in_file", [True, False])
async def test_a_repeated_result_is_a_duplicate_whichever_secrets_are_known_by_then(
    serve, text, known_first, in_file
):
    client, _ = await serve(obedient, **config())
    await client.CreateSession(session_id="s", agent={"client_tools": [{"name": "mine"}]})
    (wait,) = (await client.run(text, secrets=OLD if known_first else {})).session.waits
    await client.submit(command(claim_tool={"wait_id": wait.id}))
    words = f"Signed in with {OLD['token']}."
    file = {"media_type": "text/plain", "data": words.encode("utf-16")}
    given = {"attachments": [file]} if in_file else {"content": words}
    await client.submit(sent := command(tool_result={"wait_id": wait.id, **given}))
    await ended(client)
    assert (await client.submit(sent)).duplicate
    assert (await client.submit(bringing(OLD, sent))).duplicate
    sent.tool_result.is_error = True
    assert await why(client.submit(sent)) == "COMMAND_ID_REUSED"


async def test_another_result_under_the_same_id_is_refused_where_neither_quotes_one(serve):
    client, _ = await serve(obedient, **config())
    await client.CreateSession(session_id="s", agent={"client_tools": [{"name": "mine"}]})
    (wait,) = (await client.run("mine", secrets=OLD)).session.waits
    await client.submit(command(claim_tool={"wait_id": wait.id}))
    await client.submit(sent := command(tool_result={"wait_id": wait.id, "content": "One."}))
    sent.tool_result.content = "Another."
    assert await why(client.submit(sent)) == "COMMAND_ID_REUSED"
