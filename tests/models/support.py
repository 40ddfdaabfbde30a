"""Short ways to write a prompt and to read what came of it."""

import json

from sojourn import v1 as pb
from sojourn_server.core.context.prompt import Entry, Prompt

APIS = ["openai-chat", "openai-responses", "anthropic"]
PNG = b"\x89PNG\r\n\x1a\n...."
WEATHER = pb.ToolDefinition(
    name="weather",
    description="Today's weather.",
    parameters_json='{"type": "object", "properties": {"city": {"type": "string"}}}',
)


class Recorder:
    """A sink."""

    def __init__(self):
        self.text = self.reasoning = ""
        self.adds = self.restarts = 0

    def add(self, text, reasoning):
        (text + reasoning).encode()  # no half of a surrogate pair gets this far
        self.text += text
        self.reasoning += reasoning
        self.adds += 1

    def restart(self):
        self.text = self.reasoning = ""
        self.restarts += 1

    def rest(self, wake):
        return False


def prompt(*history, model="p:m", instructions="Be brief.", profile=None, **fields):
    messages = [pb.Input(text=m) if isinstance(m, str) else m for m in history or ["Hello"]]
    profile = pb.Profile(model=model, **profile or {})
    return Prompt(profile, instructions, [Entry(message) for message in messages], **fields)


def answered(reply, prefix="call"):
    """The reply with ids as the core issues them, then a result for each call."""
    for index, call in enumerate(reply.tool_calls):
        call.id = f"{prefix}_{index}"
    outcome = pb.TOOL_OUTCOME_SUCCEEDED
    results = [pb.ToolResult(call_id=c.id, outcome=outcome, content="ok") for c in reply.tool_calls]
    return [reply, *results]


def sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return [f"data: {line}\n\n".encode() for line in lines]


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def calls_of(reply):
    return [(call.name, call.arguments_json, call.incomplete) for call in reply.tool_calls]
