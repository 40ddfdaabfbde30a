"""Signals, control commands, limits and failures."""

import pytest

from sojourn import v1 as pb
from sojourn_server import Plan
from sojourn_server.testing import Gate, Reply
from tests.harness import command, reason, refusal, send
from tests.loops.support import start_loop

MINUTE = {"seconds": 60}
BROKEN = Reply(status=401, error="bad key")


def held(gate):
    return lambda request: Reply("Ok.", hold=gate, usage=(40, 10))


def heard(loop):
    return [request.text for request in loop.model.requests]


async def test_a_signal_wakes_the_loop_once_with_its_payload(looping):
    config = {"hibernate_after": 0}
    loop = await looping(None, config, every=MINUTE, signal_key="deploy")
    await loop.client.until(lambda session: session.hibernated and session.loops[0].iterations)
    payload = f'{{"build": {2**64 + 1}}}'
    acks = [await loop.signal("deploy", payload, id="hook-1") for _ in range(2)]
    assert [ack.duplicate for ack in acks] == [False, True]
    assert (await loop.settled()).iterations == 2
    assert heard(loop)[1] == f"Check.\n\n[Signal deploy] {payload}"


async def test_signals_during_an_iteration_are_kept_and_take_turns_with_messages(looping):
    gate = Gate()
    loop = await looping(held(gate), every=MINUTE, signal_key="k")
    await gate.reached
    for n in "12":
        await loop.signal("k", n)
    await loop.client.submit(send("Hello."))
    gate.open()
    assert not (await loop.settled()).signals
    assert heard(loop) == ["Check.", "Hello.", *(f"Check.\n\n[Signal k] {n}" for n in "12")]


async def test_a_signal_that_no_loop_can_take_is_refused(looping):
    gate = Gate()
    loop = await looping(held(gate), every=MINUTE, signal_key="k", limits={"max_iterations": 2})
    assert reason(await refusal(loop.signal("K"))) == "SIGNAL_NOT_WANTED"
    assert reason(await refusal(loop.signal("k", loop=2))) == "LOOP_NOT_FOUND"
    for key, payload, field in [
        ("", "", "signal.key"),
        ("k", "{", "signal.payload_json"),
        ("k", f'"{"x" * 2**18}"', "signal.payload_json"),
    ]:
        assert field in (await refusal(loop.signal(key, payload))).details()
    await loop.signal("k")
    assert reason(await refusal(loop.signal("k"))) == "SIGNAL_NOT_WANTED"
    await loop.control("stop")
    assert [signal.key for signal in (await loop.view()).signals] == ["k"]
    assert reason(await refusal(loop.signal("k"))) == "SIGNAL_NOT_WANTED"


async def test_a_signal_is_kept_for_a_planner_that_has_yet_to_ask_for_it(looping):
    gate = Gate()
    loop = await looping(held(gate), planner=lambda i: Plan("wait", signal=f"step-{i.number}"))
    await loop.signal("step-1")
    gate.open()
    assert (await loop.after(10**6)).iterations == 2
    assert reason(await refusal(loop.signal("step-1"))) == "SIGNAL_NOT_WANTED"


async def test_a_signal_reaches_every_loop_that_wants_it_or_the_one_named(looping):
    loop = await looping(every=MINUTE, signal_key="k")
    await loop.client.submit(start_loop(every=MINUTE, signal_key="k"))
    await loop.signal("k")
    await loop.signal("k", loop=2)
    await loop.settled()
    assert [view.iterations for view in (await loop.client.session()).loops] == [2, 3]


async def test_a_paused_loop_finishes_its_iteration_and_collapses_missed_times(looping):
    gate = Gate()
    loop = await looping(held(gate), every=MINUTE, signal_key="k")
    await loop.control("pause")
    gate.open()
    view = await loop.after(6000)
    assert (view.status, view.iterations) == (pb.LOOP_STATUS_PAUSED, 1)
    await loop.control("resume")
    assert (await loop.after(0)).iterations == 2
    await loop.control("pause")
    await loop.signal("k")
    assert (await loop.settled()).iterations == 2
    await loop.control("resume")
    assert (await loop.settled()).iterations == 3


async def test_run_now_never_overlaps_and_stop_cancels_the_iteration(looping):
    gate = Gate()
    loop = await looping(["One.", Reply("Two.", hold=gate)], every=MINUTE)
    await loop.control("run", revision=(await loop.settled()).revision)
    await gate.reached
    for verb in ("run", "retry"):
        assert reason(await refusal(loop.control(verb))) == "WRONG_LOOP_STATUS"
    assert "stop_loop.reason" in (await refusal(loop.control("stop", reason="x" * 4097))).details()
    await loop.control("stop", reason="enough")
    await gate.aborted
    final = await loop.after(6000)
    assert (final.status, final.reason) == (pb.LOOP_STATUS_STOPPED, "enough")
    assert reason(await refusal(loop.control("resume"))) == "LOOP_ENDED"


async def test_every_control_refuses_a_stale_revision(looping):
    loop = await looping(every=MINUTE)
    stale = (await loop.settled()).revision
    before = await loop.after(60)
    for verb in ("pause", "resume", "stop", "run", "retry"):
        assert reason(await refusal(loop.control(verb, revision=stale))) == "REVISION_MISMATCH"
    assert await loop.view() == before


