"""Takes each step of a workflow from one phase to the next.

An instance is one turn of its own session, so cancelling, pausing, waiting, recovery and usage
are a turn's. Only `_judge` accepts an answer.
"""

from collections.abc import Iterable, Sequence

import msgspec

from sojourn import v1 as pb
from sojourn_server.core import schemas, waits, whole
from sojourn_server.core.calls import clearance, dispatch
from sojourn_server.core.delegation import allowances, orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.session import budgets, spec
from sojourn_server.core.turn import limits, turns
from sojourn_server.core.turn.state import POLICY_REASON
from sojourn_server.core.units import copied
from sojourn_server.core.workflows import calls, reconciling, sizes, values
from sojourn_server.core.workflows.state import (
    MAX_ITEMS,
    MAX_ITEMS_OF_INSTANCE,
    Step,
    StepPhase,
    Workflow,
)
from sojourn_server.errors import Code, Fault, invalid

_LONGEST_DELAY_SECONDS = 300
_TO_PARTICIPANT = "Your last answer"
_TEXT = '{"type":"string","minLength":1}'


def open_workflow(
    draft: Draft, definition: pb.WorkflowDefinition, input_json: str, pins: Sequence[pb.Pin]
) -> None:
    turns.queue_turn(draft, pb.TurnQueued(input=pb.Input(text=input_json or "null")))
    opened = pb.WorkflowOpened(definition=definition, input_json=input_json, pins=pins)
    draft.emit(opened, turn=draft.state.turn_count)


def advance_workflow(draft: Draft) -> None:
    state, flow = draft.state, draft.state.flow
    known = -1
    # An item that ends at once makes room for the next, and a long list must not pass for a bug.
    while known < (known := len(flow.steps) - len(flow.open)):
        _advance_steps(draft, flow)
    if flow.failure is None and flow.open:
        dispatch.advance_calls(draft, state.turn.calls)
    elif flow.failure is None:
        turns.complete_turn(draft, flow.output_json)
    # To cut a running call short would leave its effect in doubt.
    elif not any(call.step and call.started for call in map(state.call, state.working_calls)):
        turns.fail_turn(draft, flow.failure)


def _advance_steps(draft: Draft, flow: Workflow) -> None:
    open_steps = [flow.steps[name] for name in flow.open]
    places = flow.definition.max_parallel - sum([step.begun for step in open_steps])
    for step in open_steps:
        if step.assigned or step.call_id or step.unmet:
            continue
        match step.phase:
            case StepPhase.RETURNED:
                _take_result(draft, step)
            case StepPhase.WAITING | StepPhase.HELD:
                _end_wait_if_met(draft, step)
            case StepPhase.ANSWERED:
                _judge(draft, step)
            case StepPhase.MAPPING if step.items and not step.items.open:
                failure = (
                    None if step.definition.allow_failure else values.items_failure(flow, step)
                )
                draft.emit(pb.StepFinished(step=step.name, failure=failure))
            case StepPhase.READY if step.failures >= step.definition.attempts:
                fail_step(draft, step, _attempts_spent(step))
            case StepPhase.READY if flow.failure is None and (step.begun or places > 0):
                places += step.begun
                try:
                    _begin(draft, step)
                except Fault as fault:
                    fail_step(draft, step, fault.failure)
                places -= step.begun and not step.finished


def _take_result(draft: Draft, step: Step) -> None:
    failure = calls.conclude(draft, step)
    if failure and step.in_doubt and step.definition.allow_failure:
        # Later steps would take it for failed, and make up for what it may well have done.
        draft.emit(pb.AttemptClosed(step=step.name))
        (attempt := copied(step.attempts[-1])).number += 1
        again = pb.AttemptOpened(step=step.name, attempt=attempt, inputs_json=step.inputs_json)
        again.requirements.extend(step.requirements)
        calls.open_call(draft, step, again)
        clearance.ask_to_reconcile(draft, draft.state.call(step.call_id))
    elif failure:
        fail_step(draft, step, failure)
    elif step.answer_json:
        _judge(draft, step)


