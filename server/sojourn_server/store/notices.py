"""Which sessions have most recently begun to wait or finished a turn, in commit order."""

import contextlib
import zlib
from typing import NamedTuple

from sojourn_server.store.database import Damaged, Database, Write
from sojourn_server.store.journal import SessionRef

Cursor = tuple[int, int]
_AFTER = "FROM notices n WHERE n.tenant = ? AND (n.position, n.session) > (?, ?)"


class Notice(NamedTuple):
    position: int
    key: int
    agent: str | None
    status: int | None
    """Both are as in the session's Listing, or None where its row is gone or damaged."""


class Notices:
    """One row for each session, which every notice moves to the end, so time adds none."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._upsert = f"""INSERT INTO notices SELECT column1, column2, {database.next_position}
            FROM (VALUES (CAST(? AS BIGINT), CAST(? AS TEXT))) AS noticed WHERE true
            ON CONFLICT (session) DO UPDATE SET position = excluded.position"""

    def write(self, ref: SessionRef) -> Write:
        return self._upsert, [(ref.key, ref.tenant)]

    async def lineage(self) -> int:
        """It differs in a store that was restored or copied, where positions mean other changes."""
        rows = await self._database.fetch("SELECT id FROM lineage")
        return sum(zlib.crc32(name.encode()) for (name,) in rows)

    async def next_position(self, tenant: str) -> int:
        sql = f"SELECT {self._database.next_position} FROM (VALUES (0, CAST(? AS TEXT))) AS noticed"
        return int((await self._database.fetch(sql, tenant))[0][0])

    async def has_any(self, tenant: str, cursor: Cursor, *, before: int) -> bool:
        """It also sees those that `after` holds back behind a transaction which is still open."""
        sql = f"SELECT 1 {_AFTER} AND n.position < ? LIMIT 1"
        return bool(await self._database.fetch(sql, tenant, *cursor, before))

    async def after(self, tenant: str, cursor: Cursor, limit: int) -> list[Notice]:
        source = f"""{_AFTER}
            AND n.position < {self._database.horizon} ORDER BY n.position, n.session LIMIT ?"""
        given = tenant, *cursor, limit
        listed = """(SELECT agent FROM sessions WHERE key = {0}),
            (SELECT status FROM sessions WHERE key = {0})"""
        with contextlib.suppress(Damaged):
            sql = f"SELECT n.position, n.session, {listed.format('n.session')} {source}"
            return list(map(Notice._make, await self._database.fetch(sql, *given)))
        found = []
        for position, key in await self._database.fetch(
            f"SELECT position, session {source}", *given
        ):
            agent = status = None
            with contextlib.suppress(Damaged):
                sql = f"SELECT {listed.format('?')}"
                ((agent, status),) = await self._database.fetch(sql, key, key)
            found.append(Notice(position, key, agent, status))
        return found
