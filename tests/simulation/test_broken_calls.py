"""Each of these cores breaks a promise about workers, background calls or questions."""

from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.core import fold, views, waits
from sojourn_server.core.calls import background, clearance, questions, results, workers
from sojourn_server.core.calls import fold as calls_fold
from sojourn_server.core.calls.state import CallPhase, OpenCall
from sojourn_server.core.delegation import orders
from sojourn_server.core.machine import Machine
from sojourn_server.core.state import State
from sojourn_server.core.turn import turns
from tests.simulation.breaking import each_case, expect, swap


def _then(kind, change):
    """An event is folded, and then the state is changed."""

    def folded(state, event, body, fold_it=fold.TRANSITIONS[kind]):
        fold_it(state, event, body)
        change(state, event, body)

    return fold.TRANSITIONS, kind, folded


def _held_by_anyone(state, worker_id, wait_id):
    return workers._call(state, wait_id) if wait_id in state.worker_calls else None


def _by_its_holder(decide):
    """The input is decided as if the worker that holds the call had sent it."""

    def decided(item, draft):
        ticket = item.wait_id if isinstance(item, workers.LoseWorker) else item.told.ticket
        held = draft.state.worker_calls.get(ticket)
        return decide(replace(item, worker_id=held.worker_id if held else ""), draft)

    return decided


def _giving_again(item, draft, decide=workers.TakeCalls.decide):
    wanted = pb.TakeCalls(name=item.wanted.name, tools=item.wanted.tools, most=item.wanted.most)
    return decide(replace(item, wanted=wanted), draft)


def _taking_from_its_holder(item, draft, decide=workers.TakeCalls.decide):
    calls = draft.state.worker_calls
    calls |= {wait_id: call._replace(worker_id="") for wait_id, call in calls.items()}
    return decide(item, draft)


def _with_a_key_for_each_run(draft, wait_id, as_given=workers._as_given):
    given = as_given(draft, wait_id)
    given.context.idempotency_key = wait_id
    return given


def _telling_no_taking(machine, draft, answers, close=Machine._close_draft):
    decided = close(machine, draft, answers)
    decided.worker_calls = {k: pair for k, pair in decided.worker_calls.items() if not all(pair)}
    return decided


def _keeping_held_calls(draft, wait_id, withdraw=waits.withdraw):
    imported = draft.events and draft.events[0].HasField("session_imported")
    if not (imported and wait_id in draft.state.worker_calls):
        withdraw(draft, wait_id)


def _stopping_everything(stop):
    def stopped(draft, *details, **more):
        stop(draft, *details, **more)
        for call in list(draft.state.background.values()):
            results.abandon(draft, call, "it was stopped")

    return stopped


def _cancelling_every_child(draft, turn, cancel_turn=turns.cancel_turn):
    cancel_turn(draft, turn)
    for child_id in list(draft.state.children):
        orders.cancel(draft, child_id)


def _forgetting_unstarted_calls(state, event, body):
    for call_id in state.background.keys() & state.ready_calls.keys():
        del state.background[call_id], state.ready_calls[call_id]


def _dropping_the_outcome(state, event, body):
    state.inbox = [incoming for incoming in state.inbox if not incoming.outcome]


def _keeping_the_outcome(state, event, body):
    if state.turn.outcome and state.turn.model_calls == 2:
        state.context.seqs.append(state.turn.seq)


def _only_while_it_runs(state, call, pending_twin=background._pending_twin):
    return twin if (twin := pending_twin(state, call)) in state.background else None


def _forgetting_the_doubt(state, event, body):
    if outcome := state.queue[-1].outcome:
        state.queue[-1].outcome = outcome._replace(in_doubt=[])


def _counting_no_calls(state, event, body):
    state.unprompted_calls = 0


def _showing_no_note(state, event, body):
    state.context.seqs.pop()


def _never_cut(call, phase=OpenCall.phase.fget):
    return CallPhase.PENDING if call.origin and phase(call) is CallPhase.CUT else phase(call)


