"""Takes each loop from one phase to the next."""

from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim

from sojourn import v1 as pb
from sojourn_server.core import checks, schemas, views
from sojourn_server.core.calls import results
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.draft import Draft
from sojourn_server.core.loops import cron
from sojourn_server.core.loops.state import Loop, LoopPhase
from sojourn_server.core.session import following
from sojourn_server.core.turn import turns
from sojourn_server.core.units import copied, duration, millis, timestamp, tokens
from sojourn_server.errors import Fault, invalid

MAX_FAILURES = 5
_FIRST_BACKOFF_MS = 1000


def advance_loops(draft: Draft) -> None:
    for loop in list(draft.state.loops.values()):
        if (phase := loop.phase) is LoopPhase.ITERATING:
            _hold_to_end_time(draft, loop)
        elif phase is LoopPhase.UNPLANNED:
            _plan(draft, loop)
        elif loop.signals and loop.can_wake:
            keys = wanted_keys(loop)
            if signal := next((kept for kept in loop.signals if kept.key in keys), None):
                iterate(draft, loop, pb.Wake(cause=pb.WAKE_CAUSE_SIGNAL, signal=signal))


def deliver_due(draft: Draft) -> None:
    """However many times a loop has missed, it has one due time, and so runs once."""
    for loop in list(draft.state.loops.values()):
        if (due_ms := loop.due_ms) is None or due_ms > draft.now_ms:
            continue
        if loop.phase is LoopPhase.BACKING_OFF:
            _ask_planner(draft, loop)
        else:
            iterate(draft, loop, pb.Wake(cause=pb.WAKE_CAUSE_TIME))


def wanted_keys(loop: Loop) -> set[str]:
    return {loop.spec.signal_key, loop.plan.signal_key if loop.plan else ""} - {""}


def iterate(draft: Draft, loop: Loop, wake: pb.Wake) -> None:
    if reason := limit_reached(loop, draft.now_ms):
        finish_loop(draft, loop, pb.LOOP_STATUS_LIMITED, reason)
        return
    message = loop.input
    if wake.HasField("signal"):
        text = f"{message.text}\n\n[Signal {wake.signal.key}] {wake.signal.payload_json}".strip()
        message = pb.Input(text=text, attachments=message.attachments)
    queued = pb.TurnQueued(input=message, options=loop.spec.options, loop=loop.number, wake=wake)
    turns.queue_turn(draft, queued)


def _hold_to_end_time(draft: Draft, loop: Loop) -> None:
    """An iteration that stood in the queue until after the end time does not start."""
    if not 0 < millis(loop.spec.limits.end_time) <= draft.now_ms:
        return
    queued = any(turn.number == loop.turn for turn in draft.state.queue)
    if queued and (reason := limit_reached(loop, draft.now_ms)):
        finish_loop(draft, loop, pb.LOOP_STATUS_LIMITED, reason)


def limit_reached(loop: Loop, at_ms: int) -> str | None:
    limits = loop.spec.limits
    spent = {
        "max_iterations": (loop.iterations, limits.max_iterations),
        "max_tokens": (tokens(loop.usage), limits.max_tokens),
        "max_active_time": (loop.active_ms, millis(limits.max_active_time)),
        "end_time": (at_ms, millis(limits.end_time)),
    }
    return next((f"it reached {name}" for name, (n, most) in spent.items() if 0 < most <= n), None)


def _out_of_tokens(loop: Loop) -> bool:
    return 0 < loop.spec.limits.max_tokens <= tokens(loop.usage)


def _plan(draft: Draft, loop: Loop) -> None:
    """A schedule cannot fail, so it is followed here. A planner is asked by an effect."""
    if loop.stop_request is not None:
        adopt_plan(draft, loop, loop.stop_request)
    elif loop.spec.WhichOneof("policy") in ("every", "cron", "on_signal"):
        adopt_plan(draft, loop, scheduled(loop.spec, draft.now_ms))
    elif _out_of_tokens(loop):
        finish_loop(draft, loop, pb.LOOP_STATUS_LIMITED, "it reached max_tokens")
    else:
        _ask_planner(draft, loop)


def _ask_planner(draft: Draft, loop: Loop) -> None:
    following.catch_up_between_turns(draft)
    draft.emit(pb.LoopPlanStarted(loop=loop.number), turn=0)


