"""Finds, stages and erases whole sessions."""

import itertools
import random
import time
from collections.abc import AsyncIterator, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.core.checks import check_name
from sojourn_server.errors import not_found
from sojourn_server.store.database import Database, Row, StoreError, Write
from sojourn_server.store.journal import (
    DELETE_WORKER_CALLS,
    STORED_COLUMNS,
    Commit,
    SessionRef,
    Stored,
    stored_of,
    writes_of,
)
from sojourn_server.store.leases import Leases
from sojourn_server.store.rows import hash64
from sojourn_server.store.writer import Writer

# Large jobs go in slices, so that other sessions' commits get in between.
_SLICE_EVENTS = 2000
_BURY = "INSERT INTO tombstones VALUES (?, ?)"
_STAGE = "INSERT INTO staged VALUES (?, ?)"
# It hops from tenant to tenant along the index, so that sessions in other states cost nothing.
_COUNT = """WITH RECURSIVE tenants (name) AS (
        SELECT min(tenant) FROM sessions UNION ALL
        SELECT (SELECT min(tenant) FROM sessions WHERE tenant > name) FROM tenants
        WHERE name IS NOT NULL
    ) SELECT sum((SELECT count(*) FROM sessions WHERE tenant = name AND status = ?)) FROM tenants"""
# The filter is a column and not a WHERE, so that no query reads more than a page of rows.
_RESTING = f"""SELECT key, tenant, id, parent_id IS NULL AND has_loops = 0 AND changed_ms < ?
        AND status NOT IN ({pb.SESSION_STATUS_RUNNING}, {pb.SESSION_STATUS_WAITING})
    FROM sessions WHERE key > ? ORDER BY key LIMIT 500"""

_Term = tuple[str, tuple[object, ...]]


def _all_of(terms: list[_Term]) -> tuple[str, list[object]]:
    return " AND ".join(sql for sql, _ in terms), [value for _, given in terms for value in given]


