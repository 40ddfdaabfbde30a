"""What clients and the store's indexes are shown of the state and of events."""

from collections.abc import Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.calls.state import WorkerCall
from sojourn_server.core.clipping import MAX_MESSAGE_BYTES, clip
from sojourn_server.core.delegation.state import ChildPhase, LinkPhase
from sojourn_server.core.loops.state import Loop, LoopPhase
from sojourn_server.core.state import State
from sojourn_server.core.units import copied, duration, subtract_usage, timestamp
from sojourn_server.core.workflows.state import Step, StepPhase, Workflow, item_name
from sojourn_server.slices import paced, pause

WHOLE_EVENT_PREFIX = "event-"
_NOTABLE = frozenset({"turn_finished", "loop_interrupted"})
_STEP_STATUS = {
    StepPhase.WAITING: pb.STEP_STATUS_WAITING,
    StepPhase.ANSWERED: pb.STEP_STATUS_CHECKING,
    StepPhase.CHECKING: pb.STEP_STATUS_CHECKING,
    StepPhase.HELD: pb.STEP_STATUS_HELD,
    StepPhase.COMPLETED: pb.STEP_STATUS_COMPLETED,
    StepPhase.FAILED: pb.STEP_STATUS_FAILED,
    StepPhase.SKIPPED: pb.STEP_STATUS_SKIPPED,
    StepPhase.MAPPING: pb.STEP_STATUS_RUNNING,
}


class Listing(NamedTuple):
    """What sessions are found by, without being read."""

    status: pb.SessionStatus.ValueType
    needs_server: bool
    """Whether a server that starts should wake it."""
    has_loops: bool
    due_ms: int | None
    is_workflow: bool = False
    parent_id: str | None = None
    owner: str | None = None
    activity_ms: int | None = None
    """Unset while the session is kept out of its owner's listing."""
    agent: str = ""
    """The present agent's name, or for a workflow instance what `agents_of` gives."""
    created_ms: int = 0


def listing_of(state: State) -> Listing:
    status = state.status
    needs_server = (
        status == pb.SESSION_STATUS_RUNNING
        or (state.active is not None and state.active.suspended)
        # A fault can keep a child from reporting, and its parent would then wait for ever.
        or bool(state.link and state.link.result and state.link.phase is LinkPhase.OWING)
        or bool(state.server_waits or state.effects)
        or (bool(state.background) and _background_needs_server(state))
    )
    kinship = state.workflow is not None, state.parent_id, state.owner or None
    is_listed = not state.owner or state.turn_count or not state.for_message
    activity_ms = state.activity_ms if is_listed else None
    agent = state.workflow.agents if state.workflow else state.agent.name
    work = status, needs_server, bool(state.loops), state.due_ms
    return Listing(*work, *kinship, activity_ms, agent, state.created_ms)


def _card(state: State) -> pb.Session:
    return pb.Session(
        brief=True,
        owner=state.owner,
        metadata=state.metadata,
        annotations=state.annotations,
        create_time=timestamp(state.created_ms),
        forked_from=state.forked_from,
        workflow=state.workflow.definition.name if state.workflow else "",
    )


def card_of(state: State) -> bytes | None:
    """What an owner's listing shows besides the Listing. Only Annotated changes it.

    A child and its copies have none, so a listing reads their state and hides them from the owner.
    """
    is_theirs = state.owner and state.born_under is None
    return _card(state).SerializeToString(deterministic=True) if is_theirs else None


def brief_view(session_id: str, state: State, *, hibernated: bool) -> pb.Session:
    """What the session's card and its Listing add up to."""
    session = _card(state)
    session.id, session.status, session.hibernated = session_id, state.status, hibernated
    session.last_seq = state.last_seq
    session.activity_time.CopyFrom(timestamp(state.activity_ms))
    if not state.workflow:
        session.agent.name = state.agent.name
    return session


def _background_needs_server(state: State) -> bool:
    working = any(child.phase is not ChildPhase.WAITING for child in state.children.values())
    return working or any(call_id in state.ready_calls for call_id in state.background)


