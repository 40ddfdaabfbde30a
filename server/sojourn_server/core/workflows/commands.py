"""The commands that reach the participants of a workflow."""

from sojourn import v1 as pb
from sojourn_server.core import checks, waits
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.delegation import orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.workflows.state import Step
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.text import quoted

MAX_UNDELIVERED = 100


def _under_way(draft: Draft, name: str) -> Step:
    if not draft.state.runs_workflow:
        raise Fault(Code.FAILED_PRECONDITION, "NO_WORKFLOW", "the session is running no workflow")
    if (step := draft.state.flow.steps.get(name)) is None:
        raise Fault(Code.NOT_FOUND, "STEP_NOT_FOUND", f"there is no step {quoted(name)}")
    if step.finished or not step.attempts or step.failures >= step.definition.attempts:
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
