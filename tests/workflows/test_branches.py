"""Steps that are skipped, and steps that may fail."""

import asyncio

import pytest

from sojourn import v1 as pb
from tests.workflows.support import flow, step


def echo(value):
    return value


def broken():
    raise ValueError("no disk")


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"extra": True}, ""),
        ({"extra": "true\n"}, ""),
        ({"extra": "True\n"}, ""),
        ({"extra": "False"}, "input.extra is false"),
        ({"extra": False}, "input.extra is false"),
        ({"extra": "false"}, "input.extra is false"),
        ({"extra": None}, "input.extra is null"),
        ({"extra": "yes"}, "input.extra is text, not true"),
        ({"extra": 1}, "input.extra is a number, not true"),
        ({}, "input.extra is absent"),
    ],
)
async def test_a_step_runs_only_if_its_value_is_true(lab, given, reason):
    it = await lab(["More."], workflows=flow(a=step(when="input.extra")))
    instance = await it.open(given)
    assert await instance.output() == {"a": None if reason else "More."}
    (shown,) = (await instance.read()).steps
    assert shown.skip_reason == reason and (shown.status == pb.STEP_STATUS_SKIPPED) == bool(reason)
    assert len(it.model.requests) == (not reason)


async def test_later_steps_see_null_of_a_skipped_step_and_can_take_the_other_branch(lab):
    steps = flow(
        a=step(when="input", checks=["c"], inputs={"absent": "input.x"}),
        whole={"python": echo, "inputs": {"value": "steps.a"}},
        part={"python": echo, "inputs": {"value": "steps.a.title"}},
        same=step(when="status.a.completed"),
        each=step(for_each="steps.a.files"),
        other={"python": echo, "when": "status.a.skipped", "inputs": {"value": "status.a"}},
    )
    instance = await (await lab([], c={"approval": "Good?"}, workflows=steps)).open(False)
    status = {"completed": False, "skipped": True, "failed": False, "error": None}
    assert await instance.output() == dict.fromkeys(steps["w"]["steps"]) | {"other": status}
    skipped = {each.name for each in (await instance.read()).steps if each.skip_reason}
    assert skipped == {"a", "same", "each"}


async def test_a_step_that_may_fail_lets_another_deal_with_its_error(lab):
    steps = flow(
        a={"python": broken, "allow_failure": True},
        b=step("Mend {inputs.why}", when="status.a.failed", inputs={"why": "status.a.error"}),
    )
    it = await lab(["Mended."], workflows=steps)
    instance = await it.open()
    assert await instance.output() == {"a": None, "b": "Mended."}
    assert it.model.requests[0].text.startswith("Mend ValueError: no disk")
    assert (await instance.read()).steps[0].status == pb.STEP_STATUS_FAILED


async def test_an_answer_that_failed_its_checks_is_never_an_output(lab):
    steps = flow(a=step(checks=["c"], attempts=1, allow_failure=True))
    steps["w"]["output"] = "a"
    it = await lab(["Bad."], c=lambda answer: False, workflows=steps)
    assert await (await it.open()).output() is None


@pytest.mark.parametrize("on_crash", ["report", "reconcile", "retry"])
@pytest.mark.parametrize("was_paid", [True, False])
async def test_an_unknown_outcome_is_reconciled_before_it_counts_as_failed(lab, on_crash, was_paid):
    async def card():
        await asyncio.Event().wait()

    keys = {"allow_failure": True, "timeout": 0.01, "on_crash": on_crash}
    invoice = {"python": lambda: "sent", "when": "status.card.failed"}
    it = await lab(workflows=flow(card={"python": card, **keys}, invoice=invoice))
    instance = await it.open()
    (wait,) = (await instance.waits("give its result")).waits
    await instance.submit(retry_tool={"wait_id": wait.id})
    again = await instance.until(lambda workflow: any(w.id != wait.id for w in workflow.waits))
    assert again.steps[1].status == pb.STEP_STATUS_PENDING
    result = {"wait_id": again.waits[0].id, "content": "paid", "is_error": not was_paid}
    await instance.submit(tool_result=result)
    wanted = {"card": "paid", "invoice": None} if was_paid else {"card": None, "invoice": "sent"}
    assert await instance.output() == wanted


async def test_later_steps_are_told_which_items_failed(lab):
    steps = flow(
        a={"python": lambda item: 1 // item, "for_each": "input", "allow_failure": True},
        b={"python": echo, "inputs": {"value": "status.a.failed_items"}},
        c={"python": echo, "inputs": {"value": "status.a"}},
    )
    output = await (await (await lab(workflows=steps)).open([1, 0, 1, "x"])).output()
    assert [(each["index"], each["item"]) for each in output["b"]] == [(1, 0), (3, "x")]
    assert "ZeroDivisionError" in output["b"][0]["error"]
    assert output["c"]["failed_items"] == output["b"]


@pytest.mark.parametrize(
    ("a", "words"), [({"python": lambda: 1}, "Its output"), (step(attempts=1), "Its answer")]
)
async def test_a_failure_speaks_to_a_person(lab, a, words):
    it = await lab(["Bad."], c=lambda answer: False, workflows=flow(a=a | {"checks": ["c"]}))
    failure = await (await it.open()).failure()
    assert failure.message.startswith(f"the step 'a' failed: {words} failed the check 'c'")
