"""The checkers are worth something: each of these cores breaks a promise, and is caught."""

import itertools
import re

import pytest

from sojourn import v1 as pb
from sojourn_server.core import (
    calls,
    commands,
    delegation,
    orders,
    snapshot,
    subagents,
    turns,
    views,
    workflows,
)
from sojourn_server.core.fold import delegation as delegation_fold
from sojourn_server.core.fold import session as session_fold
from sojourn_server.core.fold import workflows as workflows_fold
from sojourn_server.core.state import Loop
from tests.simulation.world import World, seeds_of


def _never_seen(draft, command, actor, earlier, decide=commands.decide):
    return decide(draft, command, actor, None)


def _without_pause(data, decode=snapshot.decode):
    state = decode(data)
    state.pause = None
    return state


def _delegating_twice(draft, call, delegate=subagents.delegate):
    delegate(draft, call)
    if call.child:
        delegate(draft, call)


def _ignoring_cancels(draft, parent_id, order, take_order=delegation.take_order):
    if order.cancel and order.number > draft.state.link.order:
        draft.emit(pb.OrderTaken(number=order.number), turn=draft.state.link.turn)
    take_order(draft, parent_id, order)


def _taking_any_result(draft, report, take_report=delegation.take_report):
    """Also one from before a steer."""
    taken = pb.Report()
    taken.CopyFrom(report)
    if (child := draft.state.children.get(report.child_session_id)) and child.step_name:
        taken.order = child.last_order if report.order >= child.first_order else report.order
    take_report(draft, taken)


def _reporting_only_results(draft, link, report_if_changed=delegation.report_if_changed):
    if link.result:
        report_if_changed(draft, link)


def _passing_every_check_at_once(run, more, amend=workflows_fold._amend_attempt):
    amend(run, more)
    run.passed += run.definition.checks


def _passing_in_doubt(draft, run, provider, reason, usage=None, delay=workflows.delay):
    if run.answer_json:
        workflows.decided(draft, run, pb.CheckVerdict(check=provider, passed=True), usage)
    else:
        delay(draft, run, provider, reason, usage)


def _dropping_held_answers(draft, run, *details, delay=workflows.delay):
    if run.answer_json:
        draft.emit(pb.AttemptClosed(step=run.definition.name, failed=True))
    else:
        delay(draft, run, *details)


def _without_feedback(draft, run, *details, open_attempt=workflows.open_attempt):
    run.feedback = ""
    open_attempt(draft, run, *details)


def _without_earlier_steers(draft, run, *details, open_attempt=workflows.open_attempt):
    steers, run.steers = run.steers, []
    open_attempt(draft, run, *details)
    run.steers = steers


def _without_noting_progress(state, run):
    run.provider_step = workflows_fold.end_step(state, run.provider_step)


def _all_evidence(run):
    return [binding for binding in run.definition.inputs if binding.evidence]


BROKEN = {
    "plain": [
        (commands, "decide", _never_seen, "applied twice"),
        (calls, "_may_run_again", lambda *_: True, "ran twice"),
        (calls, "_review_reason", lambda *_: None, "unapproved"),
        (turns, "cut_reply", lambda _: None, "text that was seen is lost"),
        (turns, "cancel_turn", lambda *_: None, "a cancelled turn goes on|parent's turn"),
        (turns, "passes_checkpoint", lambda *_: True, "ran through a checkpoint"),
        (views, "withhold", lambda _: None, "unguarded text"),
        (snapshot, "decode", _without_pause, "not the journal's fold|during a pause"),
        (Loop, "due_ms", None, "sleeps through its time|gets no plan"),
    ],
    "delegation": [
        (subagents, "delegate", _delegating_twice, "two children"),
        (orders, "cancel", lambda *_: None, "at work for nobody"),
        (delegation, "take_order", _ignoring_cancels, "a cancelled child goes on"),
        (delegation, "report_if_changed", _reporting_only_results, "waits are not shown"),
        (delegation_fold, "spend", lambda *_: None, "usage does not add up"),
        (session_fold, "sever", lambda _: None, "the original's"),
    ],
    "workflows": [
        (delegation, "take_report", _taking_any_result, "released before"),
        (workflows_fold, "_amend_attempt", _passing_every_check_at_once, "completes unchecked"),
        (workflows, "delay", _passing_in_doubt, "for another answer"),
        (workflows, "delay", _dropping_held_answers, "a held answer is lost"),
        (workflows, "_waits_for_provider", lambda *_: False, "a requirement is missing"),
        (workflows, "open_attempt", _without_feedback, "feedback is lost"),
        (workflows, "open_attempt", _without_earlier_steers, "a steer is lost"),
        (workflows_fold, "end_run_step", _without_noting_progress, "made progress"),
        (workflows, "fresh_evidence", _all_evidence, "evidence is stale, or has changed"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "owner", "name", "broken", "complaint"),
    [(kind, *case) for kind, cases in BROKEN.items() for case in cases],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_checkers_notice_a_broken_core(monkeypatch, kind, owner, name, broken, complaint):
    monkeypatch.setattr(owner, name, broken)
    for seed in itertools.islice(seeds_of(kind), 200):
        try:
            World(seed).run()
        except Exception as failure:  # another promise may be the first to break
            assert f"SIMULATION_SEED={seed}" in failure.__notes__[-1]
            if isinstance(failure, AssertionError) and re.match(f".*({complaint})", str(failure)):
                return
    pytest.fail("no run made the complaint")
