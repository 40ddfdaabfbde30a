"""The offline provider, for a first run with no key and no network.

It repeats the user's message. If that is a tool's name and a JSON object, it calls the tool
instead, and then repeats the result.
"""

import asyncio
import re

import msgspec

from sojourn import v1 as pb
from sojourn_server.core.context.messages import Message
from sojourn_server.core.context.prompt import Prompt
from sojourn_server.errors import Code
from sojourn_server.models.output import Output
from sojourn_server.models.prompt import ModelError
from sojourn_server.text import shorten

DISCLAIMER = "(This is demo:echo, not a language model.) "
NOTICE = f"{DISCLAIMER}You said: "
MAX_CHARACTERS = 100_000
MAX_PAUSES = 75
PAUSE_SECONDS = 0.025


class Demo:
    async def accepts(
        self, prompt: Prompt, model: str, refusal: ModelError | None, *, brief: bool
    ) -> bool:
        return True

    async def complete(
        self, prompt: Prompt, model: str, output: Output, *, has_fallback: bool
    ) -> pb.AssistantMessage:
        if model.partition(":")[2] != "echo":
            problem = f"{shorten(model, 200)}: This provider has one model, named echo."
            raise ModelError(Code.NOT_FOUND, "MODEL_NOT_FOUND", problem)
        output.restart()
        last = prompt.entries[-1].message if prompt.entries else None
        if call := _spelled_out_call(last, prompt):
            reply = output.finish(pb.FINISH_REASON_TOOL_CALLS)
            reply.tool_calls.append(call)
            return reply
        if isinstance(last, pb.ToolResult):
            notice, text = f"{DISCLAIMER}The result is: ", shorten(last.content, MAX_CHARACTERS)
        else:
            notice, text = NOTICE, _last_words(prompt)
        words = [notice, *re.findall(r"\S+\s*|\s+", text)]
        stride = len(words) // MAX_PAUSES + 1
        for start in range(0, len(words), stride):
            if start:
                await asyncio.sleep(PAUSE_SECONDS)
            output.text += words[start : start + stride]
            output.flush()
        return output.finish(pb.FINISH_REASON_STOP)

    def render(self, prompt: Prompt, model: str) -> bytes:
        return msgspec.json.encode({"model": model, "input": _last_words(prompt)})

    def first_request(self, prompt: Prompt) -> None:
        return None

    def refused_tools(self, prompt: Prompt, model: str) -> list[str]:
        return []

    async def close(self) -> None:
        pass


def _spelled_out_call(message: Message | None, prompt: Prompt) -> pb.ToolCall | None:
    if not isinstance(message, pb.Input) or len(text := message.text) > MAX_CHARACTERS:
        return None
    name, _, arguments = text.strip().partition(" ")
    if arguments.startswith("{") and any(tool.name == name for tool in prompt.tools):
        return pb.ToolCall(name=name, arguments_json=arguments)
    return None


def _last_words(prompt: Prompt) -> str:
    messages = (entry.message for entry in reversed(prompt.entries))
    text = next((message.text for message in messages if isinstance(message, pb.Input)), "")
    return shorten(text, MAX_CHARACTERS)
