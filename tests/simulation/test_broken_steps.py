"""The checkers of maps, branches and retries can fail."""

from sojourn import v1 as pb
from sojourn_server.core.calls import fold as calls_fold
from sojourn_server.core.turn import fold as turn_fold
from sojourn_server.core.workflows import fold, values
from tests.simulation.breaking import each_case, expect, swap


def _without_doubt(state, call, result, call_returned=fold.call_returned):
    call_returned(state, call, result)
    state.flow.steps[call.step].in_doubt = False


def _retrying_every_step(flow, turn, reopen=fold.reopen):
    for step in flow.steps.values():
        if step.index is None and step.attempts and step.finished and not step.failure:
            step.answer_json, step.inputs_json = "", "{}"
            step.attempts = [pb.Attempt()] * len(step.attempts)
            step.failure = pb.Failure(reason="FORGOTTEN")
    reopen(flow, turn)


BROKEN = {
    "workflows": [
        (calls_fold, "call_returned", _without_doubt, "effect happens twice"),
        (turn_fold, "reopen", _retrying_every_step, "COMPLETED --turn_queued"),
        (values, "skip_reason", lambda *_: "", "should be skipped"),
        (values, "items_failure", lambda *_: None, "an item is lost"),
    ],
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_workflow(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)
