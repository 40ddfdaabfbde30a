"""What a model call takes, what it streams into, and how it fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from sojourn import v1 as pb
from sojourn_server.errors import Fault

Message = pb.Input | pb.AssistantMessage | pb.ToolResult


@dataclass(slots=True)
class Entry:
    """One message of the history. It lives as long as the session stays in memory.

    Attachments hold their `data`. Each call of an AssistantMessage is followed by exactly one
    ToolResult, in any order, before anything else. Nothing more is promised: two Inputs may
    adjoin, an Input may follow a ToolResult, and an AssistantMessage may be blank.
    """

    message: Message
    # The dialect's wire form of the message, so that it is encoded once and not once a request.
    cache: object = None


@dataclass(slots=True)
class Prompt:
    profile: pb.Profile
    instructions: str
    entries: Sequence[Entry]
    tools: Sequence[pb.ToolDefinition] = ()
    output_schema_json: str = ""
    # Stable for one conversation, for providers that route their prompt cache by a key.
    cache_key: str = ""
    fallback_models: Sequence[str] = ()


class Sink(Protocol):
    """Takes a reply as it streams. What it got since `restart` adds up to the reply."""

    def add(self, text: str, reasoning: str) -> None: ...

    def restart(self) -> None: ...


class Unseen:
    """A sink for replies that no client may watch."""

    def add(self, text: str, reasoning: str) -> None:
        pass

    def restart(self) -> None:
        pass


class ModelError(Fault):
    """A model call failed for good: retries and fallbacks are spent."""


class Rejected(ModelError):
    """The provider refuses this very request, and would again. Its content may be the cause."""


class Overflow(Rejected):
    """The request does not fit the model's window."""

    window: int = 0  # in tokens, where the provider said
