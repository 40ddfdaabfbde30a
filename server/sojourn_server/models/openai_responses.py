"""OpenAI's Responses API, used without server-side state."""

from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.models import content, schemas
from sojourn_server.models.content import Json, Media
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.endings import Ending, ending_of
from sojourn_server.models.failures import ProviderError
from sojourn_server.models.history import Part, Slot
from sojourn_server.models.output import GAP, Output, too_large
from sojourn_server.models.reader import (
    MAX_PARTS,
    Reader,
    StreamedToolCall,
    Tokens,
    convert,
    decode,
    usage,
)
from sojourn_server.text import valid


class Piece(msgspec.Struct, gc=False, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    annotations: list[Json] | None = None


class Item(msgspec.Struct, gc=False):
    type: str | None = None
    id: str | None = None
    status: str | None = None
    phase: str | None = None
    name: str | None = None
    arguments: Any = None
    content: list[Piece] | str | None = None
    summary: list[Piece] | None = None
    encrypted_content: str | None = None


class Details(msgspec.Struct, gc=False):
    cached_tokens: Tokens = None
    cache_write_tokens: Tokens = None
    reasoning_tokens: Tokens = None


class Usage(msgspec.Struct, gc=False):
    input_tokens: Tokens = None
    output_tokens: Tokens = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None


class Incomplete(msgspec.Struct, gc=False):
    reason: str | None = None


class Response(msgspec.Struct, gc=False):
    status: str | None = None
    model: str | None = None
    output: list[Json] | None = None
    usage: Usage | None = None
    incomplete_details: Incomplete | None = None
    error: Any = None


class Event(msgspec.Struct, gc=False):
    type: str | None = None
    output_index: int | None = None
    delta: Any = None
    content_index: int | None = None
    summary_index: int | None = None
    annotation: Json | None = None
    item: Json | None = None
    response: Response | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(Event)
_RESPONSE = msgspec.json.Decoder(Response)
_KINDS = ("message", "reasoning", "function_call")
# These items wait for an answer that Sojourn cannot give.
_UNANSWERABLE = (
    "computer_call",
    "local_shell_call",
    "apply_patch_call",
    "custom_tool_call",
    "mcp_approval_request",
)


class ResponsesReader(Reader):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._open_calls: dict[int | None, StreamedToolCall] = {}
        self._open_slots: dict[int | None, Slot] = {}
        self._asides: dict[int | None, list[str]] = {}
        self._streamed: set[int | None] = set()
        self._cut_message = False
        # Each part of an item is known by the item's index and its own.
        self._text_part: tuple[int | None, int] | None = None
        self._thought_part: tuple[int | None, int] | None = None
        self._starts: dict[tuple[int | None, int], int] = {}

    def read(self, data: bytes) -> None:
        event = decode(_EVENT, data)
        if event.error or event.type == "error":
            raise ProviderError(event.error or data)
        index = event.output_index
        if event.delta and type(event.delta) is str:
            self._extend(event, event.delta)
        elif event.type == "response.output_item.added" and event.item:
            if event.item.get("type") in _KINDS:
                self._open(index, convert(event.item, Item))
        elif event.type == "response.output_item.done" and event.item:
            self._close(index, event.item)
        elif event.annotation:
            self._cite((index, event.content_index or 0), event.annotation)
        elif event.type in ("response.completed", "response.incomplete", "response.failed"):
            self._end(event.type.removeprefix("response."), event.response or Response())

    def read_whole(self, body: bytes) -> None:
        response = decode(_RESPONSE, body)
        if response.output is not None:
            self._end("completed", response)

    def needed(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.kind != "reasoning" or slot.wire]

    def _extend(self, event: Event, delta: str) -> None:
        index = event.output_index
        match event.type:
            case "response.output_text.delta":
                self._say((index, event.content_index or 0), delta)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._think((index, event.summary_index or event.content_index or 0), delta)
            case "response.refusal.delta":
                self.refusal.append(delta)
                self._say((index, event.content_index or 0), delta)
            case "response.function_call_arguments.delta" if index in self._open_calls:
                self.add_arguments(self._open_calls[index], delta)
            case _:
                return
        self._streamed.add(index)

    def _say(self, part: tuple[int | None, int], text: str) -> None:
        if (aside := self._asides.get(part[0])) is not None:
            aside.append(GAP + text if aside and part != self._thought_part else text)
            self._think(part, text)
            return
        if part != self._text_part:
            self._text_part = part
            if len(self._starts) >= MAX_PARTS:
                raise too_large()
            gap = self.output.begin_text()
            self._starts[part] = self.output.length + len(GAP) * gap
        self.output.text.append(text)

    def _think(self, part: tuple[int | None, int], text: str) -> None:
        if part != self._thought_part:
            self._thought_part = part
            self.output.begin_reasoning()
        self.output.reasoning.append(text)

    def _cite(self, part: tuple[int | None, int], note: Json) -> None:
        if (offset := self._starts.get(part)) is not None:
            span = (note.get("start_index"), note.get("end_index"))
            start, end = (offset + at if isinstance(at, int) else offset for at in span)
            title = note.get("title") or note.get("filename")
            self.add_source(note.get("url"), title, note.get("content"), start, end)

    def _open(self, index: int | None, item: Item) -> None:
        if item.type == "function_call":
            call = self._open_calls[index] = self.open_call(item.name)
            call.unclosed = True
        elif item.type == "reasoning":
            self.add_slot(Slot("reasoning"))
        elif _is_commentary(item):
            self.add_slot(Slot("aside"))
            self._asides[index] = []
        elif index in self._streamed:  # Its text came before the item did.
            self.add_slot(Slot("text", start=self._starts.get((index, 0), 0)))
        else:
            self.open_text()
        self._open_slots[index] = self.slots[-1]

    def _close(self, index: int | None, wire: Json) -> None:
        """Takes a finished item, which corrects a call's deltas and supplies unstreamed text."""
        if wire.get("type") not in _KINDS:
            self._keep_hosted(wire)
            return
        item = convert(wire, Item)
        if index not in self._open_slots:
            self._open(index, item)
        slot = self._open_slots.pop(index)
        streamed = not self._streamed.isdisjoint((index, None))
        self._streamed -= {index, None}
        pieces = [Piece(text=item.content)] if isinstance(item.content, str) else item.content or []
        if slot.kind == "reasoning":
            self.output.count(len(item.encrypted_content or ""))
            slot.wire = _reasoning(item, pieces)
            for number, piece in enumerate(() if streamed else item.summary or pieces):
                self._think((index, number), piece.text or "")
            return
        slot.wire = {key: value for key in ("id", "phase") if (value := getattr(item, key))}
        if call := self._open_calls.pop(index, None):
            call.name = item.name or call.name
            call.cut, call.unclosed = item.status == "incomplete", item.status == "in_progress"
            if item.arguments and item.arguments != "".join(call.arguments):
                call.arguments.clear()
                self.add_arguments(call, item.arguments)
            return
        for number, piece in enumerate(pieces):
            if not streamed:
                self.refusal += filter(None, [piece.refusal])
                self._say((index, number), piece.text or piece.refusal or "")
            for note in piece.annotations or ():
                self._cite((index, number), note)
        if slot.kind == "aside":
            slot.text = valid("".join(self._asides.pop(index)))
        elif _is_commentary(item) and slot is self.slots[-1]:
            # Only the finished item says that what was streamed as the answer is commentary.
            slot.kind, slot.text = "aside", self.output.retract(slot.start)
        elif item.status == "incomplete":
            self._cut_message = True

    def _keep_hosted(self, item: Json) -> None:
        kind = str(item.get("type"))
        if kind in _UNANSWERABLE:
            self.note_ending(kind, Ending.BROKEN)
        elif kind.endswith(("_call", "_call_output", "_list_tools")):
            self.output.count(len(str(item)))
            self.add_slot(Slot("hosted", item))

    def _end(self, kind: str, response: Response) -> None:
        if used := response.usage:
            read, wrote = (
                used.input_tokens_details or Details(),
                used.output_tokens_details or Details(),
            )
            counts = (read.cached_tokens, read.cache_write_tokens, wrote.reasoning_tokens)
            self.usage = usage(used.input_tokens, used.output_tokens, *counts)
        status = (response.status or kind).lower()
        reason = (response.incomplete_details or Incomplete()).reason
        if reason or "incomplete" in (kind, status):
            self.note_ending(reason or "incomplete", max(ending_of(reason or ""), Ending.UNKNOWN))
        if (response.error or "failed" in (kind, status)) and self.ending < Ending.CUT:
            raise ProviderError(response.error or "the response failed")
        self.version = response.model or ""
        unseen = not self.slots and not self._streamed
        for index, item in enumerate(response.output or ()):
            if unseen or index in self._open_slots:
                self._close(index, item)
        self.note_ending(status)
        if self._cut_message and self.ending is Ending.WHOLE:
            self.note_ending("incomplete", Ending.CUT)
        self.ended = True
        self.stop()


def _is_commentary(item: Item) -> bool:
    return (item.phase or "final_answer").lower() != "final_answer"


def _reasoning(item: Item, pieces: list[Piece]) -> Json:
    """Returns a reasoning item as it is sent back. Its id is useless without the encrypted part."""
    wire: Json = {"content": msgspec.to_builtins(pieces)} if pieces else {}
    if item.encrypted_content:
        wire["encrypted_content"] = item.encrypted_content
        if item.id:
            wire["id"] = item.id
    return wire and {"type": "reasoning", "summary": msgspec.to_builtins(item.summary or [])} | wire


class OpenAIResponses(Dialect):
    api = "openai-responses"
    path = "/responses"
    reader = ResponsesReader
    symptoms: ClassVar = {
        Remedy.DROP_SUMMARY: r"reasoning\.summary|reasoning summaries",
        Remedy.DROP_INCLUDE: r"encrypted.content.{0,30}(not |un)supported|['\"`]include\b"
        r"|\binclude\b.{0,80}(supported|permitted|encrypted)|(parameter|argument|field)\W+include\b",
        Remedy.DROP_REASONING: r"encrypted.content|'reasoning'.{0,20}(item|without)"
        r"|'(rs|ws|fs|ci|ig|mcp)_",
    }

    def enforceable(self, schema_json: str) -> Json | None:
        return schemas.openai_format(schema_json)

    @staticmethod
    def declaration(name: str, schema: msgspec.Raw, about: Json) -> Json:
        return {"type": "function", "strict": False, "name": name, "parameters": schema} | about

    def fields(self, history: Sequence[object]) -> Json:
        prompt = self.prompt
        fields: Json = {"store": False}
        if Remedy.DROP_INCLUDE not in self.remedies:
            fields["include"] = ["reasoning.encrypted_content"]
        fields |= self.settings(
            temperature="temperature", top_p="top_p", max_output_tokens="max_output_tokens"
        )
        if effort := prompt.profile.reasoning_effort:
            fields["reasoning"] = {"effort": effort}
            if effort != "none" and Remedy.DROP_SUMMARY not in self.remedies:
                fields["reasoning"]["summary"] = "auto"
        if self.schema:
            fields["text"] = {"format": {"type": "json_schema"} | self.schema}
        if tools := self.tools():
            fields["tools"] = tools
            mode, name = self.tool_choice()
            if mode:
                fields["tool_choice"] = {"type": "function", "name": name} if name else mode
        if instructions := self.instructions():
            fields["instructions"] = instructions
        if prompt.cache_key:
            # All before this is the same for an agent's sessions, and so is its checksum.
            fields["prompt_cache_key"] = content.digest(prompt.cache_key, 32)
        return fields | {"input": history}

    def said(self, parts: list[Part]) -> list[Json]:
        # An item's id ties it to the reasoning before it, so both go back or neither does.
        tied = any(part.wire.get("type") == "reasoning" and "id" in part.wire for part in parts)
        items = []
        for wire, text, call in parts:
            item: Json = {
                key: value for key, value in wire.items() if tied or key != "id" or "type" in wire
            }
            if call is not None:
                item["type"], item["call_id"] = "function_call", content.wire_id(call.id)
                item["name"] = content.wire_name(call.name)
                item["arguments"] = self.arguments(call)
            elif text:
                item |= {"type": "message", "role": "assistant", "content": text}
                if "id" in item:
                    whole = [{"type": "output_text", "text": text, "annotations": []}]
                    item |= {"status": "completed", "content": whole}
            items.append(item)
        return items

    def heard(self, results: list[pb.ToolResult], parts: list[str | Media]) -> list[Json]:
        items: list[Json] = []
        for result in results:
            text, media = content.result_parts(result)
            item = {"type": "function_call_output", "call_id": content.wire_id(result.call_id)}
            items.append(item | {"output": _content([text, *media])})
        if parts:
            items.append({"type": "message", "role": "user", "content": _content(parts)})
        return items


def _content(parts: list[str | Media]) -> Any:
    return content.plain_text(parts) or [_part(part) for part in parts]


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.is_pdf:
        return {"type": "input_file", "filename": part.filename, "file_data": part.url}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}
