"""The moves that many decisions share: opening and ending turns, calls and waits."""

from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb
from sojourn_server.core import orders
from sojourn_server.core.context import LARGE_RESULT
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import Call, Turn
from sojourn_server.core.units import timestamp
from sojourn_server.errors import Code

SHOWN_RESULT_BYTES = 32 * 1024


def queue_turn(draft: Draft, queued: pb.TurnQueued) -> None:
    draft.emit(queued, turn=draft.state.turn_count + 1)


def cut_reply(draft: Draft) -> None:
    """Keeps as much of the reply being streamed as the user may have seen."""
    partial = draft.partials.get(draft.state.turn.reply_step)
    if partial and (partial.text or partial.reasoning):
        reply = pb.AssistantMessage(
            text=partial.text,
            reasoning=partial.reasoning,
            finish_reason=pb.FINISH_REASON_INTERRUPTED,
            model=draft.state.model,
        )
        draft.emit(reply)


def steer_turn(draft: Draft, message: pb.Input, *, after_step: bool) -> None:
    if not after_step:
        cut_reply(draft)
    draft.emit(pb.TurnSteered(input=draft.stored_input(message), after_step=after_step))
    if after_step:
        return
    for call in [call for call in draft.state.turn.calls.values() if not call.started]:
        abandon_call(draft, call, "the user sent a new message first")
    for wait in list(draft.state.waits.values()):
        if wait.review.stage == pb.GUARD_STAGE_OUTPUT:
            end_wait(draft, wait.id, pb.WAIT_OUTCOME_WITHDRAWN)


def cancel_compaction(draft: Draft) -> None:
    if draft.state.compaction_step:
        failure = pb.Failure(code=Code.CANCELLED, reason="CANCELLED", message="it was cut short")
        draft.emit(pb.CompactionFailed(failure=failure))


def record_reply(draft: Draft, reply: pb.AssistantMessage) -> None:
    if reply.tool_calls:
        asked, reply = reply, pb.AssistantMessage()
        reply.CopyFrom(asked)
        for index, call in enumerate(reply.tool_calls):
            call.id = f"call_{draft.next_seq}_{index}"
    draft.emit(reply)


def finish_turn(
    draft: Draft,
    status: pb.TurnStatus.ValueType,
    failure: pb.Failure | None = None,
    output_json: str = "",
) -> None:
    """Ends the active turn and everything under it."""
    turn = draft.state.turn
    was_replying = bool(turn.reply_step)
    if status != pb.TURN_STATUS_COMPLETED:
        cut_reply(draft)
        cancel_compaction(draft)
        why = failure.message if failure else "the turn was cancelled"
        for call in list(turn.calls.values()):
            abandon_call(draft, call, why)
        for wait_id in list(draft.state.waits):
            end_wait(draft, wait_id, pb.WAIT_OUTCOME_WITHDRAWN)
        for child_id in list(draft.state.children):
            orders.cancel(draft, child_id)
    result = pb.TurnResult(
        status=status,
        text=turn.text,
        output_json=output_json,
        finish_reason=pb.FINISH_REASON_INTERRUPTED if was_replying else turn.finish_reason,
        usage=turn.usage,
        failure=failure,
    )
    draft.emit(pb.TurnFinished(result=result))


def fail_turn(draft: Draft, failure: pb.Failure) -> None:
    finish_turn(draft, pb.TURN_STATUS_FAILED, failure)


def cancel_turn(draft: Draft, turn: Turn) -> None:
    if turn is draft.state.active:
        finish_turn(draft, pb.TURN_STATUS_CANCELLED)
    else:
        result = pb.TurnResult(status=pb.TURN_STATUS_CANCELLED)
        draft.emit(pb.TurnFinished(result=result), turn=turn.number)


def finish_call(draft: Draft, call: Call, result: pb.ToolResult) -> None:
    """Gives a call its one result. One too large to show is stored whole."""
    content, attachments = call.note + result.content, draft.stored(result.attachments)
    if len(whole := content.encode()) > SHOWN_RESULT_BYTES:
        attachments += draft.stored([pb.Attachment(media_type=LARGE_RESULT, data=whole)])
        content = excerpt(attachments[-1].blob_id, whole, 0, len(whole))
    stored = pb.ToolResult(
        call_id=call.call.id, outcome=result.outcome, content=content, attachments=attachments
    )
    draft.emit(pb.ToolFinished(result=stored))


def excerpt(blob_id: str, data: bytes, offset: int, size: int) -> str:
    """The start of `data`, which lies at `offset` in a result, and how to read on."""
    text = data[: SHOWN_RESULT_BYTES - 512].decode(errors="ignore")
    end = offset + len(text.encode())
    if offset + SHOWN_RESULT_BYTES - 512 >= size:
        return text
    return f'{text}\n[Shown to byte {end} of {size}. For more: read_result("{blob_id}", {end})]'


def close_call(draft: Draft, call: Call, outcome: pb.ToolOutcome.ValueType, content: str) -> None:
    finish_call(draft, call, pb.ToolResult(outcome=outcome, content=content))


def abandon_call(draft: Draft, call: Call, why: str) -> None:
    """Ends a call without waiting for it, and says honestly whether it may have run."""
    if call.wait_id:
        end_wait(draft, call.wait_id, pb.WAIT_OUTCOME_WITHDRAWN)
    if call.started:
        content = f"Outcome unknown: {why} after this call had started. It may have taken effect."
        close_call(draft, call, pb.TOOL_OUTCOME_UNKNOWN, content)
    else:
        close_call(draft, call, pb.TOOL_OUTCOME_SKIPPED, f"Not run: {why}.")


def start_wait(draft: Draft, wait: pb.Wait, usage: pb.Usage | None = None) -> None:
    wait.id, wait.turn = f"wait_{draft.next_seq}", draft.state.turn.number
    draft.emit(pb.WaitStarted(wait=wait, usage=usage))


def end_wait(draft: Draft, wait_id: str, outcome: pb.WaitOutcome.ValueType) -> None:
    draft.emit(pb.WaitEnded(wait_id=wait_id, outcome=outcome))


def expiry(draft: Draft, seconds: float | None) -> Timestamp | None:
    return None if seconds is None else timestamp(draft.now_ms + round(seconds * 1000))


def may_start(draft: Draft) -> bool:
    """Whether a step of the active turn may begin. If a shutdown forbids it, notes that."""
    if draft.state.pause is not None:
        return False
    if draft.policy.draining and not draft.state.turn.suspended:
        draft.emit(pb.WorkSuspended())
    return not draft.policy.draining


def passes_checkpoint(draft: Draft, call_id: str = "") -> bool:
    """Whether a tool call, or with no id a model call, may go. If not, pauses before it."""
    turn = draft.state.turn
    source = turn.options if turn.options.HasField("checkpoints") else draft.state.agent
    wanted = source.checkpoints.before_tool if call_id else source.checkpoints.before_model
    if wanted and turn.passed_checkpoint != call_id:
        draft.emit(pb.SessionPaused(checkpoint=True, call_id=call_id))
        return False
    return True
