"""A bad definition or section stops the server from starting, and the error names the place."""

import pytest

from sojourn_server import Server, StartupError
from sojourn_server.config import load
from sojourn_server.errors import ConfigRefused
from tests.workflows.support import Check, Evidence, flow, one_step, step


class Blocking(Check):
    def check(self, pin, answer, required):
        return True


def with_settings(**settings):
    participants = {"p": {"agent": "default", "settings": {"c": settings}}}
    return {"w": {"steps": {"a": step()}, "participants": participants}}


CYCLE = {"a": step(after=["b"]), "b": step(inputs={"x": "steps.a"})}
DEFINITIONS = {
    "w.steps: a cycle: a -> b -> a": {"w": {"steps": CYCLE}},
    "w.steps.a.after: there is no step 'z'": one_step(after=["z"]),
    "w.steps.a.participant: there is no participant or agent 'z'": one_step(participant="z"),
    "w.steps.a.checks: there is no check provider 'z'": one_step(checks=["z"]),
    "w.steps.a.inputs.x: there is no step 'z'": one_step(inputs={"x": "steps.z.title"}),
    "w.steps.a.inputs.x: there is no evidence provider 'z'": one_step(inputs={"x": "evidence.z"}),
    "w.steps.a.inputs.x: 'inputs.z' is not": one_step(inputs={"x": "inputs.z"}),
    "w.steps.a.output_schema is not a usable": one_step(output_schema={"type": "thing"}),
    "w.output: there is no step 'z'": {"w": {"steps": {"a": step()}, "output": "z"}},
    "w.steps.a: unknown key `chekcs`": one_step(chekcs=["c"]),
    "w.steps.a: give exactly one of participant, python": one_step(command=["true"]),
    "w.steps.a: on_crash goes with python or command": one_step(on_crash="retry"),
    "w.steps.a: task goes with participant": flow(a={"command": ["true"], "task": "Run."}),
    "w.steps.a: review goes with python or command, and a tool": flow(
        a={"tool": "t", "review": "always"}
    ),
    "w.steps.a.tool: 't' is neither a [tools.NAME]": flow(a={"tool": "t"}),
    "w.steps.a.python: cannot import": flow(a={"python": "no_such_module:f"}),
    "w.steps.a: nothing gives the parameter 'x'": flow(a={"python": lambda x: x}),
    "w.steps.a: it has the input 'item', but its parameters are: x": flow(
        a={"python": lambda x=1: x, "for_each": "input"}
    ),
    "w.steps.a: command's program cannot be a placeholder": flow(a={"command": ["{input}"]}),
    "w.steps.a: cwd: there is no folder": flow(a={"command": ["true"], "cwd": "nowhere"}),
    "w.steps.a: max_parallel goes with for_each": one_step(max_parallel=2),
    "w.steps.a: for_each gives the input 'item'": one_step(
        for_each="input", inputs={"item": "input"}
    ),
    "w.steps.a.for_each: there is no step 'z'": one_step(for_each="steps.z"),
    "w.steps.a.for_each: it cannot name evidence": one_step(for_each="evidence.z"),
    "w.steps.a.when: 'input.n > 1' must name a value": one_step(when="input.n > 1"),
    "w.steps.a.when: '' is not": one_step(when=""),
    "w.steps.a.when: status.b must be followed by": flow(a=step(when="status.b.ok"), b=step()),
    "w.steps.a: missing key `task`": {"w": {"steps": {"a": {"participant": "default"}}}},
}
CHECKS = [
    ({}, "give exactly one of command, judge"),
    ({"command": ["true"], "approval": "Good?"}, "give exactly one of"),
    ({"command": "ruff check"}, "Expected `array`, got `str` - at `command`"),
    ({"approval": "Good?", "cwd": "."}, "cwd goes with command"),
    ({"command": ["true"], "cwd": "nowhere"}, "cwd: there is no folder"),
    ({"command": ["true"], "env_from": {"A": "NOT_SET_HERE"}}, "NOT_SET_HERE is not set"),
    ({"judge": "scripted:m"}, "a judge needs criteria"),
    ({"judge": "m", "criteria": "Good."}, "PROVIDER:MODEL"),
    ({"judge": "z:m", "criteria": "Good."}, "there is no model provider 'z'"),
    ({"python": "no_such_module:f"}, "cannot import"),
    ({"python": lambda: True}, "must take the answer"),
    ({"python": Check}, "an instance of CheckProvider"),
    ({"python": Evidence()}, "an instance of CheckProvider"),
    ({"python": Blocking()}, "Blocking.check must be an `async def`"),
]
EVIDENCE = [
    ({"file": "{input}"}, "needs a root"),
    ({"file": "../a", "root": "."}, "must lie inside"),
    ({"file": "{topic}", "root": "."}, "placeholder"),
    ({"url": "http://{input}/a"}, "only after the host"),
    ({"url": "http://127.0.0.1{input}"}, "only after the host"),
    ({"url": "http://me:secret@127.0.0.1/"}, "no password"),
    ({"url": "http://127.0.0.1:99999/"}, "not valid"),
    ({"url": "http://127.0.0.1/", "headers": {"a": "b\nc: d"}}, "one line of ASCII"),
    ({"git": "nowhere"}, "git: there is no folder"),
    ({"git": ".", "immutable": True}, "immutable goes with file or url"),
]


