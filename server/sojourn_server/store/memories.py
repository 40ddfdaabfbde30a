"""What agents remember across sessions."""

import hashlib
from collections.abc import Callable, Sequence

from sojourn import v1 as pb
from sojourn_server.core.units import millis
from sojourn_server.errors import invalid
from sojourn_server.store.database import Database, marks
from sojourn_server.store.journal import SessionRef
from sojourn_server.store.meter import ROW_BYTES, Meter
from sojourn_server.store.rows import checksum, sound
from sojourn_server.store.slices import MEMORIES, SLICE_BYTES, slices
from sojourn_server.store.sweeper import Sweeper
from sojourn_server.store.writer import Lane, Writer

MAX_PER_SCOPE = 5000
MAX_BYTES = 10_000
"""The most that one memory may take, encoded."""
_PER_SLICE = SLICE_BYTES // MAX_BYTES
PER_READ = 250
_AUTHOR = "FROM sessions WHERE tenant = ? AND id = ?"
# It inserts nothing if the id is there already, or if the author has just been deleted.
_ADD = f"INSERT INTO memories SELECT ?, tenant, ?, ?, key, ?, ? {_AUTHOR} ON CONFLICT DO NOTHING"
_IS_NEW = f"""EXISTS (SELECT 1 {_AUTHOR})
    AND NOT EXISTS (SELECT 1 FROM memories WHERE tenant = ? AND id = ?)"""
_COPY = """INSERT INTO memories (key, id, scope, body, checksum, session, tenant)
    VALUES (?, ?, ?, ?, ?, ?, ?)"""
# Memories appear and go with their author, though they are written and erased in slices.
_VISIBLE = "NOT EXISTS (SELECT 1 FROM staged WHERE staged.session = memories.session)"


