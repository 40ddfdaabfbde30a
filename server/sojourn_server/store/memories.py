"""What agents remember across sessions."""

from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.errors import invalid
from sojourn_server.store.database import Database, Write
from sojourn_server.store.journal import SessionRef
from sojourn_server.store.writer import Writer


class Memories:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer

    async def add(self, key: int, author: SessionRef, memory: pb.Memory) -> None:
        """Does nothing if the id is there already, or if the author has just been deleted."""
        sql = """INSERT INTO memories SELECT ?, tenant, ?, ?, key, ? FROM sessions WHERE key = ?
            ON CONFLICT DO NOTHING"""
        row = key, memory.id, memory.scope, memory.SerializeToString(), author.key
        await self._writer.write([(sql, [row])])

    def insertion(self, author: SessionRef, keyed: Sequence[tuple[int, pb.Memory]]) -> Write:
        """For a session that is made with its memories, in one commit."""
        rows = [
            (key, author.tenant, m.id, m.scope, author.key, m.SerializeToString())
            for key, m in keyed
        ]
        return "INSERT INTO memories VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", rows

    async def page(
        self, tenant: str, scope: str, after: int, limit: int
    ) -> list[tuple[int, pb.Memory]]:
        """Oldest first, each with its key. An empty scope means all."""
        _check_text(scope)
        where, given = ("AND scope = ?", [scope]) if scope else ("", [])
        sql = f"SELECT key, body FROM memories WHERE tenant = ? {where} AND key > ? ORDER BY key"
        rows = await self._database.fetch(f"{sql} LIMIT ?", tenant, *given, after, limit)
        return [(row[0], pb.Memory.FromString(row[1])) for row in rows]

    async def count(self, tenant: str, scope: str = "", memory_id: str = "") -> int:
        where, given = _matching(tenant, scope, memory_id)
        (row,) = await self._database.fetch(f"SELECT count(*) FROM memories WHERE {where}", *given)
        return int(row[0])

    async def erase(self, tenant: str, scope: str = "", memory_id: str = "") -> int:
        if count := await self.count(tenant, scope, memory_id):
            where, given = _matching(tenant, scope, memory_id)
            await self._writer.write([(f"DELETE FROM memories WHERE {where}", [given])], alone=True)
            await self._database.scrub()
        return count


def _matching(tenant: str, scope: str, memory_id: str) -> tuple[str, list[str]]:
    assert scope or memory_id
    _check_text(scope + memory_id)
    given = {"tenant": tenant} | {k: v for k, v in (("scope", scope), ("id", memory_id)) if v}
    return " AND ".join(f"{column} = ?" for column in given), list(given.values())


def _check_text(text: str) -> None:
    if "\0" in text:
        raise invalid("a memory's scope or id", "cannot hold a NUL character")
