"""A step that runs once for each item of a list."""

import asyncio
import json
from collections import Counter

import pytest

from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.core import fold, snapshot
from sojourn_server.core.state import State
from sojourn_server.core.workflows import sizes
from sojourn_server.providers import Fail
from sojourn_server.testing import Gate, Reply, ScriptedModel
from tests.harness import Client, ServerProcess, model_config
from tests.workflows.support import Instance, flow, inputs_of, step


def inverse(item: int):
    return 1 / item


def mapped(**keys):
    return {"w": {"steps": {"a": {"for_each": "input", **keys}}, "output": "a"}}


async def test_results_keep_the_order_of_the_list_and_each_item_has_its_own_key(lab):
    ended, keys = [asyncio.Event() for _ in range(4)], set()

    async def last_first(item: int, unit: str, context: Context):
        keys.add(context.idempotency_key)
        if item < 3:
            await ended[item + 1].wait()
        ended[item].set()
        return f"{item} {unit}"

    steps = flow(
        plan={"python": lambda: {"items": [0, 1, 2, 3], "unit": "kg"}},
        a={
            "python": last_first,
            "for_each": "steps.plan.items",
            "inputs": {"unit": "steps.plan.unit"},
        },
        b={"command": ["printf", "<%s>", "{inputs.item}"], "for_each": "steps.a"},
    )
    output = await (await (await lab(workflows=steps)).open()).output()
    assert output["b"] == ["<0 kg>", "<1 kg>", "<2 kg>", "<3 kg>"] and len(keys) == 4


async def test_each_item_has_its_own_participant_attempts_and_checks(lab):
    def check(answer):
        given = answer.assignment
        assert (given.step, given.task) == ("a", f"Do {given.inputs['item']}.")
        return given.attempt > given.index or Fail("Again.")

    workflows = mapped(**step("Do {inputs.item}.", checks=["c"]))
    it = await lab(lambda request: inputs_of(request)["item"], c=check, workflows=workflows)
    instance = await it.open(["x", "y", "z"])
    assert await instance.output() == ["x", "y", "z"]
    items = (await instance.read()).map_items
    assert [(item.name, len(item.attempts)) for item in items] == [
        ("a.0", 1),
        ("a.1", 2),
        ("a.2", 3),
    ]
    assert len({attempt.child_session_id for item in items for attempt in item.attempts}) == 3


@pytest.mark.parametrize(("own", "shared", "most"), [(2, 100, 2), (100, 3, 3)])
async def test_no_more_than_max_parallel_items_are_under_way(lab, own, shared, most):
    running, counts, full = set(), [], asyncio.Event()

    async def work(item: int):
        running.add(item)
        counts.append(len(running))
        if len(running) == most:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.remove(item)

    workflows = mapped(python=work, max_parallel=own)
    workflows["w"]["max_parallel"] = shared
    await (await (await lab(workflows=workflows)).open(list(range(12)))).output()
    assert max(counts) == most and len(counts) == 12


@pytest.mark.parametrize(("given", "output"), [([], []), ("```json\n[2]\n```", [0.5])])
async def test_a_list_may_be_empty_or_written_as_text(lab, given, output):
    assert (
        await (await (await lab(workflows=mapped(python=inverse))).open(given)).output() == output
    )


@pytest.mark.parametrize(
    ("source", "given", "reason", "words"),
    [
        ("input", {"a": 1}, "NOT_A_LIST", "input is an object"),
        ("input", "abc", "NOT_A_LIST", "input is text"),
        ("input.x", {}, "INPUT_ABSENT", "input.x is absent"),
        ("input", [1] * 10_001, "TOO_MANY_ITEMS", "10,001 items, and the limits are 10,000"),
    ],
    ids=range(4),
)
async def test_what_is_no_list_or_too_long_fails_at_once(lab, source, given, reason, words):
    it = await lab(workflows=mapped(python=inverse, for_each=source))
    failure = await (await it.open(given)).failure()
    assert failure.reason == reason and words in failure.message


async def test_a_failed_item_stops_no_other_and_then_fails_its_step(lab):
    instance = await (await lab(workflows=mapped(python=inverse, max_parallel=1))).open(
        [1, 0, 2, 0]
    )
    assert "2 of its 4 items failed. The first, a.1: Zero" in (await instance.failure()).message
    outputs = [item.output_json for item in (await instance.read()).map_items]
    assert outputs == ["1.0", "", "0.5", ""]


