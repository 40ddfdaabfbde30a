"""What a client can do to an instance."""

import pytest

from sojourn import v1 as pb
from sojourn_server.providers import Fail, Pass
from sojourn_server.testing import Call, Gate, Reply
from tests.harness import command, reason, refusal, steer, until
from tests.workflows.support import Check, Instance, one_step, step

PERSON = {"approval": "Publish this?"}
STEER = {"steer_participant": {"step": "a", "text": "In French."}}
REPLACE = {"replace_participant": {"step": "a"}}


async def copy_of(source, target, session_id):
    pieces = [piece.data async for piece in source.ExportSession(session_id="i")]
    await target.stub.ImportSession(
        pb.ImportSessionRequest(data=data, session_id=session_id) for data in pieces
    )
    return Instance(target, session_id)


async def test_a_persons_denial_is_feedback_and_an_approval_passes(lab):
    it = await lab(["Rough.", "Smooth."], c=PERSON, hibernate_after=0)
    instance = await it.open()
    await instance.hibernated()
    wait = await instance.review(pb.DECISION_DENY, "Polish it.")
    assert (wait.reason, wait.review.answer_json) == ("Publish this?", '"Rough."')
    assert (await instance.review()).review.answer_json == '"Smooth."'
    assert await instance.output() == "Smooth."
    assert "Polish it." in it.model.requests[1].text


async def test_a_steer_reaches_a_participant_at_work(lab):
    gate = Gate()
    it = await lab([Reply(["Hello", gate]), "Bonjour."])
    instance = await it.open()
    await gate.reached
    await instance.submit(**STEER)
    assert await instance.output() == "Bonjour."
    assert it.model.requests[1].text.endswith("In French.")
    assert len((await instance.read()).steps[0].attempts) == 1


@pytest.mark.parametrize("order", [STEER, REPLACE], ids=["steer", "replace"])
async def test_a_late_verdict_on_an_answer_that_was_set_aside_is_ignored(lab, order):
    class Deaf(Check):
        async def check(self, *asked):
            try:
                return await super().check(*asked)
            except BaseException:
                return Pass()

    check = Deaf(hold="check")
    it = await lab(["Old.", "New."], c=check, workflows=one_step(checks=["c"], attempts=1))
    instance = await it.open()
    await check.entered.wait()
    await instance.submit(**order)
    await until(lambda: check.cleaned and len(check.asked) == 2)
    assert (await instance.read()).steps[0].status == pb.STEP_STATUS_CHECKING
    check.release.set()
    assert await instance.output() == "New."
    old, new = (await instance.read()).steps[0].attempts
    assert not old.verdicts
    assert (old.child_session_id == new.child_session_id) == (order is STEER)


@pytest.mark.parametrize("order", [STEER, REPLACE], ids=["steer", "replace"])
async def test_an_approval_of_an_answer_that_was_set_aside_is_refused(lab, order):
    it = await lab(["Old.", "New."], c=PERSON)
    instance = await it.open()
    (stale,) = (await instance.waits()).waits
    await instance.submit(**order)
    late = command(review={"wait_id": stale.id, "decision": pb.DECISION_APPROVE})
    assert reason(await refusal(it.client.submit(late, "i"))) == "WAIT_NOT_PENDING"
    await instance.review()
    assert await instance.output() == "New."


async def test_replacing_stops_the_participant_and_begins_afresh(lab):
    gate = Gate()
    it = await lab([Reply(["Stuck", gate]), "Fresh."], workflows=one_step(attempts=1))
    instance = await it.open()
    await gate.reached
    await instance.submit(**REPLACE)
    assert await instance.output() == "Fresh."
    await gate.aborted
    assert [message.text for message in it.model.requests[1].messages] == ["Write."]


async def test_a_command_that_reaches_no_participant_is_refused(lab):
    steps = {"a": step(checks=["c"]), "b": step(after=["a"])}
    it = await lab(c=PERSON, workflows={"w": {"steps": steps}})
    await (await it.open()).waits()
    for name, why in [("b", "STEP_NOT_ACTIVE"), ("z", "STEP_NOT_FOUND")]:
        replace = command(replace_participant={"step": name})
        assert reason(await refusal(it.client.submit(replace, "i"))) == why
    assert "steer_participant" in (await refusal(it.client.submit(steer("hi"), "i"))).details()


