"""Opens an instance, and the commands that reach its participants."""

from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.core import checks, orders, turns
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import Run
from sojourn_server.errors import Code, Fault, invalid

MAX_UNDELIVERED = 100


def open_workflow(
    draft: Draft, definition: pb.WorkflowDefinition, input_json: str, pins: Sequence[pb.Pin]
) -> None:
    turns.queue_turn(draft, pb.TurnQueued(input=pb.Input(text=input_json or "null")))
    opened = pb.WorkflowOpened(definition=definition, input_json=input_json, pins=pins)
    draft.emit(opened, turn=draft.state.turn_count)


def _under_way(draft: Draft, name: str) -> Run:
    if not draft.state.runs_workflow:
        raise Fault(Code.FAILED_PRECONDITION, "NO_WORKFLOW", "the session is running no workflow")
    if (run := draft.state.flow.runs.get(name)) is None:
        raise Fault(Code.NOT_FOUND, "STEP_NOT_FOUND", f"there is no step {checks.quoted(name)}")
    if run.finished or not run.attempts or run.failures >= run.definition.attempts:
        message = f"the step {name!r} has no participant at work"
        raise Fault(Code.FAILED_PRECONDITION, "STEP_NOT_ACTIVE", message)
    return run


def _set_aside(draft: Draft, run: Run, closed: pb.AttemptClosed) -> None:
    if run.wait_id:
        turns.end_wait(draft, run.wait_id, pb.WAIT_OUTCOME_WITHDRAWN)
    draft.emit(closed)


def steer_participant(draft: Draft, command: pb.SteerParticipantCommand) -> None:
    if not command.text.strip() or len(command.text) > checks.MAX_SETTINGS_BYTES:
        raise invalid("steer_participant.text", "must be from 1 character to 512 KiB")
    run = _under_way(draft, command.step)
    child = draft.state.children.get(run.child)
    if sum(map(len, run.steers)) > checks.MAX_SETTINGS_BYTES or (
        child and len(child.outbox) >= MAX_UNDELIVERED
    ):
        raise Fault(Code.RESOURCE_EXHAUSTED, "QUEUE_FULL", "the participant has too much to read")
    if run.assigned:
        orders.give(draft, pb.Order(child_session_id=run.child, steer=pb.Input(text=command.text)))
    else:
        _set_aside(draft, run, pb.AttemptClosed(step=command.step, feedback=command.text))


def replace_participant(draft: Draft, command: pb.ReplaceParticipantCommand) -> None:
    run = _under_way(draft, command.step)
    child_id = run.child
    _set_aside(draft, run, pb.AttemptClosed(step=command.step, replaced=True))
    orders.cancel(draft, child_id)


HANDLERS = (steer_participant, replace_participant)
