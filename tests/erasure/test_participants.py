"""A steer or a check's feedback goes from every session and task that the server put it in."""

import pytest

from sojourn import v1 as pb
from sojourn_server.providers import Fail
from sojourn_server.testing import Gate, Reply
from tests.access.support import why
from tests.erasure.support import MARK, at_rest, check_gone, exported, position, running
from tests.harness import command
from tests.workflows.support import Instance, step

STEPS = {
    "a": step("The first task.", checks=["c"], attempts=4),
    "b": step("The last task.", after=["a"]),
}
CONFIG = {"workflows": {"w": {"steps": STEPS}}, "checks": {"c": {"approval": "Is it good?"}}}
STEER = {"steer_participant": {"step": "a", "text": f"Use {MARK}."}}


async def participants(client):
    attempts = [event.attempt_opened for event in await client.events()]
    return list(dict.fromkeys(each.attempt.child_session_id for each in attempts if each.step))


async def first_with_mark(client, session_id, kind):
    events = [event for event in await client.events(session_id) if event.HasField(kind)]
    return next(event.seq for event in events if MARK in str(event))


async def check_redaction(client, folder, session_id, kind, holders):
    for each in await participants(client):
        await at_rest(client, each)
    seq = await first_with_mark(client, session_id, kind)
    done = (await client.RedactMessage(session_id=session_id, seq=seq)).redactions
    assert {each.session_id for each in done} == {"s", *holders}
    assert (await client.RedactMessage(session_id=session_id, seq=seq)).redactions == done
    for each, task in (holders[0], "The first task."), ((await participants(client))[-1], "last"):
        queued = (await client.events(each))[await position(client, "turn_queued", each) - 1]
        assert task in queued.turn_queued.input.text
    assert b"Try again." in await exported(client)
    await check_gone(client, folder)


@pytest.mark.parametrize("kind", ["order_given", "turn_steered", "attempt_closed"])
async def test_a_steer_goes_from_the_participant_and_from_every_later_task(tmp_path, kind):
    at_work = kind != "attempt_closed"
    script = [*[Reply(["Half", Gate()])] * at_work, *["Fine."] * 9]
    async with running(tmp_path, script, **CONFIG) as client:
        instance = await Instance.open(client, id="s")
        if at_work:
            await client.model.request(0)
            stream = await client.attach((await participants(client))[0])
            await stream.until(lambda: stream.preview)
        else:
            await instance.waits()
        await instance.submit(**STEER)
        await instance.waits()
        if kind == "order_given":
            seq = await first_with_mark(client, "s", kind)
            assert await why(client.RedactMessage(session_id="s", seq=seq)) == "SESSION_BUSY"
        await instance.review(pb.DECISION_DENY, "Try again.")
        await instance.waits()
        await client.submit(command(replace_participant={"step": "a"}))
        await instance.review()
        await instance.ended()
        *holders, _ = await participants(client)
        session_id = holders[0] if kind == "turn_steered" else "s"
        await check_redaction(client, tmp_path, session_id, kind, holders)


@pytest.mark.parametrize("kind", ["wait_ended", "check_decided", "attempt_closed"])
async def test_feedback_goes_from_the_one_task_that_was_given_it(tmp_path, kind):
    async with running(tmp_path, lambda _: "Fine.", **CONFIG) as client:
        instance = await Instance.open(client, id="s")
        await instance.review(pb.DECISION_DENY, f"It lacks {MARK}.")
        await instance.review(pb.DECISION_DENY, "Try again.")
        await instance.review()
        await instance.ended()
        participant, _ = await participants(client)
        await check_redaction(client, tmp_path, "s", kind, [participant])
        assert b"Try again." in await exported(client, participant)


@pytest.mark.parametrize("kind", ["answer_given", "check_decided"])
async def test_an_undone_edit_hides_no_copy_of_the_answer_or_the_feedback(tmp_path, kind):
    said, feedback = (MARK, "No.") if kind == "answer_given" else ("Fine.", MARK)
    fit = {"python": lambda answer: answer.value != "typo" or Fail(feedback)}
    steps = {
        "a": {"python": lambda: [said], "checks": ["fit", "c"]},
        "b": {"python": lambda item: 1 // 0, "for_each": "steps.a", "allow_failure": True},
        "c": {"python": lambda status: 1, "inputs": {"status": "status.b"}},
    }
    config = {"workflows": {"w": {"steps": steps}}, "checks": CONFIG["checks"] | {"fit": fit}}
    async with running(tmp_path, lambda _: "Fine.", **config) as client:
        (wait,) = (await (instance := await Instance.open(client, id="s")).waits()).waits
        edit = {"wait_id": wait.id, "decision": pb.DECISION_APPROVE, "answer_json": '"typo"'}
        await instance.submit(review=edit)
        await instance.review()
        await instance.output()
        await client.RedactMessage(session_id="s", seq=await first_with_mark(client, "s", kind))
        await check_gone(client, tmp_path)


@pytest.mark.parametrize("more", [{}, {"for_each": "input"}])
async def test_feedback_goes_from_a_step_that_was_told_why_another_failed(tmp_path, more):
    steps = {
        "a": step(checks=["c"], attempts=1, allow_failure=True, **more),
        "b": step(inputs={"why": "status.a"}),
        "c": step("The last task.", after=["b"]),
    }
    config = CONFIG | {"workflows": {"w": {"steps": steps}}}
    async with running(tmp_path, lambda _: "Fine.", **config) as client:
        instance = await Instance.open(client, ["an item"], id="s")
        await instance.review(pb.DECISION_DENY, f"It lacks {MARK}.")
        await instance.ended()
        for each in await participants(client):
            await at_rest(client, each)
        seq = await first_with_mark(client, "s", "wait_ended")
        await client.RedactMessage(session_id="s", seq=seq)
        assert b"The last task." in await exported(client, (await participants(client))[-1])
        await check_gone(client, tmp_path)
