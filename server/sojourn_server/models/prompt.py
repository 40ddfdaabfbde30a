"""What a model call streams into, and how it fails."""

from collections.abc import Callable
from typing import Protocol

from sojourn import v1 as pb
from sojourn_server.errors import Fault


class Sink(Protocol):
    """Takes a reply as it streams. What it got since `restart` adds up to the reply."""

    def add(self, text: str, reasoning: str) -> None: ...

    def restart(self) -> None: ...

    def rest(self, wake: Callable[[], None]) -> bool:
        """Whether to leave the reply unread until `wake` is called, so that more comes at once."""


class Unseen:
    """A sink for replies that no client may watch."""

    def add(self, text: str, reasoning: str) -> None:
        pass

    def restart(self) -> None:
        pass

    def rest(self, wake: Callable[[], None]) -> bool:
        return False


class ModelError(Fault):
    """A model call failed. Unless it is `Rejected`, the conversation is not the cause."""

    model = ""
    request_id = ""
    status = 0
    """The response's HTTP status, or 0 where there was none or the error came inside a stream."""
    taken_for = ""
    """The reason that it had at first, where probes have shown another."""

    @property
    def failure(self) -> pb.Failure:
        failure = super().failure
        failure.provider_request_id = self.request_id
        return failure


class Transient(ModelError):
    """Another attempt may succeed."""


class Unanswered(Transient):
    """The reply ended in unknown words before it began, which is how some filters refuse."""


class Rejected(ModelError):
    """The provider works, but refuses this conversation for its size or its content."""


class Overflow(Rejected):
    """The request does not fit the model's window."""

    window = 0
    """The window in tokens, where the provider said."""


class PolicyStop(Rejected):
    """The provider's safety rules stopped it. It must not be tried again, on any model."""
