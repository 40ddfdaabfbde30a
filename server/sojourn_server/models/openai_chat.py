"""Chat Completions, as OpenAI and the many servers that copy it speak it."""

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

# Mistral and strict chat templates refuse a user message straight after a tool's.
BRIDGE = "I have the tool results."
# Google documents this signature for calls that its own model did not make.
PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class Fragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Json | None = None


class Piece(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: "str | list[Piece] | None" = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[Piece] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[Fragment | None] | None = None
    function_call: Function | None = None


class Choice(msgspec.Struct, gc=False):
    delta: Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class InputDetails(msgspec.Struct, gc=False):
    cached_tokens: Tokens = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: Tokens = None
    completion_tokens: Tokens = None
    total_tokens: Tokens = None
    prompt_tokens_details: InputDetails | None = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice | None] | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None  # Some servers put an error's fields at the top level of the chunk.


_CHUNK = msgspec.json.Decoder(Chunk)
_FINISHES = {
    "length": pb.FINISH_REASON_LENGTH,
    "model_length": pb.FINISH_REASON_LENGTH,
    "content_filter": pb.FINISH_REASON_REFUSED,
}


class ChatReader(Reader):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._by_index: dict[int, StreamedToolCall] = {}
        self._by_id: dict[str, StreamedToolCall] = {}
        # This keeps the reasoning that must be sent back, under the field that it came in.
        self._thoughts: dict[str, list[str]] = {}
        self._details: list[tuple[Json, list[str]]] = []
        self._extras: dict[int, Json] = {}

    def read(self, data: bytes) -> None:
        chunk = decode(_CHUNK, data)
        if chunk.error or (chunk.message and chunk.choices is None):
            raise ProviderError(chunk.error or data)
        if chunk.usage:
            self._count(chunk.usage)
        if not chunk.choices or not (choice := chunk.choices[0]):
            return
        if delta := choice.delta:
            if type(delta.content) is str:
                self.output.text.append(delta.content)
            elif delta.content:
                self._read_pieces(delta.content)
            if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                self._read_reasoning(delta)
            if delta.refusal:
                self.refused = True
                self.output.text.append(delta.refusal)
            if delta.tool_calls:
                for fragment in filter(None, delta.tool_calls):
                    self._read_call(fragment, len(data))
            elif delta.function_call and (delta.function_call.name or self.calls):
                self._read_call(Fragment(index=0, function=delta.function_call), 0)
        if reason := choice.finish_reason:
            if reason in ("error", "insufficient_system_resource"):
                raise ProviderError(choice.error or f"the reply ended with {reason}")
            self.finish = _FINISHES.get(reason) or self.finish or pb.FINISH_REASON_STOP

    def done(self) -> None:
        super().done()
        self.finish = self.finish or pb.FINISH_REASON_STOP

    def kept(self) -> list[Slot]:
        # A model needs plain reasoning back only while it works through a chain of calls.
        wire: Json = {key: "".join(texts) for key, texts in self._thoughts.items() if self.calls}
        if self._details:
            wire["details"] = [
                item | {"text": "".join(texts)} if texts else item for item, texts in self._details
            ]
        if not wire and not self._extras:
            return []
        calls = [{"id": call.id, "extra": self._extras.get(id(call))} for call in self.calls]
        return [Slot("reasoning", wire | {"calls": calls})]

    def _count(self, used: Usage) -> None:
        # Reasoning tokens appear only in the total at xAI and Gemini, so the output is derived from
        # that.
        rest = (used.total_tokens or 0) - used.prompt_tokens if used.prompt_tokens else 0
        cached = used.prompt_tokens_details.cached_tokens if used.prompt_tokens_details else 0
        counted = usage(used.prompt_tokens, max(used.completion_tokens or 0, rest), cached)
        self.usage = counted or self.usage

    def _read_pieces(self, pieces: Any) -> None:
        for piece in pieces:
            self.output.text.append(piece.text or "")
            if thinking := piece.thinking:
                if not isinstance(thinking, str):
                    thinking = "".join(inner.text or "" for inner in thinking)
                self.output.reasoning.append(thinking)
                self._thoughts.setdefault("thinking", []).append(thinking)

    def _read_reasoning(self, delta: Delta) -> None:
        if delta.reasoning_content:
            self._thoughts.setdefault("reasoning_content", []).append(delta.reasoning_content)
        details = "".join([self._read_detail(item) for item in delta.reasoning_details or ()])
        # The same words may come in several fields, so only one of them is shown.
        self.output.reasoning.append(delta.reasoning_content or delta.reasoning or details)

    def _read_detail(self, item: Json) -> str:
        """Joins the fragments of OpenRouter's reasoning_details, and gives their readable text."""
        readable = item.get("text") or item.get("summary")
        readable = readable if isinstance(readable, str) else ""
        if item.get("type") != "reasoning.text":
            self.output.count(len(str(item)))
            self._details.append((item, []))
            return readable
        self.output.count(len(readable) + len(str(item.get("signature") or "")))
        last, texts = self._details[-1] if self._details else ({}, [])
        if texts and last.get("index") == item.get("index") and not last.get("signature"):
            last.update((key, value) for key, value in item.items() if value)
            texts.append(readable)
        else:
            self._details.append((item, [readable]))
        return readable

    def _read_call(self, fragment: Fragment, size: int) -> None:
        function = fragment.function or Function()
        name, call_id = function.name, "" if fragment.id is None else str(fragment.id)
        if fragment.index is not None:
            call = self._by_index.get(fragment.index)
            if call and name and call_id and call.id not in ("", call_id):
                call = None
        elif call_id:
            call = self._by_id.get(call_id)
        else:
            call = self.calls[-1] if self.calls and not name else None
        if call is None:
            if not (name or call_id or function.arguments or fragment.extra_content):
                return
            call = self.open_call(name)
        call.name = call.name or name or ""
        if call_id and not call.id:
            self.output.count(len(call_id))
            call.id = call_id
            self._by_id[call_id] = call
        if fragment.index is not None:
            self._by_index[fragment.index] = call
        if fragment.extra_content:
            self.output.count(size)
            self._extras.setdefault(id(call), {}).update(fragment.extra_content)
        self.add_arguments(call, function.arguments)


