"""The limits on what an event may hold, or add to the state.

An imported journal is folded, and its commands are not decided again. So a limit is declared on
the event, where a command and an import both meet it. A limit never reads the config: what that
grants can change, and an import is held to it only for the work that is still open.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from sojourn import v1 as pb
from sojourn_server.core import sent
from sojourn_server.core.state import State

Bound = Callable[[State, Any], None]
_B = TypeVar("_B", bound=Bound)

BOUNDS: dict[str | None, Bound] = {}


def bound(limits: _B) -> _B:
    """Declares a function as the limits of the event that it is named after.

    It is given the state after the event, and the event's body. It raises a Fault to refuse them.
    """
    BOUNDS[limits.__name__] = limits
    return limits


def check(state: State, event: pb.Event) -> None:
    sent.check(event)
    if limits := BOUNDS.get(kind := event.WhichOneof("kind")):
        limits(state, getattr(event, kind or ""))
