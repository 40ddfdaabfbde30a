"""What nodes share about workers: their tools, their leases, and an index of their calls."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.calls.state import WorkerCall
from sojourn_server.store.database import Database, Write, marks
from sojourn_server.store.journal import SessionRef
from sojourn_server.store.writer import Lane, Writer

_CALLS = """SELECT s.key, s.tenant, s.id, c.wait, c.tool, c.holder
    FROM worker_calls c CROSS JOIN sessions s WHERE s.key = c.session AND c.name = ?"""
# It hops from tenant to tenant along the index, so that a long backlog costs nothing.
_WAITING_TENANTS = """WITH RECURSIVE tenants (found) AS (
        SELECT min(tenant) FROM worker_calls WHERE name = ? AND holder = '' UNION ALL
        SELECT (SELECT min(tenant) FROM worker_calls WHERE name = ? AND holder = ''
            AND tenant > found) FROM tenants WHERE found IS NOT NULL
    ) SELECT found FROM tenants WHERE found IS NOT NULL"""
_RENEW = """INSERT INTO workers VALUES (?, ?)
    ON CONFLICT (id) DO UPDATE SET expire_ms = excluded.expire_ms"""
_OFFER = "INSERT INTO worker_offers VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
# Where no offer is left, the tools stay as they were.
_TAKE_NEWEST_OFFER = """INSERT INTO worker_tools
    SELECT name, body FROM worker_offers WHERE name = ? ORDER BY started_ms DESC LIMIT 1
    ON CONFLICT (name) DO UPDATE SET body = excluded.body
    WHERE worker_tools.body != excluded.body"""
_NOT_HELD_UP = """ AND NOT EXISTS (SELECT 1 FROM worker_stragglers g
    JOIN workers w ON w.id = g.holder WHERE g.session = c.session)"""
_STRAGGLER = "INSERT INTO worker_stragglers VALUES (?, ?, ?) ON CONFLICT DO NOTHING"


class IndexedCall(NamedTuple):
    ref: SessionRef
    wait_id: str
    tool: str
    worker_id: str

    @property
    def ticket(self) -> str:
        return ticket_of(self.ref, self.wait_id)


def ticket_of(ref: SessionRef, wait_id: str) -> str:
    return f"{ref.key}/{wait_id}"


def wait_id_of(ticket: str) -> str:
    return ticket.partition("/")[2]


def note_stragglers(ref: SessionRef, calls: Mapping[str, WorkerCall]) -> Write:
    """Notes calls that end while a worker runs them, since `alone` holds until it has stopped."""
    return _STRAGGLER, [(ref.key, wait_id, call.worker_id) for wait_id, call in calls.items()]


class WorkerRecords:
    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer

    async def _calls(self, name: str, more: str, *given: object) -> list[IndexedCall]:
        rows = await self._database.fetch(f"{_CALLS} AND {more}", name, *given)
        return [IndexedCall(SessionRef(*row[:3]), *row[3:]) for row in rows]

    async def waiting_tenants(self, name: str) -> list[str]:
        rows = await self._database.fetch(_WAITING_TENANTS, name, name)
        return [row[0] for row in rows]

    async def waiting(
        self,
        name: str,
        tenant: str,
        tools: Collection[str],
        skipped: Collection[int],
        limit: int,
        *,
        alone: bool,
    ) -> list[IndexedCall]:
        """A tenant's oldest calls of these tools that wait, outside the `skipped` sessions."""
        outside = f"AND c.session NOT IN ({marks(len(skipped))})" if skipped else ""
        more = f"c.holder = '' AND c.tenant = ? AND c.tool IN ({marks(len(tools))}) {outside}"
        more += _NOT_HELD_UP if alone else ""
        return await self._calls(
            name, f"{more} ORDER BY c.since_ms LIMIT ?", tenant, *tools, *skipped, limit
        )

    async def held(self, name: str, worker_id: str) -> list[IndexedCall]:
        return await self._calls(name, "c.holder = ?", worker_id)

    async def orphaned(self, name: str, now_ms: int) -> list[IndexedCall]:
        """The calls whose workers' leases have run out."""
        alive = "SELECT 1 FROM workers WHERE id = c.holder AND expire_ms > ?"
        return await self._calls(name, f"c.holder > '' AND NOT EXISTS ({alive})", now_ms)

    async def renew(self, worker_id: str, expire_ms: int) -> None:
        await self._writer.write([(_RENEW, [(worker_id, expire_ms)])])

    async def forget_expired(self, now_ms: int) -> None:
        drop = "DELETE FROM workers WHERE expire_ms < ?", [(now_ms,)]
        await self._writer.write([drop], Lane.ALONE)

    async def enrol(
        self, offer: pb.WorkerOffer, worker_id: str, started_ms: int, expire_ms: int
    ) -> None:
        body = pb.WorkerOffer(tools=offer.tools).SerializeToString()
        lease: Write = _RENEW, [(worker_id, expire_ms)]
        await self._change_offers(
            offer.name, lease, (_OFFER, [(worker_id, offer.name, started_ms, body)])
        )

    async def dismiss(self, name: str, worker_id: str) -> None:
        await self._change_offers(name, ("DELETE FROM worker_offers WHERE id = ?", [(worker_id,)]))

    async def forget_lost(self, name: str) -> None:
        """Removes what is left of the workers that no longer have a lease."""
        offers = "DELETE FROM worker_offers WHERE name = ? AND id NOT IN (SELECT id FROM workers)"
        stragglers = "DELETE FROM worker_stragglers WHERE holder NOT IN (SELECT id FROM workers)"
        await self._change_offers(name, (offers, [(name,)]), (stragglers, [()]))

    async def _change_offers(self, name: str, *writes: Write) -> None:
        await self._writer.write([*writes, (_TAKE_NEWEST_OFFER, [(name,)])], Lane.ALONE)

    async def stragglers(self, worker_id: str) -> list[str]:
        """The tickets of the calls that have ended while this worker ran them."""
        sql = "SELECT session, wait FROM worker_stragglers WHERE holder = ?"
        return [f"{key}/{wait_id}" for key, wait_id in await self._database.fetch(sql, worker_id)]

    async def forget_stragglers(self, tickets: Collection[str]) -> None:
        rows = [(int(ticket.partition("/")[0]), wait_id_of(ticket)) for ticket in tickets]
        sql = "DELETE FROM worker_stragglers WHERE session = ? AND wait = ?"
        await self._writer.write([(sql, rows)])

    async def offered(self, name: str) -> list[pb.ToolDefinition] | None:
        rows = await self._database.fetch("SELECT body FROM worker_tools WHERE name = ?", name)
        return list(pb.WorkerOffer.FromString(rows[0][0]).tools) if rows else None
