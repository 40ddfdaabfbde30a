"""Sessions' journals, and the rows that are written with them."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.clock import Pace
from sojourn_server.core import faults, features, snapshot  # noqa: F401
from sojourn_server.core.calls.state import WorkerCall
from sojourn_server.core.machine import Round
from sojourn_server.core.state import State
from sojourn_server.core.views import Listing, card_of
from sojourn_server.errors import Code, Fault, not_found
from sojourn_server.slices import sliced
from sojourn_server.store.blobs import PIECE_BYTES, Blobs, NewBlobs, too_large_for_commit
from sojourn_server.store.bodies import EVENT_BLOB_PREFIX, bodies_of, new_pointer
from sojourn_server.store.database import Damaged, Database, Quarantined, Write, marks
from sojourn_server.store.failures import change_failures, failure_writes
from sojourn_server.store.feedback import CHANGE_FEEDBACK, feedback_seqs, feedback_writes
from sojourn_server.store.meter import ROW_BYTES, SNAPSHOTS, Meter
from sojourn_server.store.reader import Reader
from sojourn_server.store.rows import KINDS, checksum, event_row, hash64
from sojourn_server.store.slices import SLICE_BYTES
from sojourn_server.store.user_bytes import SESSION_BYTES, UserBytes, payer
from sojourn_server.store.writer import Lane, Writer

LAST = 2**63 - 1
PAGE_EVENTS = 1000
PAGE_BYTES = 2 * 1024 * 1024
_LARGEST_COMMIT = 2 * SLICE_BYTES
_LARGE_COMMIT = SLICE_BYTES // 4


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
    damaged: bool = False
    """Set where not even the length of its journal can be read."""


@dataclass(slots=True)
class Commit:
    ref: SessionRef
    events: Sequence[pb.Event] = ()
    blobs: NewBlobs = field(default_factory=dict)
    listing: Listing | None = None
    """Set where it has changed."""
    time_ms: int = 0
    labels: Mapping[str, str] | None = None
    """Set in a session's first commit."""
    snapshot: bytes | None = None
    worker_calls: Mapping[str, WorkerCall | None] = field(default_factory=dict)
    """By wait, those that have changed. None stands for one that has gone."""
    erases: bool = False
    """Whether it removes what was stored, and so must work on a full disk."""
    card: bytes | None = None
    """Set where it is new or has changed."""
    new_agent: str | None = None
    """Set where the listing's has changed."""
    newly_owned: Listing | None = None
    """Set where the session has just been given its owner."""
    user: str = ""
    """The end user whose share its events and blobs use."""

    @classmethod
    def of(
        cls, ref: SessionRef, decided: Round, before: Listing | None, time_ms: int, writer: str = ""
    ) -> "Commit":
        """`before` is the listing on disk, and None for a session's first commit."""
        state, events, listing = decided.state, decided.events, decided.listing
        commit = cls(ref, events, decided.blobs, time_ms=time_ms, snapshot=decided.snapshot)
        commit.user = payer(ref.tenant, state, writer)
        if before is not None and listing.owner != before.owner:
            commit.newly_owned, commit.card = listing, card_of(state)
            # This alone must not count as a change, which would put off the session's expiry.
            before = before._replace(owner=listing.owner, activity_ms=listing.activity_ms)
        if before is not None and listing.agent != before.agent:
            # Nor must this.
            commit.new_agent, before = listing.agent, before._replace(agent=listing.agent)
        if listing != before:
            commit.listing = listing
        if before is None:
            commit.labels = state.metadata
        if state.owner and (before is None or any(e.HasField("annotated") for e in events)):
            commit.card = card_of(state)
        if decided.worker_calls:
            commit.worker_calls = {name: now for name, (_, now) in decided.worker_calls.items()}
        return commit


