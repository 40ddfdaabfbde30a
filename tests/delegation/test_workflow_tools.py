"""An agent that has a workflow as a tool."""

import contextlib
import json
from types import SimpleNamespace

import grpc
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.config import load
from sojourn_server.engine.host import Host
from sojourn_server.errors import ConfigRefused
from sojourn_server.testing import (
    Call,
    Clock,
    Gate,
    Reply,
    ScriptedModel,
    ScriptedServer,
    replay_async,
)
from tests.harness import Client, ServerProcess, model_config, until

VERSION = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
MODEL = {"model": "scripted:model"}


def config_of(checks=(), default=(), writer=(), **keys):
    step = {"participant": "writer", "task": "Announce.", "inputs": {"it": "input"}, "attempts": 1}
    return {
        "agents": {
            "default": MODEL | {"workflows": ["release"], **dict(default)},
            "writer": MODEL | dict(writer),
        },
        "workflows": {"release": {"steps": {"draft": step | {"checks": checks}}, **keys}},
        "checks": {"editor": {"approval": "Publish?"}, "no": {"python": lambda answer: False}},
    }


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:

        async def start(script, config, **session):
            server = ScriptedServer(script, clock=(clock := Clock()), **config)
            await stack.enter_async_context(server)
            client = await stack.enter_async_context(sojourn.AsyncClient(server.address))
            opened = client.session("s", agent="default", **session)

            async def instances():
                found = [each async for each in client.list_sessions(workflows=True)]
                return [await client.workflow(each.id).info() for each in found]

            parts = {"model": server.model, "rest": lambda: clock.advance(0), "client": client}
            return SimpleNamespace(session=opened, instances=instances, **parts)

        yield start


async def results(rig):
    return [
        e.tool_finished.result async for e in rig.session.events() if e.tool_finished.result.call_id
    ]


@pytest.mark.parametrize(
    ("schema", "arguments", "given"),
    [
        (VERSION, {"n": 2}, {"n": 2}),
        ("", {"input": [1]}, [1]),
        (
            {"items": {"$ref": "#/$defs/v"}, "$defs": {"v": VERSION}},
            {"input": [{"n": 1}]},
            [{"n": 1}],
        ),
    ],
)
async def test_the_arguments_are_the_input_and_the_output_is_the_result(
    start, schema, arguments, given
):
    script = [Call("release", arguments), "Out now.", "Done."]
    rig = await start(script, config_of(input_schema=schema, description="Announces it."))
    reply = await rig.session.call("Release it.")
    assert rig.model.requests[2].results[0].text == '{"draft":"Out now."}'
    (instance,) = await rig.instances()
    assert json.loads(instance.input_json) == given
    assert (await rig.client.get_session(instance.id)).parent.ancestors == ["s"]
    (total,) = [each async for each in rig.client.usage()]
    assert reply.usage.output_tokens == total.usage.output_tokens


async def test_bad_arguments_start_nothing(start):
    rig = await start([Call("release", {"n": "x"}), "Sorry."], config_of(input_schema=VERSION))
    await rig.session.call("Release it.")
    assert (await results(rig))[0].outcome == pb.TOOL_OUTCOME_FAILED
    assert not await rig.instances()


async def test_a_failed_workflow_is_a_failed_call(start):
    rig = await start([Call("release"), "Bad.", "Sorry."], config_of(["no"]))
    await rig.session.call("Release it.")
    (result,) = await results(rig)
    assert result.outcome == pb.TOOL_OUTCOME_FAILED
    assert "the step 'draft' failed" in result.content


async def test_an_instance_that_an_agent_started_cannot_be_retried(start):
    rig = await start([Call("release"), "Bad.", "Sorry."], config_of(["no"]))
    await rig.session.call("Release it.")
    (instance,) = await rig.instances()
    with pytest.raises(sojourn.SojournError, match="an agent or a loop started it"):
        await rig.client.workflow(instance.id).retry()


