"""A session's journal as a conversation."""

import re
from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass
from typing import Literal

from sojourn import v1 as pb
from sojourn._reply import enum_word

Role = Literal["user", "assistant", "tool", "note"]


@dataclass(frozen=True)
class Entry:
    """One message, or a note on what happened between messages."""

    role: Role
    text: str
    event: pb.Event
    """The event that it comes from, with the position, the time and the turn."""
    attachments: tuple[pb.Attachment, ...] = ()
    tool_calls: tuple[pb.ToolCall, ...] = ()
    sources: tuple[pb.Source, ...] = ()


class Transcript(list[Entry]):
    """A list of entries. A message that was queued stands where its turn began."""

    def __init__(self, session_id: str, entries: Iterable[Entry] = ()) -> None:
        super().__init__(entries)
        self.session_id = session_id

    def markdown(self) -> str:
        """Returns the conversation as a Markdown document."""
        blocks = [f"# Session {self.session_id}"]
        names: dict[str, str] = {}
        for entry in self:
            if entry.role == "note":
                blocks.append(_quoted(entry.text))
            elif entry.role == "tool":
                result = entry.event.tool_finished.result
                outcome = enum_word(pb.ToolOutcome, result.outcome)
                blocks += [f"### Result of {names.get(result.call_id)} ({outcome})"]
                blocks += [_fenced(entry.text)]
            else:
                blocks += [f"## {entry.role.title()}", _quoted(entry.text)]
            if entry.sources:
                cited = (" ".join(f"{each.title} {each.url}".split()) for each in entry.sources)
                blocks += ["### Sources", _fenced("\n".join(dict.fromkeys(cited)))]
            for call in entry.tool_calls:
                names[call.id] = re.sub(r"[^\w.-]", "?", call.name)
                blocks += [f"### Call to {names[call.id]}", _fenced(call.arguments_json, "json")]
            for file in entry.attachments:
                blocks += [f"Attached: {file.media_type}, {file.blob_id}"]
                blocks += [_fenced(file.name)] if file.name else []
        return "\n\n".join(filter(None, blocks)) + "\n"


async def transcribe(session_id: str, events: AsyncIterable[pb.Event]) -> Transcript:
    transcript = Transcript(session_id)
    queued: dict[int, Entry] = {}
    async for event in events:
        kind = event.WhichOneof("kind")
        if failed := event.turn_queued.retry_of:
            queued[event.turn] = Entry("note", f"Turn {failed} was retried.", event)
        elif call_id := event.turn_queued.call_id:
            queued[event.turn] = Entry("note", f"The model is told how {call_id} ended.", event)
        elif event.turn_queued.HasField("input"):
            queued[event.turn] = _said(event.turn_queued.input, event)
        elif kind in ("turn_started", "turn_finished") and event.turn in queued:
            transcript.append(queued.pop(event.turn))
        if entry := _entry(event):
            transcript.append(entry)
    transcript.extend(queued.values())
    return transcript


def _said(said: pb.Input, event: pb.Event) -> Entry:
    return Entry("user", said.text, event, tuple(said.attachments))


def _entry(event: pb.Event) -> Entry | None:
    match event.WhichOneof("kind"):
        case "turn_steered":
            return _said(event.turn_steered.input, event)
        case "assistant_message":
            reply = event.assistant_message
            if reply.text or reply.tool_calls:
                calls, sources = tuple(reply.tool_calls), tuple(reply.sources)
                return Entry("assistant", reply.text, event, tool_calls=calls, sources=sources)
        case "tool_finished":
            result = event.tool_finished.result
            return Entry("tool", result.content, event, tuple(result.attachments))
    note = _note(event)
    return Entry("note", note, event) if note else None


def _note(event: pb.Event) -> str:
    result = event.turn_finished.result
    match event.WhichOneof("kind"):
        case "turn_finished" if result.status == pb.TURN_STATUS_FAILED:
            request_id = result.failure.provider_request_id
            suffix = f" (provider request id: {request_id})" if request_id else ""
            return f"The turn failed: {result.failure.message}{suffix}"
        case "turn_finished" if result.status == pb.TURN_STATUS_CANCELLED:
            return "The turn was cancelled."
        case "context_reset":
            return f"The context was reset. {event.context_reset.summary}".strip()
        case "context_compacted":
            return f"The context was compacted. {event.context_compacted.summary}".strip()
        case "handed_off":
            return f"{event.handed_off.from_agent} handed off to {event.handed_off.agent.name}."
        case "call_deferred":
            return f"{event.call_deferred.result.call_id} goes on in the background."
        case "anchor_set":
            return f"Anchor: {event.anchor_set.label}"
        case "session_forked":
            return f"Forked from {event.session_forked.parent.session_id}."
    return ""


def _quoted(text: str) -> str:
    """Quotes a message, so that its headings and unclosed fences cannot pose as another message."""
    return "\n".join(f"> {line}" if line else ">" for line in text.splitlines())


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
