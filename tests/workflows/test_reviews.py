"""Reviews of steps: what is approved is what runs, and a bad edit costs nothing."""

import json

import grpc
import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import StartupError
from sojourn_server.cli.waits import subject
from sojourn_server.config.commands import instance_name
from sojourn_server.testing import ScriptedModel
from tests.harness import Client, ServerProcess, command, model_config
from tests.workflows.support import Instance, flow


async def test_a_predicate_and_stdin_get_the_input_under_its_own_keys(lab):
    argv = ["sh", "-c", "cat", "sh", "{input.amount}", "{input.order.id}", "{inputs.who}"]
    a = {"command": argv, "inputs": {"who": "input.user"}}
    it = await lab(workflows=flow(a=a | {"review": lambda given: given.get("amount", 0) > 100}))
    given = {"amount": 5000, "order": {"id": 7, "note": ""}}
    instance = await it.open(given | {"user": "a b", "other": 1})
    review = (await instance.review()).review
    assert review.command == "sh -c cat sh 5000 7 'a b'"
    stdin = json.loads((await instance.output())["a"])
    assert stdin == json.loads(review.call.arguments_json) == given | {"who": "a b"}


@pytest.mark.parametrize("inputs", [{}, {"path": "input.path"}])
async def test_a_bad_edit_is_refused_and_a_good_one_runs(lab, inputs):
    a = {"command": ["echo", "{input.path}"], "inputs": inputs, "review": "always"}
    it = await lab(workflows=flow(a=a))
    (wait,) = (await (instance := await it.open({"path": "live"})).waits()).waits
    bad = [({"paht": "a"}, "keys: 'path'"), ({"path": None}, "null"), ({"path": "-r"}, "option")]
    async with sojourn.AsyncClient(it.address) as client:
        for arguments, words in bad:
            with pytest.raises(sojourn.SojournError, match=words):
                await client.workflow("i").approve(wait, arguments=arguments)
        await client.workflow("i").approve(wait, arguments={"path": "scratch"})
    assert await instance.output() == {"a": "scratch"}


async def test_nobody_is_asked_about_a_command_that_cannot_run(lab):
    it = await lab(workflows=flow(a={"command": ["echo", "{input.path}"], "review": "always"}))
    assert "{input.path} is absent" in (await (await it.open({})).failure()).message


@pytest.mark.parametrize("keys", [{"inputs": {"item": "input.other"}}, {"for_each": "input.all"}])
async def test_one_argument_cannot_stand_for_two_values(lab, keys):
    with pytest.raises(StartupError, match="argument 'item', which is already"):
        await lab(workflows=flow(a={"command": ["echo", "{input.item}"], **keys}))


@pytest.mark.parametrize("is_approved", [False, True])
async def test_a_reload_with_another_command_asks_again(tmp_path, is_approved):
    section = '[workflows.w.steps.a]\nreview = "always"\ncommand = ["echo", "{}"]\n'
    with ScriptedModel() as model:
        config = model_config(model) + section.format("harmless")
        with ServerProcess(tmp_path, config) as server:
            async with Client(server.address) as client:
                (wait,) = (await (instance := await Instance.open(client)).waits()).waits
                assert (await subject(None, "i", wait)).endswith("runs: echo harmless")
                await instance.submit(pause={})
                if is_approved:
                    await instance.review()
                server.configure(config.replace("harmless", "other"))
                await client.ReloadConfig()
                await instance.submit(resume={})
                await instance.until(lambda w: any(each.id != wait.id for each in w.waits))
                late = command(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE})
                words = "was approved" if is_approved else "changed what its step calls"
                with pytest.raises(grpc.RpcError, match=words):
                    await client.submit(late, "i")
                assert (await instance.review()).review.command == "echo other"
                assert await instance.output() == {"a": "other"}


async def test_an_import_shows_the_command_that_would_run_here(lab, tmp_path):
    a = {"command": ["pwd"], "cwd": f"{tmp_path}/{{instance}}", "review": "always"}
    it = await lab(workflows=flow(a=a))
    await (await it.open()).waits()
    async with sojourn.AsyncClient(it.address) as client:
        await client.session("i").export(file := tmp_path / "export")
        await client.import_session(file, id="j")
    folder = tmp_path / instance_name("default", "j")
    wait = await (copy := Instance(it.client, "j")).review(pb.DECISION_APPROVE)
    assert wait.review.command == f"cd {folder} && pwd"
    assert await copy.output() == {"a": str(folder)}


async def test_an_edit_that_fails_a_check_goes_back_to_its_approver_and_repeats_no_call(lab):
    paid = []
    checks = {"first": {"approval": "One?"}, "second": {"approval": "Two?"}}
    checks["fit"] = {"python": lambda answer: answer.value != "typo"}
    a = {"python": lambda: paid.append(1) or "paid", "checks": ["fit", "first", "second"]}
    it = await lab(checks=checks, workflows=flow(a=a | {"attempts": 2}))
    await (instance := await it.open()).review()
    (wait,) = (await instance.waits("Two?")).waits
    edit = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE, "answer_json": '"typo"'}
    await instance.submit(review=edit)
    wait = await instance.review()
    assert "The edit failed the check 'fit'" in wait.reason and wait.reason.endswith("Two?")
    assert wait.review.answer_json == '"paid"'
    assert await instance.output() == {"a": "paid"} and paid == [1]


async def test_what_the_checks_made_of_an_undone_edit_is_not_what_is_approved(lab, tmp_path):
    here = {"cwd": str(tmp_path)}
    checks = {
        "written": {"command": ["tee", "code"], **here},
        "tests": {"command": ["grep", "sound", "code"], **here},
        "c": {"approval": "Merge?"},
    }
    merge = {"command": ["cat", "code"], "after": ["a"], **here}
    a = {"python": lambda: "sound", "checks": list(checks)}
    it = await lab(checks=checks, workflows=flow(a=a, merge=merge))
    (wait,) = (await (instance := await it.open()).waits()).waits
    edit = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE, "answer_json": '"broken"'}
    await instance.submit(review=edit)
    assert "The edit failed the check 'tests'" in (await instance.review()).reason
    assert await instance.output() == {"a": "sound", "merge": "sound"}
