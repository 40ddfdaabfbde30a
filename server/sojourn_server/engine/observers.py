"""How quotas, metrics, traces and the scheduler learn what sessions do, without a hand in it."""

from collections.abc import Callable, Sequence

from sojourn import v1 as pb
from sojourn_server.background import contained
from sojourn_server.core.authority import Actor
from sojourn_server.core.machine import Round
from sojourn_server.store import SessionRef


class Observer:
    """Its methods are called in the middle of a round, so they must be quick and keep no state."""

    def deciding(self, ref: SessionRef, owner: str) -> None:
        """A round that may start work has found a place for it. Other rounds can interrupt it."""

    def accepted(self, ref: SessionRef, actor: Actor, ack: pb.Ack) -> None:
        """A new command was decided. If its commit succeeds, `committed` follows."""

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        """A round is on disk, after a commit of this many seconds. It may have no events."""

    def first_token(self, ref: SessionRef) -> None:
        pass

    def released(self, ref: SessionRef) -> None:
        """The session has left memory."""


class Observers:
    def __init__(self, observers: Sequence[Observer]) -> None:
        self._hooks: dict[str, list[Callable[..., None]]] = {
            name: [] for name in vars(Observer) if not name.startswith("_")
        }
        for observer in observers:
            self.add(observer)

    def add(self, observer: Observer) -> None:
        """Adding one again changes nothing."""
        for name, methods in self._hooks.items():
            # Most observers want one hook, so the empty ones that they inherit are never called.
            is_empty = getattr(type(observer), name) is getattr(Observer, name)
            if not is_empty and (method := getattr(observer, name)) not in methods:
                methods.append(method)

    def tell(self, hook: str, ref: SessionRef, *details: object) -> None:
        """Calls one method of every observer. One that raises harms no other, and no session."""
        for method in self._hooks[hook]:
            contained(method, ref, *details)