def _attempts_spent(step: Step) -> pb.Failure:
    # The feedback was written for the participant, and this is for a person.
    last = step.feedback.replace(_TO_PARTICIPANT, "Its answer", 1)
    problem = f"all {step.failures} of its attempts failed. The last: {last}"
    return Fault(Code.ABORTED, "ATTEMPTS_SPENT", last if step.failures == 1 else problem).failure


def _begin(draft: Draft, step: Step) -> None:
    flow, definition = draft.state.flow, step.definition
    is_new = step.index is None and not step.attempts
    if is_new and (reason := values.skip_reason(draft, step)):
        draft.emit(pb.StepFinished(step=step.name, skip_reason=reason))
    elif is_new and definition.HasField("for_each"):
        _open_map(draft, step)
    elif excess := sizes.too_much_output(flow, step):
        raise excess
    elif step.lost_participant:
        reconciling.ask(draft, step)
    elif definition.participant and (spent := _out_of_tokens(draft) or budgets.exhausted(draft)):
        fail_step(draft, step, spent)
    # After a retry, the participant may still be stopping.
    elif step.child not in draft.state.children:
        _enter(draft, step)


def _open_map(draft: Draft, step: Step) -> None:
    count = len(values.list_of(draft, step))
    if count > MAX_ITEMS or draft.state.flow.item_count + count > MAX_ITEMS_OF_INSTANCE:
        limits = f"{MAX_ITEMS:,} for a step and {MAX_ITEMS_OF_INSTANCE:,} for an instance"
        problem = f"its list has {count:,} items, and the limits are {limits}"
        raise Fault(Code.OUT_OF_RANGE, "TOO_MANY_ITEMS", problem)
    sizes.check_shared_inputs(draft, step, count)
    draft.emit(pb.MapOpened(step=step.name, item_count=count))


def _out_of_tokens(draft: Draft) -> pb.Failure | None:
    if refusal := limits.refused_tokens(draft.state):
        return refusal
    if not allowances.workflow_is_spent(draft.state):
        return None
    problem = f"the workflow reached max_tokens, {draft.state.flow.definition.max_tokens}"
    return Fault(Code.RESOURCE_EXHAUSTED, "MAX_TOKENS", problem).failure


def fail_step(draft: Draft, step: Step, failure: pb.Failure) -> None:
    draft.emit(pb.StepFinished(step=step.name, failure=failure))


def requirements(flow: Workflow, step: Step) -> list[str]:
    """The step's checks, and whatever their judgement requires."""
    participant, checks = step.definition.participant, step.definition.checks
    required = (name for check in checks for name in flow.pin(participant, check).requires)
    return list(dict.fromkeys([*checks, *required]))


def fresh_evidence(step: Step) -> list[pb.Binding]:
    """The inputs to acquire for the next attempt. Immutable evidence is acquired once."""
    cited = step.attempts[-1].citations if step.attempts else ()
    kept = {citation.input for citation in cited if citation.immutable}
    return [
        binding
        for binding in step.definition.inputs
        if binding.evidence and binding.name not in kept
    ]


def _needed(flow: Workflow, step: Step) -> list[pb.Pin]:
    """The pins of every provider that the step's next move depends on."""
    participant = step.definition.participant
    if step.answer_json:
        pins = [flow.pin(participant, name) for name in step.requirements]
        return pins + [flow.pin("", name) for pin in pins for name in pin.evidence]
    evidence = [flow.pin("", binding.evidence) for binding in fresh_evidence(step)]
    return evidence + [flow.pin(participant, name) for name in requirements(flow, step)]


def _obstacle(draft: Draft, step: Step) -> pb.Wait | None:
    for pin in _needed(draft.state.flow, step) if draft.facts.provider_problems else ():
        if problem := draft.facts.provider_problems.get((pin.participant, pin.provider)):
            return pb.Wait(reason=problem, provider=pb.ProviderWait(name=pin.provider))
    return None if step.answer_json else calls.missing_tool(draft, step)


