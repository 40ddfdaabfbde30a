"""Span attributes, as OpenTelemetry's GenAI conventions name them."""

import json

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.telemetry.words import FINISH_REASON
from sojourn_server.text import shorten

MAX_CONTENT_CHARS = 16_000
# A larger number would make the exporter lose its whole batch.
_LARGEST_INTEGER = 2**63 - 1

Attributes = dict[str, str | int | float | list[str]]
Opening = tuple[str, Attributes]
"""A span's name, and the attributes that it starts with."""


def turn(state: State, number: int) -> Opening:
    if state.workflow and state.workflow.turn == number:
        return _opening("invoke_workflow", "gen_ai.workflow.name", state.workflow.definition.name)
    name, attributes = _opening("invoke_agent", "gen_ai.agent.name", state.agent.name)
    provider, _, model = state.model.partition(":")
    return name, attributes | {"gen_ai.provider.name": provider, "gen_ai.request.model": model}


def chat(state: State) -> Opening:
    provider, _, model = state.model.partition(":")
    name, attributes = _opening("chat", "gen_ai.request.model", model)
    return name, attributes | {"gen_ai.provider.name": provider}


def tool(call: pb.ToolCall) -> Opening:
    name, attributes = _opening("execute_tool", "gen_ai.tool.name", call.name)
    return name, attributes | {"gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}


def _opening(operation: str, key: str, subject: str) -> Opening:
    return f"{operation} {subject}", {"gen_ai.operation.name": operation, key: subject}


def usage(spent: pb.Usage) -> Attributes:
    counts = {
        "gen_ai.usage.input_tokens": spent.input_tokens,
        "gen_ai.usage.output_tokens": spent.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": spent.cached_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": spent.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": spent.reasoning_tokens,
    }
    return {name: min(count, _LARGEST_INTEGER) for name, count in counts.items() if count}


def reply(message: pb.AssistantMessage) -> Attributes:
    """The provider is named again, since a fallback may have answered."""
    provider, _, model = message.model.partition(":")
    return usage(message.usage) | {
        "gen_ai.provider.name": provider,
        "gen_ai.response.model": message.model_version or model,
        "gen_ai.response.finish_reasons": [FINISH_REASON[message.finish_reason]],
    }


def content(event: pb.Event) -> Attributes:
    """What was said, for the span that this event begins or ends."""
    match event.WhichOneof("kind"):
        case "turn_queued":
            return {"gen_ai.input.messages": _messages("user", event.turn_queued.input.text)}
        case "assistant_message":
            return _output(event.assistant_message)
        case "turn_finished":
            return _output(event.turn_finished.result)
        case "tool_started":
            return {"gen_ai.tool.call.arguments": _cut(event.tool_started.call.arguments_json)}
        case "tool_finished":
            return {"gen_ai.tool.call.result": _cut(event.tool_finished.result.content)}
    return {}


def _output(answer: pb.AssistantMessage | pb.TurnResult) -> Attributes:
    reason = FINISH_REASON[answer.finish_reason]
    return {"gen_ai.output.messages": _messages("assistant", answer.text, finish_reason=reason)}


def _messages(role: str, text: str, **more: str) -> str:
    parts = [{"type": "text", "content": _cut(text)}] if text else []
    return json.dumps([{"role": role, "parts": parts, **more}], ensure_ascii=False)


def _cut(text: str) -> str:
    return shorten(text, MAX_CONTENT_CHARS)
