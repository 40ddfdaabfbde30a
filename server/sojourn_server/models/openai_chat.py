"""Writes a request of Chat Completions, for OpenAI and the many servers that copy it."""

from collections.abc import Sequence
from typing import ClassVar

import msgspec

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.models import content, fees, schemas
from sojourn_server.models.content import Json, Media
from sojourn_server.models.dialect import Dialect, Remedy
from sojourn_server.models.history import Part
from sojourn_server.models.openai_chat_reader import ChatReader

# Mistral and strict chat templates refuse a user message straight after a tool's.
BRIDGE = "I have the tool results."
# Google documents this signature for calls that its own model did not make.
PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class KeptCall(msgspec.Struct):
    id: str = ""
    extra: Json | None = None


class Kept(msgspec.Struct):
    """The reasoning of an earlier reply, as `ChatReader.needed` wrote it."""

    reasoning_content: str | None = None
    reasoning: str = ""
    thinking: str = ""
    details: tuple[Json, ...] = ()
    calls: tuple[KeptCall, ...] = ()


_PLAIN = r"(\breasoning_content\b|[.'\"`]reasoning\b(?!\.\w))"
_UNWANTED = (
    r"(unsupported|unknown|unrecogni[sz]ed|unexpected|extra|not (permitted|allowed|supported))"
)
# These remedies change how the history is written.
_REWRITES = frozenset(
    {
        Remedy.BLANK_REASONING,
        Remedy.PLACEHOLDER_SIGNATURE,
        Remedy.PDF_AS_IMAGE,
        Remedy.DROP_PLAIN_REASONING,
    }
)


class OpenAIChat(Dialect):
    api = "openai-chat"
    path = "/chat/completions"
    reader = ChatReader
    symptoms: ClassVar = {
        Remedy.BLANK_REASONING: r"missing.{0,20}reasoning_content|reasoning_content.{0,60}"
        r"(missing|passed back|required)",
        Remedy.PLACEHOLDER_SIGNATURE: r"thought.signature",
        Remedy.PDF_AS_IMAGE: r"(part type|invalid value|unknown variant)\W{1,4}file\b",
        Remedy.DROP_PLAIN_REASONING: rf"{_PLAIN}.{{0,60}}{_UNWANTED}|{_UNWANTED}.{{0,60}}{_PLAIN}",
        Remedy.DROP_REASONING: r"signature|reasoning_(content|details)|encrypted|thinking.*block",
    }

    def unreported_uses(self) -> Sequence[str]:
        if not (self.extra or self.hosted_tools):
            return ()
        return fees.possible_uses(self.extra, self.hosted_tools)

    def __init__(
        self, provider: Provider, prompt: Prompt, model: str, remedies: frozenset[Remedy]
    ) -> None:
        super().__init__(provider, prompt, model, remedies)
        rewrites = remedies & _REWRITES
        if self._takes_pdf_as_image():
            rewrites |= {Remedy.PDF_AS_IMAGE}
        self.variant = " ".join([*sorted(r.name for r in rewrites), self.variant])

    def enforceable(self, schema_json: str) -> Json | None:
        # Most servers enforce a schema with a grammar, which leaves no way to call a tool.
        may_call = self.prompt.tools and self.prompt.profile.tool_choice != "none"
        if may_call and not self.provider.schema_with_tools:
            return None
        return schemas.openai_format(schema_json)

    @staticmethod
    def declaration(name: str, schema: msgspec.Raw, about: Json) -> Json:
        return {"type": "function", "function": {"name": name, "parameters": schema} | about}

    def fields(self, history: Sequence[object]) -> Json:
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
        if tools := self.tools():
            fields["tools"] = tools
            mode, name = self.tool_choice()
            if mode:
                forced = {"type": "function", "function": {"name": name}}
                fields["tool_choice"] = forced if name else mode
        if instructions := self.instructions():
            history = [{"role": "system", "content": instructions}, *history]
        fields["messages"] = history
        return fields

    def said(self, parts: list[Part]) -> list[Json]:
        text = "".join(part.text for part in parts)
        message: Json = {"role": "assistant", "content": text or None}
        calls = [self._call(part.call) for part in parts if part.call is not None]
        if calls:
            message["tool_calls"] = calls
            if Remedy.PLACEHOLDER_SIGNATURE in self.remedies:
                calls[0]["extra_content"] = PLACEHOLDER_SIGNATURE
        if parts[0].is_reasoning:
            _restore(parts[0].wire, message, calls)
        if Remedy.DROP_PLAIN_REASONING in self.remedies:
            message.pop("reasoning", None)
            message.pop("reasoning_content", None)
        if Remedy.BLANK_REASONING in self.remedies:
            message.setdefault("reasoning_content", " ")
        return [message]

    def heard(self, results: list[pb.ToolResult], parts: list[str | Media]) -> list[Json]:
        messages: list[Json] = []
        # A tool message can hold only text, so its images follow in a user message.
        shown: list[str | Media] = []
        for result in results:
            call_id = self.call_id(result.call_id)
            text, media = content.result_parts(result)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
            if media:
                shown += (f"[Returned by the tool call {call_id}]", *media)
        if parts := shown + parts:
            if results:
                messages += self.said([Part({}, BRIDGE)])
            body = content.plain_text(parts) or [self._part(part) for part in parts]
            messages.append({"role": "user", "content": body})
        return messages

    def _call(self, call: pb.ToolCall) -> Json:
        function = {"name": content.wire_name(call.name), "arguments": self.arguments(call)}
        return {"id": self.call_id(call.id), "type": "function", "function": function}

    def _part(self, part: str | Media) -> Json:
        if isinstance(part, str):
            return _text(part)
        if part.is_pdf and not self._takes_pdf_as_image():
            return {"type": "file", "file": {"filename": part.filename, "file_data": part.url}}
        return {"type": "image_url", "image_url": {"url": part.url}}

    def _takes_pdf_as_image(self) -> bool:
        return self.provider.is_at_google or Remedy.PDF_AS_IMAGE in self.remedies


def _restore(wire: Json, message: Json, calls: list[Json]) -> None:
    """Puts reasoning back in the fields that it came in."""
    try:
        kept = msgspec.convert(wire, Kept)
    except msgspec.ValidationError:
        return
    if kept.reasoning_content:
        message["reasoning_content"] = kept.reasoning_content
    if kept.reasoning:
        message["reasoning"] = kept.reasoning
    if kept.thinking:
        thinking = {"type": "thinking", "thinking": [_text(kept.thinking)]}
        message["content"] = [
            thinking,
            *([_text(message["content"])] if message["content"] else []),
        ]
    new_ids = {}
    for old, call in zip(kept.calls, calls, strict=False):
        new_ids[old.id] = {"id": call["id"]}
        if old.extra:
            call["extra_content"] = old.extra
    if kept.details:  # A detail may name the call that it signs, and that call now has a new id.
        message["reasoning_details"] = [d | new_ids.get(str(d.get("id")), {}) for d in kept.details]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