class KeptCall(msgspec.Struct):
    id: str = ""
    extra: Json | None = None


class Kept(msgspec.Struct):
    """The reasoning of an earlier reply, as `ChatReader.kept` wrote it."""

    reasoning_content: str | None = None
    thinking: str = ""
    details: tuple[Json, ...] = ()
    calls: tuple[KeptCall, ...] = ()


class OpenAIChat(Dialect):
    api = "openai-chat"
    path = "/chat/completions"
    reader = ChatReader
    symptoms: ClassVar = {
        Remedy.BLANK_REASONING: r"missing.{0,20}reasoning_content|reasoning_content.{0,60}"
        r"(missing|passed back|required)",
        Remedy.PLACEHOLDER_SIGNATURE: r"thought.signature",
        Remedy.DROP_REASONING: r"signature|reasoning_(content|details)|encrypted|thinking.*block",
    }

    def body(self) -> bytes:
        padding = self.remedies & {Remedy.BLANK_REASONING, Remedy.PLACEHOLDER_SIGNATURE}
        self.variant = " ".join([*sorted(remedy.name for remedy in padding), self.model])
        return super().body()

    def enforceable(self, schema_json: str) -> Json | None:
        # Most servers enforce a schema with a grammar, which leaves no way to call a tool.
        may_call = self.prompt.tools and self.prompt.profile.tool_choice != "none"
        if may_call and not self.provider.schema_with_tools:
            return None
        return schemas.openai_format(schema_json)

    def fields(self, history: list[msgspec.Raw]) -> Json:
        prompt = self.prompt
        system = {"role": "system", "content": self.instructions}
        fields = self.settings(
            temperature="temperature",
            top_p="top_p",
            top_k="top_k",
            max_output_tokens=self.provider.max_tokens_field,
            reasoning_effort="reasoning_effort",
        )
        if self.provider.stream_options:
            fields["stream_options"] = {"include_usage": True}
        if self.schema:
            fields["response_format"] = {"type": "json_schema", "json_schema": self.schema}
        if prompt.tools:
            fields["tools"] = [
                {"type": "function", "function": schemas.declaration(tool, "parameters")}
                for tool in prompt.tools
            ]
            mode, name = self.tool_choice()
            if mode:
                forced = {"type": "function", "function": {"name": name}}
                fields["tool_choice"] = forced if name else mode
        fields["messages"] = [system, *history] if self.instructions else history
        return fields

    def said(self, parts: list[Part]) -> list[Json]:
        text = "".join(part.text for part in parts)
        message: Json = {"role": "assistant", "content": text or None}
        calls = [_call(part.call) for part in parts if part.call is not None]
        if calls:
            message["tool_calls"] = calls
            if Remedy.BLANK_REASONING in self.remedies:
                message["reasoning_content"] = " "
            if Remedy.PLACEHOLDER_SIGNATURE in self.remedies:
                calls[0]["extra_content"] = PLACEHOLDER_SIGNATURE
        if parts[0].is_reasoning:
            _restore(parts[0].wire, message, calls)
        return [message]

    def heard(self, results: list[pb.ToolResult], parts: list[str | Media]) -> list[Json]:
        messages: list[Json] = []
        # A tool message can hold only text, so its images follow in a user message.
        shown: list[str | Media] = []
        for result in results:
            call_id = content.wire_id(result.call_id)
            text, media = content.result_parts(result)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
            if media:
                shown += (f"[Returned by the tool call {call_id}]", *media)
        if parts := shown + parts:
            if results:
                messages.append({"role": "assistant", "content": BRIDGE})
            body = content.plain_text(parts) or [_part(part) for part in parts]
            messages.append({"role": "user", "content": body})
        return messages


def _restore(wire: Json, message: Json, calls: list[Json]) -> None:
    """Puts reasoning back in the fields that it came in."""
    try:
        kept = msgspec.convert(wire, Kept)
    except msgspec.ValidationError:
        return
    if kept.reasoning_content:
        message["reasoning_content"] = kept.reasoning_content
    if kept.thinking:
        thinking = {"type": "thinking", "thinking": [_part(kept.thinking)]}
        message["content"] = [
            thinking,
            *([_part(message["content"])] if message["content"] else []),
        ]
    new_ids = {}
    for old, call in zip(kept.calls, calls, strict=False):
        new_ids[old.id] = {"id": call["id"]}
        if old.extra:
            call["extra_content"] = old.extra
    if kept.details:  # A detail may name the call that it signs, and that call now has a new id.
        message["reasoning_details"] = [d | new_ids.get(str(d.get("id")), {}) for d in kept.details]


def _call(call: pb.ToolCall) -> Json:
    function = {"name": content.wire_name(call.name), "arguments": content.arguments_of(call)}
    return {"id": content.wire_id(call.id), "type": "function", "function": function}


def _part(part: str | Media) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.type == content.PDF:
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": part.url}}
    return {"type": "image_url", "image_url": {"url": part.url}}
