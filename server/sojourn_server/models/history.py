"""Lays out any history as the strict alternation that every provider takes.

What the model *said* alternates with what it *heard*: the tool results and user messages between
two replies. Each of these is encoded once and kept on its last entry. A session's next request
goes on from the layout of its last, and visits only the entries that are new.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, NamedTuple

import msgspec

from sojourn import v1 as pb
from sojourn_server.core.context.prompt import Entry, LastRequest
from sojourn_server.models.content import Json, Media, input_parts, wire_id
from sojourn_server.models.output import GAP
from sojourn_server.models.writing import Encoded, items_of, with_long_texts
from sojourn_server.slices import PIECE_SIZE, paced, pause
from sojourn_server.text import valid

# This stands in where a provider needs a user message and the history has none.
NUDGE = "Continue."
_OUTCOME_NOTICE = "[A background call has ended.]"


class Slot(msgspec.Struct, omit_defaults=True):
    """The place of one part in a reply. The text and the calls are in the message itself."""

    # "hosted" is the work of a provider's own tool, and "aside" is text that is not the answer.
    kind: Literal["reasoning", "hosted", "aside", "text", "call"]
    wire: Json = {}
    start: int = 0  # A text part begins at this offset in the message's text.
    gap: bool = False  # A text part begins with a GAP that the model did not write.
    text: str = ""  # These are the words of an aside.
    id: str = ""  # This is the model's own id for a call, where it needs that back.


class ProviderState(msgspec.Struct, omit_defaults=True):
    """The contents of a message's `provider_state`."""

    api: str
    slots: list[Slot] = []
    # A fresh reply was made without the earlier reasoning, which must never be sent again.
    fresh: bool = False

    def encode(self) -> bytes:
        text = json.dumps(msgspec.to_builtins(self), ensure_ascii=False, separators=(",", ":"))
        return valid(text).encode()


class Part(NamedTuple):
    """A piece of text, a call, or else private work. `wire` is what the provider attached."""

    wire: Json
    text: str = ""
    call: pb.ToolCall | None = None

    @property
    def is_reasoning(self) -> bool:
        """The work of hosted tools counts too, since it is kept and dropped with the reasoning."""
        return not self.text and self.call is None


class Encoder(ABC):
    """The part of a dialect that writes the messages of a history."""

    api: str
    model: str
    # Two encoders that would encode an entry differently must have different variants.
    variant: str
    # While a history is laid out, this holds the ids that the model gave to its latest calls.
    own_ids: dict[str, str]

    def call_id(self, call_id: str) -> str:
        return self.own_ids.get(call_id) or wire_id(call_id)

    @abstractmethod
    def said(self, parts: list[Part]) -> list[Json]: ...

    @abstractmethod
    def heard(self, results: list[pb.ToolResult], parts: list[str | Media]) -> list[Json]: ...


_Wire = tuple[bytes, ...]
"""Some items of the request's array, after a comma."""


@dataclass(slots=True)
class _Said:
    variant: str
    wire: _Wire | None  # This is None for a blank reply, which is left out.
    without_reasoning: _Wire | None
    fresh: bool
    given_ids: dict[str, str]
    sent_ids: dict[str, str]


@dataclass(slots=True)
class _Heard:
    variant: str
    wire: _Wire
    earlier: list[Entry]
    sent_ids: dict[str, str]


@dataclass(slots=True)
class _Layout:
    """What a history's first entries come to."""

    variant: str
    entries: list[Entry] = field(default_factory=list)
    items: list[_Wire] = field(default_factory=list)
    plainer: dict[int, _Wire] = field(default_factory=dict)
    """By its index, what an item is without its reasoning."""
    taken: set[str] = field(default_factory=set)
    reply: Entry | None = None
    """The last one that is not blank. `ids` are those of its calls, and `run` has come since."""
    ids: dict[str, str] = field(default_factory=dict)
    run: list[Entry] = field(default_factory=list)
    encoded: Encoded | None = None

    def add(self, entries: Sequence[Entry], encoder: Encoder) -> None:
        self.entries += entries
        for entry in with_outcomes_as_results(entries):
            if type(message := entry.message) is not pb.AssistantMessage:
                self.run.append(entry)
                continue
            said = entry.cache
            if type(said) is not _Said or said.variant != self.variant:
                said = entry.cache = _said(message, encoder, {})
            if said.given_ids and (unique := _unique(said.given_ids, self.taken)) != said.sent_ids:
                said = entry.cache = _said(message, encoder, unique)
            if said.fresh:
                self.items, self.plainer = self.without_reasoning(), {}
            if said.wire is not None:
                self.items += (_heard(self.run, self.reply, encoder, self.ids), said.wire)
                self.run, self.reply, self.ids = [], entry, said.sent_ids
                if said.without_reasoning is not None:
                    self.plainer[len(self.items) - 1] = said.without_reasoning

    def without_reasoning(self) -> list[_Wire]:
        return list(map(self.plainer.get, range(len(self.items)), self.items))


def lay_out(
    entries: Sequence[Entry], encoder: Encoder, reasoning: bool, last: LastRequest
) -> Encoded:
    """Returns the items of the request's JSON array, which starts and ends with something heard."""
    # The layout is taken while it changes, since this may be cancelled or run twice at once.
    layout, last.layout = last.layout, None
    if not (
        type(layout) is _Layout
        and layout.variant == encoder.variant
        and entries[: len(layout.entries)] == layout.entries
    ):
        layout = _Layout(encoder.variant)
    layout.add(entries[len(layout.entries) :], encoder)
    items = layout.items if reasoning else layout.without_reasoning()
    pieces = [*chain.from_iterable(items), *_heard(layout.run, layout.reply, encoder, layout.ids)]
    layout.encoded, last.layout = Encoded(pieces[1:], layout.encoded), layout
    return layout.encoded


