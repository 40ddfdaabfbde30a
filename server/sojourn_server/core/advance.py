"""What follows from the state alone. It runs after every decision, and after waking."""

from sojourn import v1 as pb
from sojourn_server.core import delegation, limits, loops, schemas, turns, workflows
from sojourn_server.core.calls import advance_calls
from sojourn_server.core.context import HOPELESS
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import output_schema
from sojourn_server.errors import Code

COMPACT_AT = 0.8  # of the model's window


def advance(draft: Draft) -> None:
    state, seen = draft.state, -1
    while seen != state.last_seq:
        seen = state.last_seq
        if state.loops:
            loops.advance_loops(draft)
        if state.runs_workflow:
            workflows.advance_workflow(draft)
        elif state.active:
            _advance_turn(draft)
        elif state.queue and state.pause is None and not state.compaction_step:
            draft.emit(pb.TurnStarted(), turn=state.queue[0].number)
    if state.link is not None:
        delegation.report_if_changed(draft, state.link)


def _advance_turn(draft: Draft) -> None:
    state, turn = draft.state, draft.state.turn
    if turn.reply_step or turn.held is not None or state.compaction_step:
        return
    if not _has_its_config(draft):
        return
    if turn.answered and not state.inbox:
        _conclude(draft)
    elif not state.turn_is_working and (failure := limits.exhausted(state, draft.policy)):
        turns.fail_turn(draft, failure)
    elif turn.calls:
        advance_calls(draft)
    elif not _inbox_cleared(draft) or not turns.may_start(draft):
        return
    elif _nearly_full(draft):
        draft.emit(pb.CompactionStarted(cause=pb.COMPACTION_CAUSE_NEARLY_FULL))
    elif turns.passes_checkpoint(draft):
        draft.emit(pb.ReplyStarted())


def _has_its_config(draft: Draft) -> bool:
    """Keeps one provider wait open for as long as the session's agent or provider is gone."""
    missing, waiting = draft.policy.missing(draft.state), False
    for wait in list(draft.state.waits.values()):
        if wait.HasField("provider"):
            waiting = wait.provider.name == missing
            if not waiting:
                turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)
    if missing and not waiting:
        reason = f"{missing} is not in the server's config: put it back, or update the session"
        turns.start_wait(draft, pb.Wait(reason=reason, provider=pb.ProviderWait(name=missing)))
    return missing is None


def _inbox_cleared(draft: Draft) -> bool:
    """Whether the model may see the new messages. If not, asks for what the first one lacks."""
    guarded = bool(draft.policy.agent(draft.state).input_guards)
    for incoming in draft.state.inbox:
        if incoming.step or incoming.wait_id:
            return False
        if guarded and not incoming.verdict:
            if turns.may_start(draft):
                draft.emit(pb.GuardStarted(subject_seq=incoming.seq))
            return False
        if incoming.verdict == pb.VERDICT_REVIEW and not incoming.approved:
            review = pb.ReviewWait(stage=pb.GUARD_STAGE_INPUT, subject_seq=incoming.seq)
            turns.start_wait(draft, pb.Wait(reason=incoming.reason, review=review))
            return False
    return True


def _nearly_full(draft: Draft) -> bool:
    context, window = draft.state.context, draft.policy.window(draft.state)
    new = sum(incoming.tokens for incoming in draft.state.inbox)
    if new > window * HOPELESS:  # no summary could make room, so the history is left alone
        return False
    size = context.tokens + new
    # Without enough that is new since the last attempt, another would gain nothing, and loop.
    return size > window * COMPACT_AT and context.fresh_tokens > window // 10


def _conclude(draft: Draft) -> None:
    turn = draft.state.turn
    if not (schema := output_schema(draft.state, turn.options)):
        turns.finish_turn(draft, pb.TURN_STATUS_COMPLETED)
        return
    answer = schemas.unfenced(turn.text)
    if (problem := schemas.problem_with(answer, schema)) is None:
        turns.finish_turn(draft, pb.TURN_STATUS_COMPLETED, output_json=answer)
    elif turn.repairs < draft.policy.agent(draft.state).repairs:
        draft.emit(pb.AnswerRejected(reason=problem))
    else:
        message = f"the answer does not fit the output schema: {problem}"
        failure = pb.Failure(
            code=Code.FAILED_PRECONDITION, reason="INVALID_OUTPUT", message=message
        )
        turns.fail_turn(draft, failure)