def scheduled(spec: pb.LoopSpec, now_ms: int) -> pb.Plan:
    if spec.on_signal:
        return pb.Plan(signal_key=spec.on_signal, reason="it runs on each signal")
    if spec.HasField("every"):
        pause_ms = millis(spec.every)
        reason = f"every {duration(pause_ms).ToJsonString()}"
        return pb.Plan(due_time=timestamp(now_ms + pause_ms), reason=reason)
    now = datetime.fromtimestamp(now_ms // 1000, ZoneInfo(spec.cron.time_zone or "UTC"))
    schedule = CronSim(cron.standard(spec.cron.expression), now)
    # In the hour that daylight saving repeats, the first answer can lie in the past.
    times = (int(due.timestamp()) * 1000 for due in schedule)
    if (due_ms := next((time_ms for time_ms in times if time_ms > now_ms), None)) is None:
        return pb.Plan(stop=True, reason="its cron expression has no further time")
    return pb.Plan(due_time=timestamp(due_ms), reason=spec.cron.expression)


def adopt_plan(draft: Draft, loop: Loop, proposed: pb.Plan) -> None:
    try:
        _check_plan(loop, proposed)
    except Fault as fault:
        plan_failed(draft, loop, fault.failure, proposed.usage)
        return
    plan = copied(proposed)
    if loop.failed_iterations and plan.HasField("due_time"):
        earliest_ms = draft.now_ms + _backoff_ms(loop.failed_iterations)
        plan.due_time.CopyFrom(timestamp(max(earliest_ms, millis(plan.due_time))))
    draft.emit(pb.LoopPlanned(loop=loop.number, plan=plan), turn=0)
    next_ms = draft.now_ms if wanted_keys(loop) else millis(plan.due_time)
    if plan.stop:
        status = pb.LOOP_STATUS_FAILED if plan.failed else pb.LOOP_STATUS_COMPLETED
        finish_loop(draft, loop, status, plan.reason)
    elif reason := limit_reached(loop, next_ms):
        finish_loop(draft, loop, pb.LOOP_STATUS_LIMITED, reason)
    elif loop.failed_iterations >= MAX_FAILURES:
        draft.emit(pb.LoopInterrupted(loop=loop.number, failure=loop.failure), turn=0)


def _check_plan(loop: Loop, plan: pb.Plan) -> None:
    waits = plan.HasField("due_time") or bool(plan.signal_key)
    if plan.stop == waits:
        raise invalid("plan", "must either stop, or wait for a delay or a signal")
    if not plan.stop and (plan.failed or plan.output_json):
        raise invalid("plan.failed and plan.output_json", "go with a stop")
    if not plan.reason.strip():
        raise invalid("plan.reason", "is required")
    checks.check_reason("plan.reason", plan.reason)
    checks.check_name("plan.signal_key", plan.signal_key, required=False)
    schemas.check_json("plan.planner_state_json", plan.planner_state_json)
    schemas.check_json("plan.output_json", plan.output_json)
    if loop.spec.workflow:
        schemas.check_json("plan.next_input", plan.next_input.text)
    elif plan.HasField("next_input"):
        check_loop_input("plan.next_input", plan.next_input)


def check_loop_input(field: str, message: pb.Input) -> None:
    checks.check_input(field, message)
    if len(message.text.encode()) > schemas.MAX_JSON_BYTES:
        raise invalid(f"{field}.text", "is larger than 256 KiB")


def _backoff_ms(failures: int) -> int:
    return _FIRST_BACKOFF_MS << 2 * (min(failures, MAX_FAILURES) - 1)


def plan_failed(
    draft: Draft, loop: Loop, failure: pb.Failure, usage: pb.Usage, *, for_good: bool = False
) -> None:
    retry_time = timestamp(draft.now_ms + _backoff_ms(loop.failed_plans + 1))
    failed = pb.LoopPlanFailed(
        loop=loop.number, failure=failure, retry_time=retry_time, usage=usage
    )
    draft.emit(failed, turn=0)
    if _out_of_tokens(loop):
        finish_loop(draft, loop, pb.LOOP_STATUS_LIMITED, "it reached max_tokens")
    elif for_good or loop.failed_plans >= MAX_FAILURES:
        draft.emit(pb.LoopInterrupted(loop=loop.number, failure=failure), turn=0)


def request_stop(draft: Draft, call: OpenCall) -> None:
    """Runs the agent's call of `stop_loop`."""
    arguments = schemas.parse(call.call.arguments_json)
    output = arguments.get("output")
    plan = pb.Plan(
        stop=True,
        reason=arguments["reason"].strip() or "the agent ended it",
        output_json=msgspec.json.encode(output).decode() if output else "",
    )
    draft.emit(pb.LoopStopRequested(loop=draft.state.turn.loop, plan=plan))
    results.close(draft, call, pb.TOOL_OUTCOME_SUCCEEDED, "The loop ends after this turn.")


def finish_loop(draft: Draft, loop: Loop, status: pb.LoopStatus.ValueType, reason: str) -> None:
    """The final view lists any signals that were never taken, so none is dropped unseen."""
    state, final = draft.state, views.loop_view(loop)
    final.status, final.reason, final.turn = status, reason, 0
    final.revision += 1
    draft.emit(pb.LoopFinished(loop=loop.number, reason=reason, final=final), turn=0)
    for turn in [t for t in state.open_turns if t.number == loop.turn]:
        turns.cancel_turn(draft, turn)
