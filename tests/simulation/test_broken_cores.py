"""The checkers are worth something: each of these cores breaks a promise, and is caught."""

from dataclasses import replace
from types import SimpleNamespace

from sojourn import v1 as pb
from sojourn_server.core import commands, fold, snapshot, views, waits, whole
from sojourn_server.core.authority import Actor
from sojourn_server.core.calls import clearance, dispatch, results
from sojourn_server.core.context import fold as context_fold
from sojourn_server.core.delegation import exchange, orders, relay, subagents, verdicts
from sojourn_server.core.delegation import fold as delegation_fold
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS
from sojourn_server.core.inputs import Submit
from sojourn_server.core.loops import planners
from sojourn_server.core.loops.state import Loop
from sojourn_server.core.policy import Policy
from sojourn_server.core.session import fold as session_fold
from sojourn_server.core.state import State
from sojourn_server.core.turn import conclusion, failures, turns
from sojourn_server.core.turn.state import Turn, TurnPhase
from sojourn_server.core.workflows import fold as workflows_fold
from sojourn_server.core.workflows import steps
from sojourn_server.effects import summary
from sojourn_server.errors import Fault, invalid
from tests.simulation.breaking import each_case, expect, swap


def _never_seen(draft, actor, command, decide=commands.decide):
    draft.receipts.clear()
    draft.facts.receipts.clear()
    return decide(draft, actor, command)


def _without_pause(data, decode=snapshot.decode):
    state = decode(data)
    state.pause = None
    return state


def _delegating_twice(draft, call, delegate=subagents.delegate):
    delegate(draft, call)
    if call.child:
        delegate(draft, call)


def _ignoring_cancels(draft, parent_id, order, take_order=exchange.take_order):
    if order.cancel and order.number > draft.state.link.order:
        draft.emit(pb.OrderTaken(number=order.number), turn=draft.state.link.turn)
    take_order(draft, parent_id, order)


def _taking_any_result(draft, report, take_report=exchange.take_report):
    """Also one from before a steer."""
    taken = pb.Report()
    taken.CopyFrom(report)
    if (child := draft.state.children.get(report.child_session_id)) and child.step:
        taken.order = child.last_order if report.order >= child.first_order else report.order
    take_report(draft, taken)


def _reporting_only_results(draft, link, report_if_changed=exchange.report_if_changed):
    if link.result:
        report_if_changed(draft, link)


def _passing_every_check_at_once(step, more, amend=workflows_fold._amend_attempt):
    amend(step, more)
    step.passed += step.definition.checks


def _passing_in_doubt(draft, step, provider, reason, usage=None, delay=steps.delay):
    if step.answer_json:
        steps.record_verdict(draft, step, pb.CheckVerdict(check=provider, passed=True), usage)
    else:
        delay(draft, step, provider, reason, usage)


def _dropping_held_answers(draft, step, *details, delay=steps.delay):
    if step.answer_json:
        draft.emit(pb.AttemptClosed(step=step.definition.name, failed=True))
    else:
        delay(draft, step, *details)


def _without_feedback(draft, step, *details, open_attempt=steps.open_attempt):
    step.feedback = ""
    open_attempt(draft, step, *details)


def _without_earlier_steers(draft, step, *details, open_attempt=steps.open_attempt):
    steers, step.steers = step.steers, []
    open_attempt(draft, step, *details)
    step.steers = steers


def _all_evidence(step):
    return [binding for binding in step.definition.inputs if binding.evidence]


def _keeping_what_was_refused(draft, kept, *, suspect):
    draft.cause = {}


def _creating_before_a_refusal(item, draft, decide=Submit.decide):
    new = not draft.state.last_seq
    try:
        return decide(item, draft)
    except Fault as refusal:
        if not new:
            raise
        return refusal  # Since it is not raised, nothing is undone.


