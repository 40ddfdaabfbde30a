"""Events of tool calls, and of the guards and waits that stand before calls and messages."""

from sojourn import v1 as pb
from sojourn_server.core.context import LARGE_RESULT, estimate
from sojourn_server.core.fold import context
from sojourn_server.core.fold.delegation import owner
from sojourn_server.core.fold.table import begin_step, end_step, spend, transition
from sojourn_server.core.fold.workflows import end_run_step
from sojourn_server.core.schemas import fingerprint
from sojourn_server.core.state import Call, State, Vetted


def call_of(wait: pb.Wait) -> pb.ToolCall:
    """The call that a wait is about. Its id is empty where there is none."""
    if wait.HasField("client_tool"):
        return wait.client_tool.call
    return wait.reconcile.call if wait.HasField("reconcile") else wait.review.call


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
    subject.step = begin_step(state, event)


@transition
def guard_decided(state: State, event: pb.Event, body: pb.GuardDecided) -> None:
    spend(state, event, body.usage)
    if subject := _subject(state, body.call_id, body.subject_seq):
        subject.step = end_step(state, subject.step)
        subject.verdict, subject.reason = body.verdict, body.reason
    if body.verdict == pb.VERDICT_BLOCK:
        _drop_message(state, body.subject_seq)


@transition
def wait_started(state: State, event: pb.Event, body: pb.WaitStarted) -> None:
    wait = body.wait
    assert wait.turn == state.turn.number, "a wait outside the active turn"
    if child := owner(state, wait.id):
        child.waits[wait.id] = wait
        return
    state.waits[wait.id] = wait
    if wait.step:
        run = state.flow.runs[wait.step]
        end_run_step(state, run)
        run.wait_id = wait.id
        spend(state, event, body.usage)
        run.delays += wait.HasField("expire_time")
    elif subject := _subject(state, call_of(wait).id, wait.review.subject_seq):
        assert not isinstance(subject, Call) or subject.call == call_of(wait), "another call"
        subject.wait_id = wait.id


@transition
def wait_ended(state: State, event: pb.Event, body: pb.WaitEnded) -> None:
    if state.link and any(wait.id == body.wait_id for wait in state.link.reported.waits):
        state.link.ended_waits[body.wait_id] = body.outcome
    if child := owner(state, body.wait_id):
        del child.waits[body.wait_id]
        return
    wait = state.waits.pop(body.wait_id)
    if wait.step:
        state.flow.runs[wait.step].wait_id = ""
        return
    approved = body.outcome == pb.WAIT_OUTCOME_APPROVED
    if wait.review.stage == pb.GUARD_STAGE_OUTPUT and not approved:
        state.turn.held = None
    if body.outcome in (pb.WAIT_OUTCOME_DENIED, pb.WAIT_OUTCOME_EXPIRED):
        _drop_message(state, wait.review.subject_seq)
    subject = _subject(state, call_of(wait).id, wait.review.subject_seq)
    if subject is None:
        return
    subject.wait_id = ""
    subject.approved |= approved
    if isinstance(subject, Call):
        subject.retry_ordered |= wait.HasField("reconcile")
        if approved:
            _note_approval(subject, body)


def _note_approval(call: Call, review: pb.WaitEnded) -> None:
    call.verdict = pb.VERDICT_UNSPECIFIED  # the arguments, or the guards, may have changed since
    if review.arguments_json:
        asked = call.call
        call.call = pb.ToolCall(id=asked.id, name=asked.name, arguments_json=review.arguments_json)
        call.note += f"[A reviewer changed the arguments to {review.arguments_json}]\n"
    if review.comment:
        call.note += f"[The reviewer said: {review.comment}]\n"


@transition
def tool_started(state: State, event: pb.Event, body: pb.ToolStarted) -> None:
    call = state.turn.calls[body.call.id]
    assert body.call == call.call, "another call"
    call.started, call.retry_ordered = True, False
    if body.child_session_id:
        call.child = body.child_session_id
        state.turn.children += 1
        return
    if not call.wait_id:
        call.step = begin_step(state, event)
        return
    claimed = pb.Wait()
    claimed.CopyFrom(state.waits[call.wait_id])
    claimed.client_tool.claimed = True
    claimed.expire_time.CopyFrom(body.expire_time)
    state.waits[call.wait_id] = claimed


@transition
def tool_finished(state: State, event: pb.Event, body: pb.ToolFinished) -> None:
    turn, result = state.turn, body.result
    call = turn.calls.pop(result.call_id)
    assert not call.wait_id, "a call ended with its wait open"
    end_step(state, call.step)
    context.append(state, event.seq, estimate(result))
    if any(attachment.media_type == LARGE_RESULT for attachment in result.attachments):
        state.context.has_large_result = True
    if result.outcome == pb.TOOL_OUTCOME_UNKNOWN:
        turn.in_doubt.append(fingerprint(call.call))
    else:
        turn.crashes = 0
    if result.outcome != pb.TOOL_OUTCOME_FAILED:
        turn.failing_replies = 0
