"""What is taken from a page's request, whatever its protocol: a message, and answers."""

import base64
import binascii
import contextlib
import re
import urllib.parse
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.transports.http.chat.transcript import OURS, Stage, Turn
from sojourn_server.transports.http.json_codec import has_more_values

MAX_VALUES = 400_000
MAX_ID_CHARS = 200
MAX_UNSENT = 32
STORED_FILE = "sojourn:"
"""With a blob's id after it, this is the URL of a file that the session has."""
NOTHING = msgspec.Raw(b"null")
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..")
_T = TypeVar("_T")


@dataclass(slots=True)
class Answer:
    """A call's result, an answer to a question, or a review."""

    text: str = ""
    is_refusal: bool = False
    review: pb.ReviewCommand | None = None


@dataclass(slots=True)
class HeldStep:
    reasoning: str = ""
    text: str = ""
    is_cut: bool = False
    """The page's protocol cannot go on with it."""


@dataclass(slots=True)
class Held:
    """What a page already has of one turn."""

    turn: int = 0
    steps: dict[int, HeldStep] = field(default_factory=dict)
    calls: dict[str, Stage] = field(default_factory=dict)
    steers: set[str] = field(default_factory=set)

    def within(self, turn: Turn) -> "Held":
        """Leaves out what the turn never had, so that a request cannot make a stream keep it."""
        return Held(
            turn.number,
            {index: self.steps[index] for index in range(len(turn.steps)) if index in self.steps},
            {call_id: self.calls[call_id] for call_id in turn.calls if call_id in self.calls},
            self.steers.intersection(each for step in turn.steps for each in step.steers),
        )


@dataclass(slots=True)
class Post:
    session_id: str
    request_id: str = ""
    """A retry has the same one. An AI SDK page may give none."""
    message_id: str = ""
    message: pb.Input | None = None
    earlier: dict[str, pb.Input] = field(default_factory=dict)
    """The user's messages just before it, oldest first. They may never have arrived."""
    may_be_edit: bool = False
    insists: bool = False
    """The page says that this is an edit, even if the message has had this content before."""
    regenerates: bool = False
    replaced_turn: int = 0
    """The turn whose reply is to be regenerated, if the page has named it."""
    answers: dict[str, Answer] = field(default_factory=dict)
    """By the id of a wait or of a call."""
    held: Held = field(default_factory=Held)
    tools: list[pb.ClientTool] | None = None
    secrets: dict[str, str] = field(default_factory=dict)


class Tool(msgspec.Struct):
    name: str = ""
    description: str = ""
    parameters: msgspec.Raw = NOTHING


def bad(problem: str) -> Fault:
    return Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", f"the request is not valid: {problem}")


def parsed_body(data: bytes, kind: type[_T]) -> _T:
    if len(data) > MAX_VALUES and has_more_values(data, MAX_VALUES):
        message = f"a request may have {MAX_VALUES:,} values: post only the last messages"
        raise Fault(Code.RESOURCE_EXHAUSTED, "TOO_LARGE", message)
    try:
        return parsed(data, kind)
    except Fault:
        if b"\\ud" not in data:
            raise
    # JavaScript can cut a character in half, and a page would post that again with each message.
    return parsed(_ESCAPES.sub(lambda found: found[1] or b"\\ufffd", data), kind)


def parsed(data: bytes | msgspec.Raw, kind: type[_T], place: str = "") -> _T:
    """A field that is unknown or `Raw` is skipped, and nothing is built for it."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise bad(f"{place}: {error}" if place else str(error)) from None
    except RecursionError:
        raise bad("it is nested too deeply") from None


def checked_id(place: str, given: str) -> str:
    if not 0 < len(given) <= MAX_ID_CHARS or not given.isprintable():
        raise invalid(place, f"must be 1 to {MAX_ID_CHARS} printable characters")
    return given


def unsent(given: Iterable[tuple[str, Callable[[], pb.Input]]]) -> dict[str, pb.Input]:
    """Takes the ids and the readers of the user's messages before the last, newest first.

    It keeps one more than may be unsent, since the journal may turn out to have that one.
    """
    found: dict[str, pb.Input] = {}
    for message_id, read in given:
        if OURS.fullmatch(message_id) or len(found) > MAX_UNSENT:
            break
        # A page keeps a message that was refused, and could otherwise never send another.
        with contextlib.suppress(Fault):
            found[checked_id("a message's id", message_id)] = read()
    return dict(reversed(found.items()))


def json_text(value: msgspec.Raw) -> str:
    try:
        return bytes(value).decode()
    except UnicodeError:
        raise bad("it is not UTF-8") from None


def begins(value: msgspec.Raw, mark: str) -> bool:
    return memoryview(value)[0] == ord(mark)


def as_text(value: msgspec.Raw) -> str:
    """A string as it is, and any other value as JSON."""
    return parsed(value, str) if begins(value, '"') else json_text(value)


def review(approved: bool, comment: str, arguments_json: str = "") -> pb.ReviewCommand:
    decision = pb.DECISION_APPROVE if approved else pb.DECISION_DENY
    return pb.ReviewCommand(decision=decision, comment=comment, arguments_json=arguments_json)


def client_tools(given: list[Tool] | dict[str, Tool] | None) -> list[pb.ClientTool] | None:
    if not given:
        return None
    if len(given) > checks.MAX_CLIENT_TOOLS:
        raise invalid("tools", f"holds more than {checks.MAX_CLIENT_TOOLS} tools")
    named = given.items() if isinstance(given, dict) else ((tool.name, tool) for tool in given)
    return [
        pb.ClientTool(
            name=name,
            description=tool.description,
            parameters_json="" if tool.parameters == NOTHING else json_text(tool.parameters),
            for_user=True,
        )
        for name, tool in named
    ]


def message_of(texts: Iterable[str], files: Iterable[pb.Attachment]) -> pb.Input:
    message = pb.Input(text="\n\n".join(texts))
    for file in files:
        if len(message.attachments) == checks.MAX_ATTACHMENTS:
            raise invalid("the message", f"has more than {checks.MAX_ATTACHMENTS} files")
        message.attachments.append(file)
    return message


def file_at(url: str, media_type: str, name: str) -> pb.Attachment:
    if url.startswith(STORED_FILE):
        blob_id = url.removeprefix(STORED_FILE)
        return pb.Attachment(media_type=media_type, name=name, blob_id=blob_id)
    head, comma, data = url.partition(",")
    if not (head.startswith("data:") and comma):
        raise invalid("a file", "must be a data: URL, since the server fetches no address")
    media_type = media_type or head.removeprefix("data:").removesuffix(";base64")
    if head.endswith(";base64"):
        return file_of(data, media_type, name)
    return pb.Attachment(media_type=media_type, name=name, data=urllib.parse.unquote_to_bytes(data))


def file_of(encoded: str, media_type: str, name: str) -> pb.Attachment:
    try:
        data = base64.b64decode(encoded, validate=True)
    except (binascii.Error, ValueError):
        raise invalid("a file", "is not valid base64") from None
    return pb.Attachment(media_type=media_type, name=name, data=data)


def json_value(text: str) -> Any:
    """The value that a text holds, or else the text."""
    try:
        compact = msgspec.json.encode(msgspec.json.decode(text))
    except (msgspec.MsgspecError, RecursionError):
        return text
    # The AI SDK would refuse the whole stream for one of these keys.
    return (
        text if b'"__proto__":' in compact or b'"prototype":' in compact else msgspec.Raw(compact)
    )
