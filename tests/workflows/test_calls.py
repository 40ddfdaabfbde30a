"""Steps that are functions, commands and tools."""

import asyncio
import dataclasses
import json
import sys
from datetime import date

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.testing import ScriptedModel
from tests.harness import Client, ServerProcess, model_config, until
from tests.workflows.support import Instance, flow, inputs_of, step
from tests.workflows.test_builtin_checks import is_gone

ON_CRASH = ("report", "retry", "reconcile")
PAYING = """
import os, time
from sojourn_server import Context

def pay(amount: int, context: Context):
    with open(os.path.join(os.path.dirname(__file__), "paid"), "a") as paid:
        print(context.idempotency_key, file=paid)
    while os.path.exists(os.path.join(os.path.dirname(__file__), "slow")):
        time.sleep(0.01)
    return {"paid": amount}
"""
SUMS = """
from mcp.server.mcpserver import MCPServer

def double(n: int) -> int:
    return 2 * n

server = MCPServer("sums")
server.add_tool(double)
server.run()
"""
ODD = """
from mcp.server.mcpserver import MCPServer
from mcp.types import ImageContent

server = MCPServer("odd")
server.add_tool(lambda: ["x"] * 10_001, name="many")
server.add_tool(lambda: ImageContent(type="image", data="?", mime_type="image/png"), name="garbled")
server.run()
"""


@dataclasses.dataclass
class Order:
    due: date
    count: int


async def test_a_function_gets_its_inputs_as_declared_and_feeds_a_participant(lab):
    def plan(order: Order, margin: int = 1):
        return Order(order.due.replace(day=2), order.count + margin)

    a = {"python": plan, "inputs": {"order": "input"}}
    it = await lab(["Noted."], workflows=flow(a=a, b=step(inputs={"order": "steps.a"})))
    instance = await it.open({"due": "2030-01-01", "count": "2"})
    planned = {"due": "2030-01-02", "count": 3}
    assert await instance.output() == {"a": planned, "b": "Noted."}
    assert inputs_of(it.model.requests[0]) == {"order": planned}


@pytest.mark.parametrize(
    "value", ["5", 5, "", None, "null", [1, {"a": False}], "é" * 100_000], ids=range(7)
)
async def test_what_a_function_returns_is_the_output_exactly(lab, value):
    async def give():
        return value

    it = await lab(workflows=flow(a={"python": give}))
    assert await (await it.open()).output() == {"a": value}


@pytest.mark.parametrize(
    ("value", "keys", "words"),
    [
        ([1, print], {}, "what it returned is not JSON"),
        (5, {"output_schema": {"type": "string"}}, "does not fit the output schema"),
        ("x" * 5 * 2**20, {}, "larger than 4 MiB"),
    ],
    ids=range(3),
)
async def test_an_output_that_is_not_whole_or_does_not_fit_fails(lab, value, keys, words):
    it = await lab(workflows=flow(a={"python": lambda: value, **keys}))
    assert words in (await (await it.open()).failure()).message


@pytest.mark.parametrize(("keys", "runs"), [({}, 1), ({"attempts": 3}, 3)])
async def test_a_call_that_fails_runs_again_only_if_the_config_says_so(lab, keys, runs):
    seen = []

    def pay(context: Context):
        seen.append(context.idempotency_key)
        raise ValueError("no funds")

    it = await lab(workflows=flow(a={"python": pay, **keys}))
    assert "ValueError: no funds" in (await (await it.open()).failure()).message
    assert seen == [seen[0]] * runs and seen[0]


async def test_a_calls_output_faces_checks_with_the_workflows_settings(lab):
    counts = iter(range(9))
    workflows = flow(a={"python": lambda: next(counts), "checks": ["c"], "attempts": 5})
    workflows["w"]["settings"] = {"c": {"least": 2}}
    it = await lab(c=lambda answer, least: answer.value >= least, workflows=workflows)
    assert await (await it.open()).output() == {"a": 2}


async def test_a_reviewer_sees_defaults_and_can_edit_the_call(lab):
    def refund(amount: int = 500):
        return amount

    a = {"python": refund, "review": lambda arguments: arguments["amount"] > 100}
    it = await lab(workflows=flow(a=a))
    (wait,) = (await (instance := await it.open()).waits()).waits
    assert wait.step == "a" and json.loads(wait.review.call.arguments_json) == {"amount": 500}
    edit = {"decision": pb.DECISION_APPROVE, "arguments_json": '{"amount": 50}', "comment": "Less."}
    await instance.submit(review={"wait_id": wait.id, **edit})
    assert await instance.output() == {"a": 50}


