"""The commands that start, signal and control loops."""

from zoneinfo import ZoneInfo

from cronsim import CronSimError
from google.protobuf.duration_pb2 import Duration

from sojourn import v1 as pb
from sojourn_server.core import checks, schemas
from sojourn_server.core.bounds import bound
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.draft import Draft
from sojourn_server.core.loops import iterations, workflows
from sojourn_server.core.loops.state import Loop
from sojourn_server.core.state import State
from sojourn_server.core.units import millis
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.text import quoted

MAX_LOOPS = 64
MAX_KEPT_SIGNALS = 100
_LAST_TIMESTAMP = 253_402_300_799

_Control = (
    pb.PauseLoopCommand
    | pb.ResumeLoopCommand
    | pb.StopLoopCommand
    | pb.RunLoopCommand
    | pb.RetryLoopCommand
)


@command("configure", starts=Starts.AGENT)
def start_loop(draft: Draft, body: pb.StartLoopCommand) -> None:
    check_spec(draft, body.spec)
    if 0 < millis(body.spec.limits.end_time) <= draft.now_ms:
        raise invalid("spec.limits.end_time", "is in the past")
    started = pb.LoopStarted(loop=draft.state.loop_count + 1, spec=body.spec)
    if body.spec.workflow:
        started.token_agents.extend(sorted(draft.actor.agents or ()))
        workflows.check_allowed(draft, body.spec, started.token_agents)
    started.spec.input.CopyFrom(draft.stored_input(body.spec.input))
    draft.emit(started, turn=0)
    loop = draft.state.loops[started.loop]
    if loop.spec.WhichOneof("policy") in ("cron", "on_signal"):
        iterations.adopt_plan(draft, loop, iterations.scheduled(loop.spec, draft.now_ms))
    else:
        iterations.iterate(draft, loop, pb.Wake(cause=pb.WAKE_CAUSE_START))


@bound
def loop_started(state: State, body: pb.LoopStarted) -> None:
    if len(state.loops) > MAX_LOOPS:
        message = f"the session has {MAX_LOOPS} live loops already"
        raise Fault(Code.RESOURCE_EXHAUSTED, "TOO_MANY_LOOPS", message)


def check_spec(draft: Draft, spec: pb.LoopSpec) -> None:
    checks.check_name("spec.name", spec.name, required=False)
    checks.check_name("spec.signal_key", spec.signal_key, required=False)
    if spec.workflow:
        workflows.check_spec(draft, spec)
    else:
        iterations.check_loop_input("spec.input", spec.input)
    checks.check_options("spec.options", spec.options, draft.policy, draft.state.agent.name)
    _check_limits(spec.limits)
    match spec.WhichOneof("policy"):
        case "every":
            _check_span("spec.every", spec.every)
        case "cron":
            _check_cron(spec, draft.now_ms)
        case "model_planner":
            _check_model_planner(spec.model_planner)
        case "planner":
            if spec.planner not in draft.policy.config.planners:
                raise invalid("spec.planner", f"{quoted(spec.planner)} is not in the config")
        case "on_signal":
            checks.check_name("spec.on_signal", spec.on_signal)
        case _:
            raise invalid("spec", "needs one of every, cron, on_signal, model_planner and planner")


def _check_span(field: str, span: Duration) -> None:
    if not 0 < millis(span) <= checks.MAX_SECONDS * 1000:
        raise invalid(field, "must be from 1 ms to 100 years")


def _check_limits(limits: pb.LoopLimits) -> None:
    if limits.HasField("max_active_time") and limits.max_active_time.ByteSize():
        _check_span("spec.limits.max_active_time", limits.max_active_time)
    if not 0 <= millis(limits.end_time) <= _LAST_TIMESTAMP * 1000:
        raise invalid("spec.limits.end_time", "is out of range")
    spans = (millis(limits.end_time), millis(limits.max_active_time))
    if any((limits.max_iterations, limits.max_tokens, *spans)) == limits.unlimited:
        raise invalid("spec.limits", "needs either a limit or `unlimited`")


def _check_cron(spec: pb.LoopSpec, now_ms: int) -> None:
    checks.check_name("spec.cron.expression", spec.cron.expression)
    try:
        ZoneInfo(spec.cron.time_zone or "UTC")
    except (KeyError, ValueError, OSError):
        zone = quoted(spec.cron.time_zone)
        raise invalid("spec.cron.time_zone", f"{zone} is not an IANA name") from None
    try:
        if iterations.scheduled(spec, now_ms).stop:
            raise CronSimError("it never comes")
    except (CronSimError, ValueError) as error:
        raise invalid("spec.cron.expression", f"is not usable: {error}") from None


def delay_bounds(planner: pb.ModelPlanner) -> tuple[int, int]:
    """The shortest and the longest delay that the model may choose, in seconds."""
    shortest = planner.min_delay.seconds if planner.HasField("min_delay") else 60
    return shortest, planner.max_delay.seconds if planner.HasField("max_delay") else 3600


