"""Values in tasks, questions and commands."""

import json
import random
import sys
from types import SimpleNamespace

import pytest

from sojourn_server.config.commands import check_command
from sojourn_server.core.workflows import definitions, placeholders
from sojourn_server.errors import StartupError
from sojourn_server.providers import Value
from sojourn_server.providers.builtin.folders import working_folder
from tests.workflows.support import flow, one_step

ARGUMENTS = [sys.executable, "-Sc", "import json, sys; print(json.dumps(sys.argv[1:]))"]
AWKWARD = "a b; $(touch made) `touch made` 'q' \"d\" \\ * {input.v}\né"


def filled(command, value):
    check_command(command, "", {})
    return placeholders.fill_command(command, placeholders.among(value, {}))


async def test_a_task_a_check_and_a_question_are_filled_once(lab, tmp_path):
    task = (
        'Announce {input.v} {inputs.n.0} {inputs.n} as {"v": {input.v}} {x} {inputs.x} {input.x()}'
    )
    checks = {
        "touch": {"command": ["touch", "v{inputs.n.0}"], "cwd": str(tmp_path)},
        "ask": {"approval": "Ship {input.v}?"},
    }
    workflows = one_step(task=task, inputs={"n": "input.n"}, checks=list(checks))
    it = await lab(["Done."], checks=checks, workflows=workflows)
    instance = await it.open({"v": "{inputs.n}", "n": [1, None]})
    assert (await instance.review()).reason == "Ship {inputs.n}?"
    wanted = 'Announce {inputs.n} 1 [1,null] as {"v": {inputs.n}} {x} {inputs.x} {input.x()}\n'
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
        (["rm", "{input.0}{input.1}"], ["", "-rf"], "is empty"),
        (["make", "VERSION={input}"], "$(shell touch made)", "only letters"),
        (["sed", "s/a/{input}/"], "b/;e touch made;s/a/a", "only letters"),
        (["pytest", "tests/{input}.py"], "../other", "inside its folder"),
        (["cp", "a", "--to={input}/a"], "/other", "inside its folder"),
        (["cp", "a", "--to={input}{input}/a"], ".", "inside its folder"),
        (["sh", "-c", 'rm "$1"', "sh", "{input}"], "-rf", "option"),
        (["rm", "a/{input.x}"], {}, "{input.x} is absent"),
        (["rm", "a/{input}"], None, "{input} is null"),
        (["rm", "{input}"], "a\0b", "NUL"),
        (["rm", "{input}"], "x" * 200_000, "128 KiB"),
    ],
    ids=range(14),
)
def test_a_value_that_a_program_would_misread_is_refused(command, value, words):
    with pytest.raises(placeholders.Unfit, match=words):
        filled(command, value)


@pytest.mark.parametrize(
    ("command", "value"),
    [
        (["env", "--", "rm", "{input}"], "-rf"),
        (["sh", "-c", 'rm "$1"', "--", "{input}"], "-rf"),
        (["pytest", "{input}"], "@more-arguments"),
        (["sh", "{input}"], "+e"),
    ],
)
def test_no_value_begins_an_option_wherever_it_stands(command, value):
    with pytest.raises(placeholders.Unfit, match="option"):
        filled(command, value)


def test_no_value_at_random_adds_an_argument_or_an_option():
    chance, passed = random.Random(17), 0
    written = ["{input.0}", "{input.1}", "{input.0}", "--", "-", "--to=", "a", "/", "=", "@", "+"]
    given = [*"-+@=,: \n\t'\"\\/.~a1é\0", "--", "{input.1}", "{instance}"]

    def joined(pieces, most):
        return "".join(chance.choices(pieces, k=chance.randint(0, most)))

    for _ in range(5000):
        command = ["program", *(joined(written, 2) for _ in range(3))]
        values = [joined(given, 3), chance.choice([joined(given, 3), -1, -0.5, [], {"-": 1}])]
        try:
            arguments = filled(command, values)
        except ValueError:
            continue
        passed += 1
        for template, argument in zip(command, arguments, strict=True):
            if argument.startswith(("-", "+", "@")):
                assert argument[0] == template[0], (command, values)
            if argument.startswith("-"):
                assert argument.partition("=")[0] == template.partition("=")[0], (command, values)
    assert passed > 1000


def test_a_path_and_a_shells_own_variable_are_left_whole():
    command = ["sh", "-c", "echo ${input} ../a", "../tests/{input}.py", "V={input}"]
    assert filled(command, "é/1.2+b")[2:] == [command[2], "../tests/é/1.2+b.py", "V=é/1.2+b"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["python", "-c", "print('{input}')"], "argument of its own"),
        (["env", "sh", "-c", "echo $(( {input.n} ))"], "argument of its own"),
        (["awk", "/{input}/{print}"], "argument of its own"),
        (["unheard-of", "say({input})"], "argument of its own"),
        (["ssh", "host", "cat {input}"], "argument of its own"),
        (["env", "/usr/bin/ssh", "host", "cat", "{input}"], "from stdin"),
        (["node", "-e", "{input}"], "after -e"),
        (["bash", "-euxc", "./{input}"], "after -euxc"),
        (["rm", "--{input}"], "name of an option"),
        (["rm", "-v{input}"], "name of an option"),
    ],
)
async def test_a_placeholder_that_could_be_code_is_refused_with_the_config(lab, command, words):
    for keys in ({"workflows": flow(a={"command": command})}, {"c": {"command": command}}):
        with pytest.raises(StartupError, match=words):
            await lab(**keys)


