"""The ways in which a call gets its one result."""

from sojourn import v1 as pb
from sojourn_server.core import files, waits
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.context.messages import LARGE_RESULT, shown_files
from sojourn_server.core.draft import Draft
from sojourn_server.core.units import utf8
from sojourn_server.slices import pause
from sojourn_server.text import shorten

_RECALLED_ARGUMENTS_CHARS = 500


def finish(draft: Draft, call: OpenCall, result: pb.ToolResult) -> None:
    """Records a result, with the text of its files as part of its own.

    One that is too large to show is stored whole, and shown in part.
    """
    if call.question_id:
        waits.withdraw(draft, call.question_id)
    # A step's result is a value, which no model is shown.
    texts, attachments = [result.content if call.step else call.note + result.content], []
    pause()
    for file, reading in zip(result.attachments, draft.read(result.attachments), strict=True):
        if not reading.media:
            texts.append(reading.words)
        if reading.size:
            attachments.append(draft.stored(file, reading))
    content = "\n\n".join(filter(None, texts))
    if not call.step and (size := len(whole := utf8(content))) > files.EXCERPT_BYTES:
        blob_id = draft.store(whole)
        attachments.append(pb.Attachment(media_type=LARGE_RESULT, blob_id=blob_id, size=size))
        content = files.excerpt(blob_id, whole, 0, size)
    stored = pb.ToolResult(
        call_id=call.call.id, outcome=result.outcome, content=content, attachments=attachments
    )
    stored.links.extend(result.links)
    if call.step:
        # A file becomes words about it, and is no value.
        stored.inexact = result.inexact or bool(result.attachments)
    # Any other result quotes an error, a guard or a reviewer.
    if result.outcome == pb.TOOL_OUTCOME_SUCCEEDED and not call.note:
        stored.shown = is_shown(draft, call)
    if call.origin and (parcel := draft.secrets.get(call.origin.turn)):
        # The next turn to be queued is the one that brings the outcome.
        draft.secrets[draft.state.turn_count + 1] = parcel
    draft.emit_for(call, pb.ToolFinished(result=stored))
    if call.origin:
        queue_outcome(draft)


def is_shown(draft: Draft, call: OpenCall) -> bool:
    return draft.policy.shows_tool(draft.state.seen_by(call), call.call.name)


def queue_outcome(draft: Draft) -> None:
    """Gives the model a background call's outcome, under the options of the turn that made it.

    A copy of a journal may stop between a call's end and this.
    """
    if draft.state.ended_call is None:
        return
    ended, result = draft.state.ended_call
    call, options = ended.call, draft.state.options_of(ended)
    outcome = pb.ToolOutcome.Name(result.outcome).removeprefix("TOOL_OUTCOME_").lower()
    text = (
        f"The background call {call.id}, "
        f"{call.name}({shorten(call.arguments_json, _RECALLED_ARGUMENTS_CHARS)}), has ended. "
        f"Outcome: {outcome}. Its result:\n{result.content}"
    )
    message = pb.Input(text=text, attachments=shown_files(result), call_id=call.id)
    queued = pb.TurnQueued(input=message, options=options, call_id=call.id)
    if (options.profile.tool_choice or draft.state.agent.profile.tool_choice) not in ("", "none"):
        # A forced call would start the same work again.
        queued.options.profile.tool_choice = "auto"
    draft.emit(queued, turn=draft.state.turn_count + 1)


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
