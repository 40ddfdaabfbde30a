"""The further rules of particular providers, for a scripted model that is told to play one."""

import re
from typing import Literal

from sojourn_server.testing.request import Json, Request
from sojourn_server.testing.wire import Refusal, listed

Flavour = Literal["", "deepseek", "gemini", "groq", "kimi", "no-reasoning"]


def check(request: Request) -> None:
    """Refuses as the provider does. A server learns these rules by refusal, so none is a fault."""
    body = request.body
    messages: list[Json] = body["messages"] if request.api == "openai-chat" else []
    said = [message for message in messages if message["role"] == "assistant"]
    calls = [message["tool_calls"] for message in said if "tool_calls" in message]
    match request.flavour:
        case "deepseek" if "tools" in body and not all("reasoning_content" in m for m in said):
            raise Refusal("The `reasoning_content` in the thinking mode must be passed back.")
        case "gemini":
            parts = (part for message in messages for part in listed(message["content"] or []))
            if any(part["type"] == "file" for part in parts):
                raise Refusal("Invalid content part type: file")
            if not all("extra_content" in parallel[0] for parallel in calls):
                raise Refusal("Function call is missing a thought_signature in functionCall parts.")
        case "groq" if any("reasoning_content" in message for message in said):
            raise Refusal("for 'role:assistant': property 'reasoning_content' is unsupported")
        case "kimi":
            for call in (call for parallel in calls for call in parallel):
                if not re.fullmatch(r"functions\.[\w-]+:\d+", call["id"]):
                    raise Refusal(f"The id {call['id']} is not of the form functions.NAME:INDEX.")
        case "no-reasoning" if "reasoning.encrypted_content" in body.get("include", ()):
            raise Refusal("Encrypted content is not supported with this model.")
