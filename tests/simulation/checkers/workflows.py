"""No answer is accepted unchecked or lost, inputs are what was bound, and steers arrive."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core import views
from tests.simulation.checkers.delegation import report_as_made
from tests.simulation.providers import INPUT, subject


@dataclass
class Record:
    definition: pb.StepDefinition
    required: set
    attempt: int = 0
    child: str = ""
    answer_json: str = ""
    passed: set = field(default_factory=set)
    rejected: bool = False
    failures: int = 0
    accepted: bool = False


class Answers:
    def __init__(self, session):
        self._world = session.world
        self.steps = {}
        self._definition = None
        self._turn = 0
        self._report = None  # the last that was taken
        self._questions = {}  # by wait
        self._approved = None  # the question that the last event settled
        self._failed = False

    def workflow_opened(self, event, body):
        self._definition, self._turn = body.definition, event.turn
        pins = {(pin.participant, pin.provider): pin for pin in body.pins}
        for step in body.definition.steps:
            required = (name for c in step.checks for name in pins[step.participant, c].requires)
            self.steps[step.name] = Record(step, {*step.checks, *required})

    def session_faulted(self, event, body):
        self._failed = True

    def session_imported(self, event, body):
        for step in self.steps.values():
            step.passed.clear()

    def attempt_opened(self, event, body):
        step = self.steps[body.step]
        assert not step.answer_json, "a held answer is lost"
        assert all(self.steps[name].accepted for name in step.definition.after), "a step is early"
        assert step.failures < step.definition.attempts, "too many attempts"
        assert set(body.requirements) == step.required, "a requirement is not written"
        step.attempt, step.child = step.attempt + 1, body.attempt.child_session_id
        assert body.attempt.number == step.attempt, "attempts are numbered out of order"
        under_way = [each for each in self.steps.values() if each.attempt and not each.accepted]
        assert len(under_way) <= self._definition.max_parallel, "too many steps at once"

    def child_reported(self, event, body):
        self._report = report_as_made(self._world, body.report)

    def answer_given(self, event, body):
        step, result = self.steps[body.step], self._report.result
        assert self._report.child_session_id == step.child, "a replaced participant answers"
        assert result.status == pb.TURN_STATUS_COMPLETED, "an unfinished turn answers"
        said = json.loads(result.output_json) if result.output_json else result.text
        assert json.loads(body.answer_json) == said, "an answer is not the participant's"
        assert not step.answer_json, "a held answer is lost"
        step.answer_json, step.passed = body.answer_json, set()

    def wait_started(self, event, body):
        review = body.wait.review
        if review.check:
            step = self.steps[body.wait.step]
            asked = body.wait.step, review.check, step.attempt, review.answer_json
            self._questions[body.wait.id] = asked

    def wait_ended(self, event, body):
        if body.outcome == pb.WAIT_OUTCOME_APPROVED:
            self._approved = self._questions.get(body.wait_id)

    def check_decided(self, event, body):
        step, verdict = self.steps[body.step], body.verdict
        if not event.actor:
            judged = verdict.feedback == subject(step.attempt, json.loads(step.answer_json))
            assert judged, "a verdict is for another answer"
        elif verdict.passed:
            asked = body.step, verdict.check, step.attempt, step.answer_json
            assert self._approved == asked, "a verdict is for another answer"
        if verdict.passed:
            step.passed.add(verdict.check)
        step.rejected |= not verdict.passed

    def attempt_closed(self, event, body):
        step = self.steps[body.step]
        set_aside = bool(event.actor) and not step.rejected
        assert not step.answer_json or step.rejected or set_aside, "a held answer is lost"
        assert body.failed != set_aside, "an attempt is miscounted"
        assert step.failures < step.definition.attempts, "a command's attempt never begins"
        step.answer_json, step.rejected = "", False
        step.failures += body.failed
        if body.replaced:
            step.child = ""

    def step_finished(self, event, body):
        step = self.steps[body.step]
        if body.HasField("failure"):
            assert not step.answer_json, "a held answer is lost"
            spent = step.failures == step.definition.attempts
            assert spent == (body.failure.reason == "ATTEMPTS_SPENT"), "a step gives up early"
            self._failed = True
            return
        checked = step.passed == set(step.definition.checks) and not step.rejected
        assert step.answer_json and checked, "a step completes unchecked"
        step.accepted = True

    def written(self, event):
        if name := event.step_finished.step:
            step = self.steps[name]
            whole = step.required.isdisjoint(self._world.providers.missing)
            assert whole or not step.accepted, "a step completes while a requirement is missing"

    def turn_finished(self, event, body):
        if event.turn != self._turn:
            return
        if body.result.status == pb.TURN_STATUS_COMPLETED:
            assert all(step.accepted for step in self.steps.values()), "a step was left out"
            outputs = {name: json.loads(step.answer_json) for name, step in self.steps.items()}
            wanted = outputs.get(self._definition.output, outputs)
            assert json.loads(body.result.output_json) == wanted, "another output"
        elif body.result.status == pb.TURN_STATUS_FAILED:
            excused = self._failed or body.result.failure.reason == "CRASH_LOOP"
            assert excused, "a workflow fails though no step has"

    def rested(self, state):
        if state.runs_workflow:
            for shown in views.workflow_view("id", state).steps:
                held = shown.attempts[-1].answer_json if shown.attempts else ""
                kept = self.steps[shown.name].answer_json
                assert (shown.output_json or held) == kept, "a held answer is lost"


class Inputs:
    def __init__(self, session):
        self._session = session
        self._cited = {}  # by step and input

    def attempt_opened(self, event, body):
        steps = self._session.checkers[Answers].steps
        citations = {citation.input: citation for citation in body.attempt.citations}
        wanted = {}
        for binding in steps[body.step].definition.inputs:
            if binding.evidence:
                wanted[binding.name] = self._evidence(body.step, binding, citations[binding.name])
            elif binding.step:
                wanted[binding.name] = json.loads(steps[binding.step].answer_json)
            else:
                wanted[binding.name] = INPUT.get(binding.path[0]) if binding.path else INPUT
            assert binding.optional or wanted[binding.name] is not None, "an input is absent"
        assert json.loads(body.inputs_json) == wanted, "an input is not what was bound"

    def _evidence(self, step, binding, citation):
        if earlier := self._cited.get((step, binding.name)):
            assert (citation == earlier) == earlier.immutable, "evidence is stale, or has changed"
        self._cited[step, binding.name] = citation
        return None if citation.absent else citation.detail


class Steers:
    """Whoever answers a step was first told every steer to it, and the feedback on its last try."""

    def __init__(self, session):
        self._world = session.world
        self._steps = {}  # by child
        self._steers = defaultdict(list)  # by step
        self._feedback = {}  # by child
        self._unanswered = set()  # steps
        self._children = {}  # by step
        self._report = None

    def attempt_opened(self, event, body):
        child_id = self._children[body.step] = body.attempt.child_session_id
        self._steps[child_id] = body.step

    def _steered(self, step, text):
        self._steers[step].append(text)
        self._unanswered.add(step)

    def attempt_closed(self, event, body):
        if body.failed:
            self._feedback[self._children[body.step]] = body.feedback
        elif body.feedback:
            self._steered(body.step, body.feedback)

    def order_given(self, event, body):
        if body.order.HasField("steer"):
            self._steered(self._steps[body.order.child_session_id], body.order.steer.text)

    def acked(self, command, ack):
        steer = command.steer_participant
        if steer.text and not ack.HasField("failure"):
            assert steer.text in self._steers[steer.step], "an acked steer is lost"

    def child_reported(self, event, body):
        self._report = body.report

    def answer_given(self, event, body):
        child_id = self._report.child_session_id
        journal = self._world.find(child_id).disk.events[: self._report.number]
        told = "".join(e.turn_queued.input.text + e.turn_steered.input.text for e in journal)
        assert all(text in told for text in self._steers[body.step]), "a steer is lost"
        assert self._feedback.get(child_id, "") in told, "feedback is lost"
        self._unanswered.discard(body.step)

    def step_finished(self, event, body):
        assert body.HasField("failure") or body.step not in self._unanswered, "a steer is lost"