_INSERT_EVENT = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)"
_INSERT_LABEL = "INSERT INTO labels VALUES (?, ?, ?, ?)"
_UPSERT_SESSION = """INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET status = excluded.status, needs_server = excluded.needs_server,
    has_loops = excluded.has_loops, due_ms = excluded.due_ms, changed_ms = excluded.changed_ms,
    activity_ms = excluded.activity_ms"""
# The upsert leaves this column alone, or every turn would write to its index.
SET_AGENT = "UPDATE sessions SET agent = ? WHERE key = ?"
_SET_OWNER = "UPDATE sessions SET owner = ?, activity_ms = ? WHERE key = ?"
_UPSERT_CARD = """INSERT INTO cards VALUES (?, ?, ?)
    ON CONFLICT (session) DO UPDATE SET body = excluded.body, checksum = excluded.checksum"""
_UPSERT_SNAPSHOT = """INSERT INTO snapshots VALUES (?, ?, ?)
    ON CONFLICT (session) DO UPDATE SET state = excluded.state, checksum = excluded.checksum"""
_UPSERT_WORKER_CALL = """INSERT INTO worker_calls VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (session, wait) DO UPDATE SET holder = excluded.holder"""
_DELETE_WORKER_CALL = "DELETE FROM worker_calls WHERE session = ? AND wait = ?"
DELETE_WORKER_CALLS = "DELETE FROM worker_calls WHERE session = ?"


def derived_writes(commit: Commit) -> list[Write]:
    """All but its events, its blobs and the count of its bytes."""
    key, tenant, _ = ref = commit.ref
    writes: list[Write] = []
    if listing := commit.listing:
        flags = int(listing.needs_server), int(listing.has_loops)
        kinship = int(listing.is_workflow), listing.parent_id, listing.owner
        row = (*ref, listing.status, *flags, listing.due_ms, commit.time_ms, *kinship)
        found_by = listing.activity_ms, listing.agent, listing.created_ms
        writes.append((_UPSERT_SESSION, [(*row, *found_by)]))
    if commit.new_agent is not None:
        writes.append((SET_AGENT, [(commit.new_agent, key)]))
    if owned := commit.newly_owned:
        writes.append((_SET_OWNER, [(owned.owner, owned.activity_ms, key)]))
    if commit.card is not None:
        writes.append((_UPSERT_CARD, [(key, commit.card, checksum(commit.card))]))
    if commit.labels:
        labels = [(key, *label, hash64(tenant, *label)) for label in commit.labels.items()]
        writes.append((_INSERT_LABEL, labels))
    if calls := commit.worker_calls.items():
        rows = [(key, wait_id, *call, commit.time_ms, tenant) for wait_id, call in calls if call]
        writes.append((_UPSERT_WORKER_CALL, rows))
        writes.append(
            (_DELETE_WORKER_CALL, [(key, wait_id) for wait_id, call in calls if not call])
        )
    if commit.snapshot is not None:
        writes.append((_UPSERT_SNAPSHOT, [(key, commit.snapshot, checksum(commit.snapshot))]))
    return writes


def _kinds(names: Collection[str]) -> str:
    return ",".join(str(KINDS[name]) for name in names)


