"""Which message an event stands for, how large it is, and where a context can be cut."""

import re
from collections.abc import Container, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.core import files
from sojourn_server.core.context import past_calls
from sojourn_server.core.units import utf8_size
from sojourn_server.slices import paced, pause
from sojourn_server.text import shorten

Message = pb.Input | pb.AssistantMessage | pb.ToolResult

LARGE_RESULT = "text/plain; role=whole-result"
"""The media type of the attachment that holds the whole of a result too large to show."""
_MEDIA_TOKENS = 1500
_LABEL_TOKENS = 20
_WITHDRAWN_RESULT_CHARS = 500
# The first release recorded no `text_size`, and showed the text of these types alone.
_FIRST_RELEASE_TEXT = re.compile(r"text/.+|application/(.+\+)?(json|xml|yaml|toml)")


def message_of(event: pb.Event) -> Message | None:
    """What the model sees of an event that is in its context."""
    match event.WhichOneof("kind"):
        case "turn_queued":
            return event.turn_queued.input
        case "assistant_message":
            return event.assistant_message
        case "tool_finished":
            return event.tool_finished.result
        case "call_deferred":
            return event.call_deferred.result
        case "turn_steered":
            return event.turn_steered.input
        case "answer_rejected" if event.answer_rejected.no_answer:
            return pb.Input(text=event.answer_rejected.reason)
        case "answer_rejected":
            problem = event.answer_rejected.reason
            return pb.Input(text=f"That answer is not valid: {problem}\nSend only corrected JSON.")
        case "context_compacted":
            return _summary(event.context_compacted.summary)
        case "context_reset" if event.context_reset.summary:
            return _summary(event.context_reset.summary)
        case "turns_rewound" if event.turns_rewound.HasField("past_calls"):
            return pb.Input(text=past_calls.notice(event.turns_rewound.past_calls))
        case "session_faulted" if event.session_faulted.dropped:
            return pb.Input(text="[The server failed here. Tools may have run unseen.]")
    return None


def _summary(text: str) -> pb.Input:
    return pb.Input(text=f"[A summary of the conversation so far]\n{text}")


def withdrawn(message: Message, *, whole: bool) -> Message | None:
    """What is left of a message that a provider refused. A call keeps its result."""
    if isinstance(message, pb.ToolResult):
        start = "" if whole else shorten(message.content, _WITHDRAWN_RESULT_CHARS)
        content = f"{start}\n[The provider refused this result, so any more of it is left out.]"
        return pb.ToolResult(call_id=message.call_id, outcome=message.outcome, content=content)
    if isinstance(message, pb.Input) and message.text.startswith(past_calls.OPENING):
        return pb.Input(text=f"{past_calls.OPENING}]")
    if isinstance(message, pb.Input) or (whole and not message.tool_calls):
        return None
    calls = [pb.ToolCall(id=c.id, name=c.name, arguments_json="{}") for c in message.tool_calls]
    return pb.AssistantMessage(text="[This reply is left out.]", tool_calls=calls)