async def test_a_script_gets_a_value_as_its_argument(lab):
    it = await lab(workflows=flow(a={"command": ["sh", "-c", 'printf %s "$1"', "sh", "{input}"]}))
    assert await (await it.open(AWKWARD)).output() == {"a": AWKWARD}


async def test_an_option_fails_a_step_before_its_program_or_its_model_runs(lab, tmp_path):
    touch = {"command": ["touch", "made", "{input}"], "cwd": str(tmp_path)}
    for keys in ({"workflows": flow(a=touch)}, {"c": touch}):
        it = await lab([], **keys)
        assert "would be taken for an option" in (await (await it.open("-a")).failure()).message
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "name", ["one", "../one", "/", "", "none", "link", "x" * 300], ids=range(7)
)
async def test_a_folder_can_be_chosen_but_not_left(lab, tmp_path, name):
    (tmp_path / "one").mkdir()
    (tmp_path / "link").symlink_to(tmp_path.parent)
    it = await lab(workflows=flow(a={"command": ["pwd"], "cwd": f"{tmp_path}/{{input}}"}))
    instance = await it.open(name)
    if name == "one":
        assert await instance.output() == {"a": str(tmp_path / "one")}
    else:
        words = "there is no folder" if name in ("none", "x" * 300) else "its folder"
        words = words if name else "is empty"
        assert words in (await instance.failure()).message


async def test_each_instance_has_a_folder_whatever_its_id(lab, tmp_path):
    cwd = f"{tmp_path}/work/{{instance}}"
    make = ["mkdir", "-p", "{instance}/mine"]
    a = {"command": make, "cwd": f"{tmp_path}/work", "checks": ["c"]}
    b = {"command": ["touch", "made"], "cwd": cwd + "/below"}
    (tmp_path / "work").mkdir()
    it = await lab(c={"command": ["ls", "mine"], "cwd": cwd}, workflows=flow(a=a, b=b))
    ids = ["i", "..", "__", "../up", "-v", "{input}", "é" * 128]
    for each in ids:
        await (await it.open(id=each)).output()
    assert [path.name for path in tmp_path.iterdir()] == ["work"]
    assert len(list(tmp_path.glob("work/*/mine"))) == len(ids)
    assert len(list(tmp_path.glob("work/*/below/made"))) == len(ids)


def test_tenants_with_the_same_id_share_no_folder(tmp_path):
    config, look_up = SimpleNamespace(path=tmp_path.joinpath), placeholders.among(None, {})
    contexts = (SimpleNamespace(tenant=tenant, session_id="i") for tenant in "ab")
    assert len({working_folder(config, "{instance}", look_up, each) for each in contexts}) == 2


async def test_evidence_that_cannot_be_an_argument_is_feedback(lab):
    found = iter(["-x", "x"])
    it = await lab(
        ["One.", "Two."],
        checks={"c": {"command": ["echo", "{inputs.e}"], "evidence": ["e"]}},
        evidence={"e": {"python": lambda assignment: Value(next(found))}},
        workflows=one_step(checks=["c"]),
    )
    assert await (await it.open()).output() == "Two."


@pytest.mark.parametrize("name", ["my file.txt", "a@b", "-x", "~$a (1).doc", "d/it's"])
def test_a_path_that_begins_in_the_commands_folder_takes_any_files_name(name):
    command = ["cp", "./{input}", "--to=./out/{input}.bak"]
    assert filled(command, name)[1:] == [f"./{name}", f"--to=./out/{name}.bak"]


@pytest.mark.parametrize(
    ("command", "value", "words"),
    [
        (["rm", "./{input}"], "", "is empty"),
        (["rm", "./{input}"], "a b/../../c", "inside its folder"),
        (["rm", "./.{input}"], "./a", "inside its folder"),
        (["ssh", "host", "cat", "./{input}"], "a; b", "only letters"),
    ],
)
def test_such_a_path_neither_leaves_the_folder_nor_reaches_a_shell(command, value, words):
    with pytest.raises(placeholders.Unfit, match=words):
        filled(command, value)


def test_a_variable_can_be_given_an_empty_value():
    assert filled(["make", "VERSION={input}"], "") == ["make", "VERSION="]


async def test_a_placeholder_in_env_is_refused(lab):
    section = {"command": ["env"], "env": {"V": "v{input.v}"}}
    for keys in ({"workflows": flow(a=section)}, {"c": section}):
        with pytest.raises(StartupError, match=r"env\.V takes no placeholder"):
            await lab(**keys)


@pytest.mark.parametrize("field", ["{input.order}", "{inputs.all.order}"])
async def test_an_absent_value_fails_a_step_before_a_model_or_a_person_is_asked(lab, field):
    for task, question in (f"Refund {field}.", "Good?"), ("Refund it.", f"Refund {field}?"):
        workflows = one_step(task=task, inputs={"all": "input"}, checks=["c"])
        it = await lab([], c={"approval": question}, workflows=workflows)
        assert f"{field} is absent" in (await (await it.open({"ordr": 7})).failure()).message
        assert not it.model.requests


async def test_an_instance_from_the_first_release_keeps_its_task(lab, monkeypatch):
    def as_then(config, name, configured=definitions.configured):
        (definition := configured(config, name)).ClearField("strict_placeholders")
        return definition

    monkeypatch.setattr(definitions, "configured", as_then)
    it = await lab(["Done."], workflows=one_step(task="Explain {input.value}."))
    await (await it.open({})).output()
    assert it.model.requests[0].text == "Explain {input.value}."
