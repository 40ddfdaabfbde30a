"""Takes each step of a workflow round: enter an attempt, assign it, check the answer.

An instance is one turn of its own session, so cancelling, pausing, waiting, recovery and usage
are a turn's. Only `_judge` completes a step.
"""

from collections.abc import Iterable, Sequence

import msgspec

from sojourn import v1 as pb
from sojourn_server.core import definitions, orders, turns
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import Run, Workflow
from sojourn_server.errors import Code, Fault

MAX_INPUTS_BYTES = 16 * 1024 * 1024
_LONGEST_DELAY = 300  # seconds


def advance_workflow(draft: Draft) -> None:
    state, flow = draft.state, draft.state.flow
    open_runs = [run for run in flow.runs.values() if not run.finished]
    places = flow.definition.max_parallel - sum(run.begun for run in open_runs)
    if not open_runs:
        _conclude(draft, flow)
    for run in open_runs:
        if state.active is None:  # a step has failed, and the workflow with it
            return
        if run.unmet or run.provider_step or run.assigned:
            continue
        if run.wait_id:
            _end_wait_if_met(draft, run)
        elif run.answer_json:
            _judge(draft, run)
        elif run.failures >= run.definition.attempts:
            problem = f"all {run.failures} of its attempts failed. The last: {run.feedback}"
            fail_step(draft, run, Fault(Code.ABORTED, "ATTEMPTS_SPENT", problem).failure)
        elif run.begun or places > 0:
            places -= not run.begun
            _enter(draft, run)


def _conclude(draft: Draft, flow: Workflow) -> None:
    if flow.definition.output:
        output_json = flow.runs[flow.definition.output].answer_json
    else:
        outputs = {name: msgspec.Raw(run.answer_json) for name, run in flow.runs.items()}
        output_json = msgspec.json.encode(outputs).decode()
    turns.finish_turn(draft, pb.TURN_STATUS_COMPLETED, output_json=output_json)


def fail_step(draft: Draft, run: Run, failure: pb.Failure) -> None:
    draft.emit(pb.StepFinished(step=run.definition.name, failure=failure))
    message = f"the step {run.definition.name!r} failed: {failure.message}"
    turns.fail_turn(draft, pb.Failure(code=failure.code, reason=failure.reason, message=message))


def requirements(flow: Workflow, run: Run) -> list[str]:
    """The step's checks, and whatever their judgement requires."""
    step = run.definition
    required = (
        name for check in step.checks for name in flow.pin(step.participant, check).requires
    )
    return list(dict.fromkeys([*step.checks, *required]))


def fresh_evidence(run: Run) -> list[pb.Binding]:
    """The inputs to acquire for the next attempt. Immutable evidence is acquired once."""
    cited = run.attempts[-1].citations if run.attempts else ()
    kept = {citation.input for citation in cited if citation.immutable}
    return [
        binding
        for binding in run.definition.inputs
        if binding.evidence and binding.name not in kept
    ]


def _needed(flow: Workflow, run: Run) -> list[pb.Pin]:
    """The pins of every provider that the step's next move depends on."""
    participant = run.definition.participant
    if run.answer_json:
        return [flow.pin(participant, name) for name in run.requirements]
    evidence = [flow.pin("", binding.evidence) for binding in fresh_evidence(run)]
    return evidence + [flow.pin(participant, name) for name in requirements(flow, run)]


def _obstacle(draft: Draft, pins: Iterable[pb.Pin]) -> pb.Wait | None:
    for pin in pins:
        if problem := draft.policy.provider_problem(pin):
            return pb.Wait(reason=problem, provider=pb.ProviderWait(name=pin.provider))
    return None


def _waits_for_provider(draft: Draft, run: Run) -> bool:
    if wait := _obstacle(draft, _needed(draft.state.flow, run)):
        wait.step = run.definition.name
        turns.start_wait(draft, wait)
    return wait is not None


def _end_wait_if_met(draft: Draft, run: Run) -> None:
    wait = draft.state.waits[run.wait_id]
    if wait.HasField("provider") and not wait.HasField("expire_time"):
        obstacle = _obstacle(draft, _needed(draft.state.flow, run))
        if obstacle is None or obstacle.reason != wait.reason:
            turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)


