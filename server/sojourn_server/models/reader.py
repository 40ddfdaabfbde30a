"""Builds a reply from a stream of events. Each dialect says what its events mean."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.models.content import json_object, wire_name
from sojourn_server.models.failures import garbled
from sojourn_server.models.history import Slot
from sojourn_server.models.output import Output, too_large
from sojourn_server.models.sse import EventSplitter
from sojourn_server.text import valid

MAX_PARTS = 10_000

T = TypeVar("T")
Tokens = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)] | None


@dataclass(slots=True)
class StreamedToolCall:
    name: str
    arguments: list[str] = field(default_factory=list)
    id: str = ""
    cut: bool = False


class Reader(ABC):
    def __init__(self, output: Output) -> None:
        self.output = output
        self.calls: list[StreamedToolCall] = []
        self.slots: list[Slot] = []
        self.usage: pb.Usage | None = None
        # `finish` is set once the reply is whole. Usage or an error may still follow, until
        # `ended`.
        self.finish: pb.FinishReason.ValueType | None = None
        self.ended = False
        self.refused = False
        self.began = False
        self._events = EventSplitter()

    @abstractmethod
    def read(self, data: bytes) -> None:
        """Takes one event. Raises ProviderError for one that reports a failure."""

    def kept(self) -> list[Slot]:
        """Returns the slots to send back with this reply, or none if it holds no reasoning."""
        return self.slots if any(slot.kind == "reasoning" for slot in self.slots) else []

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
        refused = self.refused or self.finish == pb.FINISH_REASON_REFUSED
        at_limit = self.finish == pb.FINISH_REASON_LENGTH
        message = self.output.finish(self.finish or pb.FINISH_REASON_STOP)
        if self.usage is not None:
            message.usage.CopyFrom(self.usage)
        if refused:
            message.finish_reason = pb.FINISH_REASON_REFUSED
        elif self.calls:
            if not at_limit:
                message.finish_reason = pb.FINISH_REASON_TOOL_CALLS
            names = {wire_name(tool.name): tool.name for tool in tools}
            for call in self.calls:
                arguments = valid("".join(call.arguments))
                last = call is self.calls[-1]
                cut = call.cut or (at_limit and last and json_object(arguments) is None)
                if not cut and arguments.strip() in ("", "null"):
                    arguments = "{}"
                name = names.get(call.name) or valid(call.name)
                message.tool_calls.add(name=name, arguments_json=arguments, incomplete=cut)
        return message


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


def usage(input_tokens: Tokens, output_tokens: Tokens, cached_tokens: Tokens) -> pb.Usage | None:
    if not input_tokens and not output_tokens:
        return None
    return pb.Usage(
        input_tokens=max(input_tokens or 0, 0),
        output_tokens=max(output_tokens or 0, 0),
        cached_input_tokens=max(cached_tokens or 0, 0),
    )
