"""Which turns have failed, when and why. Only a turn that fails writes a row."""

from collections.abc import Iterable, Sequence

from sojourn import v1 as pb
from sojourn_server.core.units import millis
from sojourn_server.store.database import Row, Write
from sojourn_server.store.rows import KINDS, hash64

DELETE_FAILURES = "DELETE FROM failures WHERE session = ?"
_INSERT = "INSERT INTO failures VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_FINISHED, _FORKED = KINDS["turn_finished"], KINDS["session_forked"]


class FailureChanges:
    """What some of a journal's events, taken in order, do to its rows."""

    def __init__(self, key: int, tenant: str) -> None:
        self.rows: list[Row] = []
        self._key = key
        self._tenant = tenant
        self._forked_at = 0

    def take(self, event: pb.Event) -> None:
        if _has_failed(event):
            # An import can bring a reason of any length, so the row holds a hash.
            reason = hash64(event.turn_finished.result.failure.reason)
            self.rows.append((self._key, event.seq, self._tenant, reason, millis(event.time)))
        elif event.HasField("session_forked"):
            # As with feedback, a failure stays with the original.
            self.rows, self._forked_at = [], event.seq

    def writes(self) -> list[Write]:
        """They have the same outcome in any order, as a group commit needs."""
        inherited = [(self._key, self._forked_at)] if self._forked_at else []
        writes: list[Write] = [(_INSERT, self.rows), (f"{DELETE_FAILURES} AND seq < ?", inherited)]
        return [write for write in writes if write[1]]


def change_failures(rows: Sequence[Row], events: Sequence[pb.Event]) -> bool:
    """Every commit asks this, so it goes by the kinds in the events' rows."""
    for index, row in enumerate(rows):
        if row[2] == _FORKED or (row[2] == _FINISHED and _has_failed(events[index])):
            return True
    return False


def _has_failed(event: pb.Event) -> bool:
    return event.turn_finished.result.status == pb.TURN_STATUS_FAILED


def failure_writes(key: int, tenant: str, events: Iterable[pb.Event]) -> list[Write]:
    changes = FailureChanges(key, tenant)
    for event in events:
        changes.take(event)
    return changes.writes()