async def test_a_background_workflow_is_approved_from_the_conversation(start):
    def script(asked):
        if asked.messages[0].text.startswith("Announce."):
            return "Out now."
        return Call("release") if len(asked.messages) == 1 else "Noted."

    rig = await start(script, config_of(["editor"], background=True))
    await rig.session.call("Release it.")
    await rig.rest()
    (wait,) = (await rig.client.get_session("s")).waits
    await rig.session.approve(wait.id)
    await rig.rest()
    assert [result.content for result in await results(rig)] == ['{"draft":"Out now."}']


async def test_a_cancel_reaches_the_participants(start):
    rig = await start([Call("release"), Reply(["Half", gate := Gate()])], config_of())
    await rig.session.cast("Release it.")
    await gate.reached
    await rig.session.cancel()
    await rig.rest()
    assert [each.status for each in await rig.instances()] == [pb.TURN_STATUS_CANCELLED]
    assert [result.outcome for result in await results(rig)] == [pb.TOOL_OUTCOME_UNKNOWN]


async def test_secrets_and_denied_tools_reach_the_participants(start):
    seen = []

    def post(context: Context) -> str:
        seen.append(dict(context.secrets))
        return "Posted."

    config = config_of(writer={"tools": ["post", "pay"]})
    config["tools"] = {"post": {"python": post, "secrets": ["key"]}, "pay": {"python": post}}
    rig = await start([Call("release"), Call("post"), "Out now.", "Done."], config)
    await rig.session.call("Release it.", secrets={"key": "hunter2hunter2"}, deny_tools=["pay"])
    assert seen == [{"key": "hunter2hunter2"}]
    assert "pay" not in rig.model.requests[1].tools


async def test_a_session_without_the_tool_cannot_start_it_in_a_loop_either(start):
    rig = await start(["Hi."], config_of(), server_tools=[])
    await rig.session.call("Hello.")
    assert not rig.model.requests[0].tools
    with pytest.raises(sojourn.PermissionDeniedError, match="taken from this session"):
        await rig.session.start_loop(workflow="release", every=60, unlimited=True)


async def test_a_workflow_that_starts_itself_stops_at_the_topmost_max_depth(start):
    config = config_of(default={"max_depth": 4}, writer={"workflows": ["release"], "max_depth": 6})
    rig = await start(lambda asked: "Done." if asked.results else Call("release"), config)
    await rig.session.call("Release it.")
    assert len(await rig.instances()) == 2
    assert any("max_depth" in each.text for asked in rig.model.requests for each in asked.results)


async def test_the_turns_max_subagents_covers_the_participants_subagents(start):
    def script(asked):
        first = asked.messages[0].text
        if asked.results or first == "Help.":
            return "Done."
        return (
            Reply(calls=[Call("writer", {"task": "Help."})] * 5)
            if "Announce" in first
            else Call("release")
        )

    rig = await start(
        script, config_of(default={"max_subagents": 3}, writer={"subagents": ["writer"]})
    )
    await rig.session.call("Release it.")
    assert sum(asked.messages[0].text == "Help." for asked in rig.model.requests) == 2


async def test_the_turns_max_tokens_bounds_a_workflow_with_no_limit_of_its_own(start):
    def look() -> str:
        return f"Seen {len(rig.model.requests)}."

    config = config_of(default={"max_tokens": 2000}, writer={"tools": ["look"]}, max_tokens=0)
    config["tools"] = {"look": {"python": look}}
    rig = await start(lambda asked: Call("look" if "look" in asked.tools else "release"), config)
    with pytest.raises(sojourn.SojournError, match="max_tokens"):
        await rig.session.call("Release it.")
    await rig.rest()
    usage = (await rig.client.get_session("s")).usage
    assert usage.input_tokens + usage.output_tokens < 3000


async def test_a_tenant_is_not_offered_another_tenants_workflow(monkeypatch):
    tokens = {}
    for name in ("acme", "other"):
        monkeypatch.setenv(name.upper(), name * 8)
        tokens[name] = {"token_env": name.upper(), "tenant": name, "scopes": ["chat", "configure"]}
    async with (
        ScriptedServer(["Hi."], tokens=tokens, **config_of(tenants=["acme"])) as server,
        sojourn.AsyncClient(server.address, token="other" * 8) as client,
    ):
        await (session := client.session()).call("Hello.")
        assert not server.model.requests[0].tools
        with pytest.raises(sojourn.InvalidArgumentError, match="not in the config"):
            await session.start_loop(workflow="release", every=60, unlimited=True)