def _noting_repeats(draft, actor, command, decide=commands.decide):
    answer = decide(draft, actor, command)
    if getattr(answer, "duplicate", False):
        draft.emit(pb.CommandNoted(), turn=0)
    return answer


def _billing_nothing(state, event, apply=fold.apply):
    apply(state, event)


def _closing_cut_calls(draft, unlisted):
    for call in list(draft.state.turn.calls.values()):
        if unlisted and call.started and not call.wait_id:
            results.abandon(draft, call, "its tool is unknown")


def _acking_at_once(self, draft):
    return pb.Ack(command_id=self.command_id, duplicate=self.repeat)


def _refusing_what_was_taken(self, draft, answer=relay.Relay.answer):
    return answer(self, draft) and invalid("answer", "is late")


def _letting_every_claim_win(self, draft, answer=relay.Relay.answer):
    given = answer(self, draft)
    lost = isinstance(given, Fault) and given.reason == "ALREADY_CLAIMED"
    return pb.Ack(command_id=self.command_id) if lost else given


def _without_relayed_receipts(lookup, sent, look_up=commands.look_up):
    look_up(lookup, sent)
    lookup.relayed_ids.clear()


def _forgetting_verdicts(draft, *details, take_answer=verdicts.take_answer):
    draft.state.link.answer = pb.AnswerDecided()
    return take_answer(draft, *details)


def _answering_past_a_cancel(state, child_id, given, set_outbox=delegation_fold._set_outbox):
    set_outbox(state, child_id, sorted(given, key=lambda event: event.order_given.order.cancel))


def _cancelling_with_waits_shown(draft, child_id):
    if (child := draft.state.children.get(child_id)) and not child.cancelled:
        orders.give(draft, pb.Order(child_session_id=child_id, cancel=True))


def _never_held(turn, phase=Turn.phase.fget):
    return TurnPhase.REPLYING if turn.held else phase(turn)


def _taking(*flaws):
    """Stands for the module `whole` in one of its readers, which then overlooks these flaws."""

    def answer(said):
        return said.text if (found := whole.answer(said)) in flaws else found

    return SimpleNamespace(**vars(whole) | {"answer": answer})


def _calling_all_whole(draft, *output, complete_turn=turns.complete_turn):
    draft.state.turn.finish_reason = pb.FINISH_REASON_STOP
    complete_turn(draft, *output)


def _answering_with_a_refusal(draft, refused, reply_refused=failures.reply_refused):
    if refused.reply is None or not refused.reply.text.strip():
        reply_refused(draft, refused)
    else:
        failures.note_usage(draft, refused.usage)
        draft.emit(refused.reply)
        turns.complete_turn(draft)


def _withdrawing_in_an_outage(draft, failed, wait_or_fail=failures.wait_or_fail):
    if failed.outage:
        draft.emit(pb.ContentWithdrawn(seqs=[draft.state.turn.seq], extent=pb.WITHDRAWAL_WHOLE))
    wait_or_fail(draft, failed)


def _never_waiting(draft, failed):
    turns.fail_turn(draft, failed.failure)


def _withdrawing_everything(draft, refused, reply_refused=failures.reply_refused):
    reply_refused(draft, replace(refused, seqs=list(draft.state.context.seqs)))


def _shortening_everything(state, event, body):
    context_fold.content_withdrawn(state, event, body)
    state.context.shortened = list(state.context.seqs)


def _withdrawing_nothing(state, event, body):
    context_fold.content_withdrawn(state, event, body)
    state.context.shortened, state.context.erased = [], []


def _never_due(state, due_ms=State.due_ms.fget):
    return None if state.active and state.active.outage_wait else due_ms(state)


def _parking_at_the_cost_of(field):
    def parked(state, wait):
        spent = getattr(state.turn, field)
        failures._parked(state, wait)
        setattr(state.turn, field, spent)

    return replace(waits.WAITS["outage"], started=parked)


def _planning_through_no_outage(draft, began, failed):
    planners._fail(draft, began, replace(failed, outage=None))


