"""Finds, copies and removes whole sessions."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.checks import check_name
from sojourn_server.errors import not_found
from sojourn_server.store.database import Damaged, Database, Row, StoreError, Write, marks
from sojourn_server.store.journal import DELETE_WORKER_CALLS, Commit, Journal, SessionRef, Stored
from sojourn_server.store.leases import Leases
from sojourn_server.store.ledger import KEEP_LABELS
from sojourn_server.store.meter import Meter
from sojourn_server.store.reader import NOT_DELETED
from sojourn_server.store.rows import tombstone
from sojourn_server.store.slices import BLOB_REFS, EVENTS, SLICE_ROWS, slices
from sojourn_server.store.stored import LAST_SEQ, STORED_COLUMNS, stored_around_damage, stored_of
from sojourn_server.store.sweeper import DELETE_SESSION, UNSTAGE, Sweeper
from sojourn_server.store.writer import Lane, Writer

_BURY = "INSERT INTO tombstones VALUES (?, ?)"
_COPIES = {
    EVENTS: "SELECT ?, seq, kind, landmark, NULL, body, checksum",
    BLOB_REFS: "SELECT ?, tenant, id, seq",
}
# It hops from tenant to tenant along the index, so that sessions in other states cost nothing.
_COUNT = """WITH RECURSIVE tenants (name) AS (
        SELECT min(tenant) FROM sessions UNION ALL
        SELECT (SELECT min(tenant) FROM sessions WHERE tenant > name) FROM tenants
        WHERE name IS NOT NULL
    ) SELECT sum((SELECT count(*) FROM sessions WHERE tenant = name AND status = ?)) FROM tenants"""
# The filter is a column and not a WHERE, so that no query reads more than a page of rows.
_RESTING = f"""key, tenant, id, parent_id IS NULL AND changed_ms < {{before_ms}}
    AND status != {pb.SESSION_STATUS_RUNNING}
    AND (has_loops = 0 OR status = {pb.SESSION_STATUS_WAITING})"""
_ASLEEP = f"{pb.SESSION_STATUS_NEW}, {pb.SESSION_STATUS_FINISHED}, {pb.SESSION_STATUS_ERROR}"
_TREE = f"""WITH RECURSIVE tree (key, tenant, id, parent_id) AS (
        SELECT key, tenant, id, parent_id FROM sessions WHERE key = ?
        UNION SELECT s.key, s.tenant, s.id, s.parent_id FROM tree CROSS JOIN sessions s
        WHERE s.tenant = tree.tenant AND s.parent_id = tree.id AND {NOT_DELETED}
    ) SELECT key, id, parent_id, coalesce({LAST_SEQ}, 0) FROM tree s LIMIT ?"""


class Member(NamedTuple):
    """A session of a tree."""

    ref: SessionRef
    parent_id: str | None
    last_seq: int


class Directory:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        leases: Leases,
        meter: Meter,
        sweeper: Sweeper,
        journal: Journal,
        new_key: Callable[[], int],
    ) -> None:
        self.new_key = new_key
        self._leases = leases
        self._database = database
        self._writer = writer
        self._meter = meter
        self._sweeper = sweeper
        self._journal = journal

    async def find(self, tenant: str, session_id: str) -> tuple[Stored | None, bool]:
        """The session, and whether one of that id was deleted."""
        # Damage can keep the conversion from a tombstone of format 1, which has the plain id.
        given = tenant, session_id, *tombstone(tenant, session_id), session_id
        rest = """tenant = ? AND id = ?
            UNION ALL SELECT NULL, tenant, id, NULL, NULL, NULL, NULL FROM tombstones
            WHERE tenant = ? AND id IN (?, ?)"""
        try:
            sql = f"SELECT {STORED_COLUMNS} FROM sessions s WHERE {NOT_DELETED} AND {rest}"
            rows = await self._database.fetch(sql, *given)
        except Damaged:
            sql = f"SELECT key, tenant, id, NULL, NULL, NULL, NULL FROM sessions WHERE {rest}"
            rows = await self._database.fetch(sql, *given)
        if not rows or any(row[0] is None for row in rows):
            return None, bool(rows)
        if (stored := stored_of(rows[0])).damaged:
            stored = await stored_around_damage(self._database, stored.ref)
        return stored, False

    async def get(self, tenant: str, session_id: str) -> Stored:
        """Looks a session up by a client's id, without waking it."""
        check_name("session_id", session_id)
        stored, deleted = await self.find(tenant, session_id)
        if stored is None:
            raise not_found(session_id, deleted=deleted)
        return stored

    async def owner(self, ref: SessionRef) -> str:
        rows = await self._database.fetch("SELECT owner FROM sessions WHERE key = ?", ref.key)
        return (rows and rows[0][0]) or ""

    async def children(self, parent: SessionRef) -> list[str]:
        sql = f"SELECT id FROM sessions s WHERE tenant = ? AND parent_id = ? AND {NOT_DELETED}"
        return [row[0] for row in await self._database.fetch(sql, *parent.name)]

    async def tree(self, top: SessionRef, most: int) -> list[Member]:
        """Up to `most` of a session and its descendants, as they all stood at one instant.

        A message is on its sender's disk before it is sent. So what one statement reads holds no
        message that was taken and not given, whichever nodes the sessions are on.
        """
        rows = await self._database.fetch(_TREE, top.key, most)
        return [Member(SessionRef(key, top.tenant, name), *rest) for key, name, *rest in rows]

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
        """The topmost sessions whose rows show no running work, and no change since this time."""
        after = 0
        columns = _RESTING.format(before_ms=before_ms)
        while page := await self._scan(columns, "key > ? ORDER BY key", [after], SLICE_ROWS):
            after = page[-1][0]
            for ref in [SessionRef(*row[:3]) for row in page if row[3]]:
                yield ref

    async def needing_server(self, after: int, limit: int) -> list[SessionRef]:
        which = "needs_server = 1 AND key > ? ORDER BY key"
        return [SessionRef(*r) for r in await self._scan("key, tenant, id", which, [after], limit)]

    async def due(self, after: tuple[int, int], limit: int) -> list[tuple[int, SessionRef]]:
        """Sessions with a due time, soonest first, after this time and key."""
        which = "due_ms IS NOT NULL AND (due_ms, key) > (?, ?) ORDER BY due_ms, key"
        rows = await self._scan("due_ms, key, tenant, id", which, after, limit)
        return [(row[0], SessionRef(*row[1:])) for row in rows]

    async def _scan(self, columns: str, which: str, given: Row, limit: int) -> Sequence[Row]:
        """Rows of `sessions`, without those that lie on a damaged page."""
        select = f"SELECT {columns} FROM sessions s WHERE {NOT_DELETED} AND"
        with contextlib.suppress(Damaged):
            return await self._database.fetch(f"{select} {which} LIMIT ?", *given, limit)
        # The sums keep SQLite from the table, so that it takes the keys from an index.
        keys = f"SELECT key FROM sessions WHERE {which.replace('key', 'key + 0')}"
        rows: list[Row] = []
        for (key,) in await self._database.fetch(keys, *given):
            with contextlib.suppress(Damaged):
                rows += await self._database.fetch(f"{select} key = ?", key)
            if len(rows) == limit:
                break
        return rows

    async def set_aside(self, ref: SessionRef) -> None:
        """Drops the due time of a damaged session, which would otherwise be tried for ever."""
        await self._writer.write(
            [("UPDATE sessions SET due_ms = NULL WHERE key = ?", [(ref.key,)])]
        )

    async def stage(self, ref: SessionRef, more: Sequence[Write] = ()) -> None:
        """Begins a session that takes many commits to write. It is unseen until `unveil`."""
        # `more` can touch another node's session, and in a group it could deadlock with that node.
        lane = Lane.ALONE if more else Lane.GROUPED
        await self._writer.write([self._sweeper.stage(ref.key, ref.tenant), *more], lane)

    async def copy(self, source: int, target: SessionRef, through: int) -> None:
        """Copies a journal without its command ids, and shares its blobs."""
        for table, columns in _COPIES.items():
            where = f"{table.in_slice} AND seq <= ?"
            sql = f"INSERT INTO {table.name} {columns} FROM {table.name} WHERE {where}"
            async for part in slices(self._database, table, source):
                if table is EVENTS and int(part.after) >= through:
                    break
                count = self._meter.add_rows(
                    target.tenant, table, where, target.key, part.after, part.through, through
                )
                await self._writer.write(
                    [(sql, [(target.key, *part, through)]), count], Lane.LARGE, target.tenant
                )
                await self._meter.check(target.tenant)

    async def forget_commands(self, ref: SessionRef, before: int) -> None:
        sql = f"""UPDATE events SET command = NULL
            WHERE {EVENTS.in_slice} AND seq < ? AND command IS NOT NULL"""
        async for part in slices(self._database, EVENTS, ref.key):
            if int(part.after) >= before:
                break
            await self._writer.write([(sql, [(*part, before)])], Lane.LARGE, ref.tenant)

    async def unveil(
        self, commit: Commit, more: Sequence[Write], below: Sequence[int] = ()
    ) -> None:
        """Makes a staged session visible with its own first commit, and those `below` with it."""
        sql = "SELECT 1 FROM staged WHERE session = ? AND node = ?"
        if not await self._database.fetch(sql, commit.ref.key, self._leases.node):
            raise StoreError("this node lost its lease half-way")
        keys = [(key,) for key in (commit.ref.key, *below)]
        await self._journal.append(commit, [*more, (UNSTAGE, keys)])

    async def erase(
        self, ref: SessionRef, more: Sequence[Write] = (), spending: Sequence[Write] = ()
    ) -> None:
        """The session is gone with this one commit. Its rows are left to the sweeper.

        `spending` counts the calls that the deletion cuts, unless damage is in the way.
        """
        await self.erase_all([ref], more, spending)

    async def erase_all(
        self, refs: Sequence[SessionRef], more: Sequence[Write] = (), spending: Sequence[Write] = ()
    ) -> None:
        """The same for several sessions of one tenant."""
        keys, tenant = [(ref.key,) for ref in refs], refs[0].tenant
        writes: list[Write] = [
            (DELETE_WORKER_CALLS, keys),
            (_BURY, [tombstone(*ref.name) for ref in refs]),
            self._sweeper.stage_all([ref.key for ref in refs], tenant),
            *more,
        ]
        try:
            rows = [*spending, (KEEP_LABELS, keys), (DELETE_SESSION, keys)]
            await self._writer.write([*rows, *writes], Lane.ERASING, tenant)
        except Damaged:
            await self._writer.write(writes, Lane.ERASING, tenant)

    async def asleep(self, refs: Sequence[SessionRef]) -> list[SessionRef]:
        """Those of these sessions whose rows show no work, no wait and no child."""
        sql = f"""SELECT key, tenant, id FROM sessions s WHERE key IN ({marks(len(refs))})
            AND needs_server = 0 AND status IN ({_ASLEEP}) AND {NOT_DELETED}
            AND NOT EXISTS (SELECT 1 FROM sessions WHERE tenant = s.tenant AND parent_id = s.id)"""
        with contextlib.suppress(Damaged):
            rows = await self._database.fetch(sql, *(ref.key for ref in refs)) if refs else ()
            return [SessionRef(*row) for row in rows]
        return []

    async def bury(self, ref: SessionRef) -> None:
        """Records as deleted a session that was never created, so that it never can be."""
        await self._writer.write([(_BURY, [tombstone(*ref.name)])], Lane.ERASING, ref.tenant)

    async def forestall(self, ref: SessionRef) -> None:
        """The same, with a second row that tells it from a session that lived and was deleted."""
        rows = [tombstone(*ref.name), _never_lived(ref)]
        await self._writer.write([(_BURY, rows)], Lane.ERASING, ref.tenant)

    async def is_forestalled(self, ref: SessionRef) -> bool:
        sql = "SELECT 1 FROM tombstones WHERE tenant = ? AND id = ?"
        return bool(await self._database.fetch(sql, *_never_lived(ref)))


def _never_lived(ref: SessionRef) -> tuple[str, str]:
    """No session's id holds a NUL, so this row buries none."""
    return tombstone(ref.tenant, f"\0{ref.id}")
