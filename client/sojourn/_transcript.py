"""A session's journal as a conversation."""

import re
from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass, replace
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
    rewound: bool = False
    """Whether a rewind has taken it out of the conversation."""
    brought_in: bool = False
    """Whether it came with the history that the session was created with."""


class Transcript(list[Entry]):
    """A list of entries. A message that was queued stands where its turn began."""

    def __init__(self, session_id: str, entries: Iterable[Entry] = ()) -> None:
        super().__init__(entries)
        self.session_id = session_id

    def present(self) -> "Transcript":
        """Returns the conversation as it stands, without what was rewound."""
        return Transcript(self.session_id, (entry for entry in self if not entry.rewound))

    def markdown(self) -> str:
        """Returns the conversation as a Markdown document."""
        blocks = [f"# Session {self.session_id}"]
        names: dict[str, str] = {}
        for entry in self:
            mark = " (rewound)" if entry.rewound else ""
            if entry.role == "note":
                blocks.append(_quoted(entry.text))
            elif entry.role == "tool":
                result = entry.event.tool_finished.result
                outcome = enum_word(pb.ToolOutcome, result.outcome)
                blocks += [f"### Result of {names.get(result.call_id)} ({outcome}){mark}"]
                blocks += [_fenced(entry.text)]
            else:
                blocks += [f"## {entry.role.title()}{mark}", _quoted(entry.text)]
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
    marks = _Marks()
    async for event in events:
        kind = event.WhichOneof("kind")
        marks.take(event)
        if failed := event.turn_queued.retry_of:
            queued[event.turn] = Entry("note", f"Turn {failed} was retried.", event)
        elif call_id := event.turn_queued.call_id:
            queued[event.turn] = Entry("note", f"The model is told how {call_id} ended.", event)
        elif event.turn_queued.input.ByteSize():
            queued[event.turn] = _said(event.turn_queued.input, event)
        elif kind in ("turn_started", "turn_finished") and event.turn in queued:
            transcript.append(queued.pop(event.turn))
        if entry := _entry(event):
            transcript.append(entry)
    transcript.extend(queued.values())
    return Transcript(session_id, map(marks.marked, transcript))


class _Marks:
    def __init__(self) -> None:
        self._rewound: set[int] = set()
        self._brought_in: set[int] = set()
        self._turns_of_calls: dict[str, int] = {}

    def take(self, event: pb.Event) -> None:
        if event.HasField("turns_rewound"):
            self._rewound.update(range(event.turn, event.turns_rewound.last_turn + 1))
        elif event.HasField("call_deferred"):
            self._turns_of_calls[event.call_deferred.result.call_id] = event.turn
        elif event.turn_queued.brought_in:
            self._brought_in.add(event.turn)

    def marked(self, entry: Entry) -> Entry:
        """A background call's result has no turn, and goes with the one that made the call."""
        event = entry.event
        turn = event.turn or self._turns_of_calls.get(event.tool_finished.result.call_id, 0)
        return replace(entry, rewound=turn in self._rewound, brought_in=turn in self._brought_in)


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
        case "context_reset" if event.context_reset.for_iteration:
            return "The next iteration has a fresh context."
        case "context_reset":
            return f"The context was reset. {event.context_reset.summary}".strip()
        case "context_compacted":
            return f"The context was compacted. {event.context_compacted.summary}".strip()
        case "handed_off":
            return f"{event.handed_off.from_agent} handed off to {event.handed_off.agent.name}."
        case "call_deferred":
            return f"{event.call_deferred.result.call_id} goes on in the background."
        case "turns_rewound":
            return f"The conversation was rewound to before turn {event.turn}."
        case "history_brought_in":
            return "The conversation up to here was brought in."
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
