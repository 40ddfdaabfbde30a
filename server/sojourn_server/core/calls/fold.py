"""Events of tool calls, and of the guards and waits that stand before calls and messages."""

from sojourn import v1 as pb
from sojourn_server.core.calls import doubt
from sojourn_server.core.calls.state import (
    CallPhase,
    Claim,
    OpenCall,
    Origin,
    Outcome,
    Vetted,
    call_of,
)
from sojourn_server.core.context.fold import append
from sojourn_server.core.context.messages import LARGE_RESULT, estimate
from sojourn_server.core.context.past_calls import MAX_IN_DOUBT
from sojourn_server.core.fold import begin_effect, begin_lasting_effect, end_effect, transition
from sojourn_server.core.schemas import fingerprint
from sojourn_server.core.state import State
from sojourn_server.core.units import copied, millis
from sojourn_server.core.workflows.fold import call_returned, free_step, hold_step


def _subject(state: State, call_id: str, seq: int) -> Vetted | None:
    if call_id:
        return state.call(call_id)
    return next((incoming for incoming in state.inbox if incoming.seq == seq), None)


def _drop_message(state: State, seq: int) -> None:
    state.inbox = [incoming for incoming in state.inbox if incoming.seq != seq]


@transition
def guard_started(state: State, event: pb.Event, body: pb.GuardStarted) -> None:
    subject = _subject(state, body.call_id, body.subject_seq)
    assert subject is not None, "a guard with nothing to judge"
    subject.guard_effect = _begin(state, event, subject)
    state.track(subject)


def _begin(state: State, event: pb.Event, subject: Vetted) -> int:
    if isinstance(subject, OpenCall) and subject.origin:
        assert not event.turn, "a background call's effect within a turn"
        assert subject.call.id in state.ready_calls, "a background call that does two things"
        return begin_lasting_effect(state, event)
    return begin_effect(state, event)


@transition
def guard_decided(state: State, event: pb.Event, body: pb.GuardDecided) -> None:
    if subject := _subject(state, body.call_id, body.subject_seq):
        subject.guard_effect = end_effect(state, subject.guard_effect)
        subject.verdict, subject.reason = body.verdict, body.reason
        state.track(subject)
    if body.verdict == pb.VERDICT_BLOCK:
        _drop_message(state, body.subject_seq)


def hold_call(state: State, wait: pb.Wait) -> None:
    call = state.call(call_of(wait).id)
    bare = call.call.left_out_json and wait.client_tool.call.name == call.call.name
    assert bare or call.call == call_of(wait), "a wait for another call"
    assert not call.origin or call.call.id in state.ready_calls, "a wait for a call that is busy"
    call.wait_id = wait.id
    state.track(call)