class Directory:
    def __init__(self, database: Database, writer: Writer, leases: Leases) -> None:
        self._leases = leases
        self._database = database
        self._writer = writer
        self._last_key = 0

    async def start(self) -> None:
        (row,) = await self._database.fetch("SELECT max(key) FROM sessions")
        self._last_key = row[0] or 0

    def new_key(self) -> int:
        """A key that is later than any before, even if the clock has stepped back."""
        by_clock = time.time_ns() // 1000 * 1024 + random.getrandbits(10)
        self._last_key = max(self._last_key + 1, by_clock)
        return self._last_key

    async def find(self, tenant: str, session_id: str) -> tuple[Stored | None, bool]:
        """The session, and whether one of that id was deleted."""
        sql = f"""SELECT {STORED_COLUMNS} FROM sessions s WHERE tenant = ? AND id = ?
            UNION ALL SELECT NULL, tenant, id, NULL, NULL, NULL FROM tombstones
            WHERE tenant = ? AND id = ?"""
        for row in await self._database.fetch(sql, tenant, session_id, tenant, session_id):
            return (None, True) if row[0] is None else (stored_of(row), False)
        return None, False

    async def get(self, tenant: str, session_id: str) -> Stored:
        """Looks a session up by a client's id, without waking it."""
        check_name("session_id", session_id)
        stored, deleted = await self.find(tenant, session_id)
        if stored is None:
            raise not_found(session_id, deleted=deleted)
        return stored

    async def children(self, parent: SessionRef) -> list[str]:
        sql = "SELECT id FROM sessions WHERE tenant = ? AND parent_id = ?"
        return [row[0] for row in await self._database.fetch(sql, *parent.name)]

    async def descendant(self, ancestor: SessionRef, path: Sequence[str]) -> int | None:
        """The key of the last session of a path, if each is the child of the one before it."""
        sql = "SELECT key FROM sessions WHERE tenant = ? AND parent_id = ? AND id = ?"
        rows: Sequence[Row] = ()
        for pair in itertools.pairwise([ancestor.id, *path]):
            if "\0" in pair[1] or not (
                rows := await self._database.fetch(sql, ancestor.tenant, *pair)
            ):
                return None
        return int(rows[0][0])

    async def count(self, status: int) -> int:
        return int((await self._database.fetch(_COUNT, status))[0][0])

    async def resting_since(self, before_ms: int) -> AsyncIterator[SessionRef]:
        """The topmost sessions whose rows show no work, and no change since this time."""
        after = 0
        while page := await self._database.fetch(_RESTING, before_ms, after):
            after = page[-1][0]
            for ref in [SessionRef(*row[:3]) for row in page if row[3]]:
                yield ref

    async def newest(
        self, tenant: str, wanted: pb.ListSessionsRequest, before: int, limit: int
    ) -> list[Stored]:
        terms: list[_Term] = [("s.tenant = ?", (tenant,))]
        if wanted.status:
            terms.append(("s.status = ?", (wanted.status,)))
        if wanted.with_loops:
            terms.append(("s.has_loops = 1", ()))
        if wanted.workflows:
            terms.append(("s.is_workflow = 1", ()))
        if wanted.parent_session_id:
            terms.append(("s.parent_id = ?", (wanted.parent_session_id,)))
        source, key = "sessions s", "s.key"
        if (label := await self._rarest_label(tenant, wanted.metadata, terms)) is not None:
            source, key = "labels l CROSS JOIN sessions s", "l.session"
            terms.append(("s.key = l.session AND l.label = ?", (label,)))
        has_label = "EXISTS (SELECT 1 FROM labels WHERE session = s.key AND name = ? AND value = ?)"
        terms += [(has_label, label) for label in wanted.metadata.items()]
        where, given = _all_of([*terms, (f"{key} < ?", (before,))])
        sql = f"SELECT {STORED_COLUMNS} FROM {source} WHERE {where} ORDER BY {key} DESC LIMIT ?"
        return list(map(stored_of, await self._database.fetch(sql, *given, limit)))

    async def _rarest_label(
        self, tenant: str, labels: Mapping[str, str], terms: list[_Term]
    ) -> int | None:
        """The label to search by, or None where the other terms leave fewer sessions."""
        sources: dict[int | None, tuple[str, list[object]]] = {}
        for label in (hash64(tenant, *label) for label in labels.items()):
            sources[label] = "labels WHERE label = ?", [label]
        if len(terms) > 1:
            where, given = _all_of(terms)
            sources[None] = f"sessions s WHERE {where}", given
        counts = dict.fromkeys(sources, 0)
        for choice, (source, given) in sources.items() if len(sources) > 1 else ():
            sql = f"SELECT count(*) FROM (SELECT 1 FROM {source} LIMIT 2000) AS some_rows"
            counts[choice] = (await self._database.fetch(sql, *given))[0][0]
        return min(counts, key=counts.__getitem__, default=None)

    async def needing_server(self, after: int, limit: int) -> list[SessionRef]:
        sql = """SELECT key, tenant, id FROM sessions WHERE needs_server = 1 AND key > ?
            ORDER BY key LIMIT ?"""
        return [SessionRef(*row) for row in await self._database.fetch(sql, after, limit)]

    async def due(self, after: tuple[int, int], limit: int) -> list[tuple[int, SessionRef]]:
        """Sessions with a due time, soonest first, after this time and key."""
        sql = """SELECT due_ms, key, tenant, id FROM sessions
            WHERE due_ms IS NOT NULL AND (due_ms, key) > (?, ?) ORDER BY due_ms, key LIMIT ?"""
        rows = await self._database.fetch(sql, *after, limit)
        return [(row[0], SessionRef(*row[1:])) for row in rows]

    async def stage(self, key: int) -> None:
        """Begins a session that takes many commits to write. It is unseen until `unveil`."""
        await self._writer.write([(_STAGE, [(key, self._leases.node)])])

    async def copy(self, source: int, target: int, through: int) -> None:
        """Copies a journal without its command ids, and shares its blobs."""
        events = """INSERT INTO events SELECT ?, seq, kind, landmark, NULL, body FROM events
            WHERE session = ? AND seq > ? AND seq <= ?"""
        for after in range(0, through, _SLICE_EVENTS):
            span = target, source, after, min(after + _SLICE_EVENTS, through)
            await self._writer.write([(events, [span])])
        refs = """INSERT INTO blob_refs SELECT ?, tenant, id, seq FROM blob_refs
            WHERE session = ? AND seq <= ?"""
        await self._writer.write([(refs, [(target, source, through)])])

    async def forget_commands(self, key: int, before: int) -> None:
        sql = (
            "UPDATE events SET command = NULL WHERE session = ? AND seq < ? AND command IS NOT NULL"
        )
        await self._writer.write([(sql, [(key, before)])])

    async def unveil(self, memories: Write, commit: Commit, more: Sequence[Write]) -> None:
        """Makes a staged session visible, with its memories and its own first commit."""
        sql = "SELECT 1 FROM staged WHERE session = ? AND node = ?"
        if not await self._database.fetch(sql, commit.ref.key, self._leases.node):
            raise StoreError("this node lost its lease half-way")
        unstage: Write = ("DELETE FROM staged WHERE session = ?", [(commit.ref.key,)])
        await self._writer.write([*writes_of(commit), *more, memories, unstage], alone=True)

    async def erase(self, ref: SessionRef) -> None:
        """The session is gone with the first commit. A crash after it leaves only a sweep."""
        writes: list[Write] = [
            ("DELETE FROM sessions WHERE key = ?", [(ref.key,)]),
            ("DELETE FROM memories WHERE session = ?", [(ref.key,)]),
            (DELETE_WORKER_CALLS, [(ref.key,)]),
            (_BURY, [ref.name]),
            (_STAGE, [(ref.key, self._leases.node)]),
        ]
        await self._writer.write(writes, alone=True)

    async def bury(self, ref: SessionRef) -> None:
        """Records as deleted a session that was never created, so that it never can be."""
        await self._writer.write([(_BURY, [ref.name])])

    async def sweep(self, key: int, *, scrub: bool = True) -> None:
        """Removes what a staged session holds. One that was unveiled after all is left alone."""
        await self._writer.flush()
        if not await self._database.fetch("SELECT 1 FROM staged WHERE session = ?", key):
            return
        (row,) = await self._database.fetch("SELECT max(seq) FROM events WHERE session = ?", key)
        for after in reversed(range(0, row[0] or 0, _SLICE_EVENTS)):
            sql = "DELETE FROM events WHERE session = ? AND seq > ?"
            await self._writer.write([(sql, [(key, after)])])
        unshared = """DELETE FROM blobs WHERE (tenant, id) IN (
            SELECT tenant, id FROM blob_refs mine WHERE session = ? AND NOT EXISTS (
                SELECT 1 FROM blob_refs other WHERE other.tenant = mine.tenant
                AND other.id = mine.id AND other.session != mine.session))"""
        # Its row in `notices` stays: that keeps the positions of the feed from going back.
        tables = ("blob_refs", "labels", "snapshots", "staged")
        statements = [unshared, *(f"DELETE FROM {table} WHERE session = ?" for table in tables)]
        writes: list[Write] = [(sql, [(key,)]) for sql in statements]
        # Sweeps take turns, or two sessions that share a blob could each leave it to the other.
        await self._writer.write([*self._database.one_at_a_time, *writes], alone=True)
        if scrub:
            await self._database.scrub()

    async def abandoned(self) -> list[int]:
        """The staged sessions of servers that are gone. A lone server asks at start-up only."""
        sql = "SELECT session FROM staged WHERE node NOT IN (SELECT id FROM nodes)"
        return [row[0] for row in await self._database.fetch(sql)]