async def test_cancel_stops_every_participant(lab):
    it = await lab(
        lambda _: Reply([Gate()]), workflows={"w": {"steps": {"a": step(), "b": step()}}}
    )
    instance = await it.open()
    await it.model.request(1)
    await instance.submit(cancel={})
    for request in it.model.requests:
        await request.aborted
    workflow = await instance.read()
    assert workflow.status == pb.TURN_STATUS_CANCELLED
    assert {s.status for s in workflow.steps} == {pb.STEP_STATUS_CANCELLED}


async def test_a_paused_instance_begins_nothing_until_it_is_resumed(lab):
    gate, check = Gate(), Check()
    it = await lab([Reply([gate, "Mine."])], c=check, hibernate_after=0)
    instance = await it.open()
    await gate.reached
    await instance.submit(pause={})
    gate.open()
    await instance.until(lambda workflow: workflow.steps[0].attempts[0].answer_json)
    await instance.hibernated()
    assert (await it.client.session("i")).status == pb.SESSION_STATUS_PAUSED and not check.asked
    await instance.submit(resume={})
    assert await instance.output() == "Mine."


async def test_delete_erases_the_participants_too(lab):
    gate = Gate()
    steps = {"a": step(), "b": step(after=["a"])}
    it = await lab(["A", Reply([gate])], workflows={"w": {"steps": steps}})
    instance = await it.open()
    await gate.reached
    children = [s.attempts[0].child_session_id for s in (await instance.read()).steps]
    await it.client.DeleteSession(session_id="i")
    await gate.aborted
    for session_id in ("i", *children):
        assert (await refusal(it.client.session(session_id))).code().name == "NOT_FOUND"


async def test_a_participants_review_is_answered_at_the_instance(lab):
    def refund() -> str:
        return "Refunded."

    it = await lab(
        [Call("refund"), "Done."],
        tools={"refund": {"python": refund, "review": "always"}},
        agents={"default": {"tools": ["refund"]}},
        hibernate_after=0,
    )
    instance = await it.open()
    await instance.waits()
    await instance.hibernated()
    wait = await instance.review()
    assert (wait.step, wait.review.call.name) == ("a", "refund")
    assert await instance.output() == "Done."
    assert it.model.requests[1].results[0].text == "Refunded."


async def test_a_fork_keeps_the_record_and_runs_nothing(lab):
    gate = Gate()
    steps = {"a": step(), "b": step(after=["a"])}
    it = await lab(["A", Reply([gate, "B"])], workflows={"w": {"steps": steps}})
    instance = await it.open()
    await gate.reached
    await it.client.ForkSession(session_id="i", new_session_id="f")
    fork = await Instance(it.client, "f").read()
    assert [s.status for s in fork.steps] == [pb.STEP_STATUS_COMPLETED, pb.STEP_STATUS_CANCELLED]
    await it.client.DeleteSession(session_id="f")
    gate.open()
    assert await instance.output() == {"a": "A", "b": "B"}


async def test_an_imported_instance_goes_on_with_participants_of_its_own(lab):
    gate = Gate()
    workflows = {"w": {"steps": {"a": step(), "b": step(after=["a"], checks=["c"])}}}
    there = await lab(["A", Reply([gate])], c=Check(), workflows=workflows)
    here = await lab(["B"], c=Check(), workflows=workflows)
    await there.open()
    await gate.reached
    assert await (await copy_of(there.client, here.client, "i")).output() == {"a": "A", "b": "B"}


async def test_an_imported_answer_is_judged_again_by_this_servers_checks(lab):
    config = {"checks": {"p": PERSON}, "workflows": one_step(checks=["c", "p"], attempts=1)}
    there = await lab(["Mine."], c=Check(), **config)
    here = await lab(c=Check(Fail("not here")), **config)
    await (await there.open()).waits()
    instance = await copy_of(there.client, here.client, "i")
    await instance.review()
    assert "not here" in (await instance.failure()).message


async def test_an_imported_pin_cannot_give_a_function_arguments_that_the_config_does_not(lab):
    def workflows(path):
        steps = {"a": step(checks=["c"]), "b": step(after=["a"], inputs={"x": "evidence.e"})}
        return {"w": {"steps": steps, "settings": {"e": {"path": path}}}}

    asked = []
    there = await lab(c=PERSON, e=lambda _, path: None, workflows=workflows("private"))
    here = await lab(c=PERSON, e=lambda _, path: asked.append(path), workflows=workflows("public"))
    await (await there.open()).waits()
    instance = await copy_of(there.client, here.client, "i")
    await instance.review()
    await instance.waits("'e' does not accept the pin")
    assert not asked
