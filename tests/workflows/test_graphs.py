"""Steps, their inputs, their attempts and their schemas."""

import json

import pytest

from sojourn import v1 as pb
from sojourn_server.providers import Fail, Pass
from sojourn_server.testing import Gate, Reply
from tests.harness import reason, refusal
from tests.workflows.support import Check, inputs_of, one_step, step

LIST = {"type": "object", "properties": {"items": {"type": "array"}}, "required": ["items"]}


async def test_inputs_come_from_the_workflows_input_and_from_earlier_steps(lab):
    bound = {"all": "input", "who": "input.who", "item": "steps.a.items.1", "no": "input.no?"}
    steps = {"b": step("Use.", inputs=bound), "a": step("List.", output_schema=LIST)}
    it = await lab(['{"items": ["x", "y"]}', "Used."], workflows={"w": {"steps": steps}})
    instance = await it.open({"who": "Zoë"})
    assert await instance.output() == {"a": {"items": ["x", "y"]}, "b": "Used."}
    second = it.model.requests[1]
    assert inputs_of(second) == {"all": {"who": "Zoë"}, "who": "Zoë", "item": "y", "no": None}
    assert len(second.messages) == 1
    assert [(s.name, s.after) for s in (await instance.read()).steps] == [("a", []), ("b", ["a"])]


async def test_a_required_input_that_is_absent_fails_the_step(lab):
    it = await lab(workflows=one_step(inputs={"who": "input.who"}))
    failure = await (await it.open({})).failure()
    assert failure.reason == "INPUT_ABSENT" and "'who'" in failure.message
    assert not it.model.requests


async def test_independent_steps_run_at_once_up_to_max_parallel(lab):
    gate = Gate()
    steps = {name: step(name) for name in "abc"} | {"end": step("end", after=list("abc"))}
    workflows = {"w": {"steps": steps, "max_parallel": 2}}
    it = await lab(lambda request: Reply([gate, request.text]), workflows=workflows)
    instance = await it.open()
    await it.model.request(1)
    statuses = [s.status for s in (await instance.read()).steps]
    assert statuses == [pb.STEP_STATUS_RUNNING] * 2 + [pb.STEP_STATUS_PENDING] * 2
    gate.open()
    assert await instance.output() == {name: name for name in steps}
    assert it.model.requests[-1].text == "end"


@pytest.mark.parametrize(("count", "chained"), [(10, True), (100, False)])
async def test_many_checked_steps_each_run_once(lab, count, chained):
    steps = {
        f"s{n}": step(f"s{n}", checks=["c"], after=[f"s{n - 1}"] if n and chained else [])
        for n in range(count)
    }
    it = await lab(lambda r: r.text, c=lambda answer: True, workflows={"w": {"steps": steps}})
    assert await (await it.open()).output() == {name: name for name in steps}
    assert len(it.model.requests) == count


async def test_a_failed_check_is_feedback_for_the_same_participant(lab):
    replies = [Reply("Long.", usage=(10, 1)), Reply("Short.", usage=(20, 2))]
    it = await lab(replies, c=Check(Fail("too long"), Pass()))
    instance = await it.open()
    assert await instance.output() == "Short."
    again = it.model.requests[1]
    assert "too long" in again.text and again.messages[1].text == "Long."
    workflow = await instance.read()
    first, second = workflow.steps[0].attempts
    assert list(first.verdicts) == [pb.CheckVerdict(check="c", feedback="too long")]
    assert list(second.verdicts) == [pb.CheckVerdict(check="c", passed=True)]
    assert (workflow.result.usage.input_tokens, workflow.result.usage.output_tokens) == (30, 3)


async def test_every_check_must_pass_the_same_answer(lab):
    first, second = Check(), Check(Fail("no"), Pass())
    checks = {"d": {"python": second}}
    it = await lab(["1", "2"], c=first, checks=checks, workflows=one_step(checks=["c", "d"]))
    assert await (await it.open()).output() == "2"
    for check in (first, second):
        assert [answer.value for _, answer, _ in check.asked] == ["1", "2"]


async def test_spent_attempts_fail_the_workflow_and_stop_the_other_steps(lab):
    gate = Gate()

    async def script(request):
        if request.text == "slow":
            return Reply([gate])
        await gate.reached
        return "Wrong."

    steps = {"a": step(checks=["c"], attempts=2), "b": step("slow"), "z": step(after=["a"])}
    it = await lab(script, c=Check(Fail("still wrong")), workflows={"w": {"steps": steps}})
    instance = await it.open()
    failure = await instance.failure()
    assert failure.reason == "ATTEMPTS_SPENT" and "still wrong" in failure.message
    await gate.aborted
    a, b, z = (await instance.read()).steps
    assert (a.status, len(a.attempts), a.output_json) == (pb.STEP_STATUS_FAILED, 2, "")
    assert b.status == z.status == pb.STEP_STATUS_CANCELLED


async def test_an_answer_outside_its_schema_never_reaches_a_check(lab):
    check = Check()
    workflows = one_step(output_schema=LIST, checks=["c"])
    it = await lab(["no", "{}", '{"items": []}'], c=check, workflows=workflows)
    instance = await it.open()
    assert await instance.output() == {"items": []}
    assert [answer.value for _, answer, _ in check.asked] == [{"items": []}]
    assert "output schema" in (await instance.read()).steps[0].attempts[0].feedback


async def test_a_participant_whose_model_fails_gets_another_attempt(lab):
    it = await lab([Reply(status=401), "Done."])
    assert await (await it.open()).output() == "Done."


async def test_an_empty_answer_is_checked_like_any_other(lab):
    it = await lab(lambda request: "", c=lambda answer: bool(answer.value))
    assert (await (await it.open()).failure()).reason == "ATTEMPTS_SPENT"


async def test_starting_again_with_the_same_id_gives_the_same_instance(lab):
    it = await lab(["Once."])
    await (await it.open(1)).output()
    assert await (await it.open(1)).output() == "Once."
    assert (await refusal(it.open(2))).code().name == "ALREADY_EXISTS"
    listed = await it.client.ListSessions(workflows=True)
    assert [(session.id, session.workflow) for session in listed.sessions] == [("i", "w")]


async def test_a_bad_request_opens_nothing(lab):
    it = await lab(workflows={"w": {"steps": {"a": step()}, "input_schema": LIST}})
    assert reason(await refusal(it.open(name="other"))) == "WORKFLOW_NOT_FOUND"
    assert "items" in (await refusal(it.open({}))).details()
    error = await refusal(it.client.StartWorkflow(name="w", input_json="{"))
    assert "not JSON" in error.details()
    assert not (await it.client.ListSessions()).sessions


async def test_a_watcher_sees_the_requirements_written_with_the_assignment(lab):
    it = await lab(["Done."], c=Check(requires=["d"]), checks={"d": {"python": Check()}})
    await it.open()
    stream = await it.client.attach("i", after_seq=0)
    assert list((await stream.next("attempt_opened")).requirements) == ["c", "d"]
    assert json.loads((await stream.result()).output_json) == "Done."
    opened, order = (
        next(event for event in stream.events if event.HasField(kind))
        for kind in ("attempt_opened", "order_given")
    )
    assert (order.seq, order.time) == (opened.seq + 1, opened.time)