def _check_model_planner(planner: pb.ModelPlanner) -> None:
    shortest, longest = delay_bounds(planner)
    bounds = {"min_delay": (shortest, planner.min_delay), "max_delay": (longest, planner.max_delay)}
    for name, (seconds, span) in bounds.items():
        if span.nanos or not 0 < seconds <= checks.MAX_SECONDS:
            raise invalid(f"spec.model_planner.{name}", "must be whole seconds, at least 1")
    if shortest > longest:
        raise invalid("spec.model_planner.min_delay", f"is above max_delay, {longest} s")


@command("chat", "configure", starts=Starts.MORE)
def signal(draft: Draft, body: pb.SignalCommand) -> None:
    checks.check_name("signal.key", body.key)
    schemas.check_json("signal.payload_json", body.payload_json)
    chosen = [_live(draft, body.loop)] if body.loop else draft.state.loops.values()
    takers = [loop for loop in chosen if _can_take(loop, body.key, draft.now_ms)]
    if not takers:
        message = f"no live loop can take the signal {quoted(body.key)}"
        raise Fault(Code.FAILED_PRECONDITION, "SIGNAL_NOT_WANTED", message)
    for loop in takers:
        kept = pb.Signal(key=body.key, payload_json=body.payload_json)
        if loop.spec.workflow:
            workflows.check_signal(draft, loop, kept)
        draft.emit(pb.LoopSignalled(loop=loop.number, signal=kept), turn=0)


@bound
def loop_signalled(state: State, body: pb.LoopSignalled) -> None:
    if (loop := state.loops.get(body.loop)) and len(loop.signals) > MAX_KEPT_SIGNALS:
        message = f"a loop has {MAX_KEPT_SIGNALS} signals that it has not taken yet"
        raise Fault(Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", message)


def _can_take(loop: Loop, key: str, now_ms: int) -> bool:
    spoken_for = loop.iterations + bool(loop.turn) + sum(s.key == key for s in loop.signals)
    if 0 < loop.spec.limits.max_iterations <= spoken_for:
        return False
    if loop.stop_request is not None or iterations.limit_reached(loop, now_ms):
        return False
    # Only a Python planner chooses keys, and it has yet to choose the next.
    undecided = loop.spec.HasField("planner") and bool(loop.turn or loop.result)
    return undecided or key in iterations.wanted_keys(loop)


def _live(draft: Draft, number: int) -> Loop:
    if loop := draft.state.loops.get(number):
        return loop
    if 0 < number <= draft.state.loop_count:
        raise Fault(Code.FAILED_PRECONDITION, "LOOP_ENDED", f"loop {number} has ended")
    raise Fault(Code.NOT_FOUND, "LOOP_NOT_FOUND", f"the session has no loop {number}")


def _target(draft: Draft, body: _Control) -> Loop:
    loop = _live(draft, body.loop)
    if body.revision and body.revision != loop.revision:
        message = f"loop {loop.number} is at revision {loop.revision}, not {body.revision}"
        raise Fault(Code.ABORTED, "REVISION_MISMATCH", message)
    return loop


def _wrong_status(loop: Loop, problem: str) -> Fault:
    return Fault(Code.FAILED_PRECONDITION, "WRONG_LOOP_STATUS", f"loop {loop.number} {problem}")


@command("configure", starts=Starts.NOTHING)
def pause_loop(draft: Draft, body: pb.PauseLoopCommand) -> None:
    if not (loop := _target(draft, body)).paused:
        draft.emit(pb.LoopPaused(loop=loop.number), turn=0)


@command("configure", starts=Starts.MORE)
def resume_loop(draft: Draft, body: pb.ResumeLoopCommand) -> None:
    loop = _target(draft, body)
    if loop.interrupted:
        raise _wrong_status(loop, "is interrupted: retry it")
    if loop.paused:
        draft.emit(pb.LoopResumed(loop=loop.number), turn=0)


@command("configure", starts=Starts.NOTHING)
def stop_loop(draft: Draft, body: pb.StopLoopCommand) -> None:
    checks.check_reason("stop_loop.reason", body.reason)
    loop = _target(draft, body)
    iterations.finish_loop(draft, loop, pb.LOOP_STATUS_STOPPED, body.reason or "it was stopped")


@command("configure", starts=Starts.MORE)
def run_loop(draft: Draft, body: pb.RunLoopCommand) -> None:
    if not (loop := _target(draft, body)).can_wake:
        raise _wrong_status(loop, "is not waiting")
    iterations.iterate(draft, loop, pb.Wake(cause=pb.WAKE_CAUSE_COMMAND))


@command("configure", starts=Starts.MORE)
def retry_loop(draft: Draft, body: pb.RetryLoopCommand) -> None:
    if not (loop := _target(draft, body)).interrupted:
        raise _wrong_status(loop, "is not interrupted")
    draft.emit(pb.LoopResumed(loop=loop.number), turn=0)
    if loop.result is None and not loop.spec.on_signal:
        iterations.iterate(draft, loop, pb.Wake(cause=pb.WAKE_CAUSE_COMMAND))
