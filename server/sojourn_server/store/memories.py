"""What agents remember across sessions."""

import hashlib
from collections.abc import Callable, Sequence

from sojourn import v1 as pb
from sojourn_server.errors import invalid
from sojourn_server.store.database import Database, Write
from sojourn_server.store.journal import SessionRef
from sojourn_server.store.writer import Writer

MAX_PER_SCOPE = 5000
MAX_BYTES = 10_000
"""The most that one memory may take, encoded."""
# It inserts nothing if the id is there already, or if the author has just been deleted.
_ADD = """INSERT INTO memories SELECT ?, tenant, ?, ?, key, ? FROM sessions
    WHERE tenant = ? AND id = ? ON CONFLICT DO NOTHING"""


class Memories:
    def __init__(self, database: Database, writer: Writer, new_key: Callable[[], int]) -> None:
        self._database = database
        self._writer = writer
        self._new_key = new_key

    async def add(self, tenant: str, author: str, seed: str, memory: pb.Memory) -> None:
        """The memory's id follows from `seed`, so a repeat with the same seed adds nothing."""
        await self._writer.write([(_ADD, [(*self._row(author, seed, memory), tenant, author)])])

    def _row(self, author: str, seed: str, memory: pb.Memory) -> tuple[int, str, str, bytes]:
        memory.id, memory.session_id = hashlib.sha256(seed.encode()).hexdigest()[:16], author
        return self._new_key(), memory.id, memory.scope, memory.SerializeToString()

    async def own(self, ref: SessionRef) -> list[pb.Memory]:
        """The memories that are the session's alone, and so go with a copy of it."""
        return [m for _, m in await self.page(ref.tenant, f"session/{ref.id}", 0, MAX_PER_SCOPE)]

    def copying(self, to: SessionRef, memories: Sequence[pb.Memory]) -> Write:
        """Gives these memories to a new session. It must follow the write of the session's row."""
        rows = []
        for each in memories:
            own = pb.Memory(scope=f"session/{to.id}", text=each.text, create_time=each.create_time)
            rows.append((*self._row(to.id, f"{to.key} {each.id}", own), *to.name))
        return _ADD, rows

    async def page(
        self, tenant: str, scope: str, after: int, limit: int
    ) -> list[tuple[int, pb.Memory]]:
        """Gives the oldest first, each with its key. An empty scope means all."""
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
