"""Events of tool calls, and of the guards and waits that stand before calls and messages."""

import copy

from sojourn import v1 as pb
from sojourn_server.core.calls.state import OpenCall, Vetted
from sojourn_server.core.context.fold import append
from sojourn_server.core.context.messages import LARGE_RESULT, estimate
from sojourn_server.core.fold import begin_effect, end_effect, transition
from sojourn_server.core.schemas import fingerprint
from sojourn_server.core.state import State
from sojourn_server.core.workflows.fold import free_step, hold_step


def call_of(wait: pb.Wait) -> pb.ToolCall:
    """The call that a wait is about. Its id is empty where there is none."""
    return getattr(getattr(wait, wait.WhichOneof("kind") or ""), "call", None) or pb.ToolCall()


def _subject(state: State, call_id: str, seq: int) -> Vetted | None:
    if call_id:
        return state.turn.calls[call_id]
    return next((incoming for incoming in state.inbox if incoming.seq == seq), None)


def _drop_message(state: State, seq: int) -> None:
    state.inbox = [incoming for incoming in state.inbox if incoming.seq != seq]


@transition
def guard_started(state: State, event: pb.Event, body: pb.GuardStarted) -> None:
    subject = _subject(state, body.call_id, body.subject_seq)
    assert subject is not None, "a guard with nothing to judge"
    subject.guard_effect = begin_effect(state, event)


@transition
def guard_decided(state: State, event: pb.Event, body: pb.GuardDecided) -> None:
    if subject := _subject(state, body.call_id, body.subject_seq):
        subject.guard_effect = end_effect(state, subject.guard_effect)
        subject.verdict, subject.reason = body.verdict, body.reason
    if body.verdict == pb.VERDICT_BLOCK:
        _drop_message(state, body.subject_seq)


def hold_call(state: State, wait: pb.Wait) -> None:
    call = state.turn.calls[call_of(wait).id]
    assert call.call == call_of(wait), "a wait for another call"
    call.wait_id = wait.id


def free_call(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    call = state.turn.calls[call_of(wait).id]
    call.wait_id = ""
    call.retry_ordered |= wait.HasField("reconcile")
    if ended.outcome == pb.WAIT_OUTCOME_APPROVED:
        _note_approval(call, ended)


def _note_approval(call: OpenCall, review: pb.WaitEnded) -> None:
    # The guards judge it again, since they or the arguments may have changed during the review.
    call.approved, call.verdict = True, pb.VERDICT_UNSPECIFIED
    if review.arguments_json:
        asked = call.call
        call.call = pb.ToolCall(id=asked.id, name=asked.name, arguments_json=review.arguments_json)
        call.note += f"[A reviewer changed the arguments to {review.arguments_json}]\n"
    if review.comment:
        call.note += f"[The reviewer said: {review.comment}]\n"


def review_started(state: State, wait: pb.Wait) -> None:
    if wait.step:
        hold_step(state, wait)
    elif wait.review.call.id:
        hold_call(state, wait)
    elif message := _subject(state, "", wait.review.subject_seq):
        message.wait_id = wait.id


def review_ended(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    approved, review = ended.outcome == pb.WAIT_OUTCOME_APPROVED, wait.review
    if wait.step:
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
    call = state.turn.calls[body.call.id]
    assert body.call == call.call, "another call"
    call.started, call.retry_ordered = True, False
    if body.child_session_id:
        call.child = body.child_session_id
        state.turn.children += 1
    elif call.wait_id:
        claimed = state.waits[call.wait_id] = copy.deepcopy(state.waits[call.wait_id])
        claimed.client_tool.claimed = True
        claimed.expire_time.CopyFrom(body.expire_time)
    else:
        call.tool_effect = begin_effect(state, event)


@transition
def tool_finished(state: State, event: pb.Event, body: pb.ToolFinished) -> None:
    turn, result = state.turn, body.result
    call = turn.calls.pop(result.call_id)
    assert not call.wait_id, "a call ended with its wait open"
    end_effect(state, call.guard_effect or call.tool_effect)
    append(state, event.seq, estimate(result))
    turn.note_result(result)
    if any(attachment.media_type == LARGE_RESULT for attachment in result.attachments):
        state.context.has_large_result = True
    if result.outcome == pb.TOOL_OUTCOME_UNKNOWN:
        turn.in_doubt.append(fingerprint(call.call))
    else:
        turn.crashes = 0
    if result.outcome != pb.TOOL_OUTCOME_FAILED:
        turn.failing_replies = 0
