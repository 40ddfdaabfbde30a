"""The ledger: a record of each model call. It holds no content, and outlives its session.

A call's commit adds one row to the small table `ledger_recent`. Every few hundred calls, one
transaction moves those rows to `ledger` and adds them to the totals by day. A reader takes all of
these tables in one statement, so it sees each call once.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

from sojourn_server.core.facts import Record
from sojourn_server.errors import Fault
from sojourn_server.store.database import Damaged, Database, Row, StoreError, Write, marks
from sojourn_server.store.journal import SessionRef
from sojourn_server.store.rows import hash64, tombstone
from sojourn_server.store.totals import DAY_OF_CALL, MEASURES, Totals
from sojourn_server.store.writer import Lane, Writer

MOVE_EVERY = 512
# A provider's absurd figures must not overflow the sums.
MOST_TOKENS = 2**32
MOST_NANOS = 2**44
_NAME_BYTES = 256
_SLICE_ROWS = 2000
_SESSIONS_AT_ONCE = 100
_RETRY_SECONDS = 0.5
_MOST_UNSAVED = 100_000
log = logging.getLogger(__name__)

_KEY = "tenant, time_ms, id"
_COLUMNS = f"""{_KEY}, owner, session, agent, model, purpose, estimated, input_tokens,
    output_tokens, cached_input_tokens, cache_write_tokens, reasoning_tokens, cost_nanos, priced"""
_TYPES = ["TEXT", "BIGINT", "BIGINT", *["TEXT"] * 5, *["BIGINT"] * 8]
# A record may be written again, since a failed commit may have landed.
_INSERTING = f"""INSERT INTO ledger_recent ({_COLUMNS}) SELECT {{}} FROM (VALUES ({{}})) AS given
    WHERE NOT EXISTS (SELECT 1 FROM ledger WHERE ({_KEY}) = (column1, column2, column3))
    ON CONFLICT DO NOTHING"""
_VALUES = ", ".join(f"CAST(? AS {kind})" for kind in _TYPES)
_INSERT = _INSERTING.format("*", _VALUES)
# No erasure would find the calls of a deleted session that has no row in `ledger_labels`.
_IS_FORGOTTEN = f"""
    EXISTS (SELECT 1 FROM tombstones WHERE tenant = column1 AND id = column{len(_TYPES) + 1})
    AND NOT EXISTS (SELECT 1 FROM ledger_labels WHERE tenant = column1 AND session = column5)"""
_INSERT_LATE = _INSERTING.format(
    ", ".join(
        f"CASE WHEN {_IS_FORGOTTEN} THEN '' ELSE column{n} END" if n in (4, 5) else f"column{n}"
        for n in range(1, len(_TYPES) + 1)
    ),
    f"{_VALUES}, CAST(? AS TEXT)",
)
"""For a record that may come after its session's erasure. Its row ends with the tombstone's id."""


TOTALS = {
    "ledger_days": "tenant, day, agent, model, purpose",
    "ledger_owner_days": "tenant, owner, day, agent, model, purpose",
}
"""The tables of totals by day, each with its key."""


def _adding(table: str) -> str:
    sums = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in MEASURES)
    new, old = "excluded.last_ms", f"{table}.last_ms"
    latest = f"CASE WHEN {new} > {old} THEN {new} ELSE {old} END"
    return f"ON CONFLICT ({TOTALS[table]}) DO UPDATE SET {sums}, last_ms = {latest}"


def add_to(table: str, records: str) -> str:
    """Adds records to one table of totals. `records` is a table with a WHERE clause."""
    key = TOTALS[table]
    of_call, sums = key.replace("day", DAY_OF_CALL), [f"sum({m})" for m in MEASURES.values()]
    return f"""INSERT INTO {table} SELECT {of_call}, {", ".join(sums)}, max(time_ms)
        FROM {records} GROUP BY {of_call} {_adding(table)}"""


# The mark keeps the later statements from the rows that other nodes commit meanwhile.
MOVE = (
    f"""UPDATE ledger_recent SET moving = 1 WHERE NOT EXISTS (SELECT 1 FROM ledger WHERE ({_KEY})
        = (ledger_recent.tenant, ledger_recent.time_ms, ledger_recent.id))""",
    f"INSERT INTO ledger SELECT {_COLUMNS} FROM ledger_recent WHERE moving = 1",
    *(add_to(table, "ledger_recent WHERE moving = 1") for table in TOTALS),
    f"""DELETE FROM ledger_recent WHERE moving = 1 OR EXISTS (SELECT 1 FROM ledger WHERE ({_KEY})
        = (ledger_recent.tenant, ledger_recent.time_ms, ledger_recent.id))""",
)
KEEP_LABELS = """INSERT INTO ledger_labels
    SELECT s.tenant, s.id, coalesce(l.label, 0), coalesce(s.owner, '')
    FROM sessions s LEFT JOIN labels l ON l.session = s.key
    WHERE s.key = ? AND (l.label IS NOT NULL OR s.owner IS NOT NULL) AND (
        EXISTS (SELECT 1 FROM ledger WHERE tenant = s.tenant AND session = s.id AND session != '')
        OR EXISTS (SELECT 1 FROM ledger_recent WHERE tenant = s.tenant AND session = s.id))
    ON CONFLICT DO NOTHING"""
"""As a session is deleted, its owner and its labels' hashes stay, so an erasure finds its calls."""