def free_call(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    call = state.call(call_of(wait).id)
    call.wait_id = ""
    if ended.outcome == pb.WAIT_OUTCOME_RELEASED:
        assert wait.client_tool.claimed, "a release of what no client had claimed"
        call.started, call.claim, call.releases = False, None, call.releases + 1
    state.track(call)
    if call.origin:
        call.origin.waits.append(wait.id)
    if wait.HasField("reconcile"):
        call.retry_ordered, call.lost_workers, call.fatal = True, 0, False
    if ended.outcome == pb.WAIT_OUTCOME_APPROVED:
        _note_approval(call, ended)


def _note_approval(call: OpenCall, review: pb.WaitEnded) -> None:
    # The guards judge it again, since they or the arguments may have changed during the review.
    call.approved, call.verdict = True, pb.VERDICT_UNSPECIFIED
    if review.arguments_json:
        asked = call.call
        call.call = pb.ToolCall(id=asked.id, name=asked.name, arguments_json=review.arguments_json)
        call.call.left_out_json = review.left_out_json
        call.note += f"[A reviewer changed the arguments to {review.arguments_json}]\n"
    if review.comment:
        call.note += f"[The reviewer said: {review.comment}]\n"


def reconcile_started(state: State, wait: pb.Wait) -> None:
    (hold_call if call_of(wait).id else hold_step)(state, wait)


def reconcile_ended(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    (free_call if call_of(wait).id else free_step)(state, wait, ended)


def review_started(state: State, wait: pb.Wait) -> None:
    if wait.step and not wait.review.call.id:
        hold_step(state, wait)
    elif wait.review.call.id:
        hold_call(state, wait)
    elif message := _subject(state, "", wait.review.subject_seq):
        message.wait_id = wait.id


def review_ended(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    approved, review = ended.outcome == pb.WAIT_OUTCOME_APPROVED, wait.review
    if wait.step and not review.call.id:
        free_step(state, wait, ended)
    elif review.call.id:
        free_call(state, wait, ended)
    elif review.stage == pb.GUARD_STAGE_OUTPUT:
        state.turn.held = state.turn.held if approved else None
    elif ended.outcome in (pb.WAIT_OUTCOME_DENIED, pb.WAIT_OUTCOME_EXPIRED):
        _drop_message(state, review.subject_seq)
    elif message := _subject(state, "", review.subject_seq):
        message.wait_id = ""
        message.approved |= approved


@transition
def tool_started(state: State, event: pb.Event, body: pb.ToolStarted) -> None:
    call = state.call(body.call.id)
    assert body.call == call.call, "another call"
    call.started, call.retry_ordered, call.questions = True, False, 0
    call.lost_worker = call.inherits_doubt = False
    if body.child_session_id:
        call.child = body.child_session_id
        if not call.origin:
            state.turn.children += 1
    elif call.wait_id:
        _take(state, call.wait_id, body)
        call.claim = None if body.worker_id else Claim(event.actor, event.command_id)
    else:
        call.tool_effect = _begin(state, event, call)
    state.track(call)


def _take(state: State, wait_id: str, started: pb.ToolStarted) -> None:
    wait = state.waits[wait_id] = copied(state.waits[wait_id])
    wait.expire_time.CopyFrom(started.expire_time)
    state.expiries[wait_id] = millis(started.expire_time)
    if wait.HasField("worker"):
        wait.worker.worker_id = started.worker_id
        wait.worker.secret_names[:] = started.secret_names
        queued = state.worker_calls[wait_id]
        state.worker_calls[wait_id] = queued._replace(worker_id=started.worker_id)
    else:
        assert wait.HasField("client_tool"), "a call that started while it waited"
        wait.client_tool.claimed = True


@transition
def call_deferred(state: State, event: pb.Event, body: pb.CallDeferred) -> None:
    turn = state.turn
    call = turn.calls.pop(body.result.call_id)
    assert call.phase is CallPhase.PENDING, "a call that was deferred half-way"
    in_doubt = list(dict.fromkeys(turn.in_doubt))
    call.origin = Origin(turn.number, event.seq, turn.options, fingerprint(call.call), in_doubt)
    state.background[call.call.id] = call
    state.unprompted_calls += 1
    state.track(call)
    append(state, event.seq, estimate(body.result))
    turn.failing_replies = 0


@transition
def call_cut(state: State, event: pb.Event, body: pb.CallCut) -> None:
    call = state.background[body.call_id]
    assert (call.guard_effect or call.tool_effect) and not call.question_id, "nothing to cut"
    call.guard_effect = call.tool_effect = end_effect(state, call.guard_effect or call.tool_effect)
    call.fatal |= body.fatal
    state.track(call)


@transition
def tool_finished(state: State, event: pb.Event, body: pb.ToolFinished) -> None:
    result = body.result
    call = state.background.pop(result.call_id, None) or state.turn.calls.pop(result.call_id)
    assert not (call.wait_id or call.question_id), "a call ended with a wait open"
    state.ready_calls.pop(result.call_id, None)
    state.working_calls.pop(result.call_id, None)
    end_effect(state, call.guard_effect or call.tool_effect)
    if child := state.children.get(call.child):
        child.abandoned_as = doubt.mark_of(call.call)
    if call.step:
        call_returned(state, call, result)
        if state.link is not None:
            state.link.add_doubts(doubt.tools_of(_left_in_doubt(call, result)))
        return
    if any(attachment.media_type == LARGE_RESULT for attachment in result.attachments):
        state.context.has_large_result = True
    if call.origin:
        assert state.ended_call is None, "an outcome that no turn brings"
        state.ended_call = call, result
        return
    turn = state.turn
    append(state, event.seq, estimate(result))
    turn.note_result(result)
    turn.in_doubt += _left_in_doubt(call, result)
    if result.outcome != pb.TOOL_OUTCOME_FAILED:
        turn.failing_replies = 0


def _left_in_doubt(call: OpenCall, result: pb.ToolResult) -> list[str]:
    own = [doubt.mark_of(call.call)] if result.outcome == pb.TOOL_OUTCOME_UNKNOWN else []
    return own + call.doubts_below


def take_outcome(state: State, seq: int, call_id: str) -> Outcome:
    """Such a turn passes no input guard, so it must follow the end of its call."""
    assert state.ended_call is not None, "the outcome of a call that has not ended"
    (call, result), state.ended_call = state.ended_call, None
    assert call.call.id == call_id and call.origin, "the outcome of another call"
    if in_doubt := _left_in_doubt(call, result):
        state.unknown_outcomes[seq] = in_doubt
        if len(state.unknown_outcomes) > MAX_IN_DOUBT:
            del state.unknown_outcomes[next(iter(state.unknown_outcomes))]
    return Outcome(call_id, call.origin.fingerprint, in_doubt)


def keep_agent(state: State) -> None:
    """Before the agent changes, each background call notes the one whose rules it goes on under."""
    state.earlier_agents[state.agent.name] = None
    for call in state.background.values():
        if call.origin and call.origin.agent is None:
            call.origin.agent = state.agent
