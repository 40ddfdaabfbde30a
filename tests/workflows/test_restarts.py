"""An instance outlives its server, and the config that it opened with."""

from sojourn import v1 as pb
from sojourn_server.testing import Gate, Reply, ScriptedModel
from tests.harness import Client, ServerProcess, model_config, until
from tests.workflows.support import Check, Instance, step

TWO_STEPS = """
    instructions = "{word} instructions"
    [workflows.w.steps.a]
    participant = "default"
    task = "First."
    [workflows.w.steps.b]
    participant = "default"
    task = "{word} task"
    inputs.earlier = "steps.a"
"""
CHECKED = """
    [checks.c]
    command = {command}
    [workflows.w.steps.a]
    participant = "default"
    task = "Write."
    checks = ["c"]
"""


async def test_a_killed_instance_finishes_by_the_definition_that_it_pinned(tmp_path):
    gate = Gate()
    with (
        ScriptedModel([Reply([gate]), "A", "B"]) as model,
        ServerProcess(tmp_path, model_config(model) + TWO_STEPS.format(word="Old")) as server,
    ):
        async with Client(server.address) as client:
            instance = await Instance.open(client)
            await gate.reached
            server.kill()
            server.configure(model_config(model) + TWO_STEPS.format(word="New"))
            server.start()
            last = await model.request(2)  # with no client to wake it
            assert last.text.startswith("Old task") and last.instructions == "Old instructions"
            assert await instance.output() == {"a": "A", "b": "B"}
            assert len((await client.ListSessions(parent_session_id="i")).sessions) == 2


async def test_an_answer_outlives_a_kill_and_a_lost_check_and_passes_on_a_mended_config(tmp_path):
    slow = '["sh", "-c", "touch begun; while echo; do sleep 0.1; done"]'
    with (
        ScriptedModel(["Mine."]) as model,
        ServerProcess(tmp_path, model_config(model) + CHECKED.format(command=slow)) as server,
    ):
        async with Client(server.address) as client:
            instance = await Instance.open(client)
            await until((tmp_path / "begun").exists)
            server.kill()
            server.configure(model_config(model))
            server.start()
            workflow = await instance.waits("'c' is not bound")
            assert workflow.steps[0].status == pb.STEP_STATUS_HELD
            server.kill()
            server.configure(model_config(model) + CHECKED.format(command='["grep", "Mine"]'))
            server.start()
            assert await instance.output() == {"a": "Mine."}
            assert len(model.requests) == 1


async def test_a_check_that_a_shutdown_cut_short_is_asked_again(lab, tmp_path):
    store, check = str(tmp_path / "sojourn.db"), Check(hold="check")
    before = await lab(["Mine."], c=check, store=store)
    await before.open()
    await check.entered.wait()
    await before.stop()
    after = await lab([], c=Check(), store=store)
    assert await Instance(after.client).output() == "Mine."


async def test_an_instance_waits_for_a_participants_agent_to_be_put_back(lab, tmp_path):
    steps = {"a": step(checks=["c"]), "b": step(participant="editor", after=["a"])}
    config = {"c": {"approval": "Good?"}, "store": str(tmp_path / "sojourn.db")}
    whole = config | {"agents": {"default": {}, "editor": {}}, "workflows": {"w": {"steps": steps}}}
    first = await lab(["A"], **whole)
    await (await first.open()).waits()
    await first.stop()
    second = await lab([], **config)
    await Instance(second.client).review()
    await Instance(second.client).waits("editor is not in the server's config")
    await second.stop()
    third = await lab(["B"], **whole)
    await third.model.request(0)  # with no client to wake it
    assert await Instance(third.client).output() == {"a": "A", "b": "B"}
