"""Erases what has a row in `staged`: a deleted session, or a fork, import or blob that failed.

That row goes last, once nothing is left on disk, so whatever a crash cuts short is taken up again.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence

from sojourn_server.store import budgets
from sojourn_server.store.database import Damaged, Database, Write, marks
from sojourn_server.store.leases import Leases
from sojourn_server.store.meter import SNAPSHOTS, Meter
from sojourn_server.store.slices import (
    BLOB_PIECES,
    BLOB_REFS,
    EVENTS,
    FAILURES,
    FEEDBACK,
    MEMORIES,
    SLICE_BYTES,
    SLICE_ROWS,
    Slice,
    Table,
    of_blob,
    slices,
)
from sojourn_server.store.user_bytes import UserBytes
from sojourn_server.store.writer import Lane, Writer

UNSTAGE = "DELETE FROM staged WHERE session = ?"
DELETE_SESSION = "DELETE FROM sessions WHERE key = ?"
_DESCRIPTIONS = "labels", "cards", "tabs", "user_bytes", "notifications"
_DELETE_DESCRIPTIONS = [f"DELETE FROM {table} WHERE session = ?" for table in _DESCRIPTIONS]
_SCRUB_RETRY = 1.0
_UNSHARED = f"""FROM blobs WHERE (tenant, id) IN (
    SELECT tenant, id FROM blob_refs mine WHERE {BLOB_REFS.in_slice} AND NOT EXISTS (
        SELECT 1 FROM blob_refs other WHERE other.tenant = mine.tenant
        AND other.id = mine.id AND other.session != mine.session))"""
_STAGE_PIECES = f"""INSERT INTO staged SELECT pieces, CAST(? AS BIGINT), tenant {_UNSHARED}
    AND pieces IS NOT NULL"""
_PIECES = f"""SELECT pieces FROM blobs WHERE pieces IS NOT NULL
    AND (tenant, id) IN (SELECT tenant, id FROM blob_refs WHERE {BLOB_REFS.in_slice})"""
_ONLY_THEIRS = """DELETE FROM blobs WHERE (tenant, id) IN (
    SELECT tenant, id FROM blob_refs mine WHERE {among} AND NOT EXISTS (
        SELECT 1 FROM blob_refs other WHERE other.tenant = mine.tenant
        AND other.id = mine.id AND NOT other.{among}))"""
_PLAIN = EVENTS, MEMORIES, SNAPSHOTS, BLOB_REFS
_LOAD = f"""SELECT session, (SELECT coalesce(max(seq), 0) FROM events WHERE session = s.session)
    + (SELECT count(*) FROM blob_refs WHERE session = s.session), {{weight}} FROM staged s
    WHERE NOT EXISTS (
        SELECT 1 FROM blob_refs WHERE session = s.session AND {of_blob("pieces")} != 0)
    AND NOT EXISTS (SELECT 1 FROM sessions WHERE key = s.session)"""
_WEIGHT = " + ".join(
    f"(SELECT coalesce(sum({table.weight}), 0) FROM {table.name} WHERE session = s.session)"
    for table in _PLAIN
)
log = logging.getLogger(__name__)


class Sweeper:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        leases: Leases,
        meter: Meter,
        user_bytes: UserBytes,
    ) -> None:
        self._database = database
        self._writer = writer
        self._leases = leases
        self._meter = meter
        self._user_bytes = user_bytes
        self._unswept = deque[int]()
        self._queued = asyncio.Event()
        self._sweeping = asyncio.Lock()

    def stage(self, key: int, tenant: str) -> Write:
        return "INSERT INTO staged VALUES (?, ?, ?)", [(key, self._leases.node, tenant)]

    def stage_all(self, keys: Iterable[int], tenant: str) -> Write:
        """Another node may have staged some of them."""
        rows = [(key, self._leases.node, tenant) for key in keys]
        return "INSERT INTO staged VALUES (?, ?, ?) ON CONFLICT DO NOTHING", rows

    async def check_room(self) -> None:
        """Raises StoreError unless an erasure could be written."""
        await self._write("", [self.stage(0, ""), (UNSTAGE, [(0,)])])

    @contextlib.asynccontextmanager
    async def scrubbing(self, key: int, tenant: str) -> AsyncIterator[None]:
        """Scrubs after the block, or after a crash. The staged key stands for that debt."""
        try:
            await self._write(tenant, [self.stage(key, tenant)])
            yield
        except BaseException:
            self.later([key])
            raise
        await self.sweep(key)

    def later(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._unswept.append(key)
            self._queued.set()

    async def take_up_abandoned(self) -> None:
        """Queues what servers that are gone had staged. A lone server asks at start-up only."""
        sql = "SELECT session FROM staged WHERE node NOT IN (SELECT id FROM nodes)"
        self.later(row[0] for row in await self._database.fetch(sql))

    async def keep_sweeping(self) -> None:
        while await self._queued.wait():
            if not await self.catch_up():
                await asyncio.sleep(_SCRUB_RETRY)
            if not self._unswept:
                self._queued.clear()

    async def catch_up(self) -> bool:
        """Sweeps what was left for later, as by a crash, and says whether all of that is done."""
        async with self._sweeping:
            for _ in range(len(self._unswept)):
                if not await self.sweep(self._unswept.popleft()):
                    return False
        return True

    async def sweep_all(self, tenant: str, keys: Sequence[int]) -> None:
        """Sweeps deleted sessions, many small ones to a commit. The caller owes the scrub."""
        left = set(keys)
        try:
            with contextlib.suppress(Damaged):
                for group in await self._small_groups(keys) if keys else ():
                    among, writes = f"session IN ({marks(len(group))})", list[Write]()
                    writes += (self._meter.refund(tenant, t, among, *group) for t in _PLAIN)
                    writes.append((_ONLY_THEIRS.format(among=among), [(*group, *group)]))
                    writes += budgets.dropping(group)
                    names = (
                        *(table.name for table in _PLAIN),
                        FEEDBACK.name,
                        FAILURES.name,
                        *_DESCRIPTIONS,
                        "staged",
                    )
                    writes += ((f"DELETE FROM {name} WHERE {among}", [group]) for name in names)
                    await self._write(tenant, writes)
                    left.difference_update(group)
            while left:
                await self.sweep(left.pop(), scrub=False)
        finally:
            self.later(left)

    async def sweep_each(self, keys: Sequence[int]) -> None:
        """Sweeps what a failed import has staged. The caller owes the scrub."""
        left = list(keys)
        try:
            while left:
                await self.sweep(left.pop(), scrub=False)
        finally:
            self.later(left)

    async def _small_groups(self, keys: Sequence[int]) -> list[list[int]]:
        """Those that have no blob in pieces and fit a slice, in groups that do."""
        sql = f"{_LOAD.format(weight=_WEIGHT)} AND session IN ({marks(len(keys))})"
        groups, filled = list[list[int]](), 1.0
        for key, rows, size in await self._database.fetch(sql, *keys):
            if (share := max(rows / SLICE_ROWS, size / SLICE_BYTES)) < 1:
                if (filled := filled + share) >= 1:
                    groups.append([])
                    filled = share
                groups[-1].append(key)
        return groups

    async def sweep(self, key: int, *, scrub: bool = True) -> bool:
        """Says whether it is done. If not, or if it raises, the rest is swept later.

        What was unveiled after all is left alone.
        """
        done = False
        try:
            await self._writer.flush()
            done = await self._sweep(key, scrub=scrub)
        finally:
            if not done:
                self.later([key])
        return done

    async def _sweep(self, key: int, *, scrub: bool) -> bool:
        if (tenant := await self._tenant_if_staged(key)) is None:
            return True
        whole = True
        for table in (MEMORIES, FEEDBACK, FAILURES, EVENTS, BLOB_REFS, BLOB_PIECES, SNAPSHOTS):
            try:
                async for part in slices(self._database, table, key):
                    whole &= await self._erase_around_damage(tenant, table, part)
            except Damaged:
                whole = False
        # Its row in `notices` stays: that keeps the positions of the feed from going back.
        try:
            writes: list[Write] = [(sql, [(key,)]) for sql in _DELETE_DESCRIPTIONS]
            await self._write(tenant, [*writes, *budgets.dropping([key])])
            if await self._database.fetch("SELECT 1 FROM sessions WHERE key = ?", key):
                await self._write(tenant, [(DELETE_SESSION, [(key,)])])
        except Damaged:
            whole = False
        if scrub and not await self._database.scrub():
            return False
        if whole:
            await self._write(tenant, [(UNSTAGE, [(key,)])])
        else:
            log.warning("a damaged page keeps deleted rows: run `sojourn store verify --rebuild`")
        return True

    async def _tenant_if_staged(self, key: int) -> str | None:
        # The write changes nothing. It waits for a commit in doubt that may yet unveil the key.
        sql = "SELECT tenant FROM staged WHERE session = ?"
        if (rows := await self._database.fetch(sql, key)) and self._leases.shared:
            hold = "UPDATE staged SET node = node WHERE session = ?"
            await self._write(rows[0][0], [(hold, [(key,)])])
            rows = await self._database.fetch(sql, key)
        return str(rows[0][0]) if rows else None

    async def _erase_around_damage(self, tenant: str, table: Table, part: Slice) -> bool:
        with contextlib.suppress(Damaged):
            await self._erase(tenant, table, part)
            return True
        if table is EVENTS and not self._leases.shared:
            # SQLite cannot remove rows beside a damaged page, but it can overwrite them.
            blank = "UPDATE events SET body = zeroblob(length(body)) WHERE session = ? AND seq = ?"
            sql = f"SELECT session, seq FROM events WHERE {table.in_slice}"
            for row in await self._database.fetch(sql, *part):
                with contextlib.suppress(Damaged):
                    await self._write(tenant, [(blank, [row])])
        return False

    async def _erase(self, tenant: str, table: Table, part: Slice) -> None:
        writes: list[Write] = []
        pieces: list[int] = []
        if table not in (BLOB_PIECES, FEEDBACK, FAILURES):
            writes.append(self._meter.refund(tenant, table, table.in_slice, *part))
        if table is BLOB_REFS:
            pieces = [row[0] for row in await self._database.fetch(_PIECES, *part)]
            writes.append((_STAGE_PIECES, [(self._leases.node, *part)]))
            writes.append((f"DELETE {_UNSHARED}", [part]))
            # Another node may have come to share a blob between those two statements.
            writes.append((f"DELETE FROM staged WHERE session IN ({_PIECES})", [part]))
        writes.append((f"DELETE FROM {table.name} WHERE {table.in_slice}", [part]))
        try:
            await self._write(tenant, writes)
            while pieces:
                await self._sweep(pieces[-1], scrub=False)
                pieces.pop()
        finally:
            self.later(pieces)

    async def _write(self, tenant: str, writes: Sequence[Write]) -> None:
        # Sweeps take turns, or two sessions that share a blob could each leave it to the other.
        await self._writer.write([*self._database.one_at_a_time, *writes], Lane.ERASING, tenant)
        self._user_bytes.recount(tenant)