def _waits_for_provider(draft: Draft, step: Step) -> bool:
    if wait := _obstacle(draft, step):
        wait.step = step.name
        waits.start(draft, wait)
    return wait is not None


def _end_wait_if_met(draft: Draft, step: Step) -> None:
    wait = draft.state.waits[step.wait_id]
    if wait.HasField("provider") and not wait.HasField("expire_time"):
        obstacle = _obstacle(draft, step)
        if obstacle is None or obstacle.reason != wait.reason:
            waits.end(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)


def delay(
    draft: Draft, step: Step, provider: str, reason: str, usage: pb.Usage | None = None
) -> None:
    """A provider could not answer. If it does not say when it is back, it is asked again later."""
    wait = _obstacle(draft, step) or pb.Wait(
        reason=reason,
        provider=pb.ProviderWait(name=provider),
        expire_time=waits.expiry(draft, min(_LONGEST_DELAY_SECONDS, 2 ** min(step.delays, 10))),
    )
    wait.step = step.name
    waits.start(draft, wait, usage)


def providers_changed(draft: Draft, names: Iterable[str]) -> None:
    for wait in list(draft.state.waits.values()):
        if wait.step and wait.HasField("expire_time") and wait.provider.name in names:
            waits.end(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)


def _enter(draft: Draft, step: Step) -> None:
    calls.check_offered(draft, step)
    if _waits_for_provider(draft, step) or not turns.may_start(draft):
        return
    is_admitted = draft.facts.admitting_all.issuperset(step.definition.checks)
    if not is_admitted or any(binding.evidence for binding in step.definition.inputs):
        draft.emit(pb.AttemptEntered(step=step.name))
    else:
        open_attempt(draft, step, msgspec.json.encode(values.own_inputs(draft, step)).decode(), ())


def open_attempt(
    draft: Draft,
    step: Step,
    inputs_json: str,
    citations: Sequence[pb.Citation],
    records: Sequence[pb.CheckRecord] = (),
) -> None:
    """The assignment and what its answer must pass go into one commit."""
    flow, definition = draft.state.flow, step.definition
    task = _task(draft, step, inputs_json) if definition.participant else ""
    excess = sizes.too_much_input(flow, inputs_json, task or inputs_json)
    if fault := excess or values.absent_in_task(draft, step, inputs_json):
        fail_step(draft, step, fault.failure)
        return
    attempt = pb.Attempt(number=len(step.attempts) + 1, citations=citations, records=records)
    opened = pb.AttemptOpened(
        step=step.name,
        attempt=attempt,
        inputs_json=inputs_json,
        requirements=requirements(flow, step),
    )
    if definition.participant:
        _assign(draft, step, opened, task)
    # A reload may have taken the tool while the attempt was being entered.
    elif wait := calls.missing_tool(draft, step):
        wait.step = step.name
        waits.start(draft, wait)
    else:
        calls.open_call(draft, step, opened)


def _task(draft: Draft, step: Step, inputs_json: str) -> str:
    retold = [steer for steer in step.steers if steer not in step.feedback]
    parts = [
        values.task_of(draft, step, schemas.parse(inputs_json)),
        f"Inputs:\n{inputs_json}" if inputs_json != "{}" else "",
        *retold,
        step.feedback,
    ]
    return "\n\n".join(filter(None, parts))


def _assign(draft: Draft, step: Step, opened: pb.AttemptOpened, task: str) -> None:
    flow, definition = draft.state.flow, step.definition
    child_id = opened.attempt.child_session_id = step.child or orders.new_child_id(draft)
    draft.emit(opened)
    options = pb.TurnOptions(output_schema_json=definition.output_schema_json or None)
    restrictions = spec.for_child(draft.policy, draft.session_id, draft.state, options)
    participant = flow.definition.participants[definition.participant]
    agent = spec.within(draft.policy, participant, restrictions)
    agent.agent.pin = True
    allowance = allowances.for_step(draft.state, draft.policy)
    assignment = orders.assignment(draft, task, agent, options, allowance)
    orders.give(draft, pb.Order(child_session_id=child_id, step=step.name, assignment=assignment))


