"""Which message an event stands for, how large it is, and where a context can be cut."""

from collections.abc import Container, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.text import shorten

Message = pb.Input | pb.AssistantMessage | pb.ToolResult

LARGE_RESULT = "text/plain; role=whole-result"
"""The media type of the attachment that holds the whole of a result too large to show."""
_ATTACHMENT_TOKENS = 1500
_WITHDRAWN_RESULT_CHARS = 500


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
    if isinstance(message, pb.Input) or (whole and not message.tool_calls):
        return None
    calls = [pb.ToolCall(id=c.id, name=c.name, arguments_json="{}") for c in message.tool_calls]
    return pb.AssistantMessage(text="[This reply is left out.]", tool_calls=calls)


def filler(message: Message) -> Message:
    """Harmless words of about the same size, which tell a refusal of size from one of content."""
    words = " the" * (len(text_of(message).encode()) // 4 + 1)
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
        if seq in chosen or calls & kept or getattr(message, "call_id", None) in owed:
            parts.append(message if seq in chosen else withdrawn(message, whole=True))
            owed |= calls
    return [part for part in parts if part is not None]


def carried_over(message: Message) -> pb.Input:
    """A skill that outlasts a compaction has lost its call, and so can no longer be a result."""
    if isinstance(message, pb.Input):
        return message
    return pb.Input(text=f"[A skill that you loaded earlier]\n{text_of(message)}")


def shown_files(message: Message) -> Sequence[pb.Attachment]:
    """The attachments that go to the model with a message."""
    if isinstance(message, pb.ToolResult):
        return [file for file in message.attachments if file.media_type.startswith("image/")]
    return message.attachments if isinstance(message, pb.Input) else ()


def without_files(message: Message) -> Message:
    if isinstance(message, pb.AssistantMessage):
        return message
    text = text_of(message) + "".join(f" [attached: {f.media_type}]" for f in message.attachments)
    if isinstance(message, pb.Input):
        return pb.Input(text=text)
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
        return "user"
    return "tool" if isinstance(message, pb.ToolResult) else "assistant"


def estimate(message: Message) -> int:
    """Estimates its tokens, erring high. The provider's count replaces that with the next reply."""
    size = len(text_of(message).encode()) // 3 + 4
    for file in () if isinstance(message, pb.AssistantMessage) else message.attachments:
        inline = isinstance(message, pb.Input) and file.media_type.startswith("text/")
        size += min(file.size or len(file.data), 2**32) // 3 if inline else _ATTACHMENT_TOKENS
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
