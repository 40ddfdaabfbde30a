"""An instance is moved between server processes in each of its phases, and repeats nothing."""

import contextlib
import json
import sqlite3

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.harness import Client, ServerProcess, model_config, until
from tests.history.support import export, import_
from tests.workflows.support import Instance

TOOLS = """
import pathlib, time
from sojourn_server import Context

def _note(what, context):
    with open("../effects", "a") as file:
        file.write(f"{what} {context.idempotency_key}\\n")

def pay(context: Context) -> str:
    "Pays."
    _note("pay", context)
    return "paid"

def ship(context: Context) -> str:
    "Ships."
    _note("ship", context)
    while pathlib.Path("slow-ship").exists():
        time.sleep(0.01)
    return "shipped"

def mail(context: Context) -> str:
    "Mails."
    _note("mail", context)
    return "sent"
"""
CONFIG = """
    tools = ["pay", "ship", "mail"]
    [tools.pay]
    python = "effects:pay"
    [tools.ship]
    python = "effects:ship"
    on_crash = "retry"
    [tools.mail]
    python = "effects:mail"
    review = "always"
    [checks.c]
    command = ["sh", "-c", "touch checking; while test -e slow-check; do sleep 0.02; done"]
    [checks.person]
    approval = "Good?"
    [workflows.w.steps.a]
    participant = "default"
    task = "Work."
    checks = ["c", "person"]
    [workflows.w.steps.b]
    participant = "default"
    task = "Sum up."
    inputs.earlier = "steps.a"
"""


class Stage:
    """The scripted model, which can be held after the payment, and the servers' one file."""

    def __init__(self, folder):
        self.gate, self._effects = Gate(), folder / "effects"

    def __call__(self, request):
        done = [message.tool for message in request.messages if message.role == "tool"]
        if request.text.startswith("Sum up."):
            return "Summed."
        if todo := [name for name in ("pay", "ship", "mail") if name not in done]:
            return Reply(calls=[Call(todo[0])], hold=self.gate if todo[0] == "ship" else None)
        return f"Draft {sum(message.role == 'user' for message in request.messages)}."

    def effects(self):
        lines = self._effects.read_text().splitlines() if self._effects.exists() else []
        return [tuple(line.split()) for line in lines]


def server_in(folder, model):
    folder.mkdir()
    (folder / "effects.py").write_text(TOOLS)
    return ServerProcess(folder, model_config(model) + CONFIG)


async def move(instance, to, new_id):
    """As the manual says. The original is given the time to do harm before it is deleted."""
    await instance.submit(pause={})
    data = await export(instance.client, instance.id)
    yield
    await instance.client.DeleteSession(session_id=instance.id)
    await import_(to, data, new_id)
    copy = Instance(to, new_id)
    await copy.submit(resume={})
    yield copy


async def test_an_instance_that_is_moved_in_every_phase_has_each_effect_once(tmp_path):
    stage = Stage(tmp_path)
    with (
        ScriptedModel(stage) as model,
        server_in(tmp_path / "one", model) as one,
        server_in(tmp_path / "two", model) as two,
    ):
        async with Client(one.address) as first, Client(two.address) as second:
            names = (f"move-{number}" for number in range(99))

            async def moved(meanwhile=None):
                nonlocal instance
                steps = move(instance, second if instance.client is first else first, next(names))
                await anext(steps)
                if meanwhile:
                    await meanwhile()
                instance = await anext(steps)

            async def let_the_original_answer():
                stage.gate.open()
                await first.until(lambda s: s.status == pb.SESSION_STATUS_PAUSED, "i")
                assert [name for name, _ in stage.effects()] == ["pay"]

            for marker in (one.folder, two.folder):
                (marker / "slow-check").touch()
            (two.folder / "slow-ship").touch()
            instance = await Instance.open(first)
            await stage.gate.reached
            await moved(let_the_original_answer)  # while the model is asked
            await until(lambda: len(stage.effects()) == 2)
            await moved()  # while a tool runs
            (two.folder / "slow-ship").unlink()
            await instance.waits("mail needs approval")
            await moved()  # while a call is under review
            two.kill()
            two.start()
            await until(lambda: second.channel.get_state(True).name == "READY")
            await instance.review()
            await until((two.folder / "checking").exists)
            await moved()  # while a check runs
            for marker in (one.folder, two.folder):
                (marker / "slow-check").unlink()
            await instance.waits("Good?")
            await moved()  # while the answer is held
            await instance.submit(pause={})
            await instance.review(pb.DECISION_DENY, "Shorter.")
            await moved()  # between two attempts
            assert json.loads((await instance.review()).review.answer_json) == "Draft 2."
            output = await instance.output()
            await moved()  # once it has ended
            assert await instance.output() == output == {"a": "Draft 2.", "b": "Summed."}
            listed = await instance.client.ListSessions(parent_session_id=instance.id)
            steps = (await instance.read()).steps
            named = {attempt.child_session_id for step in steps for attempt in step.attempts}
            assert {session.id for session in listed.sessions} == named and len(named) == 2
    # The call that was cut is retried, as its tool allows, and with the key that it had.
    assert [name for name, _ in stage.effects()] == ["pay", "ship", "ship", "mail"]
    assert len(set(stage.effects())) == 3


