"""How quotas, metrics, traces and feeds learn what sessions do, without a hand in it."""

from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.runtime.actor import Actor
from sojourn_server.store import SessionRef


class Observer:
    """Called on the loop, in the middle of a round: be quick, do not raise, keep no `state`."""

    def accepted(self, ref: SessionRef, actor: Actor, ack: pb.Ack) -> None:
        """A new command was decided. If its commit succeeds, `committed` follows."""

    def committed(
        self, ref: SessionRef, events: Sequence[pb.Event], state: State, seconds: float
    ) -> None:
        """After every round. On waking there may be no events. `seconds` is the commit's."""

    def first_token(self, ref: SessionRef) -> None:
        pass

    def released(self, ref: SessionRef) -> None:
        """The session has left memory."""