def answered(draft: Draft, step: Step, result: pb.TurnResult, *, gone: bool) -> None:
    if result.failure.reason == POLICY_REASON:
        # Another attempt would send what a safety rule has stopped once more.
        fail_step(draft, step, result.failure)
        return
    if result.status != pb.TURN_STATUS_COMPLETED:
        problem = result.failure.message or "it was cancelled"
    elif isinstance(answer := whole.answer(result), whole.Flaw):
        problem = f"its answer {answer.problem}. {answer.advice}"
    else:
        answer_json = result.output_json or msgspec.json.encode(answer).decode()
        draft.emit(pb.AnswerGiven(step=step.name, answer_json=answer_json))
        return
    feedback = f"The last attempt did not finish: {problem}"
    draft.emit(pb.AttemptClosed(step=step.name, feedback=feedback, failed=True, replaced=gone))


def _judge(draft: Draft, step: Step) -> None:
    if _waits_for_provider(draft, step):
        return
    check = next((c for c in step.definition.checks if c not in step.passed), None)
    if excess := sizes.too_much_output(draft.state.flow, step):
        fail_step(draft, step, excess.failure)
    elif check is None:
        draft.emit(pb.StepFinished(step=step.name))
    elif spent := _nothing_left_for(draft, step, check):
        fail_step(draft, step, spent)
    elif draft.state.flow.failure is None and turns.may_start(draft):
        draft.emit(pb.CheckStarted(step=step.name, check=check))


def _nothing_left_for(draft: Draft, step: Step, check: str) -> pb.Failure | None:
    """An answer that took the last of max_tokens is still judged, but not again and again."""
    pin = draft.state.flow.pin(step.definition.participant, check)
    sections = map(draft.policy.config.checks.get, (check, *pin.requires))
    if not any(section and section.judge for section in sections):
        return None
    return budgets.exhausted(draft) or (_out_of_tokens(draft) if step.delays else None)


def edit_answer(draft: Draft, step: Step, answer_json: str) -> None:
    """A reviewer's answer takes the place of the one in question, and has passed no check yet."""
    if len(answer_json.encode()) > calls.MAX_OUTPUT_BYTES:
        raise invalid("review.answer_json", "is larger than 4 MiB")
    schema = step.definition.output_schema_json
    if step.definition.participant and not schema:
        schema = _TEXT
    if problem := schemas.problem_with(answer_json, schema or "{}", formats=True):
        raise invalid("review.answer_json", f"is no answer to this step: {problem}")
    if answer_json.strip() != step.answer_json:
        draft.emit(pb.AnswerGiven(step=step.name, answer_json=answer_json.strip()))


def question_for(step: Step, asked: str) -> str:
    """Only an edit can fail a check and leave its attempt open, and its author must learn why."""
    last = next((each for each in reversed(step.attempts[-1].verdicts) if not each.passed), None)
    if last is None or step.unedited:
        return asked
    return f"The edit failed the check {last.check!r}, and is undone: {last.feedback}\n{asked}"


def record_verdict(
    draft: Draft, step: Step, verdict: pb.CheckVerdict, usage: pb.Usage | None = None
) -> None:
    is_edit = step.unedited is not None
    draft.emit(
        pb.CheckDecided(step=step.name, attempt=len(step.attempts), verdict=verdict, usage=usage)
    )
    if not (verdict.passed or is_edit):
        whose = _TO_PARTICIPANT if step.definition.participant else "Its output"
        feedback = f"{whose} failed the check {verdict.check!r}: {verdict.feedback}"
        draft.emit(pb.AttemptClosed(step=step.name, feedback=feedback, failed=True))
