"""Sessions' journals, and the rows that are written with them."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core import faults, features, snapshot  # noqa: F401
from sojourn_server.core.calls.state import WorkerCall
from sojourn_server.core.state import State
from sojourn_server.core.views import Listing
from sojourn_server.errors import Code, Fault, not_found
from sojourn_server.store.database import Database, Row, Write
from sojourn_server.store.rows import KINDS, event_row, hash64
from sojourn_server.store.writer import Writer

LAST = 2**63 - 1
PAGE_EVENTS = 1000
PAGE_BYTES = 2 * 1024 * 1024


class SessionRef(NamedTuple):
    key: int
    """It grows with the time of creation."""
    tenant: str
    id: str

    @property
    def name(self) -> tuple[str, str]:
        return self.tenant, self.id


class Stored(NamedTuple):
    ref: SessionRef
    last_seq: int
    snapshot: bytes | None
    leased: bool = False


@dataclass(slots=True)
class Commit:
    ref: SessionRef
    events: Sequence[pb.Event] = ()
    blobs: Mapping[str, tuple[int, bytes]] = field(default_factory=dict)
    listing: Listing | None = None
    """Set where it has changed."""
    time_ms: int = 0
    labels: Mapping[str, str] | None = None
    """Set in a session's first commit."""
    snapshot: bytes | None = None
    worker_calls: Mapping[str, WorkerCall | None] = field(default_factory=dict)
    """By wait, those that have changed. None stands for one that has gone."""


_INSERT_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)"
_INSERT_LABEL = "INSERT INTO labels VALUES (?, ?, ?, ?)"
_INSERT_BLOB = "INSERT INTO blobs VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_INSERT_BLOB_REF = "INSERT INTO blob_refs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_UPSERT_SESSION = """INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET status = excluded.status, needs_server = excluded.needs_server,
    has_loops = excluded.has_loops, due_ms = excluded.due_ms, changed_ms = excluded.changed_ms"""
_UPSERT_SNAPSHOT = """INSERT INTO snapshots VALUES (?, ?)
    ON CONFLICT (session) DO UPDATE SET state = excluded.state"""
_UPSERT_WORKER_CALL = """INSERT INTO worker_calls VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (session, wait) DO UPDATE SET holder = excluded.holder"""
_DELETE_WORKER_CALL = "DELETE FROM worker_calls WHERE session = ? AND wait = ?"
DELETE_WORKER_CALLS = "DELETE FROM worker_calls WHERE session = ?"
STORED_COLUMNS = """s.key, s.tenant, s.id, (SELECT max(seq) FROM events WHERE session = s.key),
    (SELECT state FROM snapshots WHERE session = s.key),
    EXISTS (SELECT 1 FROM leases WHERE tenant = s.tenant AND id = s.id)"""


def stored_of(row: Row) -> Stored:
    return Stored(SessionRef(*row[:3]), row[3], row[4], bool(row[5]))


def writes_of(commit: Commit) -> list[Write]:
    key, tenant, _ = ref = commit.ref
    writes: list[Write] = [(_INSERT_EVENT, [event_row(key, event) for event in commit.events])]
    if listing := commit.listing:
        flags = int(listing.needs_server), int(listing.has_loops)
        kinship = int(listing.is_workflow), listing.parent_id
        row = (*ref, listing.status, *flags, listing.due_ms, commit.time_ms, *kinship)
        writes.append((_UPSERT_SESSION, [row]))
    if commit.labels:
        labels = [(key, *label, hash64(tenant, *label)) for label in commit.labels.items()]
        writes.append((_INSERT_LABEL, labels))
    for blob_id, (seq, data) in commit.blobs.items():
        writes.append((_INSERT_BLOB, [(tenant, blob_id, data)]))
        writes.append((_INSERT_BLOB_REF, [(key, tenant, blob_id, seq)]))
    if calls := commit.worker_calls.items():
        rows = [(key, wait_id, *call, commit.time_ms) for wait_id, call in calls if call]
        writes.append((_UPSERT_WORKER_CALL, rows))
        writes.append(
            (_DELETE_WORKER_CALL, [(key, wait_id) for wait_id, call in calls if not call])
        )
    if commit.snapshot is not None:
        writes.append((_UPSERT_SNAPSHOT, [(key, commit.snapshot)]))
    return writes


def marks(count: int) -> str:
    return ",".join("?" * count)


def _kinds(names: Collection[str]) -> str:
    return ",".join(str(KINDS[name]) for name in names)


