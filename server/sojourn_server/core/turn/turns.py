"""The moves that many decisions share: queueing, steering and ending a turn."""

from sojourn import v1 as pb
from sojourn_server.core import billing, waits
from sojourn_server.core.calls import arguments, results
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.delegation import orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.session import following
from sojourn_server.core.turn.state import Turn, TurnPhase
from sojourn_server.core.units import copied
from sojourn_server.errors import Code


def queue_turn(draft: Draft, queued: pb.TurnQueued) -> None:
    draft.emit(queued, turn=draft.state.turn_count + 1)


def start_turn(draft: Draft) -> None:
    following.catch_up(draft)
    state, turn = draft.state, draft.state.queue[0]
    if (loop := state.loops.get(turn.loop)) and loop.spec.fresh_context:
        draft.emit(pb.ContextReset(for_iteration=True))
    draft.emit(pb.TurnStarted(), turn=turn.number)


def steer_turn(draft: Draft, message: pb.Input, *, after_step: bool) -> None:
    if not after_step:
        cut_reply(draft)
    draft.emit(pb.TurnSteered(input=draft.stored_input(message), after_step=after_step))
    if after_step:
        return
    for call in [call for call in draft.state.turn.calls.values() if not call.started]:
        results.abandon(draft, call, "the user sent a new message first")
    for wait in list(draft.state.waits.values()):
        if wait.review.stage == pb.GUARD_STAGE_OUTPUT or (wait.turn and wait.HasField("question")):
            waits.withdraw(draft, wait.id)


def count_reply(draft: Draft, reply: pb.AssistantMessage) -> None:
    """Gives the reply its cost. The next event must hold it."""
    if (usage := billing.take_for_reply(draft, draft.state.turn.reply_effect)) is not None:
        reply.usage.CopyFrom(usage)


def record_reply(draft: Draft, reply: pb.AssistantMessage) -> None:
    if reply.reasoning and draft.policy.shows_reasoning(draft.state):
        (reply := copied(reply)).reasoning_shown = True
    if reply.tool_calls:
        reply = copied(reply)
        for index, call in enumerate(reply.tool_calls):
            call.id = f"call_{draft.next_seq}_{index}"
            call.shown = draft.policy.shows_tool(draft.state, call.name)
        arguments.note_readings(draft, reply)
    draft.emit(reply)


def cut_reply(draft: Draft) -> None:
    """Keeps as much of the reply being streamed as the user may have seen."""
    partial = draft.facts.partial_replies.get(draft.state.turn.reply_effect)
    if partial and (partial.text or partial.reasoning):
        reply = pb.AssistantMessage(
            text=partial.text,
            reasoning=partial.reasoning,
            finish_reason=pb.FINISH_REASON_INTERRUPTED,
            model=draft.state.model,
        )
        count_reply(draft, reply)
        record_reply(draft, reply)


def cancel_compaction(draft: Draft) -> None:
    if draft.state.compaction_effect:
        failure = pb.Failure(code=Code.CANCELLED, reason="CANCELLED", message="it was cut short")
        usage = billing.take(draft, draft.state.compaction_effect)
        draft.emit(pb.CompactionFailed(failure=failure, usage=usage))


def end_turn(
    draft: Draft,
    turn: Turn,
    status: pb.TurnStatus.ValueType,
    failure: pb.Failure | None = None,
    output_json: str = "",
) -> None:
    """Ends an open turn, and everything under it but its background calls."""
    state, phase = draft.state, turn.phase
    if phase is TurnPhase.QUEUED:
        result = pb.TurnResult(status=status, failure=failure)
        draft.emit(pb.TurnFinished(result=result), turn=turn.number)
        return
    if status != pb.TURN_STATUS_COMPLETED:
        cut_reply(draft)
        cancel_compaction(draft)
        results.abandon_all(draft, failure.message if failure else "the turn was cancelled")
        for wait in [wait for wait in state.waits.values() if wait.turn]:
            waits.withdraw(draft, wait.id)
        for child_id, child in list(state.children.items()):
            if child.call_id not in state.background:
                orders.cancel(draft, child_id)
    if draft.tabs:
        billing.note_turn(draft)
    # A failure cuts a reply only if one had begun, and `cut_reply` has then set the reason.
    cut = phase is TurnPhase.REPLYING and status == pb.TURN_STATUS_CANCELLED
    result = pb.TurnResult(
        status=status,
        text=turn.text,
        output_json=output_json,
        finish_reason=pb.FINISH_REASON_INTERRUPTED if cut else turn.finish_reason,
        usage=turn.usage,
        failure=failure,
        agent_revision="" if state.runs_workflow else state.agent.revision,
    )
    draft.emit(pb.TurnFinished(result=result))


def complete_turn(draft: Draft, output_json: str = "") -> None:
    end_turn(draft, draft.state.turn, pb.TURN_STATUS_COMPLETED, output_json=output_json)


def fail_turn(draft: Draft, failure: pb.Failure) -> None:
    end_turn(draft, draft.state.turn, pb.TURN_STATUS_FAILED, failure)


def cancel_turn(draft: Draft, turn: Turn) -> None:
    end_turn(draft, turn, pb.TURN_STATUS_CANCELLED)


def may_start(draft: Draft, call: OpenCall | None = None) -> bool:
    """Whether an effect may begin. If a shutdown forbids one of the turn, this notes that."""
    if draft.state.pause is not None:
        return False
    if draft.facts.draining and not (call and call.origin) and not draft.state.turn.suspended:
        draft.emit(pb.WorkSuspended())
    return not draft.facts.draining


def passes_checkpoint(draft: Draft, call_id: str = "") -> bool:
    """Whether a tool call, or with no id a model call, may go. If not, this pauses before it."""
    turn = draft.state.turn
    source = turn.options if turn.options.HasField("checkpoints") else draft.state.agent
    wanted = source.checkpoints.before_tool if call_id else source.checkpoints.before_model
    if wanted and turn.passed_checkpoint != call_id:
        draft.emit(pb.SessionPaused(checkpoint=True, call_id=call_id))
        return False
    return True
