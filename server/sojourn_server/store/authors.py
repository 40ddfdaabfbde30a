"""Shared memories whose session retention has deleted.

They pass to a key in `authors`, with a hash of that session's owner and of each of its labels. So
an erasure still finds them, and no name is kept.
"""

from collections.abc import Callable

from sojourn import v1 as pb
from sojourn_server.store.database import Database, Write
from sojourn_server.store.journal import SessionRef
from sojourn_server.store.memories import Memories
from sojourn_server.store.rows import hash64
from sojourn_server.store.slices import SLICE_ROWS
from sojourn_server.store.sweeper import Sweeper
from sojourn_server.store.writer import Lane, Writer

_SHARED = "session = ? AND scope != ?"
_OUTLIVED = "EXISTS (SELECT 1 FROM authors WHERE authors.key = memories.session)"
_REMOVE = "DELETE FROM authors WHERE key = ?"
_HAS_NONE = "NOT EXISTS (SELECT 1 FROM memories WHERE session = authors.key)"
# A child from before its parent was given an owner has none of its own.
_OWNERS = """WITH RECURSIVE line (tenant, owner, parent_id) AS (
        SELECT tenant, owner, parent_id FROM sessions WHERE key = ?
        UNION SELECT s.tenant, s.owner, s.parent_id FROM sessions s, line
            WHERE line.owner IS NULL AND s.tenant = line.tenant AND s.id = line.parent_id)
    SELECT max(owner) FROM line"""
_SCOPES = """SELECT DISTINCT tenant, scope FROM memories WHERE session >= ? AND session <= ?
    AND session IN (SELECT key FROM authors WHERE key >= ? AND key <= ?)"""


def mark_of(tenant: str, wanted: pb.EraseRequest) -> int:
    """What `authors` has for an owner or a label."""
    label = wanted.label
    return hash64(tenant, wanted.owner) if wanted.owner else hash64(tenant, label.key, label.value)


class Authors:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        sweeper: Sweeper,
        memories: Memories,
        new_key: Callable[[], int],
    ) -> None:
        self._database = database
        self._writer = writer
        self._sweeper = sweeper
        self._memories = memories
        self._new_key = new_key

    async def outlive(self, ref: SessionRef) -> list[Write]:
        """The writes, for the commit that deletes a session, which keep what it has shared."""
        fetch, shared = self._database.fetch, (ref.key, f"session/{ref.id}")
        if not await fetch(f"SELECT 1 FROM memories WHERE {_SHARED} LIMIT 1", *shared):
            return []
        owners = await fetch(_OWNERS, ref.key)
        labels = await fetch("SELECT label FROM labels WHERE session = ?", ref.key)
        marks = {hash64(ref.tenant, owner or "") for (owner,) in owners} | {m for (m,) in labels}
        key = self._new_key()
        return [
            ("INSERT INTO authors VALUES (?, ?, ?)", [(key, mark, ref.tenant) for mark in marks]),
            (f"UPDATE memories SET session = ? WHERE {_SHARED}", [(key, *shared)]),
        ]

    async def erase(self, tenant: str, wanted: pb.EraseRequest) -> None:
        """Erases what the deleted sessions of an owner or a label wrote. It does not scrub."""
        sql = f"SELECT key FROM authors WHERE label = ? AND tenant = ? LIMIT {SLICE_ROWS}"
        while rows := await self._database.fetch(sql, mark_of(tenant, wanted), tenant):
            keys = [key for (key,) in rows]
            writes = [(_REMOVE, rows), self._sweeper.stage_all(keys, tenant)]
            try:
                await self._writer.write(writes, Lane.ERASING, tenant)
            except BaseException:
                self._sweeper.later(keys)
                raise
            await self._sweeper.sweep_all(tenant, keys)

    async def expire_unused(self) -> None:
        """Erases those whose scope no session shares any more."""
        fetch, after = self._database.fetch, 0
        sql = f"SELECT DISTINCT key FROM authors WHERE key > ? ORDER BY key LIMIT {SLICE_ROWS}"
        while keys := await fetch(sql, after):
            span, after = (keys[0][0], keys[-1][0]), keys[-1][0]
            for tenant, scope in await fetch(_SCOPES, *span, *span):
                if not await self._is_in_use(tenant, scope):
                    where = f"tenant = ? AND scope = ? AND {_OUTLIVED}"
                    await self._memories.erase_where(tenant, where, [tenant, scope])
            empty = f"SELECT DISTINCT key FROM authors WHERE key >= ? AND key <= ? AND {_HAS_NONE}"
            if rows := await fetch(empty, *span):
                await self._writer.write([(_REMOVE, rows)], Lane.ERASING)

    async def _is_in_use(self, tenant: str, scope: str) -> bool:
        kind, _, name = scope.partition("/")
        if kind in ("owner", "agent"):
            sql = f"SELECT 1 FROM sessions WHERE tenant = ? AND {kind} = ? LIMIT 1"
            return bool(await self._database.fetch(sql, tenant, name))
        # Both a label's key and its value may hold a slash.
        for at in (at for at, letter in enumerate(name) if letter == "/"):
            label = hash64(tenant, name[:at], name[at + 1 :])
            if await self._database.fetch("SELECT 1 FROM labels WHERE label = ? LIMIT 1", label):
                return True
        return False