async def test_an_import_that_is_killed_after_a_child_leaves_nothing_and_can_be_repeated(tmp_path):
    stage = Stage(tmp_path)
    stage.gate.open()
    config = CONFIG.replace('inputs.earlier = "steps.a"', "").replace("Sum up.", "Work too.")
    (folder := tmp_path / "one").mkdir()
    (folder / "effects.py").write_text(TOOLS)
    with ScriptedModel(stage) as model, ServerProcess(folder, model_config(model) + config) as one:
        async with Client(one.address) as client:
            instance = await Instance.open(client)
            await instance.until(lambda workflow: len(workflow.waits) == 2)
            data, before = await export(client, "i"), await stored(one)
            call = client.stub.ImportSession()
            await call.write(pb.ImportSessionRequest(data=data[:-10], session_id="copy"))
            await until(lambda: stored(one), lambda now: now == before + 1)
            assert len((await client.ListSessions(parent_session_id="copy")).sessions) == 0
            one.kill()
            one.start()
        async with Client(one.address) as client:
            await until(lambda: stored(one), lambda now: now == before)
            await import_(client, data, "copy")
            assert len((await client.ListSessions(parent_session_id="copy")).sessions) == 2
    assert len(stage.effects()) == 4


async def stored(server):
    """How many sessions have a row, whether or not a client can see them."""
    with contextlib.closing(sqlite3.connect(server.folder / "sojourn.db")) as database:
        return database.execute("SELECT count(*) FROM sessions").fetchone()[0]


async def without_children(lab, script):
    server = await lab(script, c={"approval": "Good?"})
    return server, await server.open()


async def copied(client, new_id="copy"):
    pieces = client.ExportSession(session_id="i", without_children=True)
    await import_(client, b"".join([piece.data async for piece in pieces]), new_id)
    return Instance(client, new_id)


@pytest.mark.parametrize("way", ["retry", "answer", "error"])
async def test_a_step_whose_participant_stayed_behind_waits_for_a_person(lab, way):
    server, _ = await without_children(lab, [Reply([gate := Gate()]), "Again."])
    await gate.reached
    copy = await copied(server.client)
    (wait,) = (await copy.waits("without its participant")).waits
    assert wait.reconcile.call.name == wait.step == "a" and len(server.model.requests) == 1
    if way == "retry":
        await copy.submit(retry_tool={"wait_id": wait.id})
    else:
        result = {"wait_id": wait.id, "content": "Mine.", "is_error": way == "error"}
        await copy.submit(tool_result=result)
    if way == "error":
        assert (await copy.failure()).reason == "PARTICIPANT_LOST"
        return
    await copy.waits("Good?")
    await copy.review()
    assert await copy.output() == {"retry": "Again.", "answer": "Mine."}[way]


async def test_a_denial_does_not_set_a_new_participant_to_do_it_all_again(lab):
    server, instance = await without_children(lab, ["Mine."])
    await instance.waits("Good?")
    copy = await copied(server.client)
    await copy.review(pb.DECISION_DENY, "Shorter.")
    await copy.waits("without its participant")
    assert len(server.model.requests) == 1
