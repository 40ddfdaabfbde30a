"""Events of loops. Every one of them raises the loop's revision."""

from sojourn import v1 as pb
from sojourn_server.core.fold import begin_lasting_effect, end_effect, transition
from sojourn_server.core.loops.state import Loop
from sojourn_server.core.state import State
from sojourn_server.core.turn.state import Turn
from sojourn_server.core.units import add_usage, millis


def _revise(state: State, number: int) -> Loop:
    loop = state.loops[number]
    loop.revision += 1
    return loop


@transition
def loop_started(state: State, event: pb.Event, body: pb.LoopStarted) -> None:
    state.loop_count = body.loop
    state.loops[body.loop] = Loop(body.loop, body.spec, body.spec.input, list(body.token_agents))


def begin_iteration(state: State, event: pb.Event, queued: pb.TurnQueued) -> None:
    loop = _revise(state, queued.loop)
    assert not loop.turn and loop.result is None, "iterations overlap"
    loop.turn, loop.wake = event.turn, queued.wake
    if queued.wake.HasField("signal"):
        loop.signals.remove(queued.wake.signal)


def end_iteration(state: State, turn: Turn, result: pb.TurnResult) -> None:
    loop = _revise(state, turn.loop)
    loop.turn, loop.result = 0, result
    loop.iterations += 1
    loop.usage = add_usage(loop.usage, result.usage)
    loop.active_ms += turn.active_ms
    if result.status == pb.TURN_STATUS_FAILED:
        loop.failed_iterations += 1
        loop.failure = result.failure
    elif result.status == pb.TURN_STATUS_COMPLETED:
        loop.failed_iterations, loop.failure = 0, None


@transition
def loop_plan_started(state: State, event: pb.Event, body: pb.LoopPlanStarted) -> None:
    loop = _revise(state, body.loop)
    loop.plan_effect, loop.replan_ms = begin_lasting_effect(state, event), 0


def _end_planning(state: State, number: int, usage: pb.Usage) -> Loop:
    loop = _revise(state, number)
    loop.plan_effect = end_effect(state, loop.plan_effect)
    loop.usage = add_usage(loop.usage, usage)
    return loop


@transition
def loop_planned(state: State, event: pb.Event, body: pb.LoopPlanned) -> None:
    loop = _end_planning(state, body.loop, body.plan.usage)
    loop.plan, loop.result, loop.failed_plans, loop.outages = body.plan, None, 0, 0
    if not loop.failed_iterations:
        loop.failure = None
    if body.plan.HasField("next_input"):
        loop.input = body.plan.next_input


@transition
def loop_plan_failed(state: State, event: pb.Event, body: pb.LoopPlanFailed) -> None:
    loop = _end_planning(state, body.loop, body.usage)
    loop.failure, loop.replan_ms = body.failure, millis(body.retry_time)
    loop.failed_plans += not body.outage
    loop.outages += body.outage


@transition
def loop_stop_requested(state: State, event: pb.Event, body: pb.LoopStopRequested) -> None:
    _revise(state, body.loop).stop_request = body.plan


@transition
def loop_signalled(state: State, event: pb.Event, body: pb.LoopSignalled) -> None:
    _revise(state, body.loop).signals.append(body.signal)


@transition
def loop_paused(state: State, event: pb.Event, body: pb.LoopPaused) -> None:
    _revise(state, body.loop).paused = True


@transition
def loop_interrupted(state: State, event: pb.Event, body: pb.LoopInterrupted) -> None:
    _revise(state, body.loop).interrupted = True


@transition
def loop_resumed(state: State, event: pb.Event, body: pb.LoopResumed) -> None:
    loop = _revise(state, body.loop)
    if loop.interrupted:
        loop.failed_iterations = loop.failed_plans = loop.replan_ms = 0
    loop.paused = loop.interrupted = False


@transition
def loop_finished(state: State, event: pb.Event, body: pb.LoopFinished) -> None:
    end_effect(state, state.loops.pop(body.loop).plan_effect)
