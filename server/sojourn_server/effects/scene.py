"""What a runner is given of the session that its effect belongs to."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.effects.generation import Generation
from sojourn_server.effects.history import History
from sojourn_server.memory import Claim
from sojourn_server.models import Sink

Deliverer = Callable[[pb.DeliverRequest], Awaitable[pb.Ack]]
"""Takes a message to another session, on whichever node holds it."""


class Scene(NamedTuple):
    history: History
    sink: Sink
    """Where a reply streams to."""
    deliver: Deliverer
    claim: Claim
    """The room for what the runner builds. It is released when the runner returns."""
    generation: Generation
    """The one in which the effect was decided, even if the config has been reloaded since."""
