"""What plans a loop's waits: an interval, a cron expression, a model, a function."""

import json
from datetime import datetime, timedelta

import pytest

from sojourn import v1 as pb
from sojourn_server import Context, Plan
from sojourn_server.testing import Call, Gate, Reply

MINUTE = {"seconds": 60}
BOUNDS = {"min_delay": {"seconds": 10}, "max_delay": {"seconds": 20}}


def planned(delay=None, stop=False, reason="because"):
    answer = {"stop": stop, "delay_seconds": delay, "reason": reason}
    return Reply(json.dumps(answer), usage=(5, 5))


async def test_every_runs_at_once_and_then_an_interval_after_each_decision(looping, clock):
    gate = Gate()
    loop = await looping([Reply("Slow.", hold=gate), "Two.", "Three."], every=MINUTE)
    await gate.reached
    clock.advance(500)
    assert (await loop.client.DeliverDue()).delivered == 0
    assert (await loop.view()).status == pb.LOOP_STATUS_RUNNING
    gate.open()
    assert (await loop.after(59)).iterations == 1
    assert (await loop.after(1)).iterations == 2
    missed = await loop.after(6000)
    assert missed.iterations == 3 and clock.until(missed.plan.due_time) == 60
    assert missed.status == pb.LOOP_STATUS_WAITING


@pytest.mark.parametrize(
    ("expression", "start", "runs"),
    [
        ("0 9 * * *", "03-27T00:00", ["03-27T08:00", "03-28T07:00"]),
        ("30 2 * * *", "03-27T12:00", ["03-28T01:00", "03-29T00:30"]),
        ("30 2 * * *", "10-30T12:00", ["10-31T00:30", "11-01T01:30"]),
        ("30 2 * * *", "10-31T01:10", ["11-01T01:30"]),
        ("30 * * * *", "10-31T00:00", ["10-31T00:30", "10-31T01:30", "10-31T02:30"]),
    ],
    ids=["morning", "skipped-hour", "repeated-hour", "started-in-the-repeated-hour", "hourly"],
)
async def test_cron_keeps_local_time_across_daylight_saving(
    looping, clock, expression, start, runs
):
    clock.now = datetime.fromisoformat(f"2027-{start}Z")
    loop = await looping(cron={"expression": expression, "time_zone": "Europe/Berlin"})
    view = await loop.settled()
    for done, run in enumerate(runs):
        assert (view.iterations, view.plan.due_time.ToJsonString()) == (done, f"2027-{run}:00Z")
        view = await loop.after(clock.until(view.plan.due_time))


async def test_a_model_plans_within_inclusive_bounds_from_a_small_request(looping, clock):
    script = [Reply("x" * 100_000, usage=(1, 1)), planned(10), "Two.", planned(20)]
    tools = {
        "tools": {"look": {"python": lambda: None}},
        "agents": {"default": {"tools": ["look"]}},
    }
    loop = await looping([*script, "Up.", planned(stop=True)], tools, model_planner=BOUNDS)
    view = await loop.settled()
    assert clock.until(view.plan.due_time) == 10 and view.plan.reason == "because"
    (probe,) = loop.model.probes
    assert view.usage == pb.Usage(input_tokens=6 + probe.tokens, output_tokens=7)
    asked = loop.model.requests[1]
    assert asked.output_schema and not asked.tools and len(asked.raw) < 10_000
    assert 256 in (asked.body.get("max_tokens"), asked.body.get("max_completion_tokens"))
    assert clock.until((await loop.after(10)).plan.due_time) == 20
    final = await loop.after(20)
    assert (final.status, final.plan.output_json) == (pb.LOOP_STATUS_COMPLETED, '"Up."')


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (planned(9), "not from 10 to 20"),
        (planned(21), "not from 10 to 20"),
        (planned(10.5), "delay_seconds"),
        (planned(10, stop=True), "either stop"),
        ("Soon.", "invalid"),
        (Reply('{"stop": true, "reason": "r"}', finish="length"), "output limit"),
    ],
)
async def test_a_bad_model_plan_is_asked_for_again_without_the_work(looping, clock, answer, cause):
    loop = await looping(["Worked.", answer, planned(15)], model_planner=BOUNDS)
    assert cause in (await loop.settled()).failure.message
    view = await loop.after(1)
    assert view.iterations == 1 and clock.until(view.plan.due_time) == 15
    assert not view.HasField("failure")


async def test_a_model_planner_sees_both_ends_of_a_result_and_that_it_was_cut(looping):
    result = Reply("START " + "x" * 9000 + " VERDICT", finish="length")
    loop = await looping([result, planned(stop=True)], model_planner=BOUNDS)
    assert "incomplete" in (await loop.settled()).plan.output_json
    assert all(word in loop.model.requests[1].text for word in ("START", "VERDICT", "incomplete"))


