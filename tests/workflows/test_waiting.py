"""An instance waits while a provider is away, says why, and goes on by itself."""

import asyncio

import pytest

from sojourn import v1 as pb
from sojourn_server.providers import Fail, Pass
from sojourn_server.testing import Gate, Reply
from tests.history.support import export
from tests.workflows.support import Check, Evidence, one_step, step

AWAY = {
    "is not bound": lambda it, name: it.providers.unbind(name),
    "has been disposed": lambda it, name: asyncio.run(it.providers[name].dispose()),
    "is not available": lambda it, name: it.providers[name].set(up=False),
    "does not accept the pin": lambda it, name: it.providers[name].set(accepting=False),
    "is broken": lambda it, name: it.providers[name].set(available=lambda: 1 / 0),
}


@pytest.mark.parametrize("name", ["c", "required"])
@pytest.mark.parametrize("words", AWAY)
async def test_an_answer_is_held_through_hibernation_until_the_provider_is_back(lab, words, name):
    gate, check = Gate(), Check(requires=["required"])
    it = await lab([Reply([gate, "Mine."])], c=check, hibernate_after=0)
    it.providers.bind("required", Evidence())
    instance = await it.open()
    await gate.reached
    await asyncio.to_thread(AWAY[words], it, name)
    gate.open()
    workflow = await instance.waits(f"{name!r} {words}")
    assert (workflow.waits[0].provider.name, workflow.waits[0].step) == (name, "a")
    assert workflow.steps[0].status == pb.STEP_STATUS_HELD and not check.asked
    await instance.hibernated()
    await asyncio.to_thread(it.providers.bind, name, Check())
    assert await instance.output() == "Mine."


@pytest.mark.parametrize("name", ["c", "required"])
async def test_a_verdict_is_dropped_if_a_provider_left_while_it_was_made(lab, name):
    check = Check(hold="check", requires=["required"])
    it = await lab(["Mine."], c=check)
    it.providers.bind("required", Evidence())
    instance = await it.open()
    await check.entered.wait()
    it.providers[name].up = False  # and it tells nobody
    check.release.set()
    assert not (await instance.waits("not available")).steps[0].attempts[0].verdicts
    it.providers[name].set(up=True)
    assert await instance.output() == "Mine."


async def test_rebinding_aborts_the_old_check_and_asks_the_new_one(lab):
    old = Check(hold="check")
    it = await lab(["1", "2"], c=old)
    instance = await it.open()
    await old.entered.wait()
    it.providers.bind("c", Check(Fail("no"), Pass()))
    assert await instance.output() == "2"
    assert old.cleaned


async def test_one_step_waits_for_evidence_while_the_others_go_on(lab):
    gate, evidence = Gate(), Evidence()
    steps = {
        "a": step(),
        "b": step(after=["a"], inputs={"x": "evidence.e"}),
        "c": step(after=["a"]),
    }
    it = await lab([Reply([gate, "A"]), "C", "B"], e=evidence, workflows={"w": {"steps": steps}})
    instance = await it.open()
    evidence.set(up=False)
    gate.open()
    workflow = await instance.until(lambda w: w.steps[2].status == pb.STEP_STATUS_COMPLETED)
    assert workflow.steps[1].status == pb.STEP_STATUS_WAITING and not evidence.asked
    assert (await it.client.session("i")).status == pb.SESSION_STATUS_WAITING
    evidence.set(up=True)
    assert await instance.output() == {"a": "A", "b": "B", "c": "C"}


async def test_a_provider_that_is_back_before_the_wait_is_on_disk_is_not_missed(lab):
    class Blinking(Check):
        def available(self):
            if not self.up:  # It returns as soon as the decision that saw it away is made.
                asyncio.get_running_loop().call_soon(lambda: self.set(up=True))
            return self.up

    check, checks = Blinking(), {"person": {"approval": "Good?"}}
    it = await lab(["Mine."], c=check, checks=checks, workflows=one_step(checks=["person", "c"]))
    instance = await it.open()
    await instance.waits("Good?")
    check.up = False
    await instance.review()
    assert await instance.output() == "Mine."


async def test_evidence_that_comes_after_an_export_sets_no_participant_to_work(lab):
    it = await lab(["Done."], e=(evidence := Evidence(hold="acquire")))
    instance = await it.open()
    await evidence.entered.wait()
    await instance.submit(pause={})
    await export(it.client, "i")
    evidence.release.set()
    await it.client.until(lambda session: session.status == pb.SESSION_STATUS_PAUSED, "i")
    assert not (await instance.read()).steps[0].attempts and not it.model.requests
    await instance.submit(resume={})
    assert await instance.output() == "Done."