def worker_calls_of(state: State) -> dict[str, WorkerCall]:
    """The calls that workers hold or may take. A paused session offers none."""
    if state.pause is None:
        return dict(state.worker_calls)
    return {wait_id: call for wait_id, call in state.worker_calls.items() if call.worker_id}


def is_notable(events: Sequence[pb.Event], listing: Listing) -> bool:
    """Whether these events put their session on the tenant's feed."""
    paused = listing.status == pb.SESSION_STATUS_PAUSED
    return bool(events) if paused else any(map(_is_notable, reversed(events)))


def _is_notable(event: pb.Event) -> bool:
    if (kind := event.WhichOneof("kind")) == "wait_started":
        return not event.wait_started.wait.HasField("worker")
    return kind in _NOTABLE


def session_view(session_id: str, state: State, *, hibernated: bool) -> pb.Session:
    inherited = state.inherited_usage
    session = pb.Session(
        id=session_id,
        agent=state.agent,
        status=state.status,
        hibernated=hibernated,
        last_seq=state.last_seq,
        active_turn=state.active.number if state.active else 0,
        queued_turns=[turn.number for turn in state.queue],
        waits=state.all_waits,
        last_result=state.whole(state.last_result, state.last_ended),
        usage=subtract_usage(state.usage, inherited) if inherited else state.usage,
        inherited_usage=inherited,
        loops=[loop_view(loop) for loop in state.loops.values()],
        metadata=state.metadata,
        owner=state.owner,
        annotations=state.annotations,
        activity_time=timestamp(state.activity_ms),
        create_time=timestamp(state.created_ms),
        update_time=timestamp(state.updated_ms),
        forked_from=state.forked_from,
        parent=state.link.parent if state.link else None,
        child_session_ids=state.children,
        workflow=state.workflow.definition.name if state.workflow else "",
        workflow_status=_status_of(state.workflow),
        context_tokens=state.context.tokens,
        background_calls=[call.call for call in state.background.values()],
    )
    session.clipped = clip(session)
    return session


def turn_view(queued: pb.Event, finished: pb.Event | None, active_turn: int) -> pb.Turn:
    turn = pb.Turn(number=queued.turn, create_time=queued.time)
    turn.input.SetInParent()
    turn.input.CopyFrom(queued.turn_queued.input)
    turn.retry_of, turn.call_id = queued.turn_queued.retry_of, queued.turn_queued.call_id
    turn.brought_in = queued.turn_queued.brought_in
    if finished is None:
        turn.status = pb.TURN_STATUS_QUEUED if queued.turn > active_turn else pb.TURN_STATUS_ACTIVE
    else:
        turn.status = finished.turn_finished.result.status
        turn.result.CopyFrom(finished.turn_finished.result)
        turn.end_time.CopyFrom(finished.time)
    turn.clipped = clip(turn)
    return turn


def feedback_view(event: pb.Event) -> pb.Feedback:
    given = event.feedback_given
    return pb.Feedback(
        rating=given.rating,
        comment=given.comment,
        by_user=given.by_user,
        actor=event.actor,
        time=event.time,
    )


def loop_view(loop: Loop) -> pb.Loop:
    if loop.phase is LoopPhase.INTERRUPTED:
        status = pb.LOOP_STATUS_INTERRUPTED
    elif loop.paused:
        status = pb.LOOP_STATUS_PAUSED
    else:
        status = pb.LOOP_STATUS_WAITING if loop.can_wake else pb.LOOP_STATUS_RUNNING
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


def _status_of(flow: Workflow | None) -> pb.TurnStatus.ValueType:
    if flow is None:
        return pb.TURN_STATUS_UNSPECIFIED
    return flow.result.status if flow.result else pb.TURN_STATUS_ACTIVE


