"""Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.agents import Agent
from sojourn_server.models import content, schemas
from sojourn_server.models.content import Json, Media
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.endings import Ending
from sojourn_server.models.failures import ProviderError, garbled
from sojourn_server.models.history import Part, Slot, parts_of
from sojourn_server.models.output import GAP
from sojourn_server.models.reader import Reader, StreamedToolCall, Tokens, convert, decode, usage
from sojourn_server.models.writing import Body
from sojourn_server.text import valid

# The API requires max_tokens and has no default of its own.
DEFAULT_MAX_TOKENS = 32_000
MAX_CONTINUATIONS = 10
CACHE = {"type": "ephemeral"}
# Some deployments refuse a history with calls in it unless a tool is declared.
NO_TOOL: Json = {
    "name": "no_tool",
    "input_schema": {"type": "object", "properties": {}},
    "description": "No tool is available now.",
}


class OutputDetails(msgspec.Struct, gc=False):
    thinking_tokens: Tokens = None


class Usage(msgspec.Struct, gc=False):
    input_tokens: Tokens = None
    output_tokens: Tokens = None
    cache_read_input_tokens: Tokens = None
    cache_creation_input_tokens: Tokens = None
    output_tokens_details: OutputDetails | None = None


class Block(msgspec.Struct, gc=False):
    """A content block as it opens, or a delta to a block or to the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    citation: Json | None = None
    citations: list[Json] | None = None
    stop_reason: str | None = None
    stop_details: Any = None


class Message(msgspec.Struct, gc=False):
    id: str | None = None
    model: str | None = None
    content: list[Json] | str | None = None
    stop_reason: str | None = None
    stop_details: Any = None
    error: Any = None
    usage: Usage | None = None


class Event(msgspec.Struct, gc=False):
    type: str | None = None
    index: int | None = None
    message: Message | str | None = None
    content_block: Json | None = None
    delta: Block | str | None = None
    usage: Usage | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(Event)
_MESSAGE = msgspec.json.Decoder(Message)