class Journal:
    def __init__(
        self, database: Database, writer: Writer, meter: Meter, user_bytes: UserBytes, blobs: Blobs
    ) -> None:
        self.quarantined: set[int] = set()
        """The sessions that crash a server which loads them."""
        self._database = database
        self._writer = writer
        self._meter = meter
        self._user_bytes = user_bytes
        self._blobs = blobs
        self._reader = Reader(database, blobs, PAGE_BYTES)

    def check_not_quarantined(self, ref: SessionRef) -> None:
        if ref.key in self.quarantined:
            raise Quarantined(ref.id)

    def append(self, commit: Commit, more: Sequence[Write] = ()) -> asyncio.Future[None]:
        """Resolves once the commit is durable."""
        bodies = bodies_of(commit.events, 0, _LARGEST_COMMIT)
        size = sum(map(len, bodies))
        if size > _LARGEST_COMMIT or (commit.blobs and too_large_for_commit(commit.blobs)):
            return asyncio.create_task(self._append_in_pieces(commit, bodies, more))
        if commit.user:
            more = [*more, *self._charge(commit, bodies)]
        return self._write(commit, bodies, more, commit.blobs)

    def _charge(self, commit: Commit, bodies: list[bytes]) -> list[Write]:
        size = sum(map(len, bodies)) + ROW_BYTES * len(bodies)
        size += sum(len(data) for _, data in commit.blobs.values())
        size += SESSION_BYTES if commit.events[0].seq == 1 else 0
        return self._user_bytes.charge(commit.ref.tenant, commit.ref.key, commit.user, size)

    def _write(
        self,
        commit: Commit,
        bodies: list[bytes],
        more: Sequence[Write],
        blobs: NewBlobs,
        large: Collection[str] = (),
    ) -> asyncio.Future[None]:
        """`large` names those of the blobs that `more` stores."""
        key, tenant, _ = commit.ref
        rows = list(map(event_row, itertools.repeat(key), commit.events, bodies))
        writes: list[Write] = [(_INSERT_EVENT, rows)]
        if not CHANGE_FEEDBACK.isdisjoint([row[2] for row in rows]):
            writes += feedback_writes(key, tenant, commit.events)
        if change_failures(rows, commit.events):
            writes += failure_writes(key, tenant, commit.events)
        size = sum(map(len, bodies)) + ROW_BYTES * len(bodies)
        if commit.snapshot is not None:
            size += len(commit.snapshot)
            writes.append(self._meter.refund(tenant, SNAPSHOTS, "session = ?", key))
        writes += *derived_writes(commit), *more, self._meter.add(tenant, size)
        if blobs:
            writes += self._blobs.writes(key, tenant, blobs, large)
            size += sum([len(data) for _, data in blobs.values()])
        # The writes of a large blob must keep their order, and so stay out of a group.
        lane = Lane.LARGE if large or size >= _LARGE_COMMIT else Lane.GROUPED
        return self._writer.write(writes, Lane.ERASING if commit.erases else lane, tenant)

    async def _append_in_pieces(
        self, commit: Commit, bodies: list[bytes], more: Sequence[Write]
    ) -> None:
        """Stages what is large, so that the commit itself is small."""
        blobs, staged = dict(commit.blobs), list[int]()
        bodies += await sliced(bodies_of, commit.events, len(bodies))
        writes = [*more, *(self._charge(commit, bodies) if commit.user else ())]
        for index, body in enumerate(bodies) if sum(map(len, bodies)) > _LARGEST_COMMIT else ():
            if len(body) > PIECE_BYTES:
                blob_id, bodies[index] = new_pointer()
                blobs[blob_id] = commit.events[index].seq, body
        try:
            for name in (large := too_large_for_commit(blobs)):
                writes += await self._blobs.large(commit.ref.tenant, name, blobs[name][1], staged)
            await self._write(commit, bodies, writes, blobs, large)
        finally:
            self._blobs.release(staged)

    async def page(
        self, key: int, after: int, through: int = LAST, limit: int = PAGE_EVENTS
    ) -> list[pb.Event]:
        where = "session = ? AND seq > ? AND seq <= ?"
        events = await self._reader.page(where, "seq", limit, key, after, through)
        if events and events[-1].seq != after + len(events):
            await self._reader.check_deleted(key, after)
            return []
        return events

    async def pages(self, key: int, after: int, through: int) -> AsyncIterator[list[pb.Event]]:
        """Ends early if the session is deleted meanwhile."""
        while after < through and (events := await self.page(key, after, through)):
            yield events
            after = events[-1].seq

    async def state(self, stored: Stored, through: int | None = None) -> State:
        """The state after the event at `through`, or after the newest."""
        self.check_not_quarantined(stored.ref)
        through, state = through or stored.last_seq, snapshot.decode(stored.snapshot)
        is_later = through < state.last_seq <= stored.last_seq
        return await self.fold_rest(stored, State() if is_later else state, through)

    async def fold_rest(self, stored: Stored, state: State, through: int) -> State:
        if stored.damaged or state.last_seq > stored.last_seq:
            raise Damaged("the end of the session's journal cannot be found")
        async for events in self.pages(stored.ref.key, state.last_seq, through):
            pace = Pace()
            for event in events:
                await pace.breathe()
                faults.salvage(state, event)
        if state.last_seq < through:
            await self._reader.check_deleted(stored.ref.key, state.last_seq)
            raise not_found(stored.ref.id, deleted=True)
        return state

    async def page_back(
        self, key: int, before: int, kinds: Collection[str], after: int = 0
    ) -> list[pb.Event]:
        where = f"session = ? AND seq < ? AND seq > ? AND kind + 0 IN ({_kinds(kinds)})"
        return await self._reader.page(where, "seq DESC", PAGE_EVENTS, key, before, after)

    async def of_kind(
        self, key: int, kind: str, after: int, through: int, limit: int
    ) -> list[pb.Event]:
        where = f"session = ? AND seq > ? AND seq <= ? AND kind + 0 = {KINDS[kind]}"
        return await self._reader.page(where, "seq", limit, key, after, through)

    async def at(self, key: int, seqs: Sequence[int]) -> list[pb.Event]:
        events: list[pb.Event] = []
        for start in range(0, len(seqs), PAGE_EVENTS):
            some = seqs[start : start + PAGE_EVENTS]
            where = f"session = ? AND seq IN ({marks(len(some))})"
            events += await self._reader.all(where, key, *some)
        return events

    async def landmarks(
        self, key: int, kind: str, after: int, limit: int, through: int = LAST
    ) -> list[pb.Event]:
        """Events of one kind by turn number, loop number or position, as `event_row` has it."""
        where = "session = ? AND kind = ? AND landmark > ? AND landmark <= ?"
        return await self._reader.page(where, "landmark", limit, key, KINDS[kind], after, through)

    async def feedback(self, key: int, first: int, last: int) -> list[pb.Event]:
        """The events that hold the present feedback on these turns."""
        return await self.at(key, await feedback_seqs(self._database, key, first, last))

    async def check_not_redacted(self, stored: Stored) -> None:
        """A copy that was being made during a redaction may hold the message, or half of it."""
        if await self.landmarks(stored.ref.key, "message_redacted", stored.last_seq, 1):
            message = "a message of the session was redacted meanwhile: try again"
            raise Fault(Code.ABORTED, "SESSION_CHANGED", message)

    async def first_events(self, key: int, command_ids: Collection[str]) -> dict[str, pb.Event]:
        """For each of these commands that was accepted, the first event that it wrote."""
        where = f"session = ? AND command IN ({marks(len(command_ids))})"
        events = await self._reader.all(where, key, *map(hash64, command_ids))
        return {event.command_id: event for event in events}

    async def blob(
        self, key: int, blob_id: str, offset: int = 0, most: int = 2**30
    ) -> tuple[bytes, int] | None:
        """Part of a blob that the session has stored, and the size of the whole."""
        return await self._blobs.read(key, blob_id, offset, most)

    async def blob_sizes(self, key: int, blob_ids: Collection[str]) -> dict[str, int]:
        """The sizes of those that the session has stored."""
        return await self._blobs.sizes(key, blob_ids)

    async def first_namings(self, key: int, blob_ids: Collection[str]) -> dict[str, int]:
        """For each of those that the session has stored, the first event that names it."""
        return await self._blobs.first_namings(key, blob_ids)

    async def blob_ids(self, key: int, through: int = LAST) -> list[tuple[str, int]]:
        """Each file's blob, with the first event that names it."""
        sql = "SELECT id, seq FROM blob_refs WHERE session = ? AND seq <= ? ORDER BY seq, id"
        rows = await self._database.fetch(sql, key, through)
        return [(row[0], row[1]) for row in rows if not row[0].startswith(EVENT_BLOB_PREFIX)]
