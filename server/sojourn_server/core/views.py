"""What clients are shown of state and of events."""

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core.state import Loop, Run, State
from sojourn_server.core.units import duration, timestamp

MAX_MESSAGE_BYTES = 1024 * 1024
WHOLE_EVENT_PREFIX = "event-"


def session_view(session_id: str, state: State, *, hibernated: bool) -> pb.Session:
    session = pb.Session(
        id=session_id,
        agent=state.agent,
        status=state.status,
        hibernated=hibernated,
        last_seq=state.last_seq,
        active_turn=state.active.number if state.active else 0,
        queued_turns=[turn.number for turn in state.queue],
        waits=state.all_waits,
        last_result=state.last_result,
        usage=state.usage,
        loops=[loop_view(loop) for loop in state.loops.values()],
        metadata=state.metadata,
        create_time=timestamp(state.created_ms),
        update_time=timestamp(state.updated_ms),
        forked_from=state.forked_from,
        parent=state.link.parent if state.link else None,
        child_session_ids=state.children,
        workflow=state.workflow.definition.name if state.workflow else "",
        context_tokens=state.context.tokens,
    )
    session.clipped = clip(session)
    return session


def turn_view(queued: pb.Event, finished: pb.Event | None, active_turn: int) -> pb.Turn:
    turn = pb.Turn(number=queued.turn, input=queued.turn_queued.input, create_time=queued.time)
    if finished is None:
        turn.status = pb.TURN_STATUS_QUEUED if queued.turn > active_turn else pb.TURN_STATUS_ACTIVE
    else:
        turn.status = finished.turn_finished.result.status
        turn.result.CopyFrom(finished.turn_finished.result)
        turn.end_time.CopyFrom(finished.time)
    turn.clipped = clip(turn)
    return turn


def loop_view(loop: Loop) -> pb.Loop:
    if loop.interrupted:
        status = pb.LOOP_STATUS_INTERRUPTED
    elif loop.paused:
        status = pb.LOOP_STATUS_PAUSED
    else:
        status = pb.LOOP_STATUS_WAITING if loop.asleep else pb.LOOP_STATUS_RUNNING
    return pb.Loop(
        number=loop.number,
        spec=loop.spec,
        iterations=loop.iterations,
        plan=loop.plan,
        status=status,
        revision=loop.revision,
        usage=loop.usage,
        active_time=duration(loop.active_ms),
        signals=loop.signals,
        failure=loop.failure,
        turn=loop.turn,
    )


def workflow_view(session_id: str, state: State) -> pb.Workflow:
    flow = state.flow
    workflow = pb.Workflow(
        id=session_id,
        name=flow.definition.name,
        status=flow.result.status if flow.result else pb.TURN_STATUS_ACTIVE,
        input_json=flow.input_json,
        steps=[_step_view(run, ended=flow.result is not None) for run in flow.runs.values()],
        waits=() if flow.result else state.all_waits,
        result=flow.result,
        last_seq=state.last_seq,
    )
    workflow.clipped = clip(workflow, 3 * MAX_MESSAGE_BYTES)
    return workflow


def _step_view(run: Run, *, ended: bool) -> pb.Step:
    named = run.definition
    step = pb.Step(
        name=named.name,
        participant=named.participant,
        after=named.after,
        status=_step_status(run, ended=ended),
        attempts=run.attempts,
        failure=run.failure,
    )
    if step.status == pb.STEP_STATUS_COMPLETED:
        step.output_json = run.answer_json
    elif run.answer_json:
        step.attempts[-1].answer_json = run.answer_json
    return step


def _step_status(run: Run, *, ended: bool) -> pb.StepStatus.ValueType:
    if run.finished:
        return pb.STEP_STATUS_FAILED if run.failure else pb.STEP_STATUS_COMPLETED
    if ended:
        return pb.STEP_STATUS_CANCELLED
    if run.answer_json:
        return pb.STEP_STATUS_HELD if run.wait_id else pb.STEP_STATUS_CHECKING
    if run.wait_id:
        return pb.STEP_STATUS_WAITING
    return pb.STEP_STATUS_RUNNING if run.begun else pb.STEP_STATUS_PENDING


def withhold(event: pb.Event) -> None:
    """Removes from a copy of an event what is private: pins, and words that no guard passed."""
    match event.WhichOneof("kind"):
        case "assistant_message":
            event.assistant_message.ClearField("provider_state")
        case "workflow_opened":
            for pin in event.workflow_opened.pins:
                pin.ClearField("pin_json")
        case "reply_held":
            event.reply_held.ClearField("reply")
        case "context_compacted" if event.context_compacted.sealed:
            event.context_compacted.ClearField("summary")
        case "context_reset" if event.context_reset.sealed:
            event.context_reset.ClearField("summary")


def publish(event: pb.Event, into: pb.Event) -> int:
    """Writes an event as clients get it, and returns its size."""
    into.CopyFrom(event)
    withhold(into)
    if (size := into.ByteSize()) <= MAX_MESSAGE_BYTES:
        return size
    into.whole_blob_id = f"{WHOLE_EVENT_PREFIX}{event.seq}"
    clip(into)
    return into.ByteSize()


def clip(message: Message, most: int = MAX_MESSAGE_BYTES) -> bool:
    """Cuts its longest strings until it fits, and says whether any had to be."""
    longest = most
    while longest and message.ByteSize() > most:
        longest //= 2
        _cut_strings(message, longest)
    return longest < most


def _cut_strings(message: Message, longest: int) -> None:
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, value.encode()[:longest].decode(errors="ignore"))
        elif isinstance(value, Message):
            _cut_strings(value, longest)
        elif field.type == FieldDescriptor.TYPE_STRING:
            value[:] = [item.encode()[:longest].decode(errors="ignore") for item in value[:longest]]
        elif field.type == FieldDescriptor.TYPE_MESSAGE:
            for item in value:
                if isinstance(item, Message):
                    _cut_strings(item, longest)
