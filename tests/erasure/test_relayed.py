"""A redaction in a child reaches what the server has copied into the sessions above it."""

import pytest

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply
from tests.erasure.support import (
    CONFIG,
    MARK,
    answer,
    at_rest,
    call,
    check_gone,
    exported,
    imported,
    obedient,
    redact,
    running,
    stored,
)
from tests.harness import command, reason, refusal, send

HELPER = {"tools": ["keep", "pay", "ask_user"], "subagents": ["helper"]}
AGENTS = CONFIG["agents"] | {"helper": HELPER}


async def delegated(client, task, depth=1):
    """Gives the id of the session that does the task."""
    for _ in range(depth):
        task = call("helper", task=task)
    await client.run(task)
    lowest = "s"
    for _ in range(depth):
        lowest = (await client.ListSessions(parent_session_id=lowest)).sessions[-1].id
    return lowest


async def rewind(client, session_id="s", **fields):
    await client.submit(command(rewind=fields), session_id)


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_calls_arguments_go_from_every_notice_above_it(tmp_path, depth):
    async with running(tmp_path, agents=AGENTS) as client:
        await client.run(call("keep", text="the parent's own"))
        child = await delegated(client, call("keep", text=MARK), depth)
        await client.ForkSession(session_id="s", new_session_id="early")
        await client.ForkSession(session_id="s", new_session_id="untouched")
        for name in ("s", "early"):
            await rewind(client, name, turn=1)
            await client.run("think", name)
            assert MARK.encode() in client.model.requests[-1].raw
        await client.submit(command(compact={}))
        await at_rest(client)
        await imported(client, await exported(client), "restored")
        untouched = await client.events("untouched")

        done = await redact(client, "tool_started", child)
        twin = "restored"
        for _ in range(depth):
            twin = (await client.ListSessions(parent_session_id=twin)).sessions[0].id
        assert {each.session_id for each in done} == {child, twin, "s", "early", "restored"}
        assert await client.events("untouched") == untouched
        assert await redact(client, "tool_started", child) == done
        # The summary is made of the notice, and so is undone.
        await check_gone(client, tmp_path)
        told = client.model.requests[-1].raw
        assert b"keep of a subagent" in told and b"the parent's own" in told


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("what", ["a review", "an answer"])
async def test_a_wait_and_its_answer_go_from_each_session_that_showed_it(tmp_path, depth, what):
    async with running(tmp_path, agents=AGENTS) as client:
        if what == "a review":
            child = await delegated(client, call("pay", text=MARK), depth)
            await answer(client, "review", decision=pb.DECISION_APPROVE, comment=f"{MARK} is fine")
        else:
            child = await delegated(client, call("ask_user", question="Which?"), depth)
            await answer(client, "answer", text=MARK)
        await client.until(lambda session: session.status == pb.SESSION_STATUS_FINISHED)
        await redact(client, "tool_started" if what == "a review" else "wait_ended", child)
        await check_gone(client, tmp_path)


async def test_a_parent_that_is_running_is_named_and_a_repeat_reaches_it(tmp_path):
    gate = Gate()

    def script(request):
        return Reply("Late.", hold=gate) if request.text.endswith("wait") else obedient(request)

    async with running(tmp_path, script, agents=AGENTS) as client:
        child = await delegated(client, call("keep", text=MARK))
        await rewind(client)
        await client.submit(send("wait"))
        error = await refusal(redact(client, "tool_started", child))
        assert reason(error) == "SESSION_BUSY" and "'s'" in error.details()
        gate.open()
        await at_rest(client)
        await redact(client, "tool_started", child)
        await check_gone(client, tmp_path)


@pytest.mark.parametrize("side", ["parent", "child"])
@pytest.mark.parametrize("what", ["task", "answer"])
async def test_a_task_or_an_answer_goes_from_both_sides_and_the_other_stays(tmp_path, what, side):
    task, reply = (MARK, "the other") if what == "task" else ("the other", MARK)
    script = [Call("helper", {"task": task}), reply, "Done.", *["Fine."] * 3]
    async with running(tmp_path, script, agents=AGENTS) as client:
        await client.run("Go.")
        (child,) = (await client.ListSessions(parent_session_id="s")).sessions
        for original, name in (("s", "parents"), (child.id, "childs")):
            await client.ForkSession(session_id=original, new_session_id=name)
        kinds = {
            "task": ("tool_started", "turn_queued"),
            "answer": ("tool_finished", "assistant_message"),
        }
        named = (kinds[what][1], child.id) if side == "child" else (kinds[what][0], "s")

        done = await redact(client, *named)
        assert {each.session_id for each in done} == {"s", child.id, "parents", "childs"}
        assert await redact(client, *named) == done
        for session_id in ("s", child.id):
            assert b"the other" in await exported(client, session_id)
        await check_gone(client, tmp_path)


async def test_a_task_goes_from_the_failure_that_the_child_reported(tmp_path):
    def script(request):
        is_task = request.text == MARK
        return Reply(status=404, error=f"Nothing for {MARK}") if is_task else obedient(request)

    async with running(tmp_path, script, agents=AGENTS) as client:
        await delegated(client, MARK)
        await redact(client, "tool_started")
        await check_gone(client, tmp_path)


STEPS = {
    "first": {"participant": "helper", "task": "Work.", "inputs": {"given": "input"}},
    "second": {"participant": "helper", "task": "Go on.", "inputs": {"given": "steps.first"}},
}


@pytest.mark.parametrize(
    ("kind", "name"), [("turn_queued", "s"), ("answer_given", "s"), ("assistant_message", "first")]
)
async def test_a_workflows_input_or_answer_goes_from_its_participants_too(tmp_path, kind, name):
    given, reply = (MARK, "the other") if kind == "turn_queued" else ("the other", MARK)
    script = [reply, "the last", *["Fine."] * 3]
    async with running(tmp_path, script, workflows={"job": {"steps": STEPS}}) as client:
        await client.StartWorkflow(name="job", session_id="s", input_json=f'"{given}"')
        await at_rest(client)
        attempts = [event.attempt_opened for event in await client.events()]
        ids = {"s": "s"} | {a.step: a.attempt.child_session_id for a in attempts if a.step}
        for session_id in ids.values():
            await at_rest(client, session_id)

        done = await redact(client, kind, ids[name])
        assert {each.session_id for each in done} == {*ids.values()}
        assert await redact(client, kind, ids[name]) == done
        for session_id in ("s", ids["first"]):
            assert b"the other" in await exported(client, session_id)
        assert b"the last" in await exported(client)
        await check_gone(client, tmp_path)


@pytest.mark.parametrize("kind", ["tool_finished", "answer_given"])
async def test_a_steps_result_goes_from_the_calls_and_items_that_were_made_of_it(tmp_path, kind):
    def listed(text: str) -> list[str]:
        return ["One", "Two"]

    steps = {
        "first": {"tool": "fetch"},
        "second": {"python": listed, "inputs": {"text": "steps.first"}},
        "each": {"participant": "helper", "task": "Work.", "for_each": "steps.second"},
    }
    async with running(tmp_path, workflows={"job": {"steps": steps}}) as client:
        await client.StartWorkflow(name="job", session_id="s")
        assert (await at_rest(client)).last_result.status == pb.TURN_STATUS_COMPLETED
        for child in (await client.ListSessions(parent_session_id="s")).sessions:
            await at_rest(client, child.id)
        assert len(await redact(client, kind)) == 1
        assert MARK.encode() not in stored(tmp_path)
        assert len(await redact(client, kind, which=1)) == 3
        assert b"Two" not in await exported(client)
        await check_gone(client, tmp_path)
