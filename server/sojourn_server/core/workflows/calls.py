"""The steps that are tool calls: how one is made, and what its result means for the step.

In between it is a call like any other of the turn, so reviews, workers and `on_crash` apply.
"""

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.workflows import Step as Section
from sojourn_server.core import schemas
from sojourn_server.core.calls import arguments
from sojourn_server.core.draft import Draft
from sojourn_server.core.workflows import programs, values
from sojourn_server.core.workflows.state import Step
from sojourn_server.errors import Code, Fault
from sojourn_server.text import shorten, start_and_end

MAX_OUTPUT_BYTES = 4 * 1024 * 1024
_ERROR_CHARACTERS = 8000


def _section(draft: Draft, step: Step) -> Section | None:
    return draft.policy.step_section(draft.state, step.name)


def missing_tool(draft: Draft, step: Step) -> pb.Wait | None:
    """The step waits for a tool that is not there, as it would for a provider."""
    if step.definition.participant or draft.policy.step_rule(draft.state, step.name):
        return None
    flow, section = draft.state.flow, _section(draft, step)
    if section and section.tool:
        name = section.tool
        reason = f"the tool {name} is not on offer"
        if (source := name.partition(".")[0]) in draft.policy.unoffered:
            reason = f"workers.{source} has never had a worker: start one"
    else:
        name = f"workflows.{flow.definition.name}.steps.{flow.step_of(step).name}"
        reason = f"{name} is not in the server's config as a call: put it back"
    return pb.Wait(reason=reason, provider=pb.ProviderWait(name=name))


def check_offered(draft: Draft, step: Step) -> None:
    """Refuses a tool that its section, having named its tools, does not have."""
    section, policy = _section(draft, step), draft.policy
    if step.definition.participant or not (section and section.tool):
        return
    source = section.tool.partition(".")[0]
    may_come = source in policy.unoffered or source in policy.unlisted or draft.facts.is_ahead
    # A step whose last call may have taken effect must not pass for one that never ran.
    if not (may_come or step.in_doubt or policy.named_tool(section.tool)):
        known = ", ".join(name for name, rule in policy.tools.items() if rule.source == source)
        problem = f"there is no tool {section.tool}: {source} has {shorten(known, 1000) or 'none'}"
        raise Fault(Code.NOT_FOUND, "TOOL_NOT_FOUND", problem)


def open_call(draft: Draft, step: Step, opened: pb.AttemptOpened) -> None:
    """Opens the attempt with a call whose arguments are its inputs."""
    inputs_json = opened.inputs_json
    rule, section = draft.policy.step_rule(draft.state, step.name), _section(draft, step)
    assert rule and section, "a call with no tool"
    if section.implied_inputs:
        given = values.workflow_input(draft, step)
        inputs_json = programs.arguments_of(section, inputs_json, given)
    reading = arguments.read(inputs_json, rule.definition.parameters_json)
    call = pb.ToolCall(
        id=f"call_{draft.next_seq}_0",
        name=rule.definition.name,
        arguments_json=reading.arguments_json,
        left_out_json=reading.left_out_json,
    )
    opened.call.CopyFrom(call)
    opened.callee = section.callee
    draft.emit(opened)


def conclude(draft: Draft, step: Step) -> pb.Failure | None:
    """Makes the call's result an answer or a failed attempt, or else says why the step fails."""
    result, rule = step.result, draft.policy.call_rule(draft.state, step.name)
    assert result is not None
    if result.outcome == pb.TOOL_OUTCOME_SUCCEEDED:
        try:
            draft.emit(pb.AnswerGiven(step=step.name, answer_json=_answer(draft, step, result)))
        except Fault as fault:
            draft.emit(pb.AttemptClosed(step=step.name, feedback=fault.message, failed=True))
        return None
    said = start_and_end(result.content, _ERROR_CHARACTERS) or "It failed, and gave no reason."
    is_unknown = result.outcome == pb.TOOL_OUTCOME_UNKNOWN
    is_last = step.failures + 1 >= step.definition.attempts
    if result.outcome == pb.TOOL_OUTCOME_DENIED:
        return Fault(Code.PERMISSION_DENIED, "CALL_DENIED", said).failure
    if rule is None and (is_unknown or result.outcome == pb.TOOL_OUTCOME_SKIPPED):
        # Only the tool's section can say what follows, so the step takes the one that is next.
        draft.emit(pb.AttemptClosed(step=step.name))
    elif rule and is_unknown and (rule.on_crash == "report" or is_last):
        return Fault(Code.ABORTED, "OUTCOME_UNKNOWN", said).failure
    else:
        draft.emit(pb.AttemptClosed(step=step.name, feedback=said, failed=True))
    return None


def _answer(draft: Draft, step: Step, result: pb.ToolResult) -> str:
    """A result is read as JSON where it is JSON, but with no schema a program prints text."""
    text, schema = result.content, step.definition.output_schema_json
    if len(text) > MAX_OUTPUT_BYTES or len(text.encode()) > MAX_OUTPUT_BYTES:
        raise _unfit("It ran, but its output is larger than 4 MiB.")
    as_text = msgspec.json.encode(text).decode()
    section = _section(draft, step)
    # A model can make do with a note on what a result lacks, but a later step cannot.
    if result.inexact:
        shown = start_and_end(text, _ERROR_CHARACTERS)
        raise _unfit(f"It ran, but its result is not whole as text or JSON: {shown}")
    if not schema and section and section.command:
        return as_text
    try:
        schemas.parse(text)
    except ValueError:
        readings = [as_text]
    else:
        is_exact = section and section.python is not None
        readings = [text.strip()] if is_exact else [text.strip(), as_text]
    for reading in readings:
        if not (schema and schemas.problem_with(reading, schema, formats=True)):
            return reading
    problem = schemas.problem_with(text, schema, formats=True)
    raise _unfit(f"It ran, but its output does not fit the output schema: {problem}")


def _unfit(problem: str) -> Fault:
    return Fault(Code.FAILED_PRECONDITION, "INVALID_OUTPUT", problem)
