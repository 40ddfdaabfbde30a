"""Events of a workflow's steps."""

from sojourn import v1 as pb
from sojourn_server.core.fold import begin_effect, end_effect, transition
from sojourn_server.core.state import State
from sojourn_server.core.workflows.state import Step, Workflow, agents_of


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
        body.definition,
        body.input_json,
        {f"{pin.participant}/{pin.provider}": pin for pin in body.pins},
        {step.name: Step(step, list(step.after)) for step in body.definition.steps},
        agents_of(body.definition),
    )


@transition
def attempt_entered(state: State, event: pb.Event, body: pb.AttemptEntered) -> None:
    step = state.flow.steps[body.step]
    step.begun, step.provider_effect = True, begin_effect(state, event)


@transition
def attempt_opened(state: State, event: pb.Event, body: pb.AttemptOpened) -> None:
    step = state.flow.steps[body.step]
    _provider_answered(state, step)
    step.begun, step.assigned, step.delays, step.feedback = True, True, 0, ""
    step.child, step.inputs_json = body.attempt.child_session_id, body.inputs_json
    step.requirements = list(body.requirements)
    step.attempts.append(body.attempt)


@transition
def answer_given(state: State, event: pb.Event, body: pb.AnswerGiven) -> None:
    step = state.flow.steps[body.step]
    step.assigned, step.answer_json, step.passed = False, body.answer_json, []


@transition
def check_started(state: State, event: pb.Event, body: pb.CheckStarted) -> None:
    state.flow.steps[body.step].provider_effect = begin_effect(state, event)


@transition
def check_decided(state: State, event: pb.Event, body: pb.CheckDecided) -> None:
    step = state.flow.steps[body.step]
    assert body.attempt == len(step.attempts) and step.answer_json, "a verdict with no answer"
    _provider_answered(state, step)
    step.delays = 0
    _amend_attempt(step, pb.Attempt(verdicts=[body.verdict]))
    if body.verdict.passed:
        step.passed.append(body.verdict.check)


@transition
def attempt_closed(state: State, event: pb.Event, body: pb.AttemptClosed) -> None:
    step = state.flow.steps[body.step]
    step.provider_effect = end_effect(state, step.provider_effect)
    step.assigned, step.answer_json = False, ""
    step.failures += body.failed
    if body.feedback and not body.failed:
        step.steers.append(body.feedback)
    step.feedback = f"{step.feedback}\n\n{body.feedback}".strip()
    _amend_attempt(step, pb.Attempt(feedback=step.feedback))
    if body.replaced:
        step.child = ""


def _amend_attempt(step: Step, more: pb.Attempt) -> None:
    amended = pb.Attempt()
    amended.MergeFrom(step.attempts[-1])
    amended.MergeFrom(more)
    step.attempts[-1] = amended


@transition
def step_finished(state: State, event: pb.Event, body: pb.StepFinished) -> None:
    step = state.flow.steps[body.step]
    step.provider_effect = end_effect(state, step.provider_effect)
    step.finished, step.inputs_json, step.steers = True, "", []
    if body.HasField("failure"):
        step.failure = body.failure
        return
    assert step.answer_json and set(step.passed) >= set(step.definition.checks), "unchecked"
    for other in state.flow.steps.values():
        if body.step in other.unmet:
            other.unmet.remove(body.step)
