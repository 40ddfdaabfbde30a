"""Which fields of events hold what people, models and tools said, and what takes their place."""

import contextlib
from collections.abc import Container, Iterator, MutableMapping
from typing import Any

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core import schemas
from sojourn_server.slices import paced

REDACTED = "[redacted]"
_EMPTY_JSON = "{}"

REPLACED: dict[type[Message], tuple[str, ...]] = {
    pb.Input: ("text",),
    pb.AssistantMessage: ("text",),
    pb.ToolCall: ("arguments_json",),
    pb.ToolResult: ("content",),
    pb.TurnResult: ("text", "output_json"),
    pb.Failure: ("message",),
    pb.AnswerRejected: ("reason",),
    pb.GuardDecided: ("reason",),
    pb.Wait: ("reason",),
    pb.ReviewWait: ("answer_json", "evidence_json", "command"),
    pb.QuestionWait: ("text",),
    pb.WaitEnded: ("comment", "answer"),
    pb.ContextReset: ("summary",),
    pb.ContextCompacted: ("summary",),
    pb.HandedOff: ("reason",),
    pb.Order: ("answer",),
    pb.Plan: ("reason", "planner_state_json", "output_json"),
    pb.Signal: ("payload_json",),
    pb.Loop: ("reason",),
    pb.LoopFinished: ("reason",),
    pb.WorkflowOpened: ("input_json",),
    pb.AttemptOpened: ("inputs_json",),
    pb.Attempt: ("feedback", "answer_json"),
    pb.AttemptClosed: ("feedback",),
    pb.AnswerGiven: ("answer_json",),
    pb.CheckRecord: ("value_json",),
    pb.CheckVerdict: ("feedback",),
    pb.Citation: ("detail",),
    pb.FeedbackGiven: ("comment",),
    pb.PastCall: ("arguments", "result"),
    pb.PastCalls: (),
    pb.Annotated: (),
    pb.SessionCreated: (),
}
"""These keep a stand-in, since the fold and providers tell an empty field from a filled one."""
CLEARED: dict[type[Message], tuple[str, ...]] = {
    pb.Input: ("attachments",),
    pb.AssistantMessage: ("reasoning", "provider_state", "sources", "refusal"),
    pb.ToolCall: ("read_arguments_json", "left_out_json"),
    pb.ToolResult: ("attachments", "links"),
    pb.QuestionWait: ("choices",),
}


def parts_of(message: Message, *, shown: bool = False) -> Iterator[tuple[Any, bool]]:
    """Each part that can hold content, and whether it lies in a wait that is a child's."""
    shown |= isinstance(message, pb.Wait) and bool(message.child_session_id)
    if type(message) in REPLACED:
        yield message, shown
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for part in [value] if isinstance(value, Message) else paced(value):
                yield from parts_of(part, shown=shown)


def annotations_of(part: Any) -> MutableMapping[str, str]:
    """A title is often made from a message."""
    if isinstance(part, pb.Annotated):
        return part.values
    return part.annotations if isinstance(part, pb.SessionCreated) else {}


def texts_of(part: Any) -> list[str]:
    """What one part says, without the stand-ins of an earlier redaction."""
    values = [getattr(part, name) for name in REPLACED[type(part)]]
    values += annotations_of(part).values()
    if isinstance(part, pb.WaitEnded):
        values.append(part.arguments_json)
    texts = (v.decode(errors="replace") if isinstance(v, bytes) else v for v in values)
    return [text for text in texts if text not in ("", REDACTED, _EMPTY_JSON)]


def said_in(event: pb.Event) -> Iterator[str]:
    return (text for part, _ in parts_of(event) for text in texts_of(part))


def may_be_same(first: pb.Event, second: pb.Event) -> bool:
    """Whether they can be one event in two journals, of which either may have been redacted."""
    frames = [(e.WhichOneof("kind"), e.time, e.command_id, e.actor) for e in (first, second)]
    if frames[0] != frames[1]:
        return False
    said, also_said = set(said_in(first)), set(said_in(second))
    return not (said and also_said and said.isdisjoint(also_said))


def strings_in(arguments_json: str) -> Iterator[str]:
    """The arguments that are text, which other events repeat without their quotes."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        values = schemas.parse(arguments_json).values()
        yield from (value for value in values if value and isinstance(value, str))


def blank(part: Any) -> bool:
    """Takes the content out of one part, and says whether it had any."""
    had_files = bool(getattr(part, "attachments", None))
    changed = clear(part, *CLEARED.get(type(part), ()))
    for name in REPLACED[type(part)]:
        value, stand_in = getattr(part, name), _EMPTY_JSON if name.endswith("_json") else REDACTED
        if (value or had_files) and value != stand_in:
            setattr(part, name, b"" if isinstance(value, bytes) else stand_in)
            changed = True
    if changed and isinstance(part, pb.ContextCompacted | pb.ContextReset):
        part.redacted = True
    return changed


def blank_annotations(part: Any, texts: Container[str]) -> bool:
    """The same for the annotations that have one of these values."""
    annotations = annotations_of(part)
    for name in (names := [name for name, value in annotations.items() if value in texts]):
        annotations[name] = REDACTED
    return bool(names)


def blank_edit(review: pb.WaitEnded) -> bool:
    """The same for the arguments that a reviewer gave, which must stay equal to their call's."""
    changed = review.arguments_json not in ("", _EMPTY_JSON)
    if changed:
        review.arguments_json = _EMPTY_JSON
    return clear(review, "left_out_json") or changed


def clear(part: Message, *names: str) -> bool:
    """Says whether any of these fields was set."""
    filled = [name for name in names if getattr(part, name)]
    for name in filled:
        part.ClearField(name)
    return bool(filled)