class Journal:
    def __init__(self, database: Database, writer: Writer) -> None:
        self.quarantined: set[int] = set()
        """The sessions that crash a server which loads them."""
        self._database = database
        self._writer = writer

    def check_not_quarantined(self, ref: SessionRef) -> None:
        if ref.key in self.quarantined:
            problem = (
                f"the session {ref.id!r} crashes a server that loads it, and can only be deleted"
            )
            raise Fault(Code.INTERNAL, "CRASH_LOOP", problem)

    def append(self, commit: Commit, more: Sequence[Write] = ()) -> asyncio.Future[None]:
        """Resolves once the commit is durable."""
        return self._writer.write([*writes_of(commit), *more])

    async def _events(self, sql: str, *parameters: object) -> list[pb.Event]:
        return [pb.Event.FromString(row[0]) for row in await self._database.fetch(sql, *parameters)]

    async def _page(self, where: str, order: str, limit: int, *given: object) -> list[pb.Event]:
        """Reads up to `limit` events, and fewer once they have filled PAGE_BYTES."""
        column, _, descending = order.partition(" ")
        place = f"-{column}" if descending else column
        sql = f"""SELECT e.body FROM (
                SELECT session, seq, place, size, sum(size) OVER (ORDER BY place) AS total FROM (
                    SELECT session, seq, {place} AS place,
                        length(body) AS size
                    FROM events WHERE {where} ORDER BY {order} LIMIT ?
                ) AS candidates
            ) AS page JOIN events e ON e.session = page.session AND e.seq = page.seq
            WHERE total - size < {PAGE_BYTES} ORDER BY place"""
        return await self._events(sql, *given, limit)

    async def page(
        self, key: int, after: int, through: int = LAST, limit: int = PAGE_EVENTS
    ) -> list[pb.Event]:
        where = "session = ? AND seq > ? AND seq <= ?"
        return await self._page(where, "seq", limit, key, after, through)

    async def pages(self, key: int, after: int, through: int) -> AsyncIterator[list[pb.Event]]:
        """Ends early if the session is deleted meanwhile."""
        while after < through and (events := await self.page(key, after, through)):
            yield events
            after = events[-1].seq

    async def state(self, stored: Stored, through: int | None = None) -> State:
        """The state after the event at `through`, or after the newest."""
        self.check_not_quarantined(stored.ref)
        through, state = through or stored.last_seq, snapshot.decode(stored.snapshot)
        return await self.fold_rest(
            stored, state if state.last_seq <= through else State(), through
        )

    async def fold_rest(self, stored: Stored, state: State, through: int) -> State:
        async for events in self.pages(stored.ref.key, state.last_seq, through):
            for event in events:
                faults.salvage(state, event)
        if state.last_seq < through:
            raise not_found(stored.ref.id, deleted=True)
        return state

    async def page_back(self, key: int, before: int, kinds: Collection[str]) -> list[pb.Event]:
        where = f"session = ? AND seq < ? AND kind + 0 IN ({_kinds(kinds)})"
        return await self._page(where, "seq DESC", PAGE_EVENTS, key, before)

    async def at(self, key: int, seqs: Sequence[int]) -> list[pb.Event]:
        events: list[pb.Event] = []
        for start in range(0, len(seqs), PAGE_EVENTS):
            some = seqs[start : start + PAGE_EVENTS]
            sql = f"SELECT body FROM events WHERE session = ? AND seq IN ({marks(len(some))})"
            events += await self._events(sql, key, *some)
        return events

    async def landmarks(
        self, key: int, kind: str, after: int, limit: int, through: int = LAST
    ) -> list[pb.Event]:
        """Events of one kind by turn number, loop number or position, as `event_row` has it."""
        where = "session = ? AND kind = ? AND landmark > ? AND landmark <= ?"
        return await self._page(where, "landmark", limit, key, KINDS[kind], after, through)

    async def first_events(self, key: int, command_ids: Collection[str]) -> dict[str, pb.Event]:
        """For each of these commands that was accepted, the first event that it wrote."""
        sql = (
            f"SELECT body FROM events WHERE session = ? AND command IN ({marks(len(command_ids))})"
        )
        events = await self._events(sql, key, *map(hash64, command_ids))
        return {event.command_id: event for event in events}

    async def blob(
        self, key: int, blob_id: str, offset: int = 0, most: int = 2**30
    ) -> tuple[bytes, int] | None:
        """Part of a blob that the session has stored, and the size of the whole."""
        sql = """SELECT substr(data, ?, ?), length(data) FROM blob_refs r
            JOIN blobs b ON b.tenant = r.tenant AND b.id = r.id WHERE session = ? AND r.id = ?"""
        rows = await self._database.fetch(sql, min(offset, 2**30) + 1, most, key, blob_id)
        return (rows[0][0], rows[0][1]) if rows else None

    async def blob_sizes(self, key: int, blob_ids: Collection[str]) -> dict[str, int]:
        """The sizes of those that the session has stored."""
        sql = f"""SELECT r.id, length(data) FROM blob_refs r
            JOIN blobs b ON b.tenant = r.tenant AND b.id = r.id
            WHERE session = ? AND r.id IN ({marks(len(blob_ids))})"""
        return {row[0]: row[1] for row in await self._database.fetch(sql, key, *blob_ids)}

    async def blob_ids(self, key: int, through: int = LAST) -> list[tuple[str, int]]:
        """Each blob, with the first event that names it."""
        sql = "SELECT id, seq FROM blob_refs WHERE session = ? AND seq <= ? ORDER BY seq, id"
        return [(row[0], row[1]) for row in await self._database.fetch(sql, key, through)]
