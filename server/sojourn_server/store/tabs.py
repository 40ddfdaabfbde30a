"""What open effects have spent so far, kept for the round that counts them after a crash.

A plain call has no row here. A record with the id 0 says how far a cut call had come.
"""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.core.facts import UNSENT, Record
from sojourn_server.store.database import Damaged, Database, Write
from sojourn_server.store.writer import Writer

# It inserts nothing for a session that has been deleted.
_KEEP = """INSERT INTO tabs SELECT key, ?, ?, ?, ?, ?, ?, ? FROM sessions WHERE key = ?
    ON CONFLICT (session, began, id) DO UPDATE SET usage = excluded.usage"""
_READ = "SELECT began, id, time_ms, agent, model, purpose, usage FROM tabs WHERE session = ?"


def dropping(key: int, seqs: Iterable[int]) -> Write:
    """For the commit that counts these effects' calls."""
    return "DELETE FROM tabs WHERE session = ? AND began = ?", [(key, began) for began in seqs]


class KeptTabs:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer
        self.has_tallies = False
        """Whether this server has read a dead one's notes, even if they were empty."""

    def keep(self, key: int, began: int, records: Sequence[Record]) -> asyncio.Future[object]:
        """It never fails, since the effect's tab in memory has these records too."""
        rows = [(began, *each[:-1], each.usage.SerializeToString(), key) for each in records]
        return asyncio.gather(self._writer.write([(_KEEP, rows)]), return_exceptions=True)  # type: ignore[return-value]

    def say_unsent(self, key: int, began: int, is_unsent: bool) -> asyncio.Future[None]:
        """Both answers are one statement, so a group commit keeps them in their order."""
        usage = pb.Usage(input_tokens=int(is_unsent)).SerializeToString()
        return self._writer.write([(_KEEP, [(began, UNSENT, 0, "", "", "", usage, key)])])

    async def keep_tallies(self, tallies: Sequence[tuple[int, int, pb.Usage]]) -> None:
        """Takes what a dead server had noted, each with its session's key and its effect."""
        self.has_tallies = True
        rows = [(at, 0, 0, "", "", "", used.SerializeToString(), key) for key, at, used in tallies]
        if rows:
            await self._writer.write([(_KEEP, rows)])

    async def of(self, key: int) -> dict[int, list[Record]]:
        """By effect. Damage here must not keep a session from waking."""
        found: dict[int, list[Record]] = {}
        with contextlib.suppress(Damaged, DecodeError):
            for row in await self._database.fetch(f"{_READ} ORDER BY time_ms, id", key):
                record = Record._make([*row[1:-1], pb.Usage.FromString(row[-1])])
                found.setdefault(row[0], []).append(record)
        return found
