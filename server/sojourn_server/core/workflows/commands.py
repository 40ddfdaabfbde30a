"""The commands that reach the participants of a workflow, and the one that retries it."""

from sojourn import v1 as pb
from sojourn_server.core import checks, waits
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.delegation import orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.session import spec
from sojourn_server.core.state import State
from sojourn_server.core.turn import turns
from sojourn_server.core.turn.state import POLICY_REASON
from sojourn_server.core.workflows.state import Step, Workflow
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.text import quoted

MAX_UNDELIVERED = 100
_NOT_FAILED = {
    pb.TURN_STATUS_ACTIVE: "it has not ended",
    pb.TURN_STATUS_COMPLETED: "it has completed",
    pb.TURN_STATUS_CANCELLED: "it was cancelled",
}


def _under_way(draft: Draft, name: str) -> Step:
    if not draft.state.runs_workflow:
        raise Fault(Code.FAILED_PRECONDITION, "NO_WORKFLOW", "the session is running no workflow")
    if (step := draft.state.flow.steps.get(name)) is None:
        raise Fault(Code.NOT_FOUND, "STEP_NOT_FOUND", f"there is no step {quoted(name)}")
    is_open = step.name in draft.state.flow.open and step.attempts and step.definition.participant
    if not is_open or step.failures >= step.definition.attempts:
        message = f"the step {name!r} has no participant at work"
        raise Fault(Code.FAILED_PRECONDITION, "STEP_NOT_ACTIVE", message)
    return step


def _set_aside(draft: Draft, step: Step, closed: pb.AttemptClosed) -> None:
    if step.wait_id:
        waits.withdraw(draft, step.wait_id)
    draft.emit(closed)


@command("chat", "configure", starts=Starts.MORE)
def steer_participant(draft: Draft, body: pb.SteerParticipantCommand) -> None:
    if not body.text.strip() or len(body.text) > checks.MAX_SETTINGS_BYTES:
        raise invalid("steer_participant.text", "must be from 1 character to 512 KiB")
    step = _under_way(draft, body.step)
    undelivered = len(draft.state.outboxes.get(step.child, ()))
    if sum(map(len, step.steers)) > checks.MAX_SETTINGS_BYTES or undelivered >= MAX_UNDELIVERED:
        raise Fault(Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", "the participant has too much to read")
    if step.assigned:
        orders.give(draft, pb.Order(child_session_id=step.child, steer=pb.Input(text=body.text)))
    else:
        _set_aside(draft, step, pb.AttemptClosed(step=body.step, feedback=body.text))


@command("configure", starts=Starts.MORE)
def replace_participant(draft: Draft, body: pb.ReplaceParticipantCommand) -> None:
    step = _under_way(draft, body.step)
    child_id = step.child
    _set_aside(draft, step, pb.AttemptClosed(step=body.step, replaced=True))
    orders.cancel(draft, child_id)


@command("configure", starts=Starts.MORE)
def retry_workflow(draft: Draft, body: pb.RetryWorkflowCommand) -> None:
    state = draft.state
    if (flow := state.workflow) is None:
        raise Fault(Code.FAILED_PRECONDITION, "NO_WORKFLOW", "the session is not a workflow")
    if problem := _bar_to_retry(state, flow):
        message = f"the workflow cannot be retried: {problem}"
        raise Fault(Code.FAILED_PRECONDITION, "WORKFLOW_NOT_RETRYABLE", message)
    checks.check_idle(state, "retry the workflow")
    # An import checks the participants only of a workflow that has not ended.
    for participant in () if state.origin else flow.definition.participants.values():
        spec.for_import(draft.policy, participant)
    turns.queue_turn(draft, pb.TurnQueued(retry_of=flow.turn))


def _bar_to_retry(state: State, flow: Workflow) -> str:
    status = flow.result.status if flow.result else pb.TURN_STATUS_ACTIVE
    if status in _NOT_FAILED:
        return _NOT_FAILED[status]
    if state.forked_from:
        return "it is a fork, and would repeat the original's work"
    if state.born_under is not None:
        # A retry would also spend outside the parent's budget, where its cancel cannot reach.
        return (
            "an agent or a loop started it, and may since have had the work done again. "
            "Ask the agent, or start a new instance"
        )
    for step in flow.steps.values():
        is_refused = step.failure and step.failure.reason == POLICY_REASON
        if is_refused and not flow.step_of(step).definition.allow_failure:
            return f"a safety rule stopped the step {step.name!r}, which would be sent again"
    return flow.no_retry
