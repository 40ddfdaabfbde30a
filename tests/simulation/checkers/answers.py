"""Nothing unfinished passes for finished: not for a user, a parent, a step, a loop or the model."""

from sojourn import v1 as pb
from tests.simulation.checkers.delegation import report_as_made
from tests.simulation.models import UNFINISHED


def _is_whole(reply):
    return reply.finish_reason == pb.FINISH_REASON_STOP and bool(reply.text.strip())


class Wholeness:
    def __init__(self, session):
        self._world = session.world
        self._last = None  # the active turn's latest reply
        self._workflow = 0  # its turn, which has no reply
        self._brought_in = 0  # such a turn may have no reply
        self._children = {}  # by call
        self._report = None
        self._calling = set()  # steps
        self._instances = set()  # the children that are workflows

    def workflow_turn(self, event):
        self._workflow = event.turn

    def turn_queued(self, event, body):
        self._brought_in = event.turn if body.brought_in else 0

    def turn_started(self, event, body):
        self._last = None

    def assistant_message(self, event, body):
        self._last = body
        whole = body.finish_reason == pb.FINISH_REASON_STOP
        assert not (whole and UNFINISHED in body.text), "a cut reply is recorded as whole"

    def turn_finished(self, event, body):
        result, last = body.result, self._last
        if self._instances and not last and result.output_json and event.turn != self._workflow:
            # The loops' checker holds an iteration to the result of its workflow.
            assert self._report.child_session_id in self._instances, "an output from nowhere"
            return
        if result.status != pb.TURN_STATUS_COMPLETED or event.turn in (
            self._workflow,
            self._brought_in,
        ):
            return
        assert last and last.text.strip(), "an empty reply passes for an answer"
        assert last.finish_reason != pb.FINISH_REASON_REFUSED, "a refusal passes for an answer"
        assert result.text == last.text, "an answer is not the last reply"
        assert result.finish_reason == last.finish_reason, "a cut answer is not marked"
        assert _is_whole(last) or not result.output_json, "a cut reply passes for a typed answer"

    def tool_started(self, event, body):
        self._children[body.call.id] = body.child_session_id

    def order_given(self, event, body):
        if body.order.assignment.HasField("workflow"):
            self._instances.add(body.order.child_session_id)

    def child_reported(self, event, body):
        self._report = report_as_made(self._world, body.report)

    def tool_finished(self, event, body):
        result = body.result
        if (child_id := self._children.pop(result.call_id, None)) in self._instances:
            if result.outcome == pb.TOOL_OUTCOME_SUCCEEDED:
                completed = self._report.result.status == pb.TURN_STATUS_COMPLETED
                assert completed, "a workflow passes for finished"
        elif child_id:
            if result.outcome == pb.TOOL_OUTCOME_SUCCEEDED:
                assert _is_whole(self._report.result), "a cut reply passes for a subagent's answer"
            failed = result.content.startswith("The subagent failed")
            assert failed or _warns(result.content), "a subagent's cut answer is not marked"

    def answer_given(self, event, body):
        is_whole = event.actor or body.step in self._calling or _is_whole(self._report.result)
        assert is_whole, "a cut reply passes for a step's answer"

    def call_made(self, event, call):
        self._calling.add(event.attempt_opened.step)

    def context_compacted(self, event, body):
        assert UNFINISHED not in body.summary, "a cut summary replaces the history"

    context_reset = context_compacted

    def loop_planned(self, event, body):
        assert UNFINISHED not in body.plan.reason, "a cut reply passes for a plan"
        assert _warns(body.plan.output_json), "a loop's cut output is not marked"


def _warns(text):
    return UNFINISHED not in text or "incomplete" in text
