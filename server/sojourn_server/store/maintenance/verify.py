"""Checks a whole store, and can mend what is derived from its data."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.core.units import blob_id_of
from sojourn_server.core.views import Listing
from sojourn_server.errors import StartupError
from sojourn_server.store import SessionRef
from sojourn_server.store.maintenance.audit import Audit, Flaw
from sojourn_server.store.maintenance.progress import Progress
from sojourn_server.store.maintenance.view import View, held, open_view

_SESSIONS = f"""SELECT key, tenant, id, {", ".join(Listing._fields)},
    (SELECT state FROM snapshots WHERE session = key),
    EXISTS (SELECT 1 FROM tombstones t WHERE t.tenant = s.tenant AND t.id = s.id)
    FROM sessions s ORDER BY key"""
# A staged session is being made or erased.
_STRAYS = """SELECT session FROM (SELECT DISTINCT session FROM {table}) AS found
    WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE key = found.session)
    AND NOT EXISTS (SELECT 1 FROM staged WHERE session = found.session)"""
_UNUSED = "NOT EXISTS (SELECT 1 FROM blob_refs r WHERE r.tenant = blobs.tenant AND r.id = blobs.id)"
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
    async with contextlib.AsyncExitStack() as stack:
        database = await stack.enter_async_context(held(config)) if rebuild else None
        inspection = _Inspection(await stack.enter_async_context(open_view(config)), progress)
        tally = inspection.tally
        async for flaw in await stack.enter_async_context(contextlib.aclosing(inspection.flaws())):
            tally.flaws += 1
            if database and flaw.mend:
                await database.transact(flaw.mend)
                tally.mended += 1
            report(flaw, bool(database and flaw.mend))
    return tally


class _Inspection:
    def __init__(self, view: View, progress: Progress) -> None:
        self.tally = Tally()
        self._view = view
        self._progress = progress

    async def flaws(self) -> AsyncGenerator[Flaw, None]:
        if not self._view.shared:
            found = [row[0] for row in await self._view.fetch("PRAGMA integrity_check(1)")]
            if found != ["ok"]:
                # No query of a damaged file can be trusted.
                yield Flaw(self._view.name, f"the file is damaged: {' '.join(found[0].split())}")
                return
        damaged = False
        for flaws in (self._sessions, self._memories, self._lost_journals):
            async for flaw in flaws():
                damaged |= not flaw.mend
                yield flaw
        async for flaw in self._leftovers():
            # While data is damaged, what seems left over may be what is needed to save it.
            yield Flaw(flaw.place, flaw.problem) if damaged else flaw

    async def _count(self, table: str) -> int:
        return int((await self._view.fetch(f"SELECT count(*) FROM {table}"))[0][0])

    async def _sessions(self) -> AsyncIterator[Flaw]:
        with self._progress("Sessions", await self._count("sessions")) as advance:
            async for key, tenant, name, *listing, saved, buried in self._view.stream(_SESSIONS):
                audit = Audit(self._view, SessionRef(key, tenant, name))
                await audit.run(listing, saved)
                if buried:
                    audit.flag("it is also recorded as deleted")
                for flaw in audit.flaws:
                    yield flaw
                self.tally.sessions += 1
                self.tally.salvaged += bool(audit.proof.salvaged)
                self.tally.events += audit.state.last_seq
                advance(1)

    async def _memories(self) -> AsyncIterator[Flaw]:
        sql = "SELECT tenant, id, scope, body FROM memories"
        async for tenant, memory_id, scope, body in self._view.stream(sql):
            memory = pb.Memory()
            with contextlib.suppress(DecodeError, TypeError):
                memory = pb.Memory.FromString(body)
            if (memory.id, memory.scope) != (memory_id, scope):
                yield Flaw(f"memory {memory_id!r} of {tenant!r}", "it is damaged")

    async def _lost_journals(self) -> AsyncIterator[Flaw]:
        """Only a session's row holds its tenant and id, so the row cannot be rebuilt."""
        async for (key,) in self._view.stream(_STRAYS.format(table="events")):
            yield Flaw(f"journal {key}", "it has no row in sessions")

    async def _leftovers(self) -> AsyncIterator[Flaw]:
        for table in ("labels", "snapshots", "blob_refs"):
            async for row in self._view.stream(_STRAYS.format(table=table)):
                drop = f"DELETE FROM {table} WHERE session = ?", [row]
                yield Flaw(table, f"it has rows of {row[0]}, which is no session's key", [drop])
        if self._view.shared and await self._count(f"notices WHERE {_AHEAD}"):
            problem = "it has positions of another PostgreSQL cluster"
            yield Flaw("notices", problem, [("UPDATE notices SET position = 0", [()])])
        with self._progress("Blobs", await self._count("blobs")) as advance:
            sql = f"SELECT tenant, id, data, {_UNUSED} FROM blobs"
            async for tenant, blob_id, data, unused in self._view.stream(sql, batch=1):
                place = f"blob {blob_id} of {tenant!r}"
                if not isinstance(data, bytes) or blob_id_of(data) != blob_id:
                    yield Flaw(place, "its bytes do not match its hash")
                elif unused:
                    # The deletion checks again, since a reference may just have been mended.
                    sql = f"DELETE FROM blobs WHERE tenant = ? AND id = ? AND {_UNUSED}"
                    yield Flaw(place, "nothing refers to it", [(sql, [(tenant, blob_id)])])
                self.tally.blobs += 1
                advance(1)