def _never_at_rest(state, call, track=State.track):
    at_work = dict(state.working_calls)
    track(state, call)
    state.working_calls |= at_work


def _with_the_first_expiry(state, wait_id, started, take=calls_fold._take):
    take(state, wait_id, started)
    del state.expiries[wait_id]


def _asking_again(item, draft, decide=questions.Ask.decide):
    call = questions._asker(draft.state, item.began)
    return decide(replace(item, number=call.questions + 1) if call else item, draft)


def _hearing_the_last_answer(self, draft, answer=questions._Awaited.answer):
    call = questions._asker(draft.state, self.began)
    return (call and call.answer) or answer(self, draft)


def _leaving_the_question(draft, wait_id, withdraw=waits.withdraw):
    cut = draft.state.asking.keys() - draft.state.effects.keys()
    if wait_id not in map(draft.state.asking.get, cut):
        withdraw(draft, wait_id)


def _dropping_answers(draft, message, *, after_step, steer_turn=turns.steer_turn):
    if not message.text.startswith("{"):
        steer_turn(draft, message, after_step=after_step)


_LOSE, _PROGRESS, _TAKE = workers.LoseWorker, workers.WorkerProgress, workers.TakeCalls
BROKEN = {
    "workers": [
        (clearance, "_may_repeat", lambda *_: True, "ran twice"),
        (clearance, "still_passes", lambda *_: True, "ran twice|unapproved|no guard judged"),
        (workers, "_held", _held_by_anyone, "a result is not the holder's"),
        (workers.TakeResult, "decide", lambda *_: None, "the holder's result is dropped"),
        (_LOSE, "decide", _by_its_holder(_LOSE.decide), "taken from a live worker"),
        (_PROGRESS, "decide", _by_its_holder(_PROGRESS.decide), "progress is not the holder's"),
        (_TAKE, "decide", _giving_again, "given one call twice"),
        (_TAKE, "decide", _taking_from_its_holder, "two workers hold one call"),
        (workers, "_as_given", _with_a_key_for_each_run, "a retry has another key"),
        (waits, "withdraw", _keeping_held_calls, "the table of workers' calls"),
        (Machine, "_close_draft", _telling_no_taking, "the table of workers' calls"),
        (State, "track", _never_at_rest, "the index working_calls"),
        (calls_fold, "_take", _with_the_first_expiry, "the index expiries"),
    ],
    "background": [
        (clearance, "_may_repeat", lambda *_: True, "ran twice"),
        (turns, "steer_turn", _stopping_everything(turns.steer_turn), "call is stopped"),
        (turns, "end_turn", _stopping_everything(turns.end_turn), "call is stopped"),
        (*_then("turn_finished", _forgetting_unstarted_calls), "ends with no result"),
        (results, "queue_outcome", lambda _: None, "never told an outcome"),
        (*_then("turn_finished", _dropping_the_outcome), "never told an outcome"),
        (*_then("reply_started", _keeping_the_outcome), "an outcome is told twice"),
        (*_then("call_deferred", _showing_no_note), "a call has no result"),
        (*_then("call_deferred", _counting_no_calls), "too many background calls"),
        (*_then("turn_queued", _forgetting_the_doubt), "in doubt is repeated"),
        (background, "_pending_twin", _only_while_it_runs, "made again while it seems pending"),
        (views, "_background_needs_server", lambda _: False, "is stuck|had work to do"),
        (OpenCall, "phase", property(_never_cut), "no table lists"),
    ],
    "background delegation": [(turns, "cancel_turn", _cancelling_every_child, "call is stopped")],
    "questions": [
        (questions.Ask, "decide", _asking_again, "a question is put twice"),
        (questions._Awaited, "answer", _hearing_the_last_answer, "a tool hears another answer"),
        (waits, "withdraw", _leaving_the_question, "the index asking"),
        (turns, "steer_turn", _dropping_answers, "an answer never reaches the model"),
    ],
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_core(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)