async def test_a_denied_call_fails_its_step_with_attempts_to_spare(lab):
    ran = []
    it = await lab(
        workflows=flow(a={"python": lambda: ran.append(1), "review": "always", "attempts": 3})
    )
    await (instance := await it.open()).review(pb.DECISION_DENY, "Too much.")
    failure = await instance.failure()
    assert failure.reason == "CALL_DENIED" and "Too much." in failure.message and not ran


async def test_the_sessions_own_agent_has_no_say_in_a_step_and_never_sees_its_call(lab):
    agents = {"only": {"tool_guards": [lambda name, arguments: False], "max_tool_calls": 1}}
    steps = flow(a={"python": lambda: "mine"}, b={"python": lambda: 2, "review": lambda _: False})
    it = await lab(["Hello."], agents=agents, workflows=steps)
    instance = await it.open()
    assert await instance.output() == {"a": "mine", "b": 2}
    await instance.submit(send={"input": {"text": "Hi"}})
    assert len((await it.model.request(0)).messages) == 1


async def test_a_failure_lets_running_calls_finish_and_begins_no_more(lab):
    began, release, ran = asyncio.Event(), asyncio.Event(), []

    async def slow():
        began.set()
        await release.wait()
        return "kept"

    async def broken():
        await began.wait()
        raise ValueError

    later = {"python": lambda: ran.append(1), "after": ["a"]}
    it = await lab(workflows=flow(a={"python": slow}, b={"python": broken}, c=later))
    instance = await it.open()
    await instance.until(lambda workflow: workflow.steps[1].HasField("failure"))
    release.set()
    a, _, c = (await instance.ended()).steps
    assert (a.output_json, c.status, ran) == ('"kept"', pb.STEP_STATUS_CANCELLED, [])


async def test_a_command_reads_its_inputs_and_prints_its_output(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "not-for-you")
    monkeypatch.setenv("DEPLOY_KEY", "very-secret")
    given = {"inputs": {"n": "input.n"}}
    script = "echo $MODE $KEY $OTHER_KEY $SOJOURN_INSTANCE ${#SOJOURN_IDEMPOTENCY_KEY} $PWD"
    script += "; echo noise >&2"
    keys = {"env": {"MODE": "fast"}, "env_from": {"KEY": "DEPLOY_KEY"}, "cwd": str(tmp_path)}
    steps = flow(
        text={"command": ["cat"], **given},
        typed={"command": ["cat"], "output_schema": {"type": "object"}, **given},
        env={"command": ["sh", "-c", script], **keys},
    )
    assert await (await (await lab(workflows=steps)).open({"n": 1})).output() == {
        "text": '{"n":1}',
        "typed": {"n": 1},
        "env": f"fast [secret] i 32 {tmp_path}",
    }


async def test_a_command_gets_the_secrets_that_it_names(lab):
    command = ["sh", "-c", "echo $TOKEN ${#TOKEN} $OTHER"]
    it = await lab(workflows=flow(a={"command": command, "secrets": ["TOKEN"]}))
    secrets = {"TOKEN": "open-sesame", "OTHER": "not-for-you"}
    await it.client.StartWorkflow(name="w", session_id="i", secrets=secrets)
    assert await Instance(it.client).output() == {"a": "[secret] 11"}


@pytest.mark.parametrize(
    ("keys", "reason", "words"),
    [
        ({"command": ["sh", "-c", "echo a; echo b >&2; exit 3"]}, "ATTEMPTS_SPENT", "3.\na\nb"),
        ({"command": ["sh", "-c", "kill -9 $$"]}, "ATTEMPTS_SPENT", "signal 9"),
        ({"command": ["./missing"]}, "ATTEMPTS_SPENT", "cannot start './missing'"),
        ({"command": ["head", "-c", "5000000", "/dev/zero"]}, "ATTEMPTS_SPENT", "than 4 MiB"),
        ({"command": ["sleep", "60"], "timeout": 0.1, "attempts": 2}, "OUTCOME_UNKNOWN", "timed"),
    ],
)
async def test_a_command_that_fails_says_why(lab, keys, reason, words):
    ended = await (await (await lab(workflows=flow(a=keys))).open()).ended()
    assert ended.result.failure.reason == reason and words in ended.result.failure.message
    assert len(ended.steps[0].attempts) == 1