async def refused(starting):
    with pytest.raises(StartupError) as error:
        await starting
    return str(error.value)


@pytest.mark.parametrize("words", DEFINITIONS)
async def test_a_bad_definition_is_refused(lab, words):
    assert f"workflows.{words}" in await refused(lab(workflows=DEFINITIONS[words]))


@pytest.mark.parametrize(
    ("kind", "section", "words"),
    [("checks", *case) for case in CHECKS] + [("evidence", *case) for case in EVIDENCE],
)
async def test_a_bad_section_is_refused(lab, kind, section, words):
    message = await refused(lab(**{kind: {"p": section}}))
    assert f"{kind}.p" in message and words in message and "secret" not in message


@pytest.mark.parametrize("check", [{"approval": "Good?"}, lambda answer, limit=1: True])
async def test_a_setting_that_its_provider_does_not_take_is_refused(lab, check):
    message = await refused(lab(c=check, workflows=with_settings(limmit=2)))
    assert "workflows.w.participants.p.settings.c" in message and "'limmit'" in message


async def test_a_setting_that_a_function_needs_must_be_given(lab):
    for key, place in [("c", "w.participants.default.settings.c"), ("e", "w.settings.e")]:
        message = await refused(lab(**{key: lambda subject, limit: True}))
        assert place in message and "'limit'" in message


async def test_a_section_may_name_a_provider_object(lab, tmp_path):
    (tmp_path / "own_check.py").write_text(f"from {Check.__module__} import Check\nit = Check()")
    it = await lab(["Mine."], c={"python": "own_check:it"}, config={"folder": str(tmp_path)})
    assert await (await it.open()).output() == "Mine."


def test_a_wrong_type_hides_no_other_fault_and_adds_none():
    steps = {
        "a": {"command": "echo hi", "cwd": "."},
        "b": {"python": "no_such_module:f", "after": ["a"], "checks": ["c"]},
        "c": {"python": lambda v, w: v, "inputs": {"v": 5, "w": "input"}},
        "d": {"tool": "t", "when": "a > 1", "after": ["z"]},
        "e": step(task=5),
    }
    workflows = {"w": {"steps": steps}, "lone": {"steps": {"a": {"python": "f:g", "tool": "t"}}}}
    agents = {"default": {"workflows": ["lone"]}}
    config = {"workflows": workflows, "agents": agents, "tools": {"t": {}}}
    with pytest.raises(ConfigRefused) as refusal:
        Server(config | {"checks": {"c": {"command": "true"}, "ask": {"approval": "Good?"}}})
    wanted = [
        "tools.t: missing key `python`",
        "w.steps.a: Expected `array`, got `str` - at `command`",
        "w.steps.c: Expected `str`, got `int` - at `inputs.v`",
        "w.steps.e: Expected `str`, got `int` - at `task`",
        "lone.steps.a: give exactly one of",
        "checks.c: Expected `array`",
        "w.steps.d.after: there is no step 'z'",
        "w.steps.d.when: 'a > 1' must name a value",
        "w.steps.b.python: cannot import",
    ]
    assert all(words in fault for words, fault in zip(wanted, refusal.value.faults, strict=True))


def test_a_participant_with_settings_is_still_the_agent_of_its_name():
    only_settings = {"default": {"settings": {"c": {"question": "Good?"}}}}
    steps = {"a": {"participant": "default", "task": "Do it.", "checks": ["c"]}}
    flows = {"w": {"steps": steps, "participants": only_settings}}
    config = load({"workflows": flows, "checks": {"c": {"approval": "Fine?"}}})
    assert config.workflows["w"].agents == {"default": "default"}
