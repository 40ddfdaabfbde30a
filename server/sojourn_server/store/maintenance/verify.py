"""Checks a whole store, and can mend what is derived from its data."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.core.subjects import DECIDING, LOADING
from sojourn_server.core.units import blob_id_of
from sojourn_server.errors import StartupError
from sojourn_server.store import Damaged, SessionRef
from sojourn_server.store.bodies import EVENT_BLOB_PREFIX
from sojourn_server.store.database import Write
from sojourn_server.store.maintenance.audit import Audit, Checksums, Flaw, read_blob
from sojourn_server.store.maintenance.progress import Progress
from sojourn_server.store.maintenance.rewrite import rewrite_if_malformed
from sojourn_server.store.maintenance.totals import wrong_totals
from sojourn_server.store.maintenance.view import View, held, open_view
from sojourn_server.store.meter import recount
from sojourn_server.store.reader import NOT_DELETED
from sojourn_server.store.rows import tombstone
from sojourn_server.store.schema import NEW_LINEAGE
from sojourn_server.store.store import is_postgres

# An index has all of these, so a session is named even where its row cannot be read.
_SESSIONS = f"SELECT key, tenant, id FROM sessions s WHERE {NOT_DELETED} ORDER BY tenant, id"
_HOLDERS = """SELECT s.id FROM blob_refs r JOIN sessions s ON s.key = r.session
    WHERE r.tenant = $1 AND r.id = $2 ORDER BY s.key"""
_STRAY_PIECES = """SELECT blob FROM blob_pieces
    EXCEPT SELECT pieces FROM blobs EXCEPT SELECT session FROM staged"""
# A staged session is being made or erased.
_STRAYS = """SELECT session FROM (SELECT DISTINCT session FROM {table}) AS found
    WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE key = found.session)
    AND NOT EXISTS (SELECT 1 FROM staged WHERE session = found.session)"""
_UNUSED = "NOT EXISTS (SELECT 1 FROM blob_refs r WHERE r.tenant = blobs.tenant AND r.id = blobs.id)"
_BURIED = "SELECT 1 FROM tombstones WHERE tenant = $1 AND id IN ($2, $3)"
_PARDON = "DELETE FROM suspects WHERE subject = ? AND convictions > 0"
_AHEAD = "position > pg_snapshot_xmax(pg_current_snapshot())::text::bigint"


@dataclass(slots=True)
class Tally:
    sessions: int = 0
    events: int = 0
    blobs: int = 0
    salvaged: int = 0
    """The sessions that have recorded a fault for an event that cannot be folded."""
    flaws: int = 0
    mended: int = 0


async def verify(
    config: Config, progress: Progress, report: Callable[[Flaw, bool], None], *, rebuild: bool
) -> Tally:
    """`report` is told of each flaw, and whether it was mended."""
    if not __debug__:
        raise StartupError("the fold's assertions check a journal: run Python without -O")
    rewritten = None
    if rebuild and not is_postgres(config.store):
        rewritten = rewrite_if_malformed(path := config.path(config.store))
    async with contextlib.AsyncExitStack() as stack:
        database = await stack.enter_async_context(held(config)) if rebuild else None
        view = await stack.enter_async_context(open_view(config))
        inspection = _Inspection(view, await Checksums.of(view), progress)
        tally = inspection.tally
        if rewritten:
            tally.flaws, tally.mended = 1 + len(rewritten.lost), 1
            problem = f"the file was damaged, and is written anew. The old one is {rewritten.old}"
            report(Flaw(str(path), problem), True)
            for table, count in rewritten.lost.items():
                lost = f"{count:,} of its rows are lost" if count else "rows of it may be lost"
                report(Flaw(table, f"{lost}, and only a backup has them"), False)
        async for flaw in await stack.enter_async_context(contextlib.aclosing(inspection.flaws())):
            tally.flaws += 1
            if database and flaw.mend:
                await database.transact(flaw.mend)
                tally.mended += 1
            report(flaw, bool(database and flaw.mend))
        if database:
            await recount(database)
            # Every journal has just been loaded without a crash.
            await database.transact([(_PARDON, [(LOADING,), (DECIDING,)])])
    return tally


class _Inspection:
    def __init__(self, view: View, checksums: Checksums, progress: Progress) -> None:
        self._checksums = checksums
        self.tally = Tally()
        self._view = view
        self._progress = progress

    async def flaws(self) -> AsyncGenerator[Flaw, None]:
        damaged = False
        data = self._sessions, self._tombstones, self._memories, self._lost_journals
        for check in (self._file, *data, self._ledger):
            async for flaw in self._around_damage(check):
                damaged |= not flaw.mend
                yield flaw
        for check in (self._leftovers, self._blobs):
            async for flaw in self._around_damage(check):
                # While data is damaged, what seems left over may be what is needed to save it.
                yield Flaw(flaw.place, flaw.problem) if damaged else flaw

    async def _around_damage(self, check: Callable[[], AsyncIterator[Flaw]]) -> AsyncIterator[Flaw]:
        try:
            async with self._view.apart():
                async for flaw in check():
                    yield flaw
        except Damaged:
            part = check.__name__.strip("_").replace("_", " ")
            yield Flaw(self._view.name, f"a page that cannot be read ended the check of its {part}")

    async def _file(self) -> AsyncIterator[Flaw]:
        if not self._view.shared:
            ((found,),) = await self._view.fetch("PRAGMA integrity_check(1)")
            if found != "ok":
                advice = "Run verify --rebuild before you delete anything, since it may save rows"
                problem = f"the file is damaged ({' '.join(found.split())}). {advice}"
                yield Flaw(self._view.name, problem)

    async def _count(self, table: str) -> int:
        return int((await self._view.fetch(f"SELECT count(*) FROM {table}"))[0][0])

    async def _sessions(self) -> AsyncIterator[Flaw]:
        with self._progress("Sessions", await self._count("sessions")) as advance:
            async for row in self._view.stream(_SESSIONS):
                audit = Audit(self._view, SessionRef(*row), self._checksums)
                await audit.run()
                for flaw in audit.flaws:
                    yield flaw
                self.tally.sessions += 1
                self.tally.salvaged += bool(audit.proof.salvaged)
                self.tally.events += audit.state.last_seq
                advance(1)

    async def _tombstones(self) -> AsyncIterator[Flaw]:
        async for _, tenant, name in self._view.stream(_SESSIONS):
            # Format 1 kept the id itself.
            if await self._view.fetch(_BURIED, *tombstone(tenant, name), name):
                yield Flaw(f"session {name!r} of {tenant!r}", "it is also recorded as deleted")

    async def _memories(self) -> AsyncIterator[Flaw]:
        sql = f"SELECT tenant, id, scope, body, {self._checksums.column} FROM memories"
        async for tenant, memory_id, scope, body, stored in self._view.stream(sql):
            memory = pb.Memory()
            with contextlib.suppress(DecodeError, TypeError):
                memory = pb.Memory.FromString(body)
            if (memory.id, memory.scope) != (memory_id, scope) or not self._checksums.accept(
                body, stored
            ):
                yield Flaw(f"memory {memory_id!r} of {tenant!r}", "it is damaged")

    async def _lost_journals(self) -> AsyncIterator[Flaw]:
        """Only a session's row holds its tenant and id, so the row cannot be rebuilt."""
        async for (key,) in self._view.stream(_STRAYS.format(table="events")):
            yield Flaw(f"journal {key}", "it has no row in sessions")

    async def _leftovers(self) -> AsyncIterator[Flaw]:
        newer = (
            ("cards", "feedback", "failures", "notifications") if self._view.version >= 2 else ()
        )
        for table in ("labels", "snapshots", "blob_refs", *newer):
            async for row in self._view.stream(_STRAYS.format(table=table)):
                drop = f"DELETE FROM {table} WHERE session = ?", [row]
                yield Flaw(table, f"it has rows of {row[0]}, which is no session's key", [drop])
        if self._view.shared and await self._count(f"notices WHERE {_AHEAD}"):
            problem = "it has positions of another PostgreSQL cluster"
            mend: list[Write] = [("UPDATE notices SET position = 0", [()])]
            renewal: list[Write] = [(NEW_LINEAGE, [()])] if self._view.version >= 2 else []
            yield Flaw("notices", problem, mend + renewal)
        for row in await self._view.fetch(_STRAY_PIECES) if self._view.version >= 2 else ():
            drop = "DELETE FROM blob_pieces WHERE blob = ?", [row]
            yield Flaw("blob_pieces", f"it has rows of {row[0]}, which is no blob's key", [drop])

    async def _ledger(self) -> AsyncIterator[Flaw]:
        if self._view.version >= 2:
            async for flaw in wrong_totals(self._view):
                yield flaw

    async def _blobs(self) -> AsyncIterator[Flaw]:
        with self._progress("Blobs", await self._count("blobs")) as advance:
            sql = f"SELECT tenant, id, {_UNUSED} FROM blobs ORDER BY tenant, id"
            async for tenant, blob_id, unused in self._view.stream(sql):
                place = f"blob {blob_id} of {tenant!r}"
                if not await self._matches_hash(tenant, blob_id):
                    yield Flaw(place, "its bytes do not match its hash")
                    for (name,) in await self._view.fetch(_HOLDERS, tenant, blob_id):
                        yield Flaw(
                            f"session {name!r} of {tenant!r}", f"its blob {blob_id} is damaged"
                        )
                elif unused:
                    # The deletion checks again, since a reference may just have been mended.
                    blob = f"FROM blobs WHERE tenant = ? AND id = ? AND {_UNUSED}"
                    pieces = f"DELETE FROM blob_pieces WHERE blob IN (SELECT pieces {blob})"
                    drops = [(sql, [(tenant, blob_id)]) for sql in (pieces, f"DELETE {blob}")]
                    yield Flaw(place, "nothing refers to it", drops)
                self.tally.blobs += 1
                advance(1)

    async def _matches_hash(self, tenant: str, blob_id: str) -> bool:
        with contextlib.suppress(Damaged):
            async with self._view.apart():
                if (data := await read_blob(self._view, tenant, blob_id)) is not None:
                    return blob_id.startswith(EVENT_BLOB_PREFIX) or blob_id_of(data) == blob_id
        return False