def filler(message: Message) -> Message:
    """Harmless words of about the same size, which tell a refusal of size from one of content."""
    words = " the" * (len(words_of(message).encode()) // 4 + 1)
    if isinstance(message, pb.ToolResult):
        return pb.ToolResult(call_id=message.call_id, outcome=message.outcome, content=words)
    if isinstance(message, pb.Input):
        return pb.Input(text=words)
    calls = [pb.ToolCall(id=c.id, name=c.name, arguments_json="{}") for c in message.tool_calls]
    return pb.AssistantMessage(text=words, tool_calls=calls)


def isolated(messages: Mapping[int, Message], chosen: Container[int]) -> list[Message]:
    """A valid conversation of these messages alone, with stand-ins for their calls and results."""
    kept = {m.call_id for s, m in messages.items() if s in chosen and isinstance(m, pb.ToolResult)}
    parts: list[Message | None] = []
    owed: set[str] = set()
    for seq, message in messages.items():
        calls = {call.id for call in getattr(message, "tool_calls", ())}
        is_owed = isinstance(message, pb.ToolResult) and message.call_id in owed
        if seq in chosen or calls & kept or is_owed:
            parts.append(message if seq in chosen else withdrawn(message, whole=True))
            owed |= calls
    return [part for part in parts if part is not None]


def carried_over(message: Message) -> pb.Input:
    """A skill that outlasts a compaction has lost its call, and so can no longer be a result."""
    if isinstance(message, pb.Input):
        return message
    return pb.Input(text=f"[A skill that you loaded earlier]\n{text_of(message)}")


def parts_of(message: Message) -> list[str | files.Reading]:
    """The text and the media that the model gets from a message whose files hold their data."""
    parts: list[str | files.Reading] = (
        [text] if (text := text_of(message)) and not text.isspace() else []
    )
    for reading in paced(map(files.read, shown_files(message))):
        if reading.media:
            parts += (reading.words, reading) if reading.name else (reading,)
        elif isinstance(message, pb.Input):
            parts.append(reading.words)
    return parts


def words_of(message: Message) -> str:
    """All the text that the model reads in such a message."""
    if not shown_files(message):
        return text_of(message)
    return "\n\n".join(part for part in parts_of(message) if isinstance(part, str))


def shown_files(message: Message) -> Sequence[pb.Attachment]:
    """The attachments that go with a message. A result's content has all but its media already."""
    if isinstance(message, pb.ToolResult):
        return [file for file in message.attachments if may_be_media(file)]
    return message.attachments if isinstance(message, pb.Input) else ()


def may_be_media(file: pb.Attachment) -> bool:
    """The first release stored an image under its stated type, whether right or wrong."""
    kind = "" if file.text_size else files.type_of(file)
    return kind.startswith(("image/", files.PDF)) and not kind.endswith("+xml")


def shown_size(file: pb.Attachment) -> int:
    """How many bytes of a file go to the model. Its data need not be at hand."""
    if file.shown_in_part:
        return files.EXCERPT_BYTES
    if file.text_size:
        return file.text_size
    is_shown = may_be_media(file) or _FIRST_RELEASE_TEXT.fullmatch(files.type_of(file))
    return file.size or len(file.data) if is_shown else 0


def without_files(message: Message) -> Message:
    if isinstance(message, pb.AssistantMessage):
        return message
    text = text_of(message)
    for file in shown_files(message):
        name, kind = files.plain_name(file.name), files.type_of(file)
        left_out = files.Reading(name, kind, file.size, problem="is left out from here on")
        text += f"\n\n{left_out.words}"
    if isinstance(message, pb.Input):
        return pb.Input(text=text, call_id=message.call_id)
    return pb.ToolResult(call_id=message.call_id, outcome=message.outcome, content=text)


def text_of(message: Message) -> str:
    if isinstance(message, pb.ToolResult):
        return message.content
    if isinstance(message, pb.Input) or not message.tool_calls:
        return message.text
    calls = (f"{call.name}({call.arguments_json})" for call in message.tool_calls)
    return "\n".join(filter(None, (message.text, *calls)))


def role_of(message: Message) -> str:
    if isinstance(message, pb.Input):
        return "tool" if message.call_id else "user"
    return "tool" if isinstance(message, pb.ToolResult) else "assistant"


def estimate(message: Message) -> int:
    """Estimates its tokens, erring high. The provider's count replaces that with the next reply."""
    pause()
    size = utf8_size(text_of(message)) // 3 + 4
    for file in shown_files(message):
        size += _MEDIA_TOKENS if may_be_media(file) else min(shown_size(file), 2**32) // 3
        size += len(file.name.encode()) // 3 + _LABEL_TOKENS
    return size


def cut_point(messages: Sequence[Message], keep_tokens: int) -> int:
    """How many messages to summarise so that about `keep_tokens` remain.

    A result never loses its call, and what the user has just said always remains.
    """
    cut = len(messages)
    while cut and isinstance(messages[cut - 1], pb.Input):
        cut -= 1
    kept = sum(map(estimate, messages[cut:]))
    for index in range(cut - 1, 0, -1):
        kept += estimate(messages[index])
        if kept > keep_tokens:
            break
        if not isinstance(messages[index], pb.ToolResult):
            cut = index
    return cut
