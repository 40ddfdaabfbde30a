"""Events of a workflow's steps."""

from itertools import accumulate

from sojourn import v1 as pb
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.fold import begin_effect, end_effect, transition
from sojourn_server.core.state import State
from sojourn_server.core.units import copied, rebuilt, utf8_size
from sojourn_server.core.workflows.state import (
    MAX_ITEMS,
    MAX_ITEMS_OF_INSTANCE,
    Items,
    Step,
    Unedited,
    Workflow,
    agents_of,
    item_name,
)

_INTERRUPTED = (
    "The workflow was stopped while you were at work on this, and now goes on. "
    "Repeat nothing that you have already done."
)


def _provider_answered(state: State, step: Step) -> None:
    step.provider_effect = end_effect(state, step.provider_effect)


def hold_step(state: State, wait: pb.Wait) -> None:
    """A wait with no step holds up the turn as a whole, and needs no mark."""
    if wait.step:
        _provider_answered(state, step := state.flow.steps[wait.step])
        step.wait_id = wait.id
        step.delays += wait.HasField("expire_time")


def free_step(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    if wait.step:
        state.flow.steps[wait.step].wait_id = ""


@transition
def workflow_opened(state: State, event: pb.Event, body: pb.WorkflowOpened) -> None:
    assert state.workflow is None and event.turn == state.turn_count, "a workflow out of place"
    state.workflow = Workflow(
        event.turn,
        event.turn,
        body.definition,
        body.input_json,
        {f"{pin.participant}/{pin.provider}": pin for pin in body.pins},
        {step.name: Step(step.name, step, list(step.after)) for step in body.definition.steps},
        {step.name: None for step in body.definition.steps},
        agents_of(body.definition),
    )
    assert not any("." in name for name in state.workflow.steps), "a step named like an item"


@transition
def map_opened(state: State, event: pb.Event, body: pb.MapOpened) -> None:
    flow, count = state.flow, body.item_count
    step = flow.steps[body.step]
    assert step.items is None and step.index is None, "a second list"
    flow.item_count += count
    assert count <= MAX_ITEMS and flow.item_count <= MAX_ITEMS_OF_INSTANCE, "too many items"
    step.items = Items(count, list(reversed(range(count))))
    _admit_items(flow, step)


def _admit_items(flow: Workflow, step: Step) -> None:
    items, most = step.items, flow.definition.max_parallel
    while items and items.backlog and items.open < min(step.definition.max_parallel or most, most):
        name = item_name(step, index := items.backlog.pop())
        item = flow.steps.setdefault(name, Step(name, None, [], index))
        item.own_definition, flow.open[name] = step.definition, None
        items.open += 1


@transition
def attempt_entered(state: State, event: pb.Event, body: pb.AttemptEntered) -> None:
    step = state.flow.steps[body.step]
    step.begun, step.provider_effect = True, begin_effect(state, event)


@transition
def attempt_opened(state: State, event: pb.Event, body: pb.AttemptOpened) -> None:
    step = state.flow.steps[body.step]
    _provider_answered(state, step)
    step.begun, step.assigned, step.delays, step.feedback = True, not body.call.id, 0, ""
    step.child, step.inputs_json = body.attempt.child_session_id, body.inputs_json
    step.requirements, step.lost_participant = list(body.requirements), False
    # A reference would keep the whole event in memory, with its inputs.
    step.attempts.append(copied(body.attempt))
    state.flow.input_size += sum(record.ByteSize() for record in body.attempt.records)
    if body.call.id:
        state.flow.input_size += utf8_size(body.call.arguments_json)
        step.callee = body.callee
        _open_call(state, event, step, body.call)


def _open_call(state: State, event: pb.Event, step: Step, call: pb.ToolCall) -> None:
    """A call that repeats one in doubt begins as cut, so that it cannot run again by itself."""
    assert call.id == f"call_{event.seq}_0" and not step.call_id, "a call's id is not its own"
    assert state.runs_workflow, "a step's call outside its workflow"
    step.call_id, doubted = call.id, step.in_doubt
    opened = OpenCall(call, event.seq, started=doubted, step=step.name, inherits_doubt=doubted)
    state.turn.calls[call.id] = opened
    state.track(opened)


def call_returned(state: State, call: OpenCall, result: pb.ToolResult) -> None:
    step = state.flow.steps[call.step]
    step.call_id, step.result = "", result
    step.in_doubt = result.outcome == pb.TOOL_OUTCOME_UNKNOWN


@transition
def answer_given(state: State, event: pb.Event, body: pb.AnswerGiven) -> None:
    step = state.flow.steps[body.step]
    if step.answer_json and step.unedited is None:
        step.unedited = Unedited(step.answer_json, step.approved)
    step.assigned, step.answer_json, step.passed = False, body.answer_json, []
    step.result, step.approved = None, []


@transition
def check_started(state: State, event: pb.Event, body: pb.CheckStarted) -> None:
    state.flow.steps[body.step].provider_effect = begin_effect(state, event)


@transition
def check_decided(state: State, event: pb.Event, body: pb.CheckDecided) -> None:
    step = state.flow.steps[body.step]
    assert body.attempt == len(step.attempts) and step.answer_json, "a verdict with no answer"
    if body.verdict.passed and not step.provider_effect:
        step.approved.append(body.verdict.check)
    _provider_answered(state, step)
    step.delays = 0
    _amend_attempt(step, pb.Attempt(verdicts=[body.verdict]))
    if body.verdict.passed:
        step.passed.append(body.verdict.check)
    elif before := step.unedited:
        step.answer_json, step.unedited = before.answer_json, None
        step.passed, step.approved = list(before.approved), before.approved


@transition
def attempt_closed(state: State, event: pb.Event, body: pb.AttemptClosed) -> None:
    step = state.flow.steps[body.step]
    step.provider_effect = end_effect(state, step.provider_effect)
    step.assigned, step.answer_json, step.result, step.unedited = False, "", None, None
    step.failures += body.failed
    if body.feedback and not body.failed:
        step.steers.append(body.feedback)
    step.feedback = f"{step.feedback}\n\n{body.feedback}".strip()
    if step.attempts:
        _amend_attempt(step, pb.Attempt(feedback=step.feedback))
    if body.replaced:
        step.child, step.lost_participant = "", False


def _amend_attempt(step: Step, more: pb.Attempt) -> None:
    amended = pb.Attempt()
    amended.MergeFrom(step.attempts[-1])
    amended.MergeFrom(more)
    step.attempts[-1] = amended


@transition
def step_finished(state: State, event: pb.Event, body: pb.StepFinished) -> None:
    flow = state.flow
    step = flow.steps[body.step]
    assert not step.call_id and not (step.items and step.items.open), "a step ended at work"
    step.provider_effect = end_effect(state, step.provider_effect)
    step.finished, step.skip_reason, step.result, step.callee = True, body.skip_reason, None, ""
    del flow.open[step.name]
    flow.output_size += utf8_size(step.answer_json)
    if body.HasField("failure"):
        step.failure = body.failure
    elif step.items:
        _gather(flow, step, step.items)
    elif not step.skip_reason:
        assert step.answer_json and set(step.passed) >= set(step.definition.checks), "unchecked"
    if is_settled := step.failure is None or step.definition.allow_failure:
        # Only a retry would need these.
        step.inputs_json, step.steers, step.requirements, step.feedback = "", [], [], ""
        step.unedited = None
    elif not (step.answer_json or step.definition.participant or _has_evidence(step)):
        # A retry makes such a call's inputs anew.
        step.inputs_json = ""
    if step.index is not None:
        _item_ended(flow, step, step.index)
    elif is_settled:
        for other in map(flow.steps.__getitem__, flow.open):
            if body.step in other.unmet:
                other.unmet.remove(body.step)
    elif flow.failure is None:
        message = f"the step {step.name!r} failed: {body.failure.message}"
        flow.failure = pb.Failure(
            code=body.failure.code, reason=body.failure.reason, message=message
        )


def _has_evidence(step: Step) -> bool:
    return any(binding.evidence for binding in step.definition.inputs)


def _gather(flow: Workflow, step: Step, items: Items) -> None:
    ended = [flow.item(step, index) for index in range(items.count)]
    outputs = [item.output_json for item in ended]
    step.answer_json = f"[{','.join(outputs)}]"
    items.starts = list(accumulate((len(output) + 1 for output in outputs), initial=1))
    for item in ended:
        item.answer_json = item.answer_json if item.failure else ""


def kept_result(flow: Workflow, result: pb.TurnResult) -> pb.TurnResult:
    """What the state keeps of the result of the workflow's turn."""
    flow.is_output_left_out = bool(result.output_json) and result.output_json == flow.output_json
    return rebuilt(result, output_json="") if flow.is_output_left_out else result


def _item_ended(flow: Workflow, item: Step, index: int) -> None:
    step = flow.step_of(item)
    assert step.items is not None
    item.own_definition = None
    step.items.open -= 1
    step.items.output_size += len(item.output_json)
    if item.failure:
        step.items.failed.append(index)
    _admit_items(flow, step)


def reopen(flow: Workflow, turn: int) -> None:
    """A retry's turn takes the workflow over. What was allowed to fail stays as it is."""
    assert flow.result is not None, "a retry of a workflow that has not ended"
    flow.turn, flow.result, flow.failure, flow.input_size = turn, None, None, 0
    for step in map(flow.steps.__getitem__, flow.open):
        if step.assigned:
            step.assigned, step.feedback = False, _INTERRUPTED
        outcome = step.result.outcome if step.result else None
        if outcome in (pb.TOOL_OUTCOME_SKIPPED, pb.TOOL_OUTCOME_UNKNOWN):
            step.result = None
    for step in [flow.steps[each.name] for each in flow.definition.steps]:
        if step.definition.allow_failure:
            continue
        if step.failure:
            _start_afresh(flow, step)
            flow.open[step.name] = None
        if items := step.items:
            for index in items.failed:
                _start_afresh(flow, flow.item(step, index))
            items.backlog += sorted(items.failed, reverse=True)
            items.failed = []
            _admit_items(flow, step)


def _start_afresh(flow: Workflow, step: Step) -> None:
    flow.output_size -= utf8_size(step.answer_json)
    step.finished, step.failure, step.failures, step.delays = False, None, 0, 0
    step.begun = step.assigned = False