async def test_cancelling_a_turn_ends_only_that_iteration(looping):
    gate = Gate()
    loop = await looping([Reply("One.", hold=gate), "Two."], every=MINUTE)
    await gate.reached
    await loop.client.submit(command(cancel={}))
    assert (await loop.after(60)).iterations == 2


@pytest.mark.parametrize("limit", ["max_iterations", "max_tokens", "max_active_time", "end_time"])
async def test_the_first_limit_reached_ends_the_loop(looping, clock, limit):
    def ten_seconds(request):
        clock.advance(10)
        return Reply("Ok.", usage=(40, 10))

    values = {
        "max_iterations": 2,
        "max_tokens": 100,
        "max_active_time": {"seconds": 20},
        "end_time": {"seconds": int(clock.now.timestamp()) + 139},
    }
    loop = await looping(ten_seconds, every=MINUTE, limits={limit: values[limit]})
    final = await loop.after(60)
    assert (final.status, final.iterations) == (pb.LOOP_STATUS_LIMITED, 2)
    assert limit in final.reason


async def test_the_planners_tokens_count_towards_the_limit(looping):
    plan = Reply('{"stop": false, "delay_seconds": 60, "reason": "wait"}', usage=(90, 8))
    script = [Reply("Ok.", usage=(1, 1)), plan]
    loop = await looping(script, model_planner={}, limits={"max_tokens": 100})
    assert (await loop.settled()).status == pb.LOOP_STATUS_LIMITED


async def test_a_loop_that_waits_only_for_a_signal_still_ends_at_its_end_time(looping, clock):
    limits = {"end_time": {"seconds": int(clock.now.timestamp()) + 60}}
    loop = await looping(planner=lambda _: Plan("wait", signal="k"), limits=limits)
    final = await loop.after(60)
    assert (final.status, final.iterations) == (pb.LOOP_STATUS_LIMITED, 1)


async def back_off(loop):
    """Follows the due times until there are none, and gives the pauses between them."""
    pauses = []
    await loop.settled()
    while (due := await loop.client.DeliverDue()).HasField("next_due_time"):
        pauses.append(loop.clock.until(due.next_due_time))
        await loop.after(pauses[-1])
    return pauses


async def test_failing_iterations_back_off_and_interrupt_the_loop_until_a_retry(looping):
    loop = await looping([BROKEN] * 5 + ["Ok."], every={"seconds": 1})
    assert await back_off(loop) == [1, 4, 16, 64]
    view = await loop.view()
    assert view.status == pb.LOOP_STATUS_INTERRUPTED and "bad key" in view.failure.message
    assert reason(await refusal(loop.control("resume"))) == "WRONG_LOOP_STATUS"
    await loop.control("retry", revision=view.revision)
    view = await loop.settled()
    assert (view.status, view.iterations) == (pb.LOOP_STATUS_WAITING, 6)
    assert not view.HasField("failure")


async def test_a_failing_planner_backs_off_and_is_retried_without_the_work(looping):
    plans = []
    loop = await looping(planner=lambda _: plans.pop())
    assert await back_off(loop) == [1, 4, 16, 64]
    view = await loop.view()
    assert view.status == pb.LOOP_STATUS_INTERRUPTED and "IndexError" in view.failure.message
    plans.append(Plan("done", stop=True))
    await loop.control("retry")
    assert (await loop.settled()).status == pb.LOOP_STATUS_COMPLETED
    assert len(loop.model.requests) == await loop.count("loop_planned") == 1


async def test_a_bad_spec_is_refused_naming_the_field(serve):
    client, _ = await serve()
    before = (await client.CreateSession(session_id="s")).session.last_seq
    for spec, field in [
        ({"every": MINUTE, "limits": {}}, "spec.limits"),
        ({"every": MINUTE, "limits": {"unlimited": True, "max_tokens": 1}}, "spec.limits"),
        ({"every": MINUTE, "limits": {"end_time": {"seconds": 1}}}, "spec.limits.end_time"),
        ({"every": MINUTE, "limits": {"max_active_time": {"seconds": -1}}}, "max_active_time"),
        ({"every": MINUTE, "input": {}}, "spec.input"),
        ({"every": MINUTE, "options": {"context_json": "1" * 2**18 + "1"}}, "context_json"),
        ({}, "one of every, cron"),
        ({"every": {}}, "spec.every"),
        ({"every": {"seconds": -1}}, "spec.every"),
        *(
            ({"cron": {"expression": expression}}, "spec.cron.expression")
            for expression in ("", "* * *", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", "² * * * *")
        ),
        ({"cron": {"expression": "@every 5m"}}, "For an interval, use `every`"),
        ({"cron": {"expression": "CRON_TZ=Europe/Oslo 0 9 * * *"}}, "as its time_zone"),
        ({"cron": {"expression": "0 25-2 * * *"}}, "Bad hour"),
        *(
            ({"cron": {"expression": "* * * * *", "time_zone": zone}}, "spec.cron.time_zone")
            for zone in ("Mars/Olympus", "Europe", "+02:00", "x" * 5000)
        ),
        ({"model_planner": {"min_delay": MINUTE, "max_delay": {"seconds": 59}}}, "min_delay"),
        ({"model_planner": {"max_delay": {"seconds": 99, "nanos": 1}}}, "max_delay"),
        ({"planner": "os:getcwd"}, "spec.planner"),
    ]:
        error = await refusal(client.submit(start_loop(**spec)))
        assert error.code().name == "INVALID_ARGUMENT" and field in error.details(), spec
    assert (await client.session()).last_seq == before