def with_outcomes_as_results(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Gives a background call's outcome the role of a result, which no user's words can take."""
    for entry in entries:
        if type(message := entry.message) is not pb.Input or not message.call_id:
            yield entry
            continue
        if type(entry.cache) is not list:
            arguments = json.dumps({"id": message.call_id, "offset": 0})
            call = pb.ToolCall(id=f"{message.call_id}_end", name="read_result")
            call.arguments_json = arguments
            result = pb.ToolResult(call_id=call.id, outcome=pb.TOOL_OUTCOME_SUCCEEDED)
            result.content = message.text
            result.attachments.extend(message.attachments)
            asked = pb.AssistantMessage(tool_calls=[call])
            entry.cache = [Entry(pb.Input(text=_OUTCOME_NOTICE)), Entry(asked), Entry(result)]
        yield from entry.cache


def _unique(given: dict[str, str], taken: set[str]) -> dict[str, str]:
    """Renumbers each id of the form NAME:NUMBER that an earlier call has taken."""
    unique = {}
    for call_id, own in given.items():
        name, number, free = own.rpartition(":")[0], len(taken), own
        while free in taken:
            free, number = f"{name}:{number}", number + 1
        taken.add(free)
        unique[call_id] = free
    return unique


def _wire(items: list[Json]) -> _Wire:
    return b",", *items_of(items)


def _heard(run: list[Entry], reply: Entry | None, encoder: Encoder, ids: dict[str, str]) -> _Wire:
    if not run:
        return _wire(encoder.heard([], [NUDGE]))
    *run, last = run
    heard = last.cache
    if (
        type(heard) is _Heard
        and heard.variant == encoder.variant
        and heard.earlier == run
        and heard.sent_ids == ids
    ):
        return heard.wire
    encoder.own_ids = ids
    results: dict[str, pb.ToolResult] = {}
    parts: list[str | Media] = []
    for entry in paced((*run, last)):
        entry.cache = None
        if isinstance(entry.message, pb.ToolResult):
            results[entry.message.call_id] = entry.message
        elif isinstance(entry.message, pb.Input):
            parts += input_parts(entry.message)
    ordered = []
    if results and reply and isinstance(reply.message, pb.AssistantMessage):
        # Some chat templates pair results with calls by position.
        ordered = [results[call.id] for call in reply.message.tool_calls if call.id in results]
    items = encoder.heard(ordered, parts if parts or ordered else [NUDGE])
    is_long = any(len(part) > PIECE_SIZE for part in parts)
    wire = _wire(with_long_texts(items) if is_long else items)
    last.cache = _Heard(encoder.variant, wire, run, ids)
    return wire


def _said(message: pb.AssistantMessage, encoder: Encoder, ids: dict[str, str]) -> _Said:
    pause()
    state = _state(message, encoder)
    slots = (slot for slot in state.slots if slot.kind == "call")
    given = {call.id: s.id for call, s in zip(message.tool_calls, slots, strict=False) if s.id}
    encoder.own_ids = ids = ids or given
    parts = parts_of(message, state.slots)
    plain = [part for part in parts if not part.is_reasoning]
    wire = _wire(encoder.said(parts)) if plain else None
    without_reasoning = _wire(encoder.said(plain)) if len(plain) < len(parts) else None
    return _Said(encoder.variant, wire, without_reasoning, state.fresh, given, ids)


def _state(message: pb.AssistantMessage, encoder: Encoder) -> ProviderState:
    """Returns a message's state if this model made it, and otherwise an empty one.

    An imported session can hold anything here, so a state that does not decode is ignored.
    """
    if message.provider_state and message.model == encoder.model:
        try:
            state = msgspec.json.decode(message.provider_state, type=ProviderState)
        except (ValueError, RecursionError):
            return ProviderState(encoder.api)
        if state.api == encoder.api:
            return state
    return ProviderState(encoder.api)


def parts_of(message: pb.AssistantMessage, slots: list[Slot]) -> list[Part]:
    """Puts the text and the calls back among the reasoning, in the order that they came."""
    text, calls = message.text, iter(message.tool_calls)
    ends = iter([slot.start for slot in slots if slot.kind == "text"][1:])
    parts = []
    start = hosted = 0
    for slot in slots:
        if slot.kind in ("reasoning", "hosted"):
            parts.append(Part(slot.wire))
            hosted = len(parts) if slot.kind == "hosted" else hosted
        elif slot.kind == "aside":
            if slot.text.strip():
                parts.append(Part(slot.wire, slot.text))
        elif slot.kind == "text":
            end = next(ends, len(text))
            if text[start:end].strip():
                parts.append(Part(slot.wire, text[start:end].removeprefix(GAP * slot.gap)))
            start = end
        elif (call := next(calls, None)) is not None:
            parts.append(Part(slot.wire, call=call))
    if text[start:].strip():
        parts.append(Part({}, text[start:]))
    parts += (Part({}, call=call) for call in calls)
    # Providers refuse reasoning that nothing follows.
    while len(parts) > hosted and parts[-1].is_reasoning:
        parts.pop()
    return parts
