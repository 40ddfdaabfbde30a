"""What nodes share about workers: their tools, their leases, and an index of their calls."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.store.database import Database, marks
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
_OFFER = """INSERT INTO worker_tools VALUES (?, ?)
    ON CONFLICT (name) DO UPDATE SET body = excluded.body"""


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
        self, name: str, tenant: str, tools: Collection[str], skipped: Collection[int], limit: int
    ) -> list[IndexedCall]:
        """A tenant's oldest calls of these tools that wait, outside the `skipped` sessions."""
        outside = f"AND c.session NOT IN ({marks(len(skipped))})" if skipped else ""
        more = f"c.holder = '' AND c.tenant = ? AND c.tool IN ({marks(len(tools))}) {outside}"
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

    async def offer(self, name: str, tools: Sequence[pb.ToolDefinition]) -> None:
        body = pb.WorkerOffer(tools=tools).SerializeToString()
        await self._writer.write([(_OFFER, [(name, body)])])

    async def offered(self, name: str) -> list[pb.ToolDefinition] | None:
        rows = await self._database.fetch("SELECT body FROM worker_tools WHERE name = ?", name)
        return list(pb.WorkerOffer.FromString(rows[0][0]).tools) if rows else None
