"""The effects that ask a workflow's providers: entering an attempt, and checking an answer."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config.workflows import ITEM
from sojourn_server.core import billing, schemas, waits
from sojourn_server.core.delegation import pauses
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS, Effect, EffectKind, Failed
from sojourn_server.core.waits import WAITS, WaitKind
from sojourn_server.core.workflows import fold, steps, values
from sojourn_server.core.workflows.state import Step
from sojourn_server.hooks import Answer, Assignment


@dataclass(slots=True)
class EnterAttempt(Effect):
    assignment: Assignment
    inputs: dict[str, Any]
    """Every input of the step, in order. Those in `evidence` have no value yet."""
    citations: list[pb.Citation]
    evidence: list[tuple[pb.Binding, pb.Pin]]
    checks: list[pb.Pin]


@dataclass(slots=True)
class CheckAnswer(Effect):
    pin: pb.Pin
    answer: Answer
    required: list[pb.Pin]
    evidence: list[pb.Pin]


@dataclass(frozen=True, slots=True)
class Entered:
    inputs_json: str
    citations: list[pb.Citation]
    records: Sequence[pb.CheckRecord] = ()


@dataclass(frozen=True, slots=True)
class Checked:
    verdict: pb.Verdict.ValueType
    reason: str = ""
    evidence_json: str = ""


@dataclass(frozen=True, slots=True)
class Delayed:
    """A provider could not answer for now."""

    provider: str
    reason: str


def _step(draft: Draft, began: pb.Event) -> Step:
    return draft.state.flow.steps[began.check_started.step or began.attempt_entered.step]


def _assignment(draft: Draft, step: Step, attempt: int, inputs: dict[str, Any]) -> Assignment:
    flow = draft.state.flow
    return Assignment(
        workflow=flow.definition.name,
        step=step.definition.name,
        participant=step.definition.participant,
        attempt=attempt,
        task=values.task_of(draft, step, inputs),
        input=values.workflow_input(draft, step, reader="providers"),
        inputs=inputs,
        context=draft.user_context(flow.turn, pb.TurnOptions()),
        index=step.index,
    )


def _plan_entry(draft: Draft, began: pb.Event) -> EnterAttempt:
    flow, step = draft.state.flow, _step(draft, began)
    own = values.own_inputs(draft, step)
    citations = [c for c in step.attempts[-1].citations if c.immutable] if step.attempts else []
    earlier = schemas.parse(step.inputs_json) if citations else {}
    known = own | {citation.input: earlier[citation.input] for citation in citations}
    names = [binding.name for binding in step.definition.inputs]
    names = names if step.index is None else [ITEM, *names]
    return EnterAttempt(
        # Providers are given a copy of the inputs, since they may change them.
        _assignment(draft, step, len(step.attempts) + 1, copy.deepcopy(own)),
        {name: known.get(name) for name in names},
        citations,
        [(binding, flow.pin("", binding.evidence)) for binding in steps.fresh_evidence(step)],
        [flow.pin(step.definition.participant, check) for check in step.definition.checks],
    )


def _plan_check(draft: Draft, began: pb.Event) -> CheckAnswer:
    flow, step = draft.state.flow, _step(draft, began)
    pin = flow.pin(step.definition.participant, began.check_started.check)
    required = [flow.pin(step.definition.participant, name) for name in pin.requires]
    assignment = _assignment(draft, step, len(step.attempts), schemas.parse(step.inputs_json))
    records = (each.value_json for each in step.attempts[-1].records if each.check == pin.provider)
    recorded = schemas.parse(next(records, "null"))
    answer = Answer(schemas.parse(step.answer_json), assignment, recorded)
    return CheckAnswer(pin, answer, required, [flow.pin("", name) for name in pin.evidence])


def _settle(draft: Draft, began: pb.Event, outcome: Entered | Checked | Delayed) -> None:
    step, check = _step(draft, began), began.check_started.check
    match outcome:
        case Entered() if step.definition.participant and pauses.holds_children(draft.state):
            # The participant would be at work before it heard of the pause.
            draft.emit(pb.AttemptClosed(step=step.name))
        case Entered():
            steps.open_attempt(draft, step, outcome.inputs_json, outcome.citations, outcome.records)
        case Checked(verdict=pb.VERDICT_REVIEW):
            stage, answer_json = pb.GUARD_STAGE_CHECK, step.answer_json
            review = pb.ReviewWait(stage=stage, check=check, answer_json=answer_json)
            review.evidence_json = outcome.evidence_json
            reason = steps.question_for(step, outcome.reason)
            wait = pb.Wait(reason=reason, step=step.name, review=review)
            waits.start(draft, wait, billing.take(draft, began.seq))
        case Checked():
            passed = outcome.verdict == pb.VERDICT_ALLOW
            verdict = pb.CheckVerdict(check=check, passed=passed, feedback=outcome.reason)
            steps.record_verdict(draft, step, verdict, billing.take(draft, began.seq))
        case Delayed():
            steps.delay(
                draft, step, outcome.provider, outcome.reason, billing.take(draft, began.seq)
            )


def _entry_failed(draft: Draft, began: pb.Event, failed: Failed) -> None:
    steps.fail_step(draft, _step(draft, began), failed.failure)


def _check_failed(draft: Draft, began: pb.Event, failed: Failed) -> None:
    """Whatever went wrong, the answer is kept."""
    steps.delay(draft, _step(draft, began), began.check_started.check, failed.failure.message)


EFFECTS["attempt_entered"] = EffectKind(_plan_entry, _settle, _entry_failed)
EFFECTS["check_started"] = EffectKind(_plan_check, _settle, _check_failed)
WAITS["provider"] = WaitKind(None, fold.hold_step, fold.free_step)
