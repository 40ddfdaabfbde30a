"""The providers that are bound now, and the one way that the runtime reaches them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.models import Models
from sojourn_server.providers.subjects import Answer, Assignment


class ProviderUnavailable(Exception):
    """Not now: the instance waits. The message names the provider and says why."""

    def __init__(self, provider: str, message: str) -> None:
        super().__init__(message)
        self.provider = provider


class ProviderRefused(Exception):
    """Not ever: the instance does not open, or the step fails. The message names the provider."""


class Judged(NamedTuple):
    verdict: pb.Verdict.ValueType  # allow passes, block fails, review asks a person
    reason: str
    usage: pb.Usage


class Bindings:
    def __init__(self, config: Config, models: Models) -> None:
        self.on_change: Callable[[str], None] = lambda name: None
        """Called on the server's loop when a provider is bound, disposed or changes availability."""

    async def start(self) -> None:
        """Called on the server's loop, before any request."""

    def problem(self, pin: pb.Pin) -> str | None:
        """At once, and never raising: why this pin's provider cannot be used, in stable words."""
        raise NotImplementedError

    async def pin(self, name: str, settings: Mapping[str, Any]) -> pb.Pin:
        """With `provider`, `pin_json` and `requires` set."""
        raise NotImplementedError

    async def admit(self, pin: pb.Pin, assignment: Assignment) -> None:
        """Lets a check refuse the opening of an assignment."""
        raise NotImplementedError

    async def check(self, pin: pb.Pin, answer: Answer, required: Sequence[pb.Pin]) -> Judged:
        """Raises only ProviderUnavailable, also if it or a requirement went away meanwhile."""
        raise NotImplementedError

    async def acquire(self, pin: pb.Pin, assignment: Assignment) -> tuple[str | None, pb.Citation]:
        """The value as JSON, or None where it is absent, and a citation with no `input`."""
        raise NotImplementedError

    async def close(self) -> None:
        """Aborts what is in flight, and waits a bounded time for it to settle."""
