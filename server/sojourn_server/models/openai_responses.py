"""OpenAI's Responses API, used without server-side state."""

from typing import Any, ClassVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.models import content, schemas
from sojourn_server.models.content import Json, Media
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.failures import ProviderError
from sojourn_server.models.history import Part, Slot
from sojourn_server.models.output import Output
from sojourn_server.models.reader import Reader, StreamedToolCall, Tokens, decode, usage


class Piece(msgspec.Struct, gc=False, omit_defaults=True):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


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


class InputDetails(msgspec.Struct, gc=False):
    cached_tokens: Tokens = None


class Usage(msgspec.Struct, gc=False):
    input_tokens: Tokens = None
    output_tokens: Tokens = None
    input_tokens_details: InputDetails | None = None


class Incomplete(msgspec.Struct, gc=False):
    reason: str | None = None


class Response(msgspec.Struct, gc=False):
    status: str | None = None
    output: list[Item] | None = None
    usage: Usage | None = None
    incomplete_details: Incomplete | None = None
    error: Any = None


class Event(msgspec.Struct, gc=False):
    type: str | None = None
    output_index: int | None = None
    delta: Any = None
    item: Item | None = None
    response: Response | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(Event)


class ResponsesReader(Reader):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._open_calls: dict[int | None, StreamedToolCall] = {}
        self._open_slots: dict[int | None, Slot] = {}
        self._streamed: set[int | None] = set()

    def read(self, data: bytes) -> None:
        event = decode(_EVENT, data)
        if event.error or event.type == "error":
            raise ProviderError(event.error or data)
        index = event.output_index
        if event.delta and type(event.delta) is str:
            self._extend(event.type, index, event.delta)
        elif event.type == "response.output_item.added" and event.item:
            self._open(index, event.item)
        elif event.type == "response.output_item.done" and event.item:
            self.output.count(len(event.item.encrypted_content or ""))
            self._close(index, event.item)
        elif event.type in ("response.completed", "response.incomplete", "response.failed"):
            self._end(event.type, event.response or Response())

    def kept(self) -> list[Slot]:
        slots = [slot for slot in self.slots if slot.kind != "reasoning" or slot.wire]
        needed = any(slot.kind == "reasoning" or "phase" in slot.wire for slot in slots)
        return slots if needed else []

    def _extend(self, kind: str | None, index: int | None, delta: str) -> None:
        match kind:
            case "response.output_text.delta":
                self.output.text.append(delta)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.output.reasoning.append(delta)
            case "response.refusal.delta":
                self.refused = True
                self.output.text.append(delta)
            case "response.function_call_arguments.delta" if index in self._open_calls:
                self.add_arguments(self._open_calls[index], delta)
            case _:
                return
        self._streamed.add(index)

    def _open(self, index: int | None, item: Item) -> None:
        if item.type == "function_call":
            self._open_calls[index] = self.open_call(item.name)
        elif item.type == "message":
            self.add_slot(Slot("text", start=self.output.length))
        elif item.type == "reasoning":
            self.add_slot(Slot("reasoning"))
        else:
            return
        self._open_slots[index] = self.slots[-1]

    def _close(self, index: int | None, item: Item) -> None:
        """Takes a finished item, which corrects a call's deltas and supplies unstreamed text."""
        if index not in self._open_slots:
            self._open(index, item)
        if (slot := self._open_slots.pop(index, None)) is None:
            return
        streamed = not self._streamed.isdisjoint((index, None))
        self._streamed -= {index, None}
        pieces = [Piece(text=item.content)] if isinstance(item.content, str) else item.content or []
        if slot.kind == "reasoning":
            slot.wire = _reasoning(item, pieces)
            if not streamed:
                self.output.reasoning += (piece.text or "" for piece in item.summary or pieces)
            return
        slot.wire = {key: value for key in ("id", "phase") if (value := getattr(item, key))}
        if call := self._open_calls.pop(index, None):
            call.name = item.name or call.name
            call.cut = item.status == "incomplete"
            if item.arguments and item.arguments != "".join(call.arguments):
                call.arguments.clear()
                self.add_arguments(call, item.arguments)
        elif not streamed:
            self.refused |= any(piece.refusal for piece in pieces)
            self.output.text += (piece.text or piece.refusal or "" for piece in pieces)

    def _end(self, kind: str, response: Response) -> None:
        if response.error or kind == "response.failed" or response.status == "failed":
            raise ProviderError(response.error or "the response failed")
        unseen = not self.slots and not self._streamed
        for index, item in enumerate(response.output or ()):
            if unseen or index in self._open_slots:
                self._close(index, item)
        if used := response.usage:
            cached = used.input_tokens_details.cached_tokens if used.input_tokens_details else 0
            self.usage = usage(used.input_tokens, used.output_tokens, cached)
        self.ended = True
        if kind != "response.incomplete" and response.status != "incomplete":
            self.finish = pb.FINISH_REASON_STOP
        elif response.incomplete_details and response.incomplete_details.reason == "content_filter":
            self.finish = pb.FINISH_REASON_REFUSED
        else:
            self.finish = pb.FINISH_REASON_LENGTH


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
        Remedy.DROP_REASONING: r"encrypted.content|'reasoning'.{0,20}(item|without)|'rs_",
    }

    def enforceable(self, schema_json: str) -> Json | None:
        return schemas.openai_format(schema_json)

    def fields(self, history: list[msgspec.Raw]) -> Json:
        prompt = self.prompt
        fields: Json = {"store": False, "include": ["reasoning.encrypted_content"]}
        fields |= self.settings(
            temperature="temperature", top_p="top_p", max_output_tokens="max_output_tokens"
        )
        if effort := prompt.profile.reasoning_effort:
            fields["reasoning"] = {"effort": effort}
            if effort != "none" and Remedy.DROP_SUMMARY not in self.remedies:
                fields["reasoning"]["summary"] = "auto"
        if prompt.cache_key:
            fields["prompt_cache_key"] = content.digest(prompt.cache_key, 32)
        if self.schema:
            fields["text"] = {"format": {"type": "json_schema"} | self.schema}
        if prompt.tools:
            fields["tools"] = [
                {"type": "function", "strict": False} | schemas.declaration(tool, "parameters")
                for tool in prompt.tools
            ]
            mode, name = self.tool_choice()
            if mode:
                fields["tool_choice"] = {"type": "function", "name": name} if name else mode
        if self.instructions:
            fields["instructions"] = self.instructions
        return fields | {"input": history}

    def said(self, parts: list[Part]) -> list[Json]:
        # An item's id ties it to the reasoning before it, so both go back or neither does.
        tied = any(part.is_reasoning and "id" in part.wire for part in parts)
        items = []
        for wire, text, call in parts:
            item: Json = {key: value for key, value in wire.items() if tied or key != "id"}
            if call is not None:
                item["type"], item["call_id"] = "function_call", content.wire_id(call.id)
                item["name"] = content.wire_name(call.name)
                item["arguments"] = content.arguments_of(call)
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
    if part.type == content.PDF:
        return {"type": "input_file", "filename": "document.pdf", "file_data": part.url}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}