def delay(
    draft: Draft, run: Run, provider: str, reason: str, usage: pb.Usage | None = None
) -> None:
    """A provider could not answer. If it does not say when it is back, it is asked again later."""
    wait = _obstacle(draft, _needed(draft.state.flow, run)) or pb.Wait(
        reason=reason,
        provider=pb.ProviderWait(name=provider),
        expire_time=turns.expiry(draft, min(_LONGEST_DELAY, 2 ** min(run.delays, 10))),
    )
    wait.step = run.definition.name
    turns.start_wait(draft, wait, usage)


def provider_returned(draft: Draft, names: Iterable[str]) -> None:
    for wait in list(draft.state.waits.values()):
        if wait.step and wait.HasField("expire_time") and wait.provider.name in names:
            turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)


def _enter(draft: Draft, run: Run) -> None:
    flow = draft.state.flow
    if _waits_for_provider(draft, run) or not turns.may_start(draft):
        return
    if run.definition.checks or any(binding.evidence for binding in run.definition.inputs):
        draft.emit(pb.AttemptEntered(step=run.definition.name))
        return
    try:
        inputs = definitions.own_inputs(flow, run.definition)
    except Fault as fault:
        fail_step(draft, run, fault.failure)
    else:
        open_attempt(draft, run, msgspec.json.encode(inputs).decode(), ())


def open_attempt(
    draft: Draft, run: Run, inputs_json: str, citations: Sequence[pb.Citation]
) -> None:
    """The assignment and what its answer must pass go into one commit."""
    flow, step = draft.state.flow, run.definition
    if len(inputs_json) > MAX_INPUTS_BYTES:
        problem = "its inputs are larger than 16 MiB"
        fail_step(draft, run, Fault(Code.OUT_OF_RANGE, "INPUTS_TOO_LARGE", problem).failure)
        return
    retold = [steer for steer in run.steers if steer not in run.feedback]
    parts = [step.task, f"Inputs:\n{inputs_json}" if step.inputs else "", *retold, run.feedback]
    child_id = run.child or orders.new_child_id(draft)
    attempt = pb.Attempt(
        number=len(run.attempts) + 1, child_session_id=child_id, citations=citations
    )
    required = requirements(flow, run)
    draft.emit(
        pb.AttemptOpened(
            step=step.name, attempt=attempt, inputs_json=inputs_json, requirements=required
        )
    )
    options = pb.TurnOptions(output_schema_json=step.output_schema_json or None)
    agent = flow.definition.participants[step.participant]
    assignment = orders.assignment(draft, "\n\n".join(filter(None, parts)), agent, options)
    orders.give(draft, pb.Order(child_session_id=child_id, step=step.name, assignment=assignment))


def answered(draft: Draft, run: Run, result: pb.TurnResult, *, gone: bool) -> None:
    name = run.definition.name
    if result.status == pb.TURN_STATUS_COMPLETED:
        answer_json = result.output_json or msgspec.json.encode(result.text).decode()
        draft.emit(pb.AnswerGiven(step=name, answer_json=answer_json))
    else:
        feedback = (
            f"The last attempt did not finish: {result.failure.message or 'it was cancelled'}"
        )
        draft.emit(pb.AttemptClosed(step=name, feedback=feedback, failed=True, replaced=gone))


def _judge(draft: Draft, run: Run) -> None:
    if _waits_for_provider(draft, run):
        return
    name = run.definition.name
    if (check := next((c for c in run.definition.checks if c not in run.passed), None)) is None:
        draft.emit(pb.StepFinished(step=name))
    elif turns.may_start(draft):
        draft.emit(pb.CheckStarted(step=name, check=check))


def decided(
    draft: Draft, run: Run, verdict: pb.CheckVerdict, usage: pb.Usage | None = None
) -> None:
    name = run.definition.name
    draft.emit(pb.CheckDecided(step=name, attempt=len(run.attempts), verdict=verdict, usage=usage))
    if not verdict.passed:
        feedback = f"Your last answer failed the check {verdict.check!r}: {verdict.feedback}"
        draft.emit(pb.AttemptClosed(step=name, feedback=feedback, failed=True))


def ask_person(draft: Draft, run: Run, check: str, reason: str) -> None:
    review = pb.ReviewWait(stage=pb.GUARD_STAGE_CHECK, check=check, answer_json=run.answer_json)
    turns.start_wait(draft, pb.Wait(reason=reason, step=run.definition.name, review=review))
