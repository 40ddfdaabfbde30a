"""Which turns have feedback, and how they were rated. The comments stay in the journal."""

from collections.abc import Iterable

from sojourn import v1 as pb
from sojourn_server.store.database import Database, Row, Write
from sojourn_server.store.rows import KINDS

CHANGE_FEEDBACK = frozenset([KINDS["feedback_given"], KINDS["session_forked"]])
DELETE_FEEDBACK = "DELETE FROM feedback WHERE session = ?"
_UPSERT = """INSERT INTO feedback VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (session, turn, by_user)
    DO UPDATE SET seq = excluded.seq, rating = excluded.rating"""


class FeedbackChanges:
    """What some of a journal's events, taken in order, do to its rows."""

    def __init__(self, key: int, tenant: str) -> None:
        self._key = key
        self._tenant = tenant
        self._by_turn: dict[tuple[int, int], Row | None] = {}
        """An end user's feedback and anyone else's each have a row."""
        self._forked_at = 0

    def take(self, event: pb.Event) -> None:
        if event.HasField("feedback_given"):
            given, by_user = event.feedback_given, int(event.feedback_given.by_user)
            row = self._key, given.turn, by_user, event.seq, self._tenant, given.rating
            self._by_turn[given.turn, by_user] = row if given.rating or given.comment else None
        elif event.HasField("session_forked"):
            # Feedback stays with the original, so that one verdict is counted once.
            self._by_turn, self._forked_at = {}, event.seq

    @property
    def rows(self) -> list[Row]:
        return [row for row in self._by_turn.values() if row]

    def writes(self) -> list[Write]:
        """They have the same outcome in any order, as a group commit needs."""
        withdrawn = [(self._key, *whose) for whose, row in self._by_turn.items() if not row]
        inherited = [(self._key, self._forked_at)] if self._forked_at else []
        writes: list[Write] = [
            (_UPSERT, self.rows),
            (f"{DELETE_FEEDBACK} AND turn = ? AND by_user = ?", withdrawn),
            (f"{DELETE_FEEDBACK} AND seq < ?", inherited),
        ]
        return [write for write in writes if write[1]]


def feedback_writes(key: int, tenant: str, events: Iterable[pb.Event]) -> list[Write]:
    changes = FeedbackChanges(key, tenant)
    for event in events:
        changes.take(event)
    return changes.writes()


async def feedback_seqs(database: Database, key: int, first: int, last: int) -> list[int]:
    sql = "SELECT seq FROM feedback WHERE session = ? AND turn >= ? AND turn <= ?"
    return [row[0] for row in await database.fetch(sql, key, first, last)]
