"""What a model call takes, what it streams into, and how it fails."""

from typing import Protocol

from sojourn_server.errors import Fault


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
