"""No answer is accepted unchecked or lost, inputs are what was bound, and steers arrive."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core import views
from tests.simulation.checkers.delegation import report_as_made
from tests.simulation.configs import INPUT
from tests.simulation.providers import subject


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
    at_work: bool = False
    failed: bool = False
    skipped: bool = False
    items: list | None = None
    result: pb.ToolResult | None = None
    approved: set = field(default_factory=set)
    unedited: tuple | None = None

    @property
    def settled(self):
        return self.accepted or self.skipped or (self.failed and self.definition.allow_failure)

    @property
    def output(self):
        if self.accepted and self.items is not None:
            return [item.output for item in self.items]
        return json.loads(self.answer_json) if self.accepted else None

    @property
    def status(self):
        failed = self.failed or any(item.failed for item in self.items or ())
        return {"failed": failed, "completed": not (failed or self.skipped)}


class Answers:
    def __init__(self, session):
        self._world = session.world
        self.steps = {}
        self._definition = None
        self._turn = 0
        self._report = None  # the last that was taken
        self._questions = {}  # by wait
        self._approved = None  # the question that the last event settled
        self._failed = self._is_exported = False
        self._calls = {}  # each one's step

    def session_paused(self, event, body):
        self._is_exported = event.session_paused.with_children

    session_resumed = session_paused

    def workflow_opened(self, event, body):
        self._definition, self._turn = body.definition, event.turn
        # An instance that is created only to be cancelled has no pins.
        pins = defaultdict(pb.Pin, {(pin.participant, pin.provider): pin for pin in body.pins})
        for step in body.definition.steps:
            required = (name for c in step.checks for name in pins[step.participant, c].requires)
            self.steps[step.name] = Record(step, {*step.checks, *required})

    def workflow_turn(self, event):
        self._turn, self._failed = event.turn, False
        for step in self.steps.values():
            if step.failed and not step.definition.allow_failure:
                step.failed, step.failures = False, 0
                self._world.trace.append(
                    f"a retry of {'a step' if step.items is None else 'a map'}"
                )

    def _value(self, binding):
        return (self.steps[binding.status].status if binding.status else INPUT).get(*binding.path)

    def _is_wanted(self, step):
        definition = step.definition
        assert all(self.steps[name].settled for name in definition.after), "a step is early"
        no_list = definition.for_each.optional and self._value(definition.for_each) is None
        return not no_list and (not definition.HasField("when") or self._value(definition.when))

    def map_opened(self, event, body):
        step = self.steps[body.step]
        assert self._is_wanted(step), "a step runs that should be skipped"
        assert body.item_count == len(self._value(step.definition.for_each)), "an item is lost"
        step.items = [Record(step.definition, step.required) for _ in range(body.item_count)]
        self.steps |= {f"{body.step}.{index}": item for index, item in enumerate(step.items)}

    def call_made(self, event, call):
        self._calls[call.id] = self.steps[event.attempt_opened.step]

    def tool_finished(self, event, body):
        if step := self._calls.get(body.result.call_id):
            step.result = body.result

    def session_faulted(self, event, body):
        self._failed = True

    def session_imported(self, event, body):
        for step in self.steps.values():
            step.passed.clear()
            step.approved.clear()
            step.unedited = step.unedited and (step.unedited[0], set())

    def attempt_opened(self, event, body):
        step = self.steps[body.step]
        assert not step.answer_json, "a held answer is lost"
        assert self._is_wanted(step), "a step runs that should be skipped"
        assert step.failures < step.definition.attempts, "too many attempts"
        assert set(body.requirements) == step.required, "a requirement is not written"
        step.attempt, step.child = step.attempt + 1, body.attempt.child_session_id
        assert body.attempt.number == step.attempt, "attempts are numbered out of order"
        step.at_work = True
        under_way = [each for each in self.steps.values() if each.at_work]
        siblings = sum(each.definition is step.definition for each in under_way)
        assert siblings <= (step.definition.max_parallel or siblings), "too many items at once"
        assert len(under_way) <= self._definition.max_parallel, "too many steps at once"

    def child_reported(self, event, body):
        self._report = report_as_made(self._world, body.report)

    def answer_given(self, event, body):
        step = self.steps[body.step]
        approved, step.approved = step.approved, set()
        if event.actor and step.answer_json:
            assert self._approved[::3] == (body.step, step.answer_json), "an edit with no approval"
            self._approved = *self._approved[:3], body.answer_json
            step.unedited = step.unedited or (step.answer_json, approved)
            step.answer_json, step.passed = body.answer_json, set()
            self._world.trace.append("an edited answer")
            return
        if not step.definition.participant:
            assert step.result.outcome == pb.TOOL_OUTCOME_SUCCEEDED, "a failed call answers"
            assert json.loads(body.answer_json) == step.result.content, (
                "an answer is not the call's"
            )
            step.answer_json, step.passed = body.answer_json, set()
            return
        if event.actor:  # A person answers for a participant that was lost.
            step.answer_json = body.answer_json
            return
        result = self._report.result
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
            step.approved.add(verdict.check)
        if verdict.passed:
            step.passed.add(verdict.check)
        elif step.unedited:
            (step.answer_json, step.approved), step.unedited = step.unedited, None
            step.passed = set(step.approved)
        else:
            step.rejected = True

    def attempt_closed(self, event, body):
        step = self.steps[body.step]
        set_aside = bool(event.actor) and not step.rejected
        assert not step.answer_json or step.rejected or set_aside, "a held answer is lost"
        is_put_off = not body.feedback and (self._is_exported or not step.definition.participant)
        assert body.failed != (set_aside or is_put_off), "an attempt is miscounted"
        assert step.failures < step.definition.attempts, "a command's attempt never begins"
        step.answer_json, step.rejected, step.unedited = "", False, None
        step.failures += body.failed
        if body.replaced:
            step.child = ""

    def step_finished(self, event, body):
        step = self.steps[body.step]
        step.at_work, step.failed = False, body.HasField("failure")
        self._failed |= step.failed and not step.definition.allow_failure and "." not in body.step
        if body.skip_reason:
            assert not self._is_wanted(step), "a step is skipped that should run"
            step.skipped = True
            return
        if step.items is not None:
            assert all(item.accepted or item.failed for item in step.items), "an item is lost"
            step.accepted = not step.failed
            assert step.accepted == all(item.settled for item in step.items), "an item is lost"
            return
        if step.failed:
            assert not step.answer_json, "a held answer is lost"
            unknown = step.result and step.result.outcome == pb.TOOL_OUTCOME_UNKNOWN
            assert not (unknown and step.definition.allow_failure), "unknown passes for failed"
            spent = step.failures == step.definition.attempts
            assert spent == (body.failure.reason == "ATTEMPTS_SPENT"), "a step gives up early"
            return
        checked = step.passed == set(step.definition.checks) and not step.rejected
        assert step.answer_json and checked, "a step completes unchecked"
        step.accepted = True

    def written(self, event):
        if name := event.step_finished.step:
            step = self.steps[name]
            whole = step.required.isdisjoint(self._world.providers.missing)
            is_map = step.items is not None
            assert whole or is_map or not step.accepted, (
                "a step completes while a requirement is missing"
            )

    def turn_finished(self, event, body):
        if event.turn != self._turn:
            return
        if body.result.status == pb.TURN_STATUS_COMPLETED:
            assert all(step.settled for step in self.steps.values()), "a step was left out"
            outputs = {step.name: self.steps[step.name].output for step in self._definition.steps}
            wanted = outputs.get(self._definition.output, outputs)
            assert json.loads(body.result.output_json) == wanted, "another output"
        elif body.result.status == pb.TURN_STATUS_FAILED:
            excused = self._failed or body.result.failure.reason in ("CRASH_LOOP", "BROKEN")
            assert excused, "a workflow fails though no step has"

    def rested(self, state):
        if state.runs_workflow:
            view = views.workflow_view("id", state)
            for shown in (*view.steps, *view.map_items):
                if self.steps[shown.name].items is not None:
                    continue
                held = shown.attempts[-1].answer_json if shown.attempts else ""
                kept = self.steps[shown.name].answer_json
                assert (shown.output_json or held) == kept, "a held answer is lost"


def _is_unfit(result):
    return result.outcome == pb.TOOL_OUTCOME_SUCCEEDED and result.inexact


class Effects:
    """A step or an item has its effect at most once, through crashes, retries and moves.

    A run counts unless it is known to have failed, what it gave was refused, or a person has
    reconciled it.
    """

    def __init__(self, session):
        self._world = session.world
        self._steps = {}  # by call
        self._counts = Counter()  # by step
        self._reconciling = {}  # by wait: the step
        self._keys = {}  # by step
        self._done = set()
        self._answers = Counter()  # by step, in its last attempt

    def attempt_opened(self, event, body):
        assert body.step not in self._done, "a step that has ended runs again"
        self._steps[body.call.id], self._answers[body.step] = body.step, 0

    def step_finished(self, event, body):
        self._done.update([] if body.HasField("failure") else [body.step])

    def wait_started(self, event, body):
        if body.wait.HasField("reconcile"):
            self._reconciling[body.wait.id] = self._steps.get(body.wait.reconcile.call.id)

    def wait_ended(self, event, body):
        if body.outcome == pb.WAIT_OUTCOME_SATISFIED and event.actor:
            self._counts.pop(self._reconciling.get(body.wait_id), None)

    def tool_started(self, event, body):
        if step := self._steps.get(body.call.id):
            self._counts[step] += 1

    def written(self, event):
        call = event.tool_started.call
        if call.id and self._counts[self._steps.get(call.id)] > 1:
            is_safe = self._world.policy.tools[call.name].on_crash == "retry"
            assert is_safe, "a step's effect happens twice"
            self._world.trace.append("a step's call runs again")

    def tool_finished(self, event, body):
        if body.result.outcome == pb.TOOL_OUTCOME_FAILED or _is_unfit(body.result):
            self._counts.pop(self._steps.get(body.result.call_id), None)

    def answer_given(self, event, body):
        self._answers[body.step] += 1

    def check_decided(self, event, body):
        if not body.verdict.passed and self._answers[body.step] == 1:
            self._counts.pop(body.step, None)
        elif not body.verdict.passed:  # It was an approver's edit that failed.
            self._answers[body.step] = 1

    def started(self, work, state):
        if work.kind == "tool_started" and (step := self._steps.get(work.effect.call.id)):
            key = work.effect.context.idempotency_key
            assert self._keys.setdefault(step, key) == key, "a step's key changes"
            assert len({*self._keys.values()}) == len(self._keys), "two steps have one key"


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
        if not (child_id := self._children[body.step]):
            return
        if event.actor:
            self._unanswered.discard(body.step)
            return
        journal = self._world.find(child_id).disk.events[: self._report.number]
        told = "".join(e.turn_queued.input.text + e.turn_steered.input.text for e in journal)
        assert all(text in told for text in self._steers[body.step]), "a steer is lost"
        assert self._feedback.get(child_id, "") in told, "feedback is lost"
        self._unanswered.discard(body.step)

    def step_finished(self, event, body):
        assert body.HasField("failure") or body.step not in self._unanswered, "a steer is lost"