@pytest.mark.parametrize(("filling", "is_whole"), [("x", True), ("\x01", False)])
async def test_a_model_planners_output_is_whole_where_it_fits(looping, filling, is_whole):
    text = f"START {filling * 200_000} VERDICT"
    loop = await looping([Reply(text), planned(stop=True)], model_planner=BOUNDS)
    output = json.loads((await loop.settled()).plan.output_json)
    assert (output == text) == is_whole
    assert output.startswith("START") and output.endswith("VERDICT")


async def test_a_python_planner_is_told_all_and_chooses_what_follows(looping):
    told = []

    def planner(iteration, context: Context):
        told.append(iteration)
        assert context.session_id == "s" and context.data == [1]
        if iteration.number == 1:
            delay = timedelta(minutes=1)
            return Plan("wait", delay=delay, signal="go", next_input="Next.", state=[2**64])
        return (
            Plan("again", delay=5) if iteration.number == 2 else Plan("done", True, output={"n": 3})
        )

    limits, options = {"max_iterations": 3}, {"context_json": "[1]"}
    loop = await looping(planner=planner, limits=limits, options=options)
    await loop.settled()
    await loop.signal("go", "7")
    final = await loop.after(5)
    assert (final.status, final.plan.output_json) == (pb.LOOP_STATUS_COMPLETED, '{"n":3}')
    first, second, _ = told
    assert [(i.number, i.input, i.state, i.wake.cause) for i in told] == [
        (1, "Check.", None, pb.WAKE_CAUSE_START),
        (2, "Next.", [2**64], pb.WAKE_CAUSE_SIGNAL),
        (3, "Next.", [2**64], pb.WAKE_CAUSE_TIME),
    ]
    assert first.result.text == "You said: Check." and first.previous_plan is None
    assert second.previous_plan.reason == "wait" and second.wake.signal.payload_json == "7"
    assert second.limits.max_iterations == 3
    assert second.usage.input_tokens == sum(i.result.usage.input_tokens for i in (first, second))


async def test_a_planner_can_give_up(looping):
    final = await (await looping(planner=lambda _: Plan("no hope", True, failed=True))).settled()
    assert (final.status, final.reason) == (pb.LOOP_STATUS_FAILED, "no hope")


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (Plan("both", stop=True, delay=1), "either stop"),
        (Plan("neither"), "either stop"),
        (Plan("zero", delay=0), "plan.delay"),
        (Plan("nan", delay=float("nan")), "plan.delay"),
        (Plan("", delay=1), "plan.reason"),
        (Plan("x" * 4097, delay=1), "plan.reason"),
        (Plan("big", delay=1, state="x" * 2**18), "plan.planner_state_json"),
        (Plan("big", stop=True, output="x" * 2**18), "plan.output_json"),
        (Plan("odd", delay=1, state=object()), "object"),
        (Plan("half", delay=1, failed=True), "plan.failed"),
        (None, "not a Plan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_python_plan_is_refused_naming_the_field(looping, plan, cause):
    loop = await looping(planner=lambda _: plan)
    assert cause in (await loop.settled()).failure.message
    assert await loop.count("loop_planned") == 0


STOP = Call("stop_loop", {"reason": "healthy", "output": "v2"})


@pytest.mark.parametrize(
    "policy",
    [
        {"every": MINUTE},
        {"cron": {"expression": "* * * * *"}},
        {"model_planner": {}},
        {"planner": lambda _: Plan("go on", delay=1)},
    ],
    ids=lambda policy: next(iter(policy)),
)
async def test_the_agent_can_end_its_loop_under_every_policy(looping, policy):
    final = await (await looping([STOP, "Done."], agent_can_stop=True, **policy)).after(60)
    assert (final.status, final.reason) == (pb.LOOP_STATUS_COMPLETED, "healthy")
    assert final.plan.output_json == '"v2"'


async def test_the_agent_can_end_its_loop_with_its_tools_narrowed(looping):
    options = {"allow_tools": {}}
    loop = await looping([STOP, "Done."], every=MINUTE, agent_can_stop=True, options=options)
    assert (await loop.settled()).status == pb.LOOP_STATUS_COMPLETED


@pytest.mark.parametrize("allowed", [True, False])
async def test_the_agent_cannot_end_a_loop_unasked_or_from_another_turn(looping, allowed):
    first = ["One."] if allowed else [STOP, "One."]
    loop = await looping([*first, STOP, "Hello."], every=MINUTE, agent_can_stop=allowed)
    await loop.client.run("Hello.")
    assert (await loop.view()).status == pb.LOOP_STATUS_WAITING
