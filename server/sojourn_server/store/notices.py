"""Which sessions have most recently begun to wait or finished a turn, in commit order."""

from sojourn_server.store.database import Damaged, Database, Write
from sojourn_server.store.journal import (
    NOT_DELETED,
    STORED_COLUMNS,
    SessionRef,
    Stored,
    stored_by_key,
    stored_of,
)

Cursor = tuple[int, int]


class Notices:
    """One row for each session, which every notice moves to the end, so time adds none."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._upsert = f"""INSERT INTO notices SELECT column1, column2, {database.next_position}
            FROM (VALUES (CAST(? AS BIGINT), CAST(? AS TEXT))) AS noticed WHERE true
            ON CONFLICT (session) DO UPDATE SET position = excluded.position"""

    def write(self, ref: SessionRef) -> Write:
        return self._upsert, [(ref.key, ref.tenant)]

    async def next_position(self, tenant: str) -> int:
        sql = f"SELECT {self._database.next_position} FROM (VALUES (0, CAST(? AS TEXT))) AS noticed"
        return int((await self._database.fetch(sql, tenant))[0][0])

    async def after(self, tenant: str, cursor: Cursor, limit: int) -> list[tuple[Cursor, Stored]]:
        where = f"""n.tenant = ? AND (n.position, n.session) > (?, ?)
            AND n.position < {self._database.horizon} ORDER BY n.position, n.session LIMIT ?"""
        sql = f"""SELECT n.position, {STORED_COLUMNS} FROM notices n CROSS JOIN sessions s
            WHERE s.key = n.session AND {NOT_DELETED} AND {where}"""
        try:
            rows = await self._database.fetch(sql, tenant, *cursor, limit)
        except Damaged:
            return await self._around_damage(where, tenant, cursor, limit)
        return [((row[0], row[1]), stored_of(row[1:])) for row in rows]

    async def _around_damage(
        self, where: str, tenant: str, cursor: Cursor, limit: int
    ) -> list[tuple[Cursor, Stored]]:
        sql = f"SELECT position, session FROM notices n WHERE {where}"
        found: list[tuple[Cursor, Stored]] = []
        while not found and (rows := await self._database.fetch(sql, tenant, *cursor, limit)):
            for position, key in rows:
                cursor = position, key
                if stored := await stored_by_key(self._database, tenant, key):
                    found.append((cursor, stored))
        return found