async def test_items_that_may_fail_are_null(lab):
    it = await lab(workflows=mapped(python=inverse, allow_failure=True))
    assert await (await it.open([1, 0, 2])).output() == [1, None, 0.5]


async def test_outputs_that_grow_too_large_stop_the_items_that_have_not_begun(lab):
    it = await lab(workflows=mapped(python=lambda item: "x" * 4_000_000, max_parallel=1))
    failure = await (await it.open(list(range(100)))).failure()
    assert failure.reason == "OUTPUTS_TOO_LARGE" and "95 of its 100" in failure.message


async def test_one_item_can_be_steered_and_approved(lab):
    workflows = mapped(**step(checks=["c"]))
    script = lambda request: "short" if "Shorter" in request.text else "long"  # noqa: E731
    it = await lab(script, c={"approval": "Keep {inputs.item}?"}, workflows=workflows)
    instance = await it.open(["x", "y"])
    await instance.until(lambda workflow: len(workflow.waits) == 2)
    await instance.submit(steer_participant={"step": "a.1", "text": "Shorter."})
    waits = (await instance.until(lambda workflow: len(workflow.waits) == 2)).waits
    assert {wait.step: wait.reason for wait in waits} == {"a.0": "Keep x?", "a.1": "Keep y?"}
    for wait in waits:
        await instance.submit(review={"wait_id": wait.id, "decision": pb.DECISION_APPROVE})
    assert await instance.output() == ["long", "short"]


async def test_a_kill_repeats_no_item_that_has_completed(tmp_path):
    gate, asked = Gate(), Counter()

    def script(request):
        asked[item := inputs_of(request)["item"]] += 1
        return Reply([gate]) if (item, asked[item]) == ("c", 1) else item.upper()

    sections = """
        [workflows.w.steps.a]
        participant = "default"
        task = "Shout."
        for_each = "input"
        max_parallel = 1
    """
    with (
        ScriptedModel(script) as model,
        ServerProcess(tmp_path, model_config(model) + sections) as server,
    ):
        async with Client(server.address) as client:
            instance = await Instance.open(client, list("abcd"))
            await gate.reached
            server.kill()
            server.start()
            assert await instance.output() == {"a": list("ABCD")}
    assert asked == Counter("abccd")


@pytest.mark.parametrize("keys", [{"python": lambda item, all: 1}, step("Read {input.text}")])
async def test_a_map_that_would_multiply_a_large_input_fails_before_it_stores_a_copy(lab, keys):
    inputs = {} if "task" in keys else {"all": "input.text"}
    it = await lab(workflows=flow(a={"for_each": "input.list", "inputs": inputs, **keys}))
    instance = await it.open({"list": [0] * 2000, "text": "x" * 200_000})
    await instance.until(lambda workflow: workflow.map_items or workflow.HasField("result"))
    failure = (await instance.read()).result.failure
    assert failure.reason == "INPUTS_TOO_LARGE" and "2,000 items" in failure.message


async def test_inputs_and_outputs_have_totals_and_a_retry_repeats_no_call(lab, monkeypatch):
    monkeypatch.setattr(sizes, "MAX_ALL_INPUTS_BYTES", 2500)
    monkeypatch.setattr(sizes, "MAX_ALL_OUTPUTS_BYTES", 4500)
    ran = []
    it = await lab(workflows=mapped(python=lambda item: ran.append(item) or item, max_parallel=1))
    instance = await it.open([f"{n}" + "é" * 500 for n in range(9)])
    for reason, count in (("INPUTS", 2), ("INPUTS", 4), ("OUTPUTS", 5), ("OUTPUTS", 5)):
        assert (await instance.failure()).reason == f"{reason}_TOO_LARGE"
        assert len(ran) == len(set(ran)) == count
        await instance.submit(retry_workflow={})


async def test_the_state_holds_an_output_once(lab):
    it = await lab(workflows=mapped(python=lambda item: f"{item}" * 50_000))
    instance, outputs = await it.open([1, 2, 3]), [f"{n}" * 50_000 for n in (1, 2, 3)]
    assert await instance.output() == outputs
    assert [json.loads(item.output_json) for item in (await instance.read()).map_items] == outputs
    assert json.loads((await it.client.session("i")).last_result.output_json) == outputs
    state = State()
    for event in await it.client.events("i"):
        fold.apply(state, event)
    assert len(snapshot.encode(state)) < 160_000
