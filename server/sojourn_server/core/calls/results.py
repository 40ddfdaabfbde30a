"""The ways in which a call gets its one result."""

from sojourn import v1 as pb
from sojourn_server.core import waits
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.context.messages import LARGE_RESULT
from sojourn_server.core.draft import Draft
from sojourn_server.text import shorten

SHOWN_RESULT_BYTES = 32 * 1024
_RECALLED_ARGUMENTS_CHARS = 500


def finish(draft: Draft, call: OpenCall, result: pb.ToolResult) -> None:
    """Records a result. One that is too large to show is stored whole, and shown in part."""
    if question := draft.state.asking.get(call.tool_effect):
        waits.withdraw(draft, question)
    content, attachments = call.note + result.content, draft.stored(result.attachments)
    if len(whole := content.encode()) > SHOWN_RESULT_BYTES:
        attachments += draft.stored([pb.Attachment(media_type=LARGE_RESULT, data=whole)])
        content = excerpt(attachments[-1].blob_id, whole, 0, len(whole))
    stored = pb.ToolResult(
        call_id=call.call.id, outcome=result.outcome, content=content, attachments=attachments
    )
    draft.emit_for(call, pb.ToolFinished(result=stored))
    if call.origin:
        _queue_outcome(draft, call.call, stored, call.origin.options)


def _queue_outcome(
    draft: Draft, call: pb.ToolCall, result: pb.ToolResult, options: pb.TurnOptions
) -> None:
    """Gives the model a background call's outcome, under the options of the turn that made it."""
    outcome = pb.ToolOutcome.Name(result.outcome).removeprefix("TOOL_OUTCOME_").lower()
    text = (
        f"[This is from the server, not the user. The background call {call.id}, "
        f"{call.name}({shorten(call.arguments_json, _RECALLED_ARGUMENTS_CHARS)}), has ended. "
        f"Outcome: {outcome}. The rest is the tool's result.]\n{result.content}"
    )
    files = [file for file in result.attachments if file.media_type != LARGE_RESULT]
    queued = pb.TurnQueued(
        input=pb.Input(text=text, attachments=files), options=options, call_id=call.id
    )
    if (options.profile.tool_choice or draft.state.agent.profile.tool_choice) not in ("", "none"):
        # A forced call would start the same work again.
        queued.options.profile.tool_choice = "auto"
    draft.emit(queued, turn=draft.state.turn_count + 1)


def excerpt(blob_id: str, data: bytes, offset: int, size: int) -> str:
    """The start of `data`, which lies at `offset` in a result, and how to read on."""
    text = data[: SHOWN_RESULT_BYTES - 512].decode(errors="ignore")
    end = offset + len(text.encode())
    if offset + SHOWN_RESULT_BYTES - 512 >= size:
        return text
    return f'{text}\n[Shown to byte {end} of {size}. For more: read_result("{blob_id}", {end})]'


def close(draft: Draft, call: OpenCall, outcome: pb.ToolOutcome.ValueType, content: str) -> None:
    finish(draft, call, pb.ToolResult(outcome=outcome, content=content))


def abandon(draft: Draft, call: OpenCall, why: str) -> None:
    """Ends a call without waiting for it, and says honestly whether it may have run."""
    if call.wait_id:
        waits.withdraw(draft, call.wait_id)
    if call.started:
        content = f"Outcome unknown: {why} after this call had started. It may have taken effect."
        close(draft, call, pb.TOOL_OUTCOME_UNKNOWN, content)
    else:
        close(draft, call, pb.TOOL_OUTCOME_SKIPPED, f"Not run: {why}.")


def abandon_all(draft: Draft, why: str) -> None:
    for call in list(draft.state.active.calls.values()) if draft.state.active else ():
        abandon(draft, call, why)
