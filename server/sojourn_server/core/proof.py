"""Folds a journal that is not taken on trust: an export, or a store that is being verified."""

from sojourn import v1 as pb
from sojourn_server.core import faults
from sojourn_server.core.state import State


class Proof:
    """Every event must follow from those before it, unless the journal shows that it was salvaged.

    Anyone can write a fault into a file, so the record of one is not enough. All the work that was
    open must have ended too, and then nothing that such an event left half done can ever run.
    """

    def __init__(self) -> None:
        self.state = State()
        self.salvaged = 0
        """The first event that could not be folded before the latest recorded fault."""
        self._unrecorded = 0
        self._turns_dropped = 0
        self._loops_dropped: set[int] = set()

    def take(self, event: pb.Event) -> None:
        """Raises for a gap, or for an event of an unknown kind."""
        state = self.state
        faults.salvage(state, event)
        if state.unsound:
            self._unrecorded = self._unrecorded or state.unsound
        elif self._unrecorded:
            self.salvaged, self._unrecorded = self._unrecorded, 0
            self._turns_dropped, self._loops_dropped = state.turn_count, set(state.loops)

    @property
    def unexcused(self) -> int:
        """At the journal's end: an event that does not follow and was not salvaged, or 0."""
        goes_on = any(turn.number <= self._turns_dropped for turn in self.state.open_turns)
        goes_on |= not self._loops_dropped.isdisjoint(self.state.loops)
        return self._unrecorded or (self.salvaged if goes_on else 0)
