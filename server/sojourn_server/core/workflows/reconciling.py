"""A step whose participant did not come with an import. Only a person knows what that has done."""

import msgspec

from sojourn import v1 as pb
from sojourn_server.core import schemas, waits
from sojourn_server.core.draft import Draft
from sojourn_server.core.workflows.state import Step
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.text import shorten


def ask(draft: Draft, step: Step) -> None:
    reason = (
        f"the step {step.name!r} was copied without its participant, whose work may have taken "
        "effect: give its answer, or retry it"
    )
    about = pb.ReconcileWait(call=pb.ToolCall(name=step.name, arguments_json="{}"))
    waits.start(draft, pb.Wait(reason=reason, step=step.name, reconcile=about))


def take_result(draft: Draft, step: Step, given: pb.ToolResultCommand) -> pb.Failure | None:
    """An answer faces the step's checks. An error is returned, as the step's failure."""
    if given.attachments:
        raise invalid("tool_result.attachments", "cannot be part of a step's answer")
    if given.is_error:
        return Fault(Code.ABORTED, "PARTICIPANT_LOST", shorten(given.content, 1000)).failure
    if given.inexact:
        raise invalid("tool_result.content", "must be the whole of a step's answer")
    schema = step.definition.output_schema_json
    answer_json = given.content if schema else msgspec.json.encode(given.content).decode()
    if schema and (problem := schemas.problem_with(answer_json, schema)):
        raise invalid("tool_result.content", f"does not fit the step's schema: {problem}")
    draft.emit(pb.AnswerGiven(step=step.name, answer_json=answer_json))
    return None