def _forgetting(column: str, chosen: str) -> list[str]:
    """Makes one slice of the chosen calls nobody's. Each statement has `chosen` once."""
    part = f"""({_KEY}) IN (SELECT {_KEY} FROM ledger WHERE {chosen}
        ORDER BY {column}, time_ms, id LIMIT {_SLICE_ROWS})"""
    rest = f"{DAY_OF_CALL}, agent, model, purpose"

    def adding(sign: str, owner: str, grouped: str) -> str:
        sums = ", ".join(f"{sign}sum({measure})" for measure in MEASURES.values())
        return f"""INSERT INTO ledger_owner_days
            SELECT tenant, {owner}, {rest}, {sums}, max(time_ms) FROM ledger WHERE {part}
            GROUP BY {grouped}, {rest} {_adding("ledger_owner_days")}"""

    return [
        adding("-", "owner", "tenant, owner"),
        adding("", "''", "tenant"),
        f"""DELETE FROM ledger_owner_days WHERE calls = 0
            AND (tenant, owner) IN (SELECT tenant, owner FROM ledger WHERE {part})""",
        f"UPDATE ledger SET owner = '', session = '' WHERE {part}",
    ]


def _short(name: str) -> str:
    """PostgreSQL limits the size of a key, and these share one with the tenant and the owner."""
    return name if name.isascii() else name.encode()[:_NAME_BYTES].decode(errors="ignore")