def workflow_view(session_id: str, state: State) -> pb.Workflow:
    flow = state.flow
    workflow = pb.Workflow(
        id=session_id,
        name=flow.definition.name,
        status=_status_of(flow),
        input_json=flow.input_json,
        steps=[_step_view(flow, flow.steps[each.name], each) for each in flow.definition.steps],
        turn=flow.turn,
        waits=() if flow.result else state.all_waits,
        result=flow.whole(flow.result, flow.turn),
        last_seq=state.last_seq,
    )
    for each in flow.definition.steps if flow.item_count else ():
        step = flow.steps[each.name]
        count = step.items.count if step.items else 0
        items = (flow.steps.get(item_name(step, index)) for index in paced(range(count)))
        workflow.map_items.extend(_step_view(flow, item, each) for item in items if item)
    workflow.clipped = clip(workflow, 3 * MAX_MESSAGE_BYTES)
    return workflow


def _step_view(flow: Workflow, step: Step, definition: pb.StepDefinition) -> pb.Step:
    status = pb.STEP_STATUS_RUNNING if step.begun else pb.STEP_STATUS_PENDING
    status = _STEP_STATUS.get(step.phase, status)
    view = pb.Step(
        name=step.name,
        participant=definition.participant,
        after=definition.after if step.index is None else (),
        status=pb.STEP_STATUS_CANCELLED if flow.result and not step.finished else status,
        attempts=step.attempts,
        failure=step.failure,
        skip_reason=step.skip_reason,
    )
    if items := step.items:
        view.item_count = items.count
        view.completed_items = items.count - len(items.backlog) - items.open - len(items.failed)
    if step.phase is StepPhase.COMPLETED:
        view.output_json = flow.answer_of(step)
    elif step.answer_json and step.attempts:
        view.attempts[-1].answer_json = step.answer_json
    return view


def withheld(event: pb.Event) -> pb.Event:
    """The event without pins, providers' state, records of requests, and unguarded words."""
    kind = event.WhichOneof("kind")
    has_state = kind == "assistant_message" and event.assistant_message.provider_state
    if has_state or event.requests or event.HasField("outset"):
        (event := copied(event)).ClearField("requests")
        event.ClearField("outset")
    match kind:
        case "assistant_message" if has_state:
            event.assistant_message.ClearField("provider_state")
        case "workflow_opened":
            for pin in (event := copied(event)).workflow_opened.pins:
                pin.ClearField("pin_json")
        case "reply_held":
            (event := copied(event)).reply_held.ClearField("reply")
        case "order_given" if event.order_given.order.HasField("answer"):
            (event := copied(event)).order_given.order.answer = b""
        case "context_compacted" | "context_reset" if getattr(event, kind).sealed:
            getattr(event := copied(event), kind).ClearField("summary")
    return event


def is_unguarded(event: pb.Event) -> bool:
    """Whether it holds words of a model that an output guard has not passed."""
    held = event.HasField("reply_held")
    return held or event.context_compacted.sealed or event.context_reset.sealed


def previewed(event: pb.Event) -> pb.Event:
    """The event as a preview of a request may show it."""
    if event.assistant_message.reasoning:
        # The provider's state then holds nothing that clients have not seen.
        return event
    shown = withheld(event)
    for summary in (shown.context_compacted, shown.context_reset):
        if summary.sealed:
            summary.summary = "[withheld]"
    return shown


class Published(NamedTuple):
    whole: pb.Event
    sent: pb.Event
    size: int
    """That of `sent`."""
    whole_size: int


def publish(event: pb.Event) -> Published:
    """The event as clients get it. It is worked out once, however many of them there are."""
    size = (sent := withheld(event)).ByteSize()
    whole_size = size if sent is event else event.ByteSize()
    if size > MAX_MESSAGE_BYTES:
        pause()
        sent = copied(sent)
        pause()
        sent.whole_blob_id = f"{WHOLE_EVENT_PREFIX}{event.seq}"
        clip(sent)
        size = sent.ByteSize()
    return Published(event, sent, size, whole_size)


def whole_event_seq(blob_id: str) -> int | None:
    """The position that a `whole_blob_id` names, or None for any other blob."""
    seq = blob_id.removeprefix(WHOLE_EVENT_PREFIX)
    return int(seq) if seq != blob_id and seq.isdecimal() and len(seq) < 19 else None


def publish_all(events: Sequence[pb.Event]) -> list[Published]:
    return [publish(event) for event in paced(events)]
