"""A request as the scripted model saw it, in the same form for every dialect."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sojourn_server.testing.pending import Pending

Json = dict[str, Any]
TOKENS_PER_MEDIA = 1000


def tokens(text: str) -> int:
    return (len(text) + 3) // 4


@dataclass(frozen=True)
class Call:
    """A tool call. Arguments given as a string are sent as they are, broken or not."""

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str | None = None
    """The provider's id for the call. By default a new one is made."""

    @property
    def arguments_json(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass
class Message:
    """One message. Adjacent user messages of a session arrive as one, parted by blank lines."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    """The tool calls, with their arguments parsed and their ids as on the wire."""
    media: list[str] = field(default_factory=list)
    """The media type of each image and PDF."""
    reasoning: str = ""
    call_id: str = ""
    tool: str = ""
    """The tool's name, if the message is a tool's result."""

    @property
    def tokens(self) -> int:
        written = self.text + "".join(call.name + call.arguments_json for call in self.calls)
        return 4 + tokens(written) + TOKENS_PER_MEDIA * len(self.media)


@dataclass
class Request:
    api: str
    raw: bytes = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    path: str = ""
    flavour: str = ""
    body: Json = field(default_factory=dict, repr=False)
    model: str = ""
    instructions: str = ""
    messages: list[Message] = field(default_factory=list)
    tools: dict[str, Json] = field(default_factory=dict)
    """Each offered tool's parameter schema, by name, in the order offered."""
    hosted_tools: list[Json] = field(default_factory=list)
    """The tools that the provider is to run itself, as they were declared."""
    tool_choice: str = ""
    """The choice, which is empty, "none", "required" or a tool's name."""
    output_schema: Json | None = None
    refusal: str = ""
    """Why the model answered 400 without using its script, if it did."""
    truncated: bool = False
    """Whether the model's window silently cut the start of `instructions` and `messages`."""
    aborted: Pending[None] = field(default_factory=Pending, repr=False)
    """Happens if the caller hangs up before the reply's end."""

    @property
    def text(self) -> str:
        """The newest user message."""
        return next((m.text for m in reversed(self.messages) if m.role == "user"), "")

    @property
    def results(self) -> list[Message]:
        """The tool results since the model's last reply, in the order of its calls."""
        replies = [i for i, message in enumerate(self.messages) if message.role == "assistant"]
        return [m for m in self.messages[max(replies, default=0) :] if m.role == "tool"]

    @property
    def tokens(self) -> int:
        """The size that the model reports and holds to its window: four characters a token."""
        declared = sum(tokens(f"{name}{schema}") for name, schema in self.tools.items())
        return declared + tokens(self.instructions) + sum(m.tokens for m in self.messages)
