"""Events of a workflow's steps."""

from sojourn import v1 as pb
from sojourn_server.core.fold.table import begin_step, end_step, spend, transition
from sojourn_server.core.state import Run, State, Workflow


def end_run_step(state: State, run: Run) -> None:
    if run.provider_step:  # a provider has answered, which is progress
        state.turn.crashes = 0
    run.provider_step = end_step(state, run.provider_step)


@transition
def workflow_opened(state: State, event: pb.Event, body: pb.WorkflowOpened) -> None:
    assert state.workflow is None and event.turn == state.turn_count, "a workflow out of place"
    state.workflow = Workflow(
        event.turn,
        body.definition,
        body.input_json,
        {f"{pin.participant}/{pin.provider}": pin for pin in body.pins},
        {step.name: Run(step, list(step.after)) for step in body.definition.steps},
    )


@transition
def attempt_entered(state: State, event: pb.Event, body: pb.AttemptEntered) -> None:
    run = state.flow.runs[body.step]
    run.begun, run.provider_step = True, begin_step(state, event)


@transition
def attempt_opened(state: State, event: pb.Event, body: pb.AttemptOpened) -> None:
    run = state.flow.runs[body.step]
    end_run_step(state, run)
    run.begun, run.assigned, run.delays, run.feedback = True, True, 0, ""
    run.child, run.inputs_json = body.attempt.child_session_id, body.inputs_json
    run.requirements = list(body.requirements)
    run.attempts.append(body.attempt)


@transition
def answer_given(state: State, event: pb.Event, body: pb.AnswerGiven) -> None:
    run = state.flow.runs[body.step]
    run.assigned, run.answer_json, run.passed = False, body.answer_json, []


@transition
def check_started(state: State, event: pb.Event, body: pb.CheckStarted) -> None:
    state.flow.runs[body.step].provider_step = begin_step(state, event)


@transition
def check_decided(state: State, event: pb.Event, body: pb.CheckDecided) -> None:
    run = state.flow.runs[body.step]
    assert body.attempt == len(run.attempts) and run.answer_json, "a verdict with no answer"
    end_run_step(state, run)
    run.delays = 0
    spend(state, event, body.usage)
    _amend_attempt(run, pb.Attempt(verdicts=[body.verdict]))
    if body.verdict.passed:
        run.passed.append(body.verdict.check)


@transition
def attempt_closed(state: State, event: pb.Event, body: pb.AttemptClosed) -> None:
    run = state.flow.runs[body.step]
    run.provider_step = end_step(state, run.provider_step)
    run.assigned, run.answer_json = False, ""
    run.failures += body.failed
    if body.feedback and not body.failed:
        run.steers.append(body.feedback)
    run.feedback = f"{run.feedback}\n\n{body.feedback}".strip()
    _amend_attempt(run, pb.Attempt(feedback=run.feedback))
    if body.replaced:
        run.child = ""


def _amend_attempt(run: Run, more: pb.Attempt) -> None:
    amended = pb.Attempt()
    amended.MergeFrom(run.attempts[-1])
    amended.MergeFrom(more)
    run.attempts[-1] = amended


@transition
def step_finished(state: State, event: pb.Event, body: pb.StepFinished) -> None:
    run = state.flow.runs[body.step]
    run.provider_step, run.finished, run.inputs_json = end_step(state, run.provider_step), True, ""
    run.steers = []
    if body.HasField("failure"):
        run.failure = body.failure
        return
    assert run.answer_json and set(run.passed) >= set(run.definition.checks), "unchecked"
    for other in state.flow.runs.values():
        if body.step in other.unmet:
            other.unmet.remove(body.step)
