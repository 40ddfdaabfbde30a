"""Values in tasks, questions and commands."""

import json
import random
import subprocess
import sys

import pytest

from sojourn_server.core.workflows import placeholders
from tests.workflows.support import flow, one_step

ARGUMENTS = [sys.executable, "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))"]
AWKWARD = "a b; $(touch made) `touch made` 'q' \"d\" \\ * {input.v}\né"


def filled(command, value):
    return placeholders.fill_command(command, placeholders.among(value, {}))


async def test_a_task_a_check_and_a_question_are_filled_once(lab, tmp_path):
    task = 'Announce {input.v} {inputs.n.0} {inputs.n} as {"v": {input.v}} {x} {inputs.x} {input.x}'
    checks = {
        "touch": {"command": ["touch", "v{inputs.n.0}"], "cwd": str(tmp_path)},
        "ask": {"approval": "Ship {input.v}?"},
    }
    workflows = one_step(task=task, inputs={"n": "input.n"}, checks=list(checks))
    it = await lab(["Done."], checks=checks, workflows=workflows)
    instance = await it.open({"v": "{inputs.n}", "n": [1, None]})
    assert (await instance.review()).reason == "Ship {inputs.n}?"
    wanted = 'Announce {inputs.n} 1 [1,null] as {"v": {inputs.n}} {x} {inputs.x} {input.x}\n'
    assert it.model.requests[0].text.startswith(wanted) and (tmp_path / "v1").exists()


async def test_a_value_stays_one_argument(lab):
    templates = ["{input.v}", "--to={inputs.n}", "{input.none}", "{}", '{"a": 1}', "{inputs.x}"]
    a = {"command": [*ARGUMENTS, *templates], "inputs": {"n": "input.n"}}
    it = await lab(workflows=flow(a=a))
    output = await (await it.open({"v": AWKWARD, "n": -1, "none": ""})).output()
    assert json.loads(output["a"]) == [AWKWARD, "--to=-1", "", *templates[3:]]


@pytest.mark.parametrize(
    ("command", "value", "words"),
    [
        (["rm", "{input}"], "-rf", "option"),
        (["head", "{input}"], -5, "option"),
        (["rm", "{input}.txt"], "--help", "option"),
        (["rm", "{input.0}{input.1}"], ["", "-rf"], "option"),
        (["rm", "--{input}"], "force", "option"),
        (["sh", "-c", "rm {input}"], "-rf", "option"),
        (["sh", "-c", 'rm "{input}"'], "-rf", "option"),
        (["sh", "-c", 'rm "$1"', "sh", "{input}"], "-rf", "option"),
        (["rm", "a/{input.x}"], {}, "{input.x} is absent"),
        (["rm", "a/{input}"], None, "{input} is null"),
        (["rm", "{input}"], "a\0b", "NUL"),
        (["rm", "{input}"], "x" * 200_000, "128 KiB"),
    ],
    ids=range(12),
)
def test_a_value_that_a_program_would_misread_is_refused(command, value, words):
    with pytest.raises(placeholders.Unfit, match=words):
        filled(command, value)


def test_after_two_dashes_a_value_may_begin_with_one():
    assert filled(["rm", "--", "{input}"], "-rf") == ["rm", "--", "-rf"]


def test_a_shells_script_gets_a_value_as_data_however_it_is_quoted(tmp_path):
    script = (
        """input=own; printf '%s|' {input} "<{input}>" '<{input}>' \\"{input} "it's" ${input}"""
    )
    chance = random.Random(1)
    for value in [AWKWARD, *("".join(chance.choices(AWKWARD, k=12)) for _ in range(20))]:
        command = filled(["env", "sh", "-ec", script], value)
        said = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert said == f"{value}|<{value}>|<{value}>|\"{value}|it's|own|"
    assert not list(tmp_path.iterdir())


async def test_an_option_fails_a_step_before_its_program_or_its_model_runs(lab, tmp_path):
    touch = {"command": ["touch", "made", "{input}"], "cwd": str(tmp_path)}
    for keys in ({"workflows": flow(a=touch)}, {"c": touch}):
        it = await lab([], **keys)
        assert "would be taken for an option" in (await (await it.open("-a")).failure()).message
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["one", "../one", "/", "", "none"])
async def test_a_folder_can_be_chosen_but_not_left(lab, tmp_path, name):
    (tmp_path / "one").mkdir()
    it = await lab(workflows=flow(a={"command": ["pwd"], "cwd": f"{tmp_path}/{{input}}"}))
    instance = await it.open(name)
    if name == "one":
        assert await instance.output() == {"a": str(tmp_path / "one")}
    else:
        words = "there is no folder" if name == "none" else "stays inside its folder"
        assert words in (await instance.failure()).message
