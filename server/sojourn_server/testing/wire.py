"""What the provider's side of every dialect shares."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from sojourn_server.testing.request import Call, Json, Message, Request
from sojourn_server.testing.script import Gate, Reply

_MEDIA = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class Invalid(Exception):
    """A real provider would refuse this request, and the server should never have sent it."""


class Refusal(Exception):
    """A refusal that a correct server can also meet, so it is not counted as a fault."""


class Answer(NamedTuple):
    reply: Reply
    request: Request
    usage: tuple[int, int] | None
    id: str

    def calls(self) -> Iterator[tuple[str, Call]]:
        for index, call in enumerate(self.reply.calls):
            made = f"call_{self.id}_{index}"
            if self.request.flavour == "kimi":
                made = f"functions.{call.name}:{index}"
            yield made if call.id is None else call.id, call


class Wire(Protocol):
    """A module that plays one dialect's provider."""

    API: str
    OVERFLOW: str

    def read(self, request: Request) -> None:
        """Checks the body, and fills in the request from it."""

    def stream(self, answer: Answer) -> Iterator[Json | Gate]: ...

    def ending(self, answer: Answer) -> Iterator[Json | str]: ...


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)


def seal(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def listed(content: str | list[Json], text_type: str = "text") -> list[Json]:
    return [{"type": text_type, "text": content}] if isinstance(content, str) else content


def add_text(message: Message, text: str) -> None:
    require(text.strip(), "text content must not be blank")
    message.text = f"{message.text}\n\n{text}" if message.text else text


def add_media(message: Message, media_type: str, data: str) -> None:
    require(media_type in _MEDIA, f"unsupported media type {media_type}")
    require(base64.b64decode(data, validate=True), "a file must not be empty")
    message.media.append(media_type)


def add_data_url(message: Message, url: str) -> None:
    media_type, data = url.removeprefix("data:").split(";base64,")
    add_media(message, media_type, data)


def _check_name(name: str) -> None:
    require(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII), f"invalid tool name {name!r}")


def add_call(message: Message, call_id: str, name: str, arguments: object) -> None:
    _check_name(name)
    require(
        re.fullmatch(r"[\w-]{1,40}|[\w.-]+:\d+", call_id, re.ASCII), f"invalid call id {call_id!r}"
    )
    if not isinstance(arguments, dict):
        raise Invalid("a call's arguments must be an object")
    message.calls.append(Call(name, arguments, call_id))


def add_tool(request: Request, name: str, schema: Json) -> None:
    _check_name(name)
    require(name not in request.tools, f"tool names must be unique: {name}")
    require(schema["type"] == "object" and "properties" in schema, "a tool takes an object")
    require(not {"anyOf", "oneOf", "allOf"} & schema.keys(), "no combinator at a schema's root")
    require(not {"enum", "not", "$ref"} & schema.keys(), "a schema's root is a plain object")
    for node in _subschemas(schema):
        require(not isinstance(node.get("items"), list), "items must be one schema")
        if request.api == "anthropic":
            for key in node.get("properties", ()):
                require(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), f"invalid property key {key!r}")
        else:
            require("items" in node or node.get("type") != "array", "array schema missing items")
            looks_around = re.search(r"\(\?<?[=!]", node.get("pattern", ""))
            require(not looks_around, "regex lookaround is not supported")
    request.tools[name] = schema


def _subschemas(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        for inner in schema:
            yield from _subschemas(inner)
    elif isinstance(schema, dict):
        yield schema
        for key in ("properties", "$defs", "definitions"):
            yield from _subschemas(list(schema.get(key, {}).values()))
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _subschemas(schema.get(key))


def check_closed(schema: Any, all_required: bool) -> None:
    """Checks the rules for a schema that the provider is to enforce."""
    if isinstance(schema, dict) and schema.get("type") == "object":
        require(schema.get("additionalProperties") is False, "schema objects must be closed")
        optional = schema.get("properties", {}).keys() - schema.get("required", ())
        require(not (all_required and optional), "a strict schema must require every property")
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            check_closed(inner, all_required)


def set_openai_schema(request: Request, output_format: Json) -> None:
    request.output_schema = output_format["schema"]
    require(output_format["name"], "an output schema needs a name")
    require(output_format["schema"]["type"] == "object", "an output schema's root is an object")
    if output_format.get("strict"):
        check_closed(request.output_schema, all_required=True)


def check_request(request: Request) -> None:
    """Checks the rules that hold in every dialect."""
    body, messages = request.body, request.messages
    require(body["stream"] is True, "this model only streams")
    require(None not in body.values(), "a field must not be null")
    require(body.get("tools") != [], "tools must not be empty")
    require("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
    require(request.tool_choice in ("", "none", "required", *request.tools), "unknown tool_choice")
    require(messages and messages[0].role == "user", "the first message must be the user's")
    resumes = request.api == "anthropic" and request.hosted_tools
    require(
        resumes or messages[-1].role != "assistant", "the last message must not be the assistant's"
    )
    owed: dict[str | None, str] = {}
    seen: set[str | None] = set()
    for message in messages:
        searched = message.role == "assistant" and request.hosted_tools
        require(
            message.text or message.calls or message.media or searched,
            "a message must not be empty",
        )
        if message.role == "tool":
            require(message.call_id in owed, "a tool result answers no open call")
            message.tool = owed.pop(message.call_id)
            continue
        require(not owed, f"tool calls without a result: {list(owed)}")
        for call in message.calls:
            require(call.id not in seen, f"call ids must be unique: {call.id}")
            seen.add(call.id)
            owed[call.id] = call.name
    require(not owed, f"tool calls without a result: {list(owed)}")