def _retry_that(change):
    """A retry of a failed turn is folded, and then changed."""

    def queued(state, event, body, fold_it=fold.TRANSITIONS["turn_queued"]):
        fold_it(state, event, body)
        if body.retry_of:
            change(state, state.queue[-1])

    return queued


def _forgetting_its_calls(state, turn):
    """The model would then make them again."""
    if turn.seq in (seqs := state.context.seqs):
        del seqs[seqs.index(turn.seq) + 1 :]


def _retrying_refusals(state, event, body, fold_it=fold.TRANSITIONS["turn_finished"]):
    turn = next(turn for turn in state.open_turns if turn.number == event.turn)
    fold_it(state, event, body)
    if body.result.failure.reason == "REFUSED":
        state.retryable = turn


def _noting_twice(draft, usage, note_usage=failures.note_usage):
    note_usage(draft, usage)
    note_usage(draft, usage)


UNFINISHED = {
    "plain": [
        (turns, "complete_turn", _calling_all_whole, "a cut answer is not marked"),
        (conclusion, "whole", _taking(whole.EMPTY), "an empty reply passes"),
        (conclusion, "whole", _taking(whole.CUT), "passes for a typed answer"),
        (failures, "reply_refused", _answering_with_a_refusal, "a refusal passes"),
        (summary, "whole", _taking(whole.CUT), "a cut summary"),
    ],
    "failing loops": [(planners, "whole", _taking(whole.CUT), "passes for a plan")],
    "delegation": [
        (subagents, "whole", _taking(whole.CUT), "passes for a subagent's answer"),
        (whole, "marked", lambda said: said.text, "a subagent's cut answer is not marked"),
    ],
    "workflows": [(steps, "whole", _taking(whole.CUT), "passes for a step's answer")],
}
_IMPATIENT_PLANNER = replace(EFFECTS["loop_plan_started"], fail=_planning_through_no_outage)
_FORGETS_DOUBTS = _retry_that(lambda _, turn: turn.in_doubt.clear())
_BEGINS_AGAIN = _retry_that(lambda _, turn: setattr(turn, "newest_message", 0))
OUTAGES = {
    "plain": [
        (failures, "wait_or_fail", _withdrawing_in_an_outage, "that no provider refused"),
        (failures, "wait_or_fail", _never_waiting, "gives up early"),
        (failures, "outage_pause_ms", lambda *_: 1000, "sooner than it said"),
        (failures, "reply_refused", _withdrawing_everything, "other content is withdrawn"),
        (fold.TRANSITIONS, "content_withdrawn", _shortening_everything, "more is withdrawn"),
        (fold.TRANSITIONS, "content_withdrawn", _withdrawing_nothing, "sees what was withdrawn"),
        (State, "due_ms", property(_never_due), "a wait never expires"),
        (State, "is_unattended", True, "a client waits too long"),
        (waits.WAITS, "outage", _parking_at_the_cost_of("model_calls"), "spends a step"),
        (waits.WAITS, "outage", _parking_at_the_cost_of("active_ms"), "spends active time"),
        (fold.TRANSITIONS, "turn_queued", _BEGINS_AGAIN, "sent a message twice"),
        (fold.TRANSITIONS, "turn_queued", _retry_that(_forgetting_its_calls), "left the context"),
        (fold.TRANSITIONS, "turn_finished", _retrying_refusals, "a safety stop is retried"),
        (failures, "note_usage", lambda *_: None, "billed usage is lost"),
        (failures, "note_usage", _noting_twice, "counted twice"),
    ],
    "cut calls": [(fold.TRANSITIONS, "turn_queued", _FORGETS_DOUBTS, "in doubt is repeated")],
    "failing loops": [(EFFECTS, "loop_plan_started", _IMPATIENT_PLANNER, "spends a plan")],
    "workflows": [(State, "is_unattended", False, "an outage fails unattended work")],
}
BROKEN = {
    "plain": [
        (commands, "decide", _never_seen, "applied twice"),
        (clearance, "_may_run_again", lambda *_: True, "ran twice"),
        (clearance, "_review_reason", lambda *_: None, "unapproved"),
        (turns, "cut_reply", lambda _: None, "text that was seen is lost"),
        (turns, "cancel_turn", lambda *_: None, "a cancelled turn goes on|parent's turn"),
        (turns, "passes_checkpoint", lambda *_: True, "ran through a checkpoint"),
        (waits, "is_for_user", lambda _: True, "runs the backend's tool"),
        (Actor, "is_end_user", False, "passes for an operator's"),
        (views, "withheld", lambda event: event, "unguarded text"),
        (snapshot, "decode", _without_pause, "not the journal's fold|during a pause"),
        (Loop, "due_ms", None, "sleeps through its time|gets no plan"),
        (Draft, "undo", _keeping_what_was_refused, "a refusal or a repeat had an effect"),
        (Submit, "decide", _creating_before_a_refusal, "a refusal or a repeat had an effect"),
        (commands, "decide", _noting_repeats, "a refusal or a repeat had an effect"),
        (fold, "apply", _billing_nothing, "costs are not the session's own usage"),
        (conclusion, "conclude", lambda _: 1 / 0, "the fault boundary caught"),
        (Turn, "phase", property(_never_held), "no table lists"),
    ],
    "cut calls": [
        (dispatch, "ask_about_cut_calls", lambda *_: None, "nobody is asked to reconcile"),
        (dispatch, "ask_about_cut_calls", _closing_cut_calls, "lost with its MCP server"),
        (Policy, "unlisted_for", lambda *_: [], "lost with its MCP server"),
    ],
    "relayed delegation": [
        (relay.Relay, "answer", _acking_at_once, "an accepted answer was not applied once"),
        (relay.Relay, "answer", _refusing_what_was_taken, "a refused answer was applied"),
        (relay.Relay, "answer", _letting_every_claim_win, "two claims both won"),
        (relay.Relay, "answer", lambda *_: None, "a relayed input is never answered"),
        (verdicts, "take_answer", _forgetting_verdicts, "a refused answer was applied"),
        (commands, "look_up", _without_relayed_receipts, "a repeated answer is no duplicate"),
    ],
    "delegation": [
        (subagents, "delegate", _delegating_twice, "two children"),
        (orders, "cancel", lambda *_: None, "at work for nobody"),
        (exchange, "take_order", _ignoring_cancels, "a cancelled child goes on"),
        (exchange, "report_if_changed", _reporting_only_results, "waits are not shown"),
        (delegation_fold, "spend", lambda *_: None, "usage does not add up"),
        (session_fold, "sever", lambda _: None, "the original's"),
    ],
    "workflows": [
        (exchange, "take_report", _taking_any_result, "released before"),
        (workflows_fold, "_amend_attempt", _passing_every_check_at_once, "completes unchecked"),
        (steps, "delay", _passing_in_doubt, "for another answer"),
        (steps, "delay", _dropping_held_answers, "a held answer is lost"),
        (steps, "_waits_for_provider", lambda *_: False, "a requirement is missing"),
        (steps, "open_attempt", _without_feedback, "feedback is lost"),
        (steps, "open_attempt", _without_earlier_steers, "a steer is lost"),
        (steps, "fresh_evidence", _all_evidence, "evidence is stale, or has changed"),
    ],
}


@each_case(BROKEN, UNFINISHED, OUTAGES)
def test_the_checkers_notice_a_broken_core(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)


def test_the_checkers_notice_an_answer_that_overtakes_a_cancel(monkeypatch):
    """Two things prevent it, so both must be broken."""
    monkeypatch.setattr(orders, "cancel", _cancelling_with_waits_shown)
    monkeypatch.setattr(delegation_fold, "_set_outbox", _answering_past_a_cancel)
    expect("relayed delegation", "an answer overtook a cancel")