async def test_a_step_calls_a_tool_of_the_config_under_that_sections_rules(lab):
    def double(n: int):
        return [n, n]

    tools = {"double": {"python": double, "review": "always"}}
    it = await lab(tools=tools, workflows=flow(a={"tool": "double", "inputs": {"n": "input"}}))
    await (instance := await it.open(2)).review()
    assert await instance.output() == {"a": [2, 2]}


@pytest.mark.parametrize("value", [{"a": 1, "b": print}, b"\xff\x00"], ids=["gap", "file"])
async def test_a_tools_result_that_is_not_whole_fails_its_step(lab, value):
    it = await lab(tools={"t": {"python": lambda: value}}, workflows=flow(a={"tool": "t"}))
    assert "It ran, but" in (await (await it.open()).failure()).message


async def test_a_step_waits_for_its_first_worker_which_then_runs_it(lab):
    def resize(width: int, context: sojourn.Context):
        return {"width": width // 2, "key": len(context.idempotency_key)}

    steps = flow(a={"tool": "gpu.resize", "inputs": {"width": "input"}})
    it = await lab(workers={"gpu": {}}, workflows=steps)
    await (instance := await it.open(100)).waits("workers.gpu has never had a worker")
    serving = asyncio.create_task((worker := sojourn.Worker("gpu", [resize], it.address)).serve())
    assert await instance.output() == {"a": {"width": 50, "key": 32}}
    worker.drain()
    await serving


async def test_a_tool_that_the_worker_does_not_offer_fails_its_step(lab):
    def resize():
        return 1

    it = await lab(workers={"gpu": {}}, workflows=flow(a={"tool": "gpu.rezise"}))
    await (instance := await it.open()).waits("never had a worker")
    serving = asyncio.create_task((worker := sojourn.Worker("gpu", [resize], it.address)).serve())
    for each in (instance, await it.open(id="later")):
        failure = await each.failure()
        assert failure.reason == "TOOL_NOT_FOUND" and "gpu has resize" in failure.message
    worker.drain()
    await serving


@pytest.mark.parametrize(
    ("on_crash", "may_fail"), [*((each, False) for each in ON_CRASH), ("report", True)]
)
async def test_on_crash_decides_what_becomes_of_a_call_that_a_kill_cut(
    tmp_path, on_crash, may_fail
):
    (tmp_path / "shop.py").write_text(PAYING)
    (slow := tmp_path / "slow").touch()
    sections = f"""
        [workflows.w.steps.a]
        python = "shop:pay"
        inputs.amount = "input"
        on_crash = "{on_crash}"
        allow_failure = {json.dumps(may_fail)}
    """
    paid = tmp_path / "paid"
    with (
        ScriptedModel() as model,
        ServerProcess(tmp_path, model_config(model) + sections) as server,
    ):
        async with Client(server.address) as client:
            instance = await Instance.open(client, 5)
            await until(lambda: paid.exists() and paid.read_text())
            server.kill()
            slow.unlink()
            server.start()
            if on_crash == "report" and not may_fail:
                assert (await instance.failure()).reason == "OUTCOME_UNKNOWN"
                await instance.submit(retry_workflow={})
            if on_crash != "retry":
                (wait,) = (await instance.waits("give its result")).waits
                await instance.submit(tool_result={"wait_id": wait.id, "content": '{"paid": 5}'})
            assert await instance.output() == {"a": {"paid": 5}}
    keys = paid.read_text().split()
    assert keys == [keys[0]] * (2 if on_crash == "retry" else 1)


async def test_a_command_dies_with_the_server_and_waits_for_a_config_that_has_it(tmp_path):
    section = '[workflows.w.steps.a]\non_crash = "retry"\ncommand = {}'
    slow = section.format('["sh", "-c", "sleep 600 & echo $! > p; mv p pid; wait"]')
    with ScriptedModel() as model, ServerProcess(tmp_path, model_config(model) + slow) as server:
        async with Client(server.address) as client:
            instance = await Instance.open(client)
            await until((tmp_path / "pid").exists)
            server.kill()
            await until(lambda: is_gone(int((tmp_path / "pid").read_text())))
            server.configure(model_config(model))
            server.start()
            await instance.waits("workflows.w.steps.a is not in the server's config")
            server.kill()
            server.configure(model_config(model) + section.format('["echo", "mended"]'))
            server.start()
            assert await instance.output() == {"a": "mended"}


async def test_a_reload_that_brings_a_step_back_wakes_its_instance(tmp_path):
    first = '[workflows.w.steps.a]\ncommand = ["true"]\nreview = "always"\n'
    both = first + '[workflows.w.steps.b]\ncommand = ["echo", "back"]\nafter = ["a"]\n'
    with ScriptedModel() as model, ServerProcess(tmp_path, model_config(model) + both) as server:
        async with Client(server.address) as client:
            await (instance := await Instance.open(client)).waits()
            server.configure(model_config(model) + first)
            await client.ReloadConfig()
            await instance.review()
            await instance.waits("steps.b is not in the server's config")
            server.configure(model_config(model) + both)
            await client.ReloadConfig()
            assert await instance.output() == {"a": "", "b": "back"}


async def test_a_step_names_an_mcp_tool_with_its_prefix_or_without(lab, tmp_path):
    (tmp_path / "sums.py").write_text(SUMS)
    mcp = {"sums": {"command": [sys.executable, str(tmp_path / "sums.py")], "review": "never"}}
    steps = flow(
        a={"tool": "sums.double", "inputs": {"n": "input"}},
        b={"tool": "sums.sums_double", "inputs": {"n": "input"}},
    )
    assert await (await (await lab(mcp=mcp, workflows=steps)).open(2)).output() == {"a": 4, "b": 4}


@pytest.mark.parametrize(
    "value",
    [
        [pb.Attachment(data=b"x", media_type="text/plain")],
        bytes(33 * 2**20),
        ["name\udce9"],
        {"a": print},
    ],
    ids=["text-file", "file-left-out", "not-unicode", "gap"],
)
@pytest.mark.parametrize("kind", ["function", "tool", "worker"])
async def test_no_kind_of_step_takes_part_of_a_value_for_all_of_it(lab, kind, value):
    def give():
        return value

    steps = {"function": {"python": give}, "tool": {"tool": "t"}, "worker": {"tool": "far.give"}}
    it = await lab(
        tools={"t": {"python": give}}, workers={"far": {}}, workflows=flow(a=steps[kind])
    )
    serving = asyncio.create_task((worker := sojourn.Worker("far", [give], it.address)).serve())
    try:
        assert "It ran, but" in (await (await it.open()).failure()).message
    finally:
        worker.drain()
        await serving


async def test_files_that_the_server_refuses_from_a_worker_fail_the_step(lab):
    def give():
        return ["Done.", pb.Attachment(blob_id="0" * 64, media_type="image/png")]

    it = await lab(workers={"far": {}}, workflows=flow(a={"tool": "far.give"}))
    serving = asyncio.create_task((worker := sojourn.Worker("far", [give], it.address)).serve())
    try:
        assert "files were refused" in (await (await it.open()).failure()).message
    finally:
        worker.drain()
        await serving


@pytest.mark.parametrize("tool", ["many", "garbled"])
async def test_an_mcp_result_that_was_cut_fails_its_step(lab, tmp_path, tool):
    (tmp_path / "odd.py").write_text(ODD)
    mcp = {"odd": {"command": [sys.executable, str(tmp_path / "odd.py")], "review": "never"}}
    it = await lab(mcp=mcp, workflows=flow(a={"tool": f"odd.{tool}"}))
    assert "is left out" in (await (await it.open()).failure()).message


async def test_stdout_that_is_not_utf_8_fails_its_step(lab):
    it = await lab(workflows=flow(a={"command": ["printf", r"caf\351"]}))
    assert "is not UTF-8" in (await (await it.open()).failure()).message


async def test_a_whole_result_may_read_like_a_note(lab):
    text = "[The tool ran, but nobody came]"
    it = await lab(tools={"t": {"python": lambda: text}}, workflows=flow(a={"tool": "t"}))
    assert await (await it.open()).output() == {"a": text}
