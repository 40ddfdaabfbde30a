"""The classes that providers extend."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sojourn import v1 as pb
from sojourn_server.hooks import Answer, Assignment
from sojourn_server.providers.calls import ProviderCall, abort
from sojourn_server.providers.results import Finding, Record, Unavailable, Verdict

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Life:
    listeners: dict[object, Callable[[], None]] = field(default_factory=dict)
    calls: set[ProviderCall] = field(default_factory=set)
    disposed: bool = False


@dataclass(frozen=True, slots=True)
class Participant:
    """Whose answers a pin is for."""

    name: str
    spec: pb.AgentSpec
    """Its agent's instructions, model, tools and limits, as the instance pins them."""
    settings: Mapping[str, Mapping[str, Any]]
    """Its settings for every provider, by name."""


class Provider:
    """Something that workflows know only by the name it is bound to.

    Its methods run on the server's loop, so none may block.
    """

    def available(self) -> bool | Unavailable:
        """Says at once whether it can be used, or why not. Call `notify` when that changes."""
        return True

    async def pin(self, settings: Mapping[str, Any]) -> Any:
        """Returns the JSON value that an instance keeps for life, or raises ProviderRefused.

        Pins are written to the journal and to exports, so they must hold no secret.
        """
        return settings

    async def pin_for(self, participant: Participant, settings: Mapping[str, Any]) -> Any:
        """Is called in place of `pin` where the pin is for a participant's answers."""
        return await self.pin(settings)

    def accepts(self, pin: Any) -> bool:
        """Says at once whether it can work from this pin, which an import may have made up."""
        return True

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], object]:
        """Has `notify` and `dispose` call the listener. Returns the function that ends this."""
        listeners, key = self.__life.listeners, object()
        listeners[key] = listener
        return lambda: listeners.pop(key, None)

    def notify(self) -> None:
        """Tells subscribers that `available` or `accepts` may have changed. It is thread-safe."""
        for listener in self.__life.listeners.copy().values():
            try:
                listener()
            except Exception:
                log.exception("a subscriber to %s failed", type(self).__name__)

    @property
    def disposed(self) -> bool:
        return self.__life.disposed

    async def dispose(self) -> None:
        """Ends its use for good, aborts its calls and waits up to 5 s for them, on any loop."""
        if not self.disposed:
            self.__life.disposed = True
            self.notify()
        await abort(self.__life.calls.copy(), "it was disposed")

    def _track(self, call: ProviderCall) -> None:
        running = self.__life.calls
        running.add(call)
        call.settled.add_done_callback(lambda _: running.discard(call))

    @property
    def __life(self) -> _Life:
        # The state is made on first use, so that a subclass need not call __init__.
        life: _Life = vars(self).get("_sojourn") or vars(self).setdefault("_sojourn", _Life())
        return life


@dataclass(frozen=True, slots=True)
class Required:
    """A provider that a check requires, with the pin that it made for the same participant."""

    provider: Any
    pin: Any


class CheckProvider(Provider, ABC):
    """Judges a participant's answer. It is pinned from that participant's settings."""

    def requires(self, pin: Any) -> Sequence[str]:
        """Returns the names of the other providers that its judgement needs."""
        return ()

    async def admit(self, pin: Any, assignment: Assignment) -> Record | None:
        """Runs before each attempt opens. Raising ProviderRefused fails the step."""
        return None

    @abstractmethod
    async def check(self, pin: Any, answer: Answer, required: Mapping[str, Required]) -> Verdict:
        """Returns the verdict. On an exception, a timeout or another result, the answer is held."""


class EvidenceProvider(Provider, ABC):
    """Supplies an input that no participant produced. It is pinned from the workflow's settings."""

    @abstractmethod
    async def acquire(self, pin: Any, assignment: Assignment) -> Finding:
        """Returns the evidence, or raises ProviderRefused to fail the step.

        Any other exception or result counts as Unavailable.
        """