class AnthropicReader(Reader):
    def begin_response(self) -> None:
        super().begin_response()
        self._open_calls: dict[int | None, StreamedToolCall] = {}
        self._open_texts: dict[int | None, Slot] = {}
        self._open_hosted: dict[int | None, Slot] = {}
        self._thinking: dict[int | None, tuple[list[str], list[str]]] = {}
        self._usage = Usage()
        self._earlier_slots = len(self.slots)
        self._id: str | None = None
        self._stop_details: Any = None

    @property
    def paused(self) -> bool:
        return self.reason.lower() == "pause_turn"

    def read(self, data: bytes) -> None:
        event = decode(_EVENT, data)
        if event.error or event.type == "error":
            self.fail(event.error or data)
            self._end()
        delta = event.delta if isinstance(event.delta, Block) else None
        match event.type:
            case "content_block_delta" if delta:
                self._extend(event.index, delta)
            case "content_block_start" if event.content_block:
                self._open(event.index, event.content_block)
            case "content_block_stop":
                self._close(event.index)
            case "message_start" if isinstance(event.message, Message):
                self._start(event.message)
            case "message_delta":
                self._count(event.usage)
                if delta:
                    self._note_stop(delta)
            case "message_stop":
                self._end()

    def read_whole(self, body: bytes) -> None:
        message = decode(_MESSAGE, body)
        if isinstance(message.content, list) and not message.error:
            self._start(message)
            self._end()

    def needed(self) -> list[Slot]:
        if self.paused or self.calls:
            return self.slots
        # A hosted call with no result is taken back only where the provider is about to run it.
        answered = {str(slot.wire.get("tool_use_id")) for slot in self.slots}
        return [s for s in self.slots if "input" not in s.wire or str(s.wire.get("id")) in answered]

    def _start(self, message: Message) -> None:
        if len(self.slots) > self._earlier_slots:
            if message.id and message.id == self._id:
                return
            # A gateway has begun the reply again, in the middle of the stream.
            if self._earlier_slots:
                raise garbled()
            self.output.restart()
            self.begin_reply()
            for blocks in (self._open_calls, self._open_texts, self._open_hosted, self._thinking):
                blocks.clear()
        self._id, self.version = message.id, message.model or self.version
        self._count(message.usage)
        for block in message.content if isinstance(message.content, list) else ():
            self._open(None, block)
            self._close(None)
        self._note_stop(message)

    def _note_stop(self, said: Message | Block) -> None:
        self.note_ending(said.stop_reason or "")
        self._stop_details = said.stop_details or self._stop_details

    def _open(self, index: int | None, wire: Json) -> None:
        kind = str(wire.get("type"))
        if kind == "redacted_thinking":
            self.output.count(len(str(wire.get("data"))))
            self.add_slot(Slot("reasoning", {"type": kind, "data": wire.get("data")}))
            return
        if kind.endswith(("_tool_use", "_tool_result")):
            self.output.count(len(str(wire)))
            self.add_slot(slot := Slot("hosted", wire))
            if "input" in wire or kind.endswith("_use"):
                self._open_hosted[index] = slot
                self._open_calls[index] = StreamedToolCall("")
                wire.setdefault("input", {})
            return
        if kind not in ("text", "thinking", "tool_use"):
            return
        block = convert(wire, Block)
        if kind == "text":
            self._open_text(index, block)
        elif kind == "thinking":
            self.output.begin_reasoning()
            self._thinking[index] = ([], [])
        else:
            call = self._open_calls[index] = self.open_call(block.name)
            call.unclosed = True
            # The input is usually an empty placeholder, but some gateways send the arguments in it.
            self.add_arguments(call, block.input)
        self._extend(index, block)

    def _open_text(self, index: int | None, block: Block) -> None:
        after_citation = self.slots and "citations" in self.slots[-1].wire
        slot = self._open_texts[index] = self.open_text()
        if after_citation:
            self._run_on(slot)
        if block.citations is not None:
            self._cite(slot, block.citations)

    def _run_on(self, slot: Slot) -> None:
        """A citation splits a sentence into blocks, which must be joined as they are."""
        follows_text = len(self.slots) > 1 and self.slots[-2].kind == "text"
        if follows_text and self.output.length == slot.start:
            slot.gap = False
            self.output.continue_text()

    def _cite(self, slot: Slot, citations: list[Json]) -> None:
        self.output.count(len(str(citations)))
        slot.wire.setdefault("citations", []).extend(citations)
        self._run_on(slot)

    def _extend(self, index: int | None, delta: Block) -> None:
        if delta.text:
            self.output.text.append(delta.text)
        elif delta.partial_json and (call := self._open_calls.get(index)):
            self.add_arguments(call, delta.partial_json)
        elif (delta.thinking or delta.signature) and index in self._thinking:
            thinking, signature = self._thinking[index]
            self.output.count(len(delta.signature or ""))
            self.output.reasoning.append(delta.thinking or "")
            thinking.append(delta.thinking or "")
            signature.append(delta.signature or "")
        elif delta.citation and (slot := self._open_texts.get(index)):
            self._cite(slot, [delta.citation])

    def _close(self, index: int | None) -> None:
        thinking, signature = map("".join, self._thinking.pop(index, ([], [])))
        if signature:
            block = {"type": "thinking", "thinking": thinking, "signature": signature}
            self.add_slot(Slot("reasoning", block))
        elif call := self._open_calls.get(index):
            call.unclosed = False
            if slot := self._open_hosted.pop(index, None):
                given = content.json_object(valid("".join(call.arguments)))
                slot.wire["input"] = given or slot.wire["input"]
        if slot := self._open_texts.pop(index, None):
            for cited in slot.wire.get("citations", ()):
                self.add_source(
                    cited.get("url") or cited.get("source"),
                    cited.get("title") or cited.get("document_title"),
                    cited.get("cited_text"),
                    slot.start + len(GAP) * slot.gap,
                    self.output.length,
                )

    def _count(self, update: Usage | None) -> None:
        total = self._usage
        for name in Usage.__struct_fields__:
            if (tokens := getattr(update, name, None)) is not None:
                setattr(total, name, tokens)
        cached, written = total.cache_read_input_tokens or 0, total.cache_creation_input_tokens or 0
        read = (total.input_tokens or 0) + cached + written
        thought = total.output_tokens_details.thinking_tokens if total.output_tokens_details else 0
        self.usage = usage(read, total.output_tokens, cached, written, thought) or self.usage

    def _end(self) -> None:
        reason = self.reason.lower()
        if reason in ("model_context_window_exceeded", "schema_enforcement_failed"):
            raise ProviderError({"code": reason, "message": f"stopped with {reason}"})
        if self.paused and self.calls:
            # The results of the calls go back with the paused work, and so continue it.
            self.ending, self.reason = Ending.WHOLE, "tool_use"
        if self.ending is Ending.FILTERED and isinstance(details := self._stop_details, dict):
            words = (details.get("category"), details.get("explanation"))
            self.reason = ": ".join(str(word) for word in words if word) or self.reason
        self.stop()
        self.ended = True
        for call in self.calls:
            call.cut = self.ending is Ending.CUT


