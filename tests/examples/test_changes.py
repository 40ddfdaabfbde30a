import json
import os
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from sojourn_server.testing import Gate, Reply, ScriptedModel
from tests.harness import Client, ServerProcess, model_config, until
from tests.workflows.support import Instance

EXAMPLE = Path(__file__).parents[2] / "examples/changes"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# It stands in for a program, and stops where that has done its work and the server has not heard.
STAND_IN = """#!/bin/sh
"{real}" "$@"
status=$?
echo "{name} $*" >> "{folder}/ran"
case "{name} $* " in *"{words} "*) touch "$(dirname "$0")/held"; exec sleep 100;; esac
exit $status
"""


def test_the_approved_diffs_are_merged(tmp_path):
    command = [sys.executable, EXAMPLE / "main.py"]
    output = subprocess.check_output(command, input="y\ny\n", cwd=tmp_path, text=True)
    assert "+    return round(sum(prices), 2)" in output and "prices), 0)" not in output
    merged = [line.partition(" ")[2] for line in output.partition("Merged:\n")[2].splitlines()]
    assert merged == ["Round totals to cents.", "Trim names."] and not list(tmp_path.iterdir())


def holding_after(words, folder):
    (programs := folder / "programs" / words).mkdir(parents=True)
    for name in ("git", "tee", "pytest"):
        real = shutil.which(name, path=PATH)
        (programs / name).write_text(
            STAND_IN.format(real=real, name=name, folder=folder, words=words)
        )
        (programs / name).chmod(0o755)
    return programs


@pytest.mark.timeout(300)
async def test_a_kill_in_every_phase_repeats_no_side_effect(tmp_path):
    example, repo = runpy.run_path(str(EXAMPLE / "main.py")), tmp_path / "repo"
    example["make_repository"](repo)
    shutil.copy(EXAMPLE / "plans.py", tmp_path)
    planning, coding, plans = Gate(), Gate(), []

    def script(request):
        if is_plan := request.text.startswith(example["REQUEST"]):
            plans.append(request)
        return Reply(example["script"](request), hold=planning if is_plan else coding)

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=repo, text=True).splitlines()

    def start(words):
        programs = holding_after(words, tmp_path)
        server.env = {"PATH": f"{programs}{os.pathsep}{PATH}", "TMPDIR": str(tmp_path)}
        server.address = "127.0.0.1:0"  # Another test may have taken the last port.
        server.start()
        return programs / "held"

    async def restart(words):
        server.kill()
        await until(start(words).exists)

    with ScriptedModel(script) as model:
        config = (EXAMPLE / "sojourn.toml").read_text()
        config = config.replace("\ninstructions", '\nmodel = "scripted:model"\ninstructions')
        server = ServerProcess(tmp_path, config + model_config(model))
        held = start("ls-files")
        try:
            async with Client(server.address) as client:
                instance = await Instance.open(client, example["REQUEST"], name="change")
            await until(held.exists)
            for gate, following in ((planning, "worktree add"), (coding, "tee")):
                server.kill()
                start(f"nothing before {following}")
                await gate.reached
                server.kill()
                gate.open()
                await until(start(following).exists)
            await restart("pytest")
            await restart("diff")

            asked = []
            for left in (2, 1):
                server.kill()
                held = start("commit" if left == 1 else "nothing before a review")
                async with Client(server.address) as instance.client:
                    waits = (await instance.until(lambda w, n=left: len(w.waits) == n)).waits
                    asked.append(waits := sorted(waits, key=lambda wait: wait.step))
                    assert git("log", "--format=%s") == ["Begin"]
                    approval = {"wait_id": waits[0].id, "decision": "DECISION_APPROVE"}
                    await instance.submit(review=approval)
            await until(held.exists)
            await restart("merge")
            server.kill()
            start("nothing")

            async with Client(server.address) as instance.client:
                merged, workflow = await instance.output(), await instance.read()
                assert len(list(tmp_path.glob("work/*/*/.git"))) == 2
                await instance.client.DeleteSession(session_id=instance.id)
        finally:
            server.kill()

    assert asked[1] == asked[0][1:]
    for wait, line in zip(asked[0], merged, strict=True):
        committed = git("show", "--format=", line.split()[0])
        assert json.loads(wait.review.evidence_json)["diff"].splitlines() == committed
    subjects = sorted(git("log", "--no-merges", "--format=%s"))
    assert subjects == ["Begin", "Round totals to cents.", "Trim names."]
    assert len(git("reflog")) == 3 and not git("status", "--porcelain")
    ran = Counter((tmp_path / "ran").read_text().split())
    assert (ran["worktree"], ran["commit"], len(plans)) == (2, 2, 2)
    made = [item for item in workflow.map_items if item.participant]
    assert [len(item.attempts) for item in made] == [2, 1]
    assert "1 failed" in made[0].attempts[0].feedback
    assert not list(tmp_path.glob("work/*/*"))
