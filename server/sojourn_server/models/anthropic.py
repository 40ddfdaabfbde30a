"""Anthropic's Messages API."""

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

# The API requires max_tokens and has no default of its own.
DEFAULT_MAX_TOKENS = 32_000
CACHE = {"type": "ephemeral"}
# Some deployments refuse a history with calls in it unless a tool is declared.
NO_TOOL = pb.ToolDefinition(name="no_tool", description="No tool is available now.")


class Usage(msgspec.Struct, gc=False):
    input_tokens: Tokens = None
    output_tokens: Tokens = None
    cache_read_input_tokens: Tokens = None
    cache_creation_input_tokens: Tokens = None


class Block(msgspec.Struct, gc=False):
    """A content block as it opens, or a delta to a block or to the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: Any = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None


class Message(msgspec.Struct, gc=False):
    usage: Usage | None = None


class Event(msgspec.Struct, gc=False):
    type: str | None = None
    index: int | None = None
    message: Message | str | None = None
    content_block: Block | None = None
    delta: Block | str | None = None
    usage: Usage | None = None
    error: Any = None


_EVENT = msgspec.json.Decoder(Event)
_FINISHES = {"max_tokens": pb.FINISH_REASON_LENGTH, "refusal": pb.FINISH_REASON_REFUSED}


class AnthropicReader(Reader):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._open_calls: dict[int | None, StreamedToolCall] = {}
        self._thinking: dict[int | None, tuple[list[str], list[str]]] = {}
        self._usage = Usage()
        self._stop = ""

    def read(self, data: bytes) -> None:
        event = decode(_EVENT, data)
        if event.error or event.type == "error":
            raise ProviderError(event.error or data)
        delta = event.delta if isinstance(event.delta, Block) else None
        match event.type:
            case "content_block_delta" if delta:
                self._extend(event.index, delta)
            case "content_block_start" if event.content_block:
                self._open(event.index, event.content_block)
            case "content_block_stop":
                self._close(event.index)
            case "message_start" if isinstance(event.message, Message):
                self._count(event.message.usage)
            case "message_delta":
                self._count(event.usage)
                self._stop = (delta and delta.stop_reason) or self._stop
            case "message_stop":
                self._end()

    def _open(self, index: int | None, block: Block) -> None:
        if block.type == "text":
            self.add_slot(Slot("text", start=self.output.length))
        elif block.type == "thinking":
            self._thinking[index] = ([], [])
        elif block.type == "redacted_thinking":
            self.output.count(len(str(block.data)))
            self.add_slot(Slot("reasoning", {"type": block.type, "data": block.data}))
        elif block.type == "tool_use":
            call = self._open_calls[index] = self.open_call(block.name)
            # The input is usually an empty placeholder, but some gateways send the arguments in it.
            self.add_arguments(call, block.input)
        self._extend(index, block)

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

    def _close(self, index: int | None) -> None:
        thinking, signature = map("".join, self._thinking.pop(index, ([], [])))
        if signature:
            block = {"type": "thinking", "thinking": thinking, "signature": signature}
            self.add_slot(Slot("reasoning", block))

    def _count(self, update: Usage | None) -> None:
        total = self._usage
        for name in Usage.__struct_fields__:
            if (tokens := getattr(update, name, None)) is not None:
                setattr(total, name, tokens)
        cached = total.cache_read_input_tokens or 0
        uncached = (total.input_tokens or 0) + (total.cache_creation_input_tokens or 0)
        self.usage = usage(cached + uncached, total.output_tokens, cached)

    def _end(self) -> None:
        if self._stop in ("model_context_window_exceeded", "schema_enforcement_failed"):
            raise ProviderError({"code": self._stop, "message": f"stopped with {self._stop}"})
        self.finish = _FINISHES.get(self._stop, pb.FINISH_REASON_STOP)
        self.ended = True
        for call in self.calls:
            call.cut = self.finish == pb.FINISH_REASON_LENGTH


class Anthropic(Dialect):
    api = "anthropic"
    path = "/messages"
    reader = AnthropicReader
    # Gateways know this key header and this version. The version also still accepts sampling
    # settings for older models.
    key_header = "x-api-key"
    headers: ClassVar = {"anthropic-version": "2023-06-01"}
    symptoms: ClassVar = {
        Remedy.DROP_REASONING: r"different conversation|signature|thinking.{0,3}block"
    }

    def enforceable(self, schema_json: str) -> Json | None:
        return schemas.closed(schema_json)

    def fields(self, history: list[msgspec.Raw]) -> Json:
        prompt = self.prompt
        fields: Json = {
            "max_tokens": DEFAULT_MAX_TOKENS,
            "cache_control": CACHE,
        } | self._reasoning()
        fields |= self.settings(
            temperature="temperature", top_p="top_p", top_k="top_k", max_output_tokens="max_tokens"
        )
        if self.schema:
            output_format = {"type": "json_schema", "schema": self.schema}
            fields.setdefault("output_config", {})["format"] = output_format
        tools, (mode, name) = prompt.tools, self.tool_choice()
        if not tools and any(type(entry.message) is pb.ToolResult for entry in prompt.entries):
            tools, mode = [NO_TOOL], "none"
        if tools:
            fields["tools"] = [schemas.declaration(tool, "input_schema") for tool in tools]
            if mode:
                choice = {"type": "any" if mode == "required" else mode}
                fields["tool_choice"] = choice | {"name": name} if name else choice
        if self.instructions:
            # A cache mark here lets all of an agent's sessions share the cached tools and
            # instructions.
            fields["system"] = [_block(self.instructions) | {"cache_control": CACHE}]
        return fields | {"messages": history}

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
        for wire, text, call in parts:
            if call is not None:
                name = content.wire_name(call.name)
                use = {"type": "tool_use", "id": content.wire_id(call.id), "name": name}
                blocks.append(use | {"input": msgspec.Raw(content.arguments_of(call))})
            else:
                blocks.append(_block(text) if text else wire)
        return [{"role": "assistant", "content": blocks}]

    def heard(self, results: list[pb.ToolResult], parts: list[str | Media]) -> list[Json]:
        return [{"role": "user", "content": [*map(_result, results), *map(_block, parts)]}]


def _result(result: pb.ToolResult) -> Json:
    text, media = content.result_parts(result)
    failed = result.outcome != pb.TOOL_OUTCOME_SUCCEEDED
    return {
        "type": "tool_result",
        "tool_use_id": content.wire_id(result.call_id),
        # An error result may hold nothing but text.
        "content": [_block(text), *map(_block, media)] if media and not failed else text,
        "is_error": failed,
    }


def _block(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.type, "data": part.base64}
    return {"type": "document" if part.type == content.PDF else "image", "source": source}