async def test_a_replay_gives_the_recorded_result_and_runs_no_workflow(start, tmp_path):
    config = config_of()
    rig = await start([Call("release"), "Out now.", "Done.", Call("release"), "Done."], config)
    await rig.session.call("Release it.")
    await rig.session.export(path := tmp_path / "s.sojourn")
    await replay_async(
        path, config=config | {"providers": {"scripted": rig.model.provider("openai-chat")}}
    )
    assert [asked.results[0].text for asked in rig.model.requests[4:]] == ['{"draft":"Out now."}']


@pytest.mark.parametrize(
    ("default", "problem"),
    [
        ({"workflows": ["nothing"]}, r"no \[workflows.nothing\]"),
        ({"max_depth": 1}, "max_depth of 2"),
    ],
)
def test_a_mistake_in_the_config_is_named(default, problem):
    with pytest.raises(ConfigRefused, match=problem):
        load({"providers": {"scripted": {"api": "demo"}}, **config_of(default=default)})


async def test_a_step_that_a_kill_cut_is_not_repeated_and_its_call_is_in_doubt(tmp_path):
    (tmp_path / "ship.py").write_text(
        "import os\n"
        "def ship():\n"
        "    with open(__file__ + '.runs', 'a') as runs:\n"
        "        runs.write('x')\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    with ScriptedModel([Call("release"), "It may have gone out."]) as model:
        config = f"""{model_config(model)}
            workflows = ["release"]
            [workflows.release.steps.ship]
            python = "ship:ship"
        """
        with ServerProcess(tmp_path, config) as server:
            async with Client(server.address) as client:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await client.run("Release it.", command_id="once")
        with ServerProcess(tmp_path, config) as server:
            async with Client(server.address) as client:
                await client.run("Release it.", command_id="once")
                assert len((await client.ListSessions(workflows=True)).sessions) == 1
    assert model.requests[1].results[0].text.startswith("Outcome unknown")
    assert (tmp_path / "ship.py.runs").read_text() == "x"


async def test_a_call_that_cannot_pin_leaves_no_instance(start, tmp_path):
    config = config_of(checks=["ci"]) | {"checks": {"ci": {"bind_later": True}}}
    rig = await start([Call("release"), "Not now."], config)
    await rig.session.call("Release it.")
    await rig.rest()
    assert "'ci' is not bound" in (await results(rig))[0].content
    assert [each.id async for each in rig.client.list_sessions(parent="s")] == []
    await rig.session.export(path := tmp_path / "s.sojourn")
    await rig.client.import_session(path, id="copy")
    await rig.session.delete()
    assert not await rig.instances()


async def test_a_call_that_a_late_order_began_is_in_doubt(start, monkeypatch):
    deliver, paid = Host.deliver, []

    async def after_a_late_order(host, request):
        """A node that had pinned the workflow before it died gets its order through first."""
        if (order := request.order).HasField("overtaken") and not paid:
            late = pb.Order(number=order.number - 1, assignment=order.overtaken)
            late.assignment.pins.add(provider="ci", participant="writer", pin_json="{}")
            to = {"tenant": request.tenant, "session_id": request.session_id, "sender": "s"}
            await deliver(host, pb.DeliverRequest(order=late, **to))
            await until(lambda: paid)
        return await deliver(host, request)

    monkeypatch.setattr(Host, "deliver", after_a_late_order)
    config = config_of(checks=["ci"]) | {"checks": {"ci": {"bind_later": True}}}
    config["workflows"]["release"]["steps"]["pay"] = {"python": lambda: paid.append(1)}
    rig = await start([Call("release"), Call("release"), "Not now."], config)
    await rig.session.cast("Release it.")
    await until(lambda: paid)
    await rig.rest()
    assert [each.outcome for each in await results(rig)] == [pb.TOOL_OUTCOME_UNKNOWN]
    assert "may already have taken effect" in (await rig.session.info()).waits[0].reason
