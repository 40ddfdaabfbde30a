"""Loops that only signals wake, iterations with a fresh context, and what a planner spends."""

import pytest

import sojourn
from sojourn import v1 as pb
from sojourn_server import Plan
from sojourn_server.testing import Gate, Reply


def texts(request):
    return [message.text for message in request.messages]


async def test_a_signal_only_loop_runs_once_for_each_signal_and_never_by_itself(timed):
    rig = await timed(lambda _: "Fine.")
    await rig.session.start_loop("Look.", on_signal="push", max_iterations=2)
    await rig.clock.advance("400d")
    assert not rig.model.requests
    for number in (1, 2):
        await rig.session.signal("push", number)
    await rig.clock.advance(0)
    said = [texts(request)[-1] for request in rig.model.requests]
    assert said == [f"Look.\n\n[Signal push] {number}" for number in (1, 2)]
    assert (await rig.loop()).status == pb.LOOP_STATUS_LIMITED
    with pytest.raises(sojourn.InvalidArgumentError, match="on_signal"):
        await rig.session.start_loop("Look.", on_signal="", unlimited=True)


async def test_a_retried_signal_only_loop_waits_for_its_next_signal(timed):
    rig = await timed([], agents={"default": {"input_guards": [lambda _: 1 / 0]}})
    await rig.session.start_loop("Look.", on_signal="push", unlimited=True)
    for _ in range(5):
        await rig.session.signal("push")
    await rig.clock.advance(0)
    await rig.session.retry_loop(1)
    await rig.clock.advance("1d")
    loop = await rig.loop()
    assert (loop.status, loop.iterations) == (pb.LOOP_STATUS_WAITING, 5)


async def test_a_fresh_context_has_only_the_iterations_message(timed):
    rig = await timed(["Hi.", "One.", "Two.", "Sure."])
    await rig.session.call("Hello.")
    await rig.session.start_loop("Check.", every="1h", fresh_context=True, max_iterations=2)
    await rig.clock.advance("1d")
    await rig.session.call("Really?")
    seen = [texts(request) for request in rig.model.requests[1:]]
    assert seen == [["Check."], ["Check."], ["Hello.", "Hi.", "Check.", "Two.", "Really?"]]


def said(request):
    return " ".join(" ".join(texts(request)).split())


async def test_the_conversation_keeps_the_iterations_that_a_user_took_part_in(timed):
    replies = ["One.", "Two.", "Noted.", Reply(["Three.", gate := Gate()]), "Minded."]
    rig = await timed([*replies, "Four.", "Five.", "Bye."], hibernate_after=0)
    await rig.session.start_loop("Check.", every="1h", fresh_context=True, unlimited=True)
    await rig.clock.advance("1h")
    await rig.session.call("Why?")
    await rig.session.run_loop(1)
    await gate.reached
    await rig.session.steer("Mind it.", after_step=True)
    gate.open()
    await rig.clock.advance("2h")
    await rig.session.call("Enough.")
    assert [said(request) for request in rig.model.requests[-3:]] == [
        "Check.",
        "Check.",
        "Check. Two. Why? Noted. Check. Three. Mind it. Minded. Check. Five. Enough.",
    ]


async def test_a_message_that_got_no_answer_outlasts_a_fresh_context(timed):
    rig = await timed([Reply([gate := Gate()]), "One.", "Sure."])
    await rig.session.cast("Call Ann.")
    await gate.reached
    await rig.session.cancel()
    await rig.session.start_loop("Check.", every="1h", fresh_context=True, max_iterations=1)
    await rig.clock.advance(0)
    await rig.session.call("Well?")
    assert said(rig.model.requests[-1]) == "Call Ann. Check. One. Well?"


@pytest.mark.parametrize("how", ["fork", "rewind"])
async def test_the_conversation_comes_back_where_an_iteration_is_cut(timed, how):
    rig = await timed(["Hi.", Reply([gate := Gate()]), "Sure."])
    await rig.session.call("Hello.")
    await rig.session.start_loop("Check.", every="1h", fresh_context=True, unlimited=True)
    await gate.reached
    cut = await getattr(rig.session, how)()
    await (cut if how == "fork" else rig.session).call("Well?")
    assert said(rig.model.requests[-1]) == f"Hello. Hi. {'Check. ' * (how == 'fork')}Well?"


async def test_a_fresh_context_keeps_a_steer_that_the_model_has_not_seen(timed):
    rig = await timed([Reply(["Half", gate := Gate()]), "Two."])
    await rig.session.start_loop("Check.", every="1h", fresh_context=True, max_iterations=2)
    await gate.reached
    await rig.session.steer("Mind the disk.", after_step=True)
    await rig.session.cancel()
    await rig.clock.advance("1h")
    assert "\n\n".join(texts(rig.model.requests[1])) == "Mind the disk.\n\nCheck."


async def test_a_planners_usage_counts_once_even_for_a_bad_plan(timed):
    spent = pb.Usage(input_tokens=1000, cost_nanos=5)
    plans = iter([Plan("bad", delay=-1, usage=spent), Plan("good", delay="1h", usage=spent)])
    config = {"planners": {"p": {"python": lambda _: next(plans, Plan("end", stop=True))}}}
    rig = await timed(["One."], agents={"default": {"max_session_tokens": 2000}}, **config)
    await rig.session.start_loop("Check.", planner="p", unlimited=True)
    await rig.clock.advance("2h")
    totals = {each.purpose: each async for each in rig.client.usage("purpose")}
    assert (totals["planner"].calls, totals["planner"].usage.input_tokens) == (2, 2000)
    session = await rig.client.get_session("s")
    both = 2000 + totals["reply"].usage.input_tokens
    assert (await rig.loop()).usage.input_tokens == session.usage.input_tokens == both
    assert session.last_result.failure.reason == "SESSION_BUDGET"


async def test_usage_of_another_type_is_a_failed_plan(timed):
    planners = {"p": {"python": lambda _: Plan("next", delay=1, usage={"input_tokens": 1})}}
    rig = await timed(["One."], planners=planners)
    await rig.session.start_loop("Check.", planner="p", unlimited=True)
    await rig.clock.advance(0)
    assert "its usage is dict" in (await rig.loop()).failure.message
