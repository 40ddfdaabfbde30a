"""Work that may have crashed a server. A row lasts until that work ends, or fails for it."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from sojourn_server.store.database import Database, Write
from sojourn_server.store.writer import Lane, Writer

_COLUMNS = (
    "session, subject, strikes, quiet_crashes, width, hold_seconds, convictions, last_crash, run"
)
_UPSERT = """INSERT INTO suspects VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (session, subject) DO UPDATE SET """
_FILE = f"""{_UPSERT} strikes = excluded.strikes, quiet_crashes = excluded.quiet_crashes,
    width = excluded.width, hold_seconds = excluded.hold_seconds,
    convictions = excluded.convictions, last_crash = excluded.last_crash"""
_ANNOUNCE = f"{_UPSERT} run = excluded.run"
_PRUNE = "DELETE FROM suspects WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE key = session)"


@dataclass(frozen=True, slots=True)
class Suspect:
    session: int
    subject: str
    strikes: int = 0
    """At how many crashes it may have been running."""
    quiet_crashes: int = 0
    """At how many it was users' code that seemed to wait, with no other work to blame."""
    width: int = 0
    """How many of its group may run at once, where they must take turns."""
    hold_seconds: int = 0
    """After how long it lets the next of its group begin. With 0, that waits for its end."""
    convictions: int = 0
    last_crash: int = 0
    """The run whose crash was last counted."""
    run: int = 0
    """The run of a server that has announced it, and not yet finished it."""


class Suspects:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer

    async def all(self) -> list[Suspect]:
        rows = await self._database.fetch(f"SELECT {_COLUMNS} FROM suspects")
        return [Suspect(*row) for row in rows]

    async def of(self, key: int) -> tuple[bool, list[Suspect]]:
        """Whether the session was left with work to do, and its records."""
        sql = f"""SELECT needs_server, {_COLUMNS} FROM sessions
            LEFT JOIN suspects ON session = key WHERE key = ?"""
        rows = await self._database.fetch(sql, key)
        return any(row[0] for row in rows), [Suspect(*row[1:]) for row in rows if row[1]]

    async def name_of(self, key: int) -> tuple[str, str] | None:
        rows = await self._database.fetch("SELECT tenant, id FROM sessions WHERE key = ?", key)
        return (rows[0][0], rows[0][1]) if rows else None

    async def file(self, records: Sequence[Suspect], run: int) -> None:
        """Stores what a crash has shown, and withdraws all that the dead run had announced."""
        # Two nodes may file the same crash, and must lock its rows in the same order.
        writes: list[Write] = [(_FILE, sorted(map(astuple, records)))] if records else []
        writes += [("UPDATE suspects SET run = 0 WHERE run = ?", [(run,)]), (_PRUNE, [()])]
        await self._writer.write(writes, Lane.ALONE)

    async def announce(self, key: int, subject: str, strikes: int, run: int) -> None:
        await self._writer.write([(_ANNOUNCE, [astuple(Suspect(key, subject, strikes, run=run))])])

    def withdraw(self, key: int, subjects: Iterable[str], run: int) -> None:
        sql = "UPDATE suspects SET run = 0 WHERE session = ? AND subject = ? AND run = ?"
        _unheeded(self._writer.write([(sql, [(key, subject, run) for subject in subjects])]))

    def clear(self, key: int, subjects: Iterable[str]) -> None:
        sql = "DELETE FROM suspects WHERE session = ? AND subject = ?"
        _unheeded(self._writer.write([(sql, [(key, subject) for subject in subjects])]))


def _unheeded(written: asyncio.Future[None]) -> None:
    """Nobody waits for the write. If it fails, the session's next waking clears the record."""
    written.add_done_callback(lambda done: done.exception())