class Memories:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        meter: Meter,
        sweeper: Sweeper,
        new_key: Callable[[], int],
    ) -> None:
        self._database = database
        self._writer = writer
        self._meter = meter
        self._sweeper = sweeper
        self._new_key = new_key

    async def add(self, tenant: str, author: str, seed: str, memory: pb.Memory) -> None:
        """The memory's id follows from `seed`, so a repeat with the same seed adds nothing."""
        row = self._row(author, seed, memory)
        size = len(row[3]) + ROW_BYTES
        count = self._meter.add_if(tenant, size, _IS_NEW, tenant, author, tenant, memory.id)
        await self._writer.write([count, (_ADD, [(*row, tenant, author)])])

    def _row(self, author: str, seed: str, memory: pb.Memory) -> tuple[int, str, str, bytes, int]:
        memory.id, memory.session_id = hashlib.sha256(seed.encode()).hexdigest()[:16], author
        body = memory.SerializeToString()
        return self._new_key(), memory.id, memory.scope, body, checksum(body)

    async def own(self, ref: SessionRef) -> list[pb.Memory]:
        """The memories that are the session's alone, and so go with a copy of it."""
        return [m for _, m in await self.page(ref.tenant, f"session/{ref.id}", 0, MAX_PER_SCOPE)]

    async def copy(self, to: SessionRef, memories: Sequence[pb.Memory]) -> None:
        """Gives these memories to a staged session."""
        for start in range(0, len(memories), _PER_SLICE):
            rows = []
            for each in memories[start : start + _PER_SLICE]:
                own = pb.Memory(
                    scope=f"session/{to.id}", text=each.text, create_time=each.create_time
                )
                rows.append((*self._row(to.id, f"{to.key} {each.id}", own), to.key, to.tenant))
            count = self._meter.add(to.tenant, sum(len(row[3]) + ROW_BYTES for row in rows))
            await self._writer.write([(_COPY, rows), count], Lane.LARGE, to.tenant)
            await self._meter.check(to.tenant)

    async def page(
        self, tenant: str, scope: str, after: int, limit: int
    ) -> list[tuple[int, pb.Memory]]:
        """Gives the oldest first, each with its key, and none that is damaged.

        An empty scope means all.
        """
        _check_text(scope)
        where, given = ("AND scope = ?", [scope]) if scope else ("", [])
        sql = f"""SELECT key, body, checksum FROM memories
            WHERE tenant = ? {where} AND key > ? AND {_VISIBLE} ORDER BY key LIMIT ?"""
        found: list[tuple[int, pb.Memory]] = []
        while wanted := min(limit - len(found), PER_READ):
            rows = await self._database.fetch(sql, tenant, *given, after, wanted)
            found += [(row[0], pb.Memory.FromString(row[1])) for row in rows if sound(*row[1:])]
            if len(rows) < wanted:
                break
            after = rows[-1][0]
        return found

    async def keys(self, tenant: str, scope: str) -> list[int]:
        """Those of a scope's memories, oldest first. What a key stands for never changes."""
        _check_text(scope)
        sql = f"""SELECT key FROM memories
            WHERE tenant = ? AND scope = ? AND {_VISIBLE} ORDER BY key LIMIT ?"""
        return [row[0] for row in await self._database.fetch(sql, tenant, scope, MAX_PER_SCOPE)]

    async def at(self, keys: Sequence[int]) -> dict[int, pb.Memory]:
        """Of at most `PER_READ` memories, those that are still there and are not damaged."""
        sql = f"SELECT key, body, checksum FROM memories WHERE key IN ({marks(len(keys))})"
        rows = await self._database.fetch(sql, *keys) if keys else ()
        return {row[0]: pb.Memory.FromString(row[1]) for row in rows if sound(*row[1:])}

    async def written_since(self, author: SessionRef, since_ms: int, limit: int) -> list[str]:
        """The ids of a session's memories from this time on."""
        sql = f"SELECT id, body, checksum FROM memories WHERE {MEMORIES.in_slice} ORDER BY key"
        found: list[str] = []
        async for part in slices(self._database, MEMORIES, author.key):
            for memory_id, *row in await self._database.fetch(sql, *part):
                if not sound(*row) or millis(pb.Memory.FromString(row[0]).create_time) >= since_ms:
                    found.append(memory_id)
            if len(found) >= limit:
                break
        return found[:limit]

    async def count(self, tenant: str, scope: str = "", memory_id: str = "") -> int:
        where, given = _matching(tenant, scope, memory_id)
        sql = f"SELECT count(*) FROM memories WHERE {where} AND {_VISIBLE}"
        return int((await self._database.fetch(sql, *given))[0][0])

    async def erase(self, tenant: str, scope: str = "", memory_id: str = "") -> int:
        return await self.erase_where(tenant, *_matching(tenant, scope, memory_id))

    async def erase_where(self, tenant: str, where: str, given: Sequence[object]) -> int:
        sql = f"SELECT key FROM memories WHERE {where} AND {_VISIBLE}"
        if not (keys := [row[0] for row in await self._database.fetch(sql, *given)]):
            return 0
        async with self._sweeper.scrubbing(self._new_key(), tenant):
            for start in range(0, len(keys), _PER_SLICE):
                some = keys[start : start + _PER_SLICE]
                among = f"key IN ({marks(len(some))})"
                writes = [
                    *self._database.one_at_a_time,
                    self._meter.refund(tenant, MEMORIES, among, *some),
                    (f"DELETE FROM memories WHERE {among}", [some]),
                ]
                await self._writer.write(writes, Lane.ERASING, tenant)
        return len(keys)


def _matching(tenant: str, scope: str, memory_id: str) -> tuple[str, list[str]]:
    assert scope or memory_id
    _check_text(scope + memory_id)
    given = {"tenant": tenant} | {k: v for k, v in (("scope", scope), ("id", memory_id)) if v}
    return " AND ".join(f"{column} = ?" for column in given), list(given.values())


def _check_text(text: str) -> None:
    if "\0" in text:
        raise invalid("a memory's scope or id", "cannot hold a NUL character")