class Anthropic(Dialect):
    api = "anthropic"
    path = "/messages"
    reader = AnthropicReader
    # Gateways know this key header and this version. The version also still accepts sampling
    # settings for older models.
    key_header = "x-api-key"
    headers: ClassVar = {"anthropic-version": "2023-06-01"}
    no_tool_choice: ClassVar = {"type": "none"}
    symptoms: ClassVar = {
        Remedy.DROP_REASONING: r"different conversation|signature|thinking.{0,3}block"
        r"|(server|mcp)_tool_use|\w_tool_result|srvtoolu_|encrypted_(index|content)"
    }

    def enforceable(self, schema_json: str) -> Json | None:
        return schemas.closed(schema_json)

    def bodies(self, reader: Reader) -> Iterator[Body]:
        yield self.body()
        for _ in range(MAX_CONTINUATIONS):
            if not (isinstance(reader, AnthropicReader) and reader.paused):
                break
            # The API refuses a last message that ends in white space.
            so_far = pb.AssistantMessage(text=reader.output.answer.rstrip())
            parts = parts_of(so_far, reader.slots)
            reader.begin_response()
            yield self.body(self.said(parts) if parts else ())
        reader.check_finished()

    @staticmethod
    def declaration(name: str, schema: msgspec.Raw, about: Json) -> Json:
        return {"name": name, "input_schema": schema} | about

    def fields(self, history: Sequence[object]) -> Json:
        prompt, cache = self.prompt, self._cache_marker()
        fields: Json = {
            "max_tokens": DEFAULT_MAX_TOKENS,
            "cache_control": cache,
        } | self._reasoning()
        fields |= self.settings(
            temperature="temperature", top_p="top_p", top_k="top_k", max_output_tokens="max_tokens"
        )
        if self.schema:
            output_format = {"type": "json_schema", "schema": self.schema}
            fields.setdefault("output_config", {})["format"] = output_format
        tools, (mode, name) = self.tools(), self.tool_choice()
        if not tools and any(type(entry.message) is pb.ToolResult for entry in prompt.entries):
            tools, mode = [NO_TOOL], "none"
        if tools:
            fields["tools"] = [
                t | {"cache_control": cache} if isinstance(t, dict) and "cache_control" in t else t
                for t in tools
            ]
            if mode:
                choice = {"type": "any" if mode == "required" else mode}
                fields["tool_choice"] = choice | {"name": name} if name else choice
        if instructions := self.instructions():
            # A cache mark here lets all of an agent's sessions share the cached tools and
            # instructions.
            fields["system"] = [{"type": "text", "text": instructions, "cache_control": cache}]
        return fields | {"messages": history}

    def _cache_marker(self) -> Json:
        """Returns the one marker for the request, since the API refuses most mixed lifetimes."""
        given = self.extra.get("cache_control")
        return CACHE | given if isinstance(given, dict) else CACHE

    def add_settings(self, agent: Agent) -> None:
        if agent.cache_ttl:
            self.extra["cache_control"] = self._cache_marker() | {"ttl": agent.cache_ttl}

    def _reasoning(self) -> Json:
        effort = self.prompt.profile.reasoning_effort
        if not effort:
            return {}
        if effort == "none":
            return {"thinking": {"type": "disabled"}}
        # Older models take a budget of tokens instead of a word.
        if effort.isdecimal() and len(effort) < 10:
            thinking = {"type": "enabled", "budget_tokens": int(effort)}
            return {"thinking": thinking, "max_tokens": int(effort) + DEFAULT_MAX_TOKENS}
        thinking = {"type": "adaptive", "display": "summarized"}
        return {"thinking": thinking, "output_config": {"effort": effort}}

    def said(self, parts: list[Part]) -> list[Json]:
        blocks = []
        # Citations point into the results of hosted tools, so they go back only with those.
        searched = any("tool_use_id" in part.wire for part in parts)
        for wire, text, call in parts:
            if call is not None:
                name = content.wire_name(call.name)
                use = {"type": "tool_use", "id": content.wire_id(call.id), "name": name}
                blocks.append(use | {"input": msgspec.Raw(self.arguments(call))})
            elif text:
                blocks.append(_block(text) | (wire if searched and wire.get("citations") else {}))
            else:
                blocks.append(wire)
        return [{"role": "assistant", "content": blocks}]

    def heard(self, results: list[pb.ToolResult], parts: list[str | Media]) -> list[Json]:
        shown = [part for result in results for part in _media_after(result)] + parts
        return [{"role": "user", "content": [*map(_result, results), *map(_block, shown)]}]


def _media_after(result: pb.ToolResult) -> list[str | Media]:
    """An error result may hold nothing but text, so its media follow the results."""
    media = [] if result.outcome == pb.TOOL_OUTCOME_SUCCEEDED else content.result_parts(result)[1]
    label = f"[Returned by the tool call {content.wire_id(result.call_id)}]"
    return [label, *media] if media else []


def _result(result: pb.ToolResult) -> Json:
    text, media = content.result_parts(result)
    failed = result.outcome != pb.TOOL_OUTCOME_SUCCEEDED
    return {
        "type": "tool_result",
        "tool_use_id": content.wire_id(result.call_id),
        "content": [_block(text), *map(_block, media)] if media and not failed else text,
        "is_error": failed,
    }


def _block(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.type, "data": part.base64}
    if not part.is_pdf:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": part.name} if part.name else {})
