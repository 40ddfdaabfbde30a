"""Builds a reply from a stream of events. Each dialect says what its events mean."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.core.context.standing import ToolList
from sojourn_server.errors import Code
from sojourn_server.models.arguments import assembled
from sojourn_server.models.content import by_wire_name, json_object
from sojourn_server.models.endings import Ending, announces_calls, ending_of
from sojourn_server.models.failures import ProviderError, garbled
from sojourn_server.models.history import Slot
from sojourn_server.models.output import Output, too_large
from sojourn_server.models.prompt import Transient, Unanswered
from sojourn_server.models.sse import EventSplitter
from sojourn_server.slices import paced
from sojourn_server.text import shorten, valid

_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "x-amzn-requestid", "apim-request-id")
MAX_PARTS = 10_000
MAX_NOTE_CHARACTERS = 2000
_FINISHES = {Ending.CUT: pb.FINISH_REASON_LENGTH, Ending.FILTERED: pb.FINISH_REASON_REFUSED}

T = TypeVar("T")
Tokens = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)] | None


@dataclass(slots=True)
class StreamedToolCall:
    name: str
    arguments: list[str] = field(default_factory=list)
    id: str = ""
    cut: bool = False
    unclosed: bool = False  # The dialect marks the end of a call, and this one had none.
    extra: dict[str, Any] = field(default_factory=dict)


class Reader(ABC):
    def __init__(self, output: Output) -> None:
        self.output = output
        self.version = ""
        self.headers: Mapping[str, str] = {}
        self.secrets: list[str] = []
        """What the request carried, and what the provider's words must therefore not repeat."""
        self.begin_reply()
        self.begin_response()

    @property
    def request_id(self) -> str:
        return next(filter(None, map(self.headers.get, _REQUEST_ID_HEADERS)), "")

    def begin_reply(self) -> None:
        self.calls: list[StreamedToolCall] = []
        self.slots: list[Slot] = []
        self.refusal: list[str] = []
        self._sources: dict[tuple[str, str, str, int, int], None] = {}

    def begin_response(self) -> None:
        # A reply's own usage stays that of one request, since it also measures the context.
        self.usage: pb.Usage | None = None
        # `finish` is set once the model has stopped. Usage or an error may still follow, until
        # `ended`.
        self.finish: pb.FinishReason.ValueType | None = None
        self.ending = Ending.UNSTATED
        self.reason = ""
        self.ended = False
        self.began = False
        self._events = EventSplitter()

    @abstractmethod
    def read(self, data: bytes) -> None:
        """Takes one event. Raises ProviderError for one that reports a failure."""

    @abstractmethod
    def read_whole(self, body: bytes) -> None: ...

    def whole(self, body: bytes) -> None:
        """Takes a reply that came as plain JSON. Any other body leaves `finish` unset."""
        if body.lstrip().startswith(b"{"):
            # A body that does not decode may still be an error, which the caller can read.
            with contextlib.suppress(Transient):
                self.read_whole(body)
            self.output.flush()

    def needed(self) -> list[Slot]:
        """Returns the slots that describe this reply to its provider."""
        return self.slots

    def kept(self) -> list[Slot]:
        """Returns the slots to send back with this reply, or none if the message says it all."""
        slots = self.needed()
        if (inline := self.output.inline_reasoning) and (self.calls or self.output.length):
            first = next((i for i, s in enumerate(slots) if s.kind != "reasoning"), len(slots))
            slots = [*slots[:first], Slot("aside", text=inline), *slots[first:]]
        plain = all(
            s.kind in ("text", "call") and not s.id and "phase" not in s.wire for s in slots
        )
        return [] if plain else slots

    def feed(self, chunk: bytes) -> None:
        try:
            for data in self._events.feed(chunk):
                self.began = True
                if self.ended:
                    break
                if data == b"[DONE]":
                    self.done()
                else:
                    self.read(data)
        finally:
            self.output.flush()

    def done(self) -> None:
        self.ended = True

    def note_ending(self, reason: str, ending: Ending | None = None) -> None:
        ending = ending_of(reason) if ending is None else ending
        if ending > self.ending:
            self.ending, self.reason = ending, reason

    def stop(self) -> None:
        self.finish = _FINISHES.get(self.ending, pb.FINISH_REASON_STOP)

    def fail(self, error: Any) -> None:
        """Raises the error, unless it only follows a limit or a filter that ended the reply."""
        if self.ending < Ending.CUT:
            raise ProviderError(error)
        self.stop()

    def check_finished(self) -> None:
        """Raises for a bad ending. That waits for the stream's end, so that the usage is read."""
        if self.ending in (Ending.UNKNOWN, Ending.BROKEN):
            reason = shorten(valid(self.reason), 100)
            problem = f"The reply ended with {reason!r}, which does not mean success: try again."
            kind = (
                Unanswered if self.output.is_empty and self.ending is Ending.UNKNOWN else Transient
            )
            raise kind(Code.UNAVAILABLE, "UNFINISHED_REPLY", problem)

    def add_refusal(self, words: str) -> None:
        self.refusal.append(words)
        self.output.text.append(words)

    def add_source(self, url: Any, title: Any, quote: Any, start: int = 0, end: int = 0) -> None:
        url, title, quote = (valid(v) if isinstance(v, str) else "" for v in (url, title, quote))
        source = (url, title, shorten(quote, MAX_NOTE_CHARACTERS), start, end)
        if (url or title or quote) and source not in self._sources:
            self.output.count(100 + len(url) + len(title) + len(source[2]))
            self._sources[source] = None

    def open_text(self) -> Slot:
        self.add_slot(slot := Slot("text", gap=self.output.begin_text(), start=self.output.length))
        return slot

    def add_slot(self, slot: Slot) -> None:
        if len(self.slots) >= MAX_PARTS:
            raise too_large()
        self.slots.append(slot)

    def open_call(self, name: str | None) -> StreamedToolCall:
        self.add_slot(Slot("call"))
        self.output.count(len(name or ""))
        self.calls.append(call := StreamedToolCall(name or ""))
        return call

    def add_arguments(self, call: StreamedToolCall, piece: Any) -> None:
        if piece:
            # Some servers send the arguments as an object instead of as JSON text.
            text = piece if isinstance(piece, str) else json.dumps(piece, ensure_ascii=False)
            self.output.count(len(text))
            call.arguments.append(text)

    def message(self, tools: Sequence[pb.ToolDefinition]) -> pb.AssistantMessage:
        self.check_finished()
        finish = self.finish or pb.FINISH_REASON_STOP
        if self.refusal:
            finish = pb.FINISH_REASON_REFUSED
        elif finish == pb.FINISH_REASON_STOP and (self.calls or announces_calls(self.reason)):
            # If the calls never came, the text only leads up to them and is no answer.
            finish = pb.FINISH_REASON_TOOL_CALLS
        message = self.output.finish(finish)
        message.model_version = shorten(valid(self.version), 200)
        if self.usage is not None:
            message.usage.CopyFrom(self.usage)
        length = len(message.text) if self._sources else 0
        for url, title, quote, start, end in paced(self._sources):
            source = message.sources.add(url=url, title=title, quote=quote)
            if 0 <= start < end <= length:
                source.start, source.end = start, end
        if finish == pb.FINISH_REASON_REFUSED:
            words = valid("".join(self.refusal) or self.reason)
            message.refusal = shorten(words, MAX_NOTE_CHARACTERS)
        elif self.calls:
            self._add_calls(message, ToolList.of(tools).made(by_wire_name))
        return message

    def _add_calls(self, message: pb.AssistantMessage, tools: dict[str, pb.ToolDefinition]) -> None:
        streamed, self.calls = self.calls, []
        for call in paced(streamed):
            tool = tools.get(call.name)
            name = tool.name if tool else valid(call.name)
            text = valid("".join(call.arguments))
            cut = call.cut or self._may_be_cut(call, text, tool, last=call is streamed[-1])
            for index, arguments in enumerate([text] if cut else assembled(call.arguments)):
                if len(self.calls) >= MAX_PARTS:
                    raise too_large()
                self.calls.append(replace(call, extra={}) if index else call)
                message.tool_calls.add(name=name, arguments_json=arguments, incomplete=cut)

    def _may_be_cut(
        self, call: StreamedToolCall, text: str, tool: pb.ToolDefinition | None, *, last: bool
    ) -> bool:
        if self.ending is Ending.CUT:
            # An empty object may be a placeholder for the arguments that were to come.
            arguments = json_object(text)
            return arguments is None or (last and not arguments)
        if text.strip() or not (call.unclosed or (last and self.ending is Ending.UNSTATED)):
            return False
        # Nothing vouches for the end of this call, so it is whole only if its tool takes nothing.
        schema = (json_object(tool.parameters_json) if tool else None) or {}
        return any(map(schema.get, ("properties", "$ref", "allOf", "anyOf", "oneOf")))


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        try:
            return decoder.decode(data)
        except ValueError:
            # The standard parser also takes lone surrogates, NaN and raw control characters.
            lenient = json.loads(data.decode(errors="replace"), strict=False)
            event: T = msgspec.convert(lenient, decoder.type, strict=False)
            return event
    except (ValueError, RecursionError):
        raise garbled() from None


def convert(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except (ValueError, RecursionError):
        raise garbled() from None


def usage(
    input_tokens: Tokens, output_tokens: Tokens, cached: Tokens, written: Tokens, reasoning: Tokens
) -> pb.Usage | None:
    if not input_tokens and not output_tokens:
        return None
    return pb.Usage(
        input_tokens=max(input_tokens or 0, 0),
        output_tokens=max(output_tokens or 0, 0),
        cached_input_tokens=max(cached or 0, 0),
        cache_write_tokens=max(written or 0, 0),
        reasoning_tokens=max(reasoning or 0, 0),
    )