class Ledger:
    def __init__(self, database: Database, writer: Writer, new_key: Callable[[], int]) -> None:
        self.totals = Totals(database)
        self._database = database
        self._writer = writer
        self._new_key = new_key
        self._unmoved = 0
        self._unsaved: list[Row] = []
        self._retrying: asyncio.Task[None] | None = None

    async def start(self) -> None:
        with contextlib.suppress(Damaged):
            ((self._unmoved,),) = await self._database.fetch("SELECT count(*) FROM ledger_recent")

    def write(self, ref: SessionRef, owner: str, records: Sequence[Record]) -> Write:
        """For the commit that ends these calls."""
        self._unmoved += len(records)
        if self._unmoved >= MOVE_EVERY:
            self._unmoved = 0
            # Nobody waits for this. If it fails, the next one moves these rows too.
            moved = self._writer.write(self._move(), Lane.LARGE)
            moved.add_done_callback(lambda done: done.exception())
        return _INSERT, [self._row(ref, owner, record) for record in records]

    def _row(self, ref: SessionRef, owner: str, record: Record) -> Row:
        usage = record.usage
        counts = (
            usage.input_tokens,
            usage.output_tokens,
            usage.cached_input_tokens,
            usage.cache_write_tokens,
            usage.reasoning_tokens,
        )
        return (
            ref.tenant,
            record.time_ms,
            record.id or self._new_key(),
            owner,
            ref.id,
            _short(record.agent),
            _short(record.model),
            record.purpose,
            1 if usage.estimated_tokens else 0,
            *(counts if max(counts) <= MOST_TOKENS else (min(n, MOST_TOKENS) for n in counts)),
            min(usage.cost_nanos, MOST_NANOS),
            1 if usage.priced_tokens or (usage.cost_nanos and not any(counts)) else 0,
        )

    def save(self, ref: SessionRef, owner: str, records: Sequence[Record]) -> asyncio.Future[None]:
        """For calls that no commit ends. It never fails: while the store does, it tries again."""
        buried, tried = tombstone(*ref.name)[1], asyncio.Future[None]()
        rows = [(*row, buried) for row in self.write(ref, owner, records)[1]]

        def after(written: asyncio.Future[None]) -> None:
            if error := written.exception():
                self._keep(rows, error)
            if not tried.done():
                tried.set_result(None)

        self._write_late(rows).add_done_callback(after)
        return tried

    def _write_late(self, rows: Sequence[Row]) -> asyncio.Future[None]:
        """Another node's erasure either comes first, or sees these rows."""
        first = self._database.one_at_a_time
        lane = Lane.ALONE if first else Lane.GROUPED
        return self._writer.write([*first, (_INSERT_LATE, rows)], lane)

    def _keep(self, rows: Sequence[Row], error: BaseException) -> None:
        if not isinstance(error, StoreError) or len(self._unsaved) >= _MOST_UNSAVED:
            log.error("%d model calls are missing from the ledger: %s", len(rows), error)
            return
        self._unsaved += rows
        if self._retrying is None:
            self._retrying = asyncio.create_task(self._retry())

    async def _retry(self) -> None:
        while self._unsaved:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(Fault):
                await self._save_unsaved()
        self._retrying = None

    async def _save_unsaved(self) -> None:
        while rows := self._unsaved[:_SLICE_ROWS]:
            await self._write_late(rows)
            del self._unsaved[: len(rows)]

    def _move(self) -> list[Write]:
        return [*self._database.one_at_a_time, *((sql, [()]) for sql in MOVE)]

    async def forget_owner(self, tenant: str, owner: str) -> None:
        """Takes the owner's name, and their sessions' ids, out of the ledger.

        Their calls stay, as calls with no owner, so every other total is unchanged. Call it once
        their sessions are deleted, and scrub the database afterwards. It works in small
        transactions, and can be repeated after a failure.
        """
        # The calls from before a session was given its owner are found only by its id.
        sql = "SELECT session FROM ledger_labels WHERE tenant = ? AND owner = ? LIMIT ?"
        while rows := await self._database.fetch(sql, tenant, owner, _SESSIONS_AT_ONCE):
            await self._forget(tenant, "session", [row[0] for row in rows])
        await self._forget(tenant, "owner", [owner])

    async def forget_label(self, tenant: str, key: str, value: str) -> None:
        """The same for the calls of the deleted sessions that had this label."""
        sql = "SELECT session FROM ledger_labels WHERE tenant = ? AND label = ? LIMIT ?"
        label = hash64(tenant, key, value)
        while rows := await self._database.fetch(sql, tenant, label, _SESSIONS_AT_ONCE):
            await self._forget(tenant, "session", [row[0] for row in rows])

    async def _forget(self, tenant: str, column: str, names: Sequence[str]) -> None:
        # The last condition lets the partial index be used.
        chosen = f"tenant = ? AND {column} IN ({marks(len(names))}) AND {column} != ''"
        given, first = [(tenant, *names)], self._database.one_at_a_time
        recent = f"UPDATE ledger_recent SET owner = '', session = '' WHERE {chosen}"
        await self._writer.write([*first, (recent, given)], Lane.ERASING, tenant)
        while await self._database.fetch(f"SELECT 1 FROM ledger WHERE {chosen} LIMIT 1", *given[0]):
            writes = [(sql, given) for sql in _forgetting(column, chosen)]
            await self._writer.write([*first, *writes], Lane.ERASING, tenant)
        # A late record names its session for as long as the labels are there. If one has moved to
        # the ledger meanwhile, the labels stay, so that the next pass finds it.
        labels = f"""DELETE FROM ledger_labels WHERE {chosen} AND NOT EXISTS (SELECT 1 FROM ledger
            WHERE tenant = ledger_labels.tenant AND session = ledger_labels.session
            AND session != '')"""
        await self._writer.write([*first, (recent, given), (labels, given)], Lane.ERASING, tenant)

    async def close(self) -> None:
        if self._retrying is not None:
            self._retrying.cancel()
        try:
            await self._save_unsaved()
        except Fault as fault:
            log.error("%d model calls are missing from the ledger: %s", len(self._unsaved), fault)
