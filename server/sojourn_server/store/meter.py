"""Counts the bytes that each tenant has stored, and holds it to its quota.

A count changes in the transaction that stores or erases the bytes, so no crash can part the two.
Each node adds to rows of its own, and therefore never waits for another.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from sojourn_server.errors import Code, Fault
from sojourn_server.store.counts import RecentCounts
from sojourn_server.store.database import Damaged, Database, Row, Write
from sojourn_server.store.leases import Leases
from sojourn_server.store.slices import BLOB_REFS, EVENTS, MEMORIES, SLICE_ROWS, Table, of_blob

ROW_BYTES = 64
"""What an event or a memory takes besides its body."""
SNAPSHOTS = Table("snapshots", "session", "session", 0, "length(state)")
_COUNTED = {
    EVENTS: f"length(body) + {ROW_BYTES}",
    MEMORIES: f"length(body) + {ROW_BYTES}",
    BLOB_REFS: of_blob("coalesce(size, length(data))"),
    SNAPSHOTS: "length(state)",
}
BY_TENANT = "SELECT tenant, sum(bytes) FROM stored_bytes GROUP BY tenant ORDER BY 2 DESC"
_ADDING = "ON CONFLICT (tenant, node) DO UPDATE SET bytes = stored_bytes.bytes + excluded.bytes"
_ADD = f"INSERT INTO stored_bytes VALUES (?, ?, ?) {_ADDING}"
_ADD_BLOBS = f"""INSERT INTO stored_bytes SELECT column1, column2, column3 FROM (
    VALUES (CAST(? AS TEXT), CAST(? AS BIGINT), CAST(? AS BIGINT), CAST(? AS BIGINT),
    CAST(? AS TEXT))) AS given
    WHERE NOT EXISTS (SELECT 1 FROM blob_refs WHERE session = column4 AND id = column5) {_ADDING}"""
# This is a guess, since nobody knows when the tenant will delete something.
RETRY_DELAY = 10


log = logging.getLogger(__name__)


def _total(table: Table, where: str) -> str:
    return f"(SELECT coalesce(sum({_COUNTED[table]}), 0) FROM {table.name} WHERE {where})"


_OF_SESSION = " + ".join(_total(table, "session = owners.key") for table in _COUNTED)


class Meter:
    def __init__(self, database: Database, leases: Leases, quota: Callable[[str], int]) -> None:
        self._database = database
        self._leases = leases
        self.quota = quota
        self._counts = RecentCounts(self.used)
        self._full: set[str] = set()

    def add(self, tenant: str, size: int) -> Write:
        self._counts.add(tenant, tenant, size)
        return _ADD, [(tenant, self._leases.node, size)]

    def add_if(self, tenant: str, size: int, condition: str, *given: object) -> Write:
        self._counts.add(tenant, tenant, size)
        return self._change(tenant, "CAST(? AS BIGINT)", condition, size, *given)

    def add_blobs(self, tenant: str, session: int, sizes: Mapping[str, int]) -> Write:
        """Counts those that the session does not refer to yet."""
        self._counts.add(tenant, tenant, sum(sizes.values()))
        node = self._leases.node
        return _ADD_BLOBS, [(tenant, node, size, session, name) for name, size in sizes.items()]

    def add_rows(self, tenant: str, table: Table, where: str, *given: object) -> Write:
        """Counts rows that an earlier write of the transaction has stored."""
        return self._change(tenant, _total(table, where), "true", *given)

    def refund(self, tenant: str, table: Table, where: str, *given: object) -> Write:
        """Gives back rows that a later write of the transaction erases or replaces."""
        self._counts.forget(tenant)
        return self._change(tenant, f"-{_total(table, where)}", "true", *given)

    def _change(self, tenant: str, amount: str, condition: str, *given: object) -> Write:
        sql = f"""INSERT INTO stored_bytes SELECT CAST(? AS TEXT), CAST(? AS BIGINT), {amount}
            WHERE {condition} {_ADDING}"""
        return sql, [(tenant, self._leases.node, *given)]

    async def used(self, tenant: str) -> int:
        sql = "SELECT coalesce(sum(bytes), 0) FROM stored_bytes WHERE tenant = ?"
        return int((await self._database.fetch(sql, tenant))[0][0])

    async def refusal(self, tenant: str) -> Fault | None:
        """Why the tenant may store no more. A refusal always rests on a fresh count."""
        if not (most := self.quota(tenant)):
            return None
        if self._counts.last(tenant, tenant) >= most:
            self._counts.forget(tenant)
        if await self._counts.read(tenant, tenant) < most:
            self._full.discard(tenant)
            return None
        if tenant not in self._full:
            self._full.add(tenant)
            log.warning("the tenant %r has reached its max_stored_bytes, so its work waits", tenant)
        message = (
            f"the tenant has reached its max_stored_bytes of {most:,}: "
            "delete sessions or memories to make room"
        )
        return Fault(Code.RESOURCE_EXHAUSTED, "STORAGE_QUOTA", message, RETRY_DELAY)

    def room(self, tenant: str) -> int | None:
        """How much more the tenant may store, by the count that `refusal` last used."""
        return most - self._counts.last(tenant, tenant) if (most := self.quota(tenant)) else None

    async def check(self, tenant: str) -> None:
        """Raises the refusal, by a fresh count. A long job calls it after each slice."""
        self._counts.forget(tenant)
        if fault := await self.refusal(tenant):
            raise fault

    async def gather(self) -> None:
        """Takes over the rows of nodes that are gone, so that restarts add none for good."""
        sql = """SELECT DISTINCT node FROM stored_bytes
            WHERE node != 0 AND node NOT IN (SELECT id FROM nodes)"""
        if gone := await self._database.fetch(sql):
            move = f"""INSERT INTO stored_bytes SELECT tenant, 0, bytes FROM stored_bytes
                WHERE node = ? {_ADDING}"""
            drop = "DELETE FROM stored_bytes WHERE node = ?"
            await self._database.transact(
                [*self._database.one_at_a_time, (move, gone), (drop, gone)]
            )


async def count_afresh(database: Database) -> dict[str, int]:
    """What each tenant has stored, by the rows themselves. Nothing may be writing meanwhile."""
    totals = Counter[str]()
    live = "SELECT key, tenant FROM sessions WHERE key NOT IN (SELECT session FROM staged)"
    staged = "SELECT session AS key, tenant FROM staged"
    for source in (live, staged, "SELECT DISTINCT key, tenant FROM authors"):
        owners, after = f"FROM ({source}) AS owners WHERE key > ?", 0
        while keys := await _keys(database, owners, after):
            spans = [(after, keys[-1][0])]
            for span in spans:
                try:
                    sql = f"SELECT tenant, {_OF_SESSION} {owners} AND key <= ?"
                    for tenant, size in await database.fetch(sql, *span):
                        totals[tenant] += int(size)
                except Damaged:
                    # Each is tried again alone, so that only the damaged ones go uncounted.
                    spans += [(key - 1, key) for (key,) in keys] if len(spans) == 1 else []
            after = keys[-1][0]
    return totals


async def _keys(database: Database, owners: str, after: int) -> Sequence[Row]:
    try:
        return await database.fetch(f"SELECT key {owners} ORDER BY key LIMIT {SLICE_ROWS}", after)
    except Damaged:
        # The sums keep SQLite from the table, so that it takes the keys from an index.
        return await database.fetch(
            f"SELECT key {owners.replace('key >', 'key + 0 >')} ORDER BY key + 0", after
        )


async def recount(database: Database) -> None:
    rows = [(tenant, 0, size) for tenant, size in (await count_afresh(database)).items()]
    await database.transact([("DELETE FROM stored_bytes", [()]), (_ADD, rows)])
