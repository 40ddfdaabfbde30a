"""Folds one session's journal, and compares it with all that is derived from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import parts, snapshot
from sojourn_server.core.fold import ACTIVITY
from sojourn_server.core.proof import Proof
from sojourn_server.core.views import Listing, card_of, listing_of, worker_calls_of
from sojourn_server.store import Commit, SessionRef
from sojourn_server.store.bodies import event_of, pointed_to
from sojourn_server.store.database import Damaged, Row, Write
from sojourn_server.store.failures import DELETE_FAILURES, FailureChanges
from sojourn_server.store.feedback import DELETE_FEEDBACK, FeedbackChanges
from sojourn_server.store.journal import DELETE_WORKER_CALLS, derived_writes
from sojourn_server.store.maintenance.view import View
from sojourn_server.store.rows import event_row, hash64, sound

_BLOB_ID = re.compile(rb"[0-9a-f]{64}")
_EVENTS = """SELECT seq, kind, landmark, command, body, {checksum} FROM events
    WHERE session = $1 ORDER BY seq"""
_FORMAT_1_LISTING = Listing._fields[: Listing._fields.index("owner")]
_ROW = "SELECT {listing} FROM sessions WHERE key = $1"
_PIECES = "SELECT data, checksum FROM blob_pieces WHERE blob = $1 ORDER BY number"
_SET_COLUMNS = "UPDATE events SET kind = ?, landmark = ?, command = ? WHERE session = ? AND seq = ?"
_SET_LISTING = (
    f"UPDATE sessions SET {', '.join(f'{name} = ?' for name in Listing._fields)} WHERE key = ?"
)


@dataclass(frozen=True, slots=True)
class Flaw:
    place: str
    problem: str
    mend: Sequence[Write] = ()
    """Empty where data is damaged, and not just what is derived from it."""


@dataclass(frozen=True, slots=True)
class Checksums:
    """Format 1 has none, and a store that is being converted has some."""

    column: str
    required: bool

    @classmethod
    async def of(cls, view: View) -> "Checksums":
        if view.version < 2:
            return cls("NULL", required=False)
        return cls("checksum", required=not await view.fetch("SELECT 1 FROM conversion"))

    def accept(self, data: object, stored: object) -> bool:
        return (stored is None and not self.required) or sound(data, stored)


async def read_blob(view: View, tenant: str, blob_id: str) -> bytes | None:
    """Gives None if it is missing, or if any of its pieces is missing or changed."""
    columns = "size, pieces" if view.version >= 2 else "NULL, NULL"
    sql = f"SELECT data, {columns} FROM blobs WHERE tenant = $1 AND id = $2"
    for data, size, key in await view.fetch(sql, tenant, blob_id):
        if key is not None:
            pieces = await view.fetch(_PIECES, key)
            data = b"".join(piece for piece, stored in pieces if sound(piece, stored))
        if isinstance(data, bytes) and (key is None or len(data) == size):
            return data
    return None


class Audit:
    def __init__(self, view: View, ref: SessionRef, checksums: Checksums) -> None:
        self._checksums = checksums
        self.proof = Proof()
        self.state = self.proof.state
        self.flaws: list[Flaw] = []
        self._view = view
        self._ref = ref
        self._feedback = FeedbackChanges(ref.key, ref.tenant)
        self._failures = FailureChanges(ref.key, ref.tenant)
        self._last: pb.Event | None = None
        self._last_activity_ms = 0
        # For each blob, this holds the first event that names it.
        self._blobs: dict[str, int] = {}
        # Where an event's columns are wrong, this holds them as stored and as derived.
        self._columns: list[tuple[Row, Row]] = []

    async def run(self) -> None:
        try:
            async with self._view.apart():
                await self._run()
        except Damaged:
            self.flag("part of it lies on a page that cannot be read")

    async def _run(self) -> None:
        """Nothing is compared with a journal that does not fold, and so nothing is mended."""
        key, column = self._ref.key, self._checksums.column
        listed = Listing._fields if self._view.version > 1 else _FORMAT_1_LISTING
        if not (rows := await self._view.fetch(_ROW.format(listing=", ".join(listed)), key)):
            raise Damaged("a row is missing")
        sql = f"SELECT state, {column} FROM snapshots WHERE session = $1"
        saved, stored_sum = next(iter(await self._view.fetch(sql, key)), (None, None))
        # A snapshot with no checksum is of format 1, and no server reads it.
        intact = stored_sum is None or sound(saved, stored_sum)
        saved = saved if isinstance(saved, bytes) else None
        shortcut = snapshot.decode(saved)
        agrees = not saved or saved[0] != snapshot.VERSION
        folds = True
        async for *stored, body, stored_sum in self._view.stream(
            _EVENTS.format(checksum=column), key
        ):
            # The loop runs on after a flaw, since a cursor is only closed at its end.
            if folds := folds and self._take(stored, await self._body(stored[0], body, stored_sum)):
                agrees |= self.state.last_seq == shortcut.last_seq and self.state == shortcut
        if not folds:
            return
        if seq := self.proof.unexcused:
            self._flag_damage(seq)
            return
        if not self.state.last_seq:
            self.flag("its journal is empty")
            return
        if not (agrees and intact):
            problem = "its snapshot differs from its journal"
            if shortcut.last_seq > self.state.last_seq:
                problem += f", which seems to have lost the events after {self.state.last_seq}"
            self.flag(
                problem, *derived_writes(Commit(self._ref, snapshot=snapshot.encode(self.state)))
            )
        self._check_columns()
        self._check_listing(rows[0])
        await self._check_labels()
        await self._check_blobs()
        if self._view.version >= 2:
            await self._check_worker_calls()
            await self._check_card()
            await self._check_feedback()
            await self._check_failures()

    def flag(self, problem: str, *mend: Write) -> None:
        self.flaws.append(Flaw(f"session {self._ref.id!r} of {self._ref.tenant!r}", problem, mend))

    def _flag_damage(self, seq: int) -> None:
        self.flag(f"event {seq} is damaged, or does not follow from those before it")

    async def _body(self, seq: int, body: bytes, stored_sum: int | None) -> bytes | None:
        """The bytes of an event, or None if they do not match their checksums."""
        if not self._checksums.accept(body, stored_sum):
            return None
        if stored_sum is None or not (blob_id := pointed_to(body)):
            return body
        self._blobs[blob_id] = seq
        return await read_blob(self._view, self._ref.tenant, blob_id)

    def _take(self, stored: Row, body: bytes | None) -> bool:
        seq = self.state.last_seq + 1
        if stored[0] != seq:
            self.flag(f"event {seq} is missing")
            return False
        if body is None:
            self.flag(f"event {seq} is damaged: it does not match its checksum")
            return False
        try:
            self._last = event = event_of(body, self._last)
            self.proof.take(event)
        except Exception:
            self._flag_damage(seq)
            return False
        self._feedback.take(event)
        self._failures.take(event)
        if event.WhichOneof("kind") in ACTIVITY:
            self._last_activity_ms = self.state.updated_ms
        if event.HasField("session_forked"):
            # The events that a fork copied from its parent need no command ids.
            excused = (
                (row, (*derived[:3], None) if row[3] is None else derived)
                for row, derived in self._columns
            )
            self._columns = [(row, derived) for row, derived in excused if row != derived]
        row, derived = tuple(stored), event_row(self._ref.key, event, b"")[1:5]
        if seq == 1 and row[2] is None and not self._checksums.required:
            # The conversion has yet to fill in its start.
            derived = (*derived[:2], None, derived[3])
        if row != derived:
            self._columns.append((row, derived))
        if _BLOB_ID.search(body):
            for blob_id in filter(None, (f.blob_id for _, f in parts.find(event, pb.Attachment))):
                self._blobs.setdefault(blob_id, seq)
        return True

    def _check_columns(self) -> None:
        if rows := [(*derived[1:], self._ref.key, derived[0]) for _, derived in self._columns]:
            problem = f"{len(rows)} of its events are filed wrongly, first event {rows[0][-1]}"
            self.flag(problem, (_SET_COLUMNS, rows))

    def _check_listing(self, stored: Row) -> None:
        derived = [int(v) if isinstance(v, bool) else v for v in listing_of(self.state)]
        columns = list(zip(Listing._fields, stored, derived, strict=False))
        if not self._checksums.required:
            # The conversion has yet to fill these in.
            columns = [c for c in columns if c[0] in _FORMAT_1_LISTING or c[1] is not None]
        if not self.state.owner:
            # The conversion takes the time of one event, before which a clock may have gone back.
            columns = [c for c in columns if c[:2] != ("activity_ms", self._last_activity_ms)]
        if wrong := [name for name, found, right in columns if found != right]:
            problem = f"its row has the wrong {', '.join(wrong)}"
            self.flag(problem, (_SET_LISTING, [(*derived, self._ref.key)]))

    async def _check_labels(self) -> None:
        (key, tenant, _), labels = self._ref, self.state.metadata
        sql = "SELECT name, value, label FROM labels WHERE session = $1"
        derived = {(*label, hash64(tenant, *label)) for label in labels.items()}
        if set(await self._view.fetch(sql, key)) != derived:
            clear: Write = "DELETE FROM labels WHERE session = ?", [(key,)]
            problem = "its labels differ from its journal"
            self.flag(problem, clear, *derived_writes(Commit(self._ref, labels=labels)))

    async def _check_card(self) -> None:
        key, card = self._ref.key, card_of(self.state)
        rows = await self._view.fetch("SELECT body, checksum FROM cards WHERE session = $1", key)
        # Messages are compared, since two versions of protobuf may order a map differently.
        stored = [pb.Session.FromString(row[0]) if sound(*row) else None for row in rows]
        if stored != ([pb.Session.FromString(card)] if card else []):
            clear: Write = "DELETE FROM cards WHERE session = ?", [(key,)]
            problem = "its card for listings differs from its journal"
            self.flag(problem, clear, *derived_writes(Commit(self._ref, card=card)))

    async def _check_feedback(self) -> None:
        key, sql = self._ref.key, "SELECT * FROM feedback WHERE session = $1"
        if set(await self._view.fetch(sql, key)) != set(self._feedback.rows):
            problem = "its feedback differs from its journal"
            self.flag(problem, (DELETE_FEEDBACK, [(key,)]), *self._feedback.writes())

    async def _check_failures(self) -> None:
        key, sql = self._ref.key, "SELECT * FROM failures WHERE session = $1"
        stored = set(await self._view.fetch(sql, key))
        # The conversion may have yet to fill them in.
        if self._checksums.required and stored != set(self._failures.rows):
            problem = "its failures differ from its journal"
            self.flag(problem, (DELETE_FAILURES, [(key,)]), *self._failures.writes())

    async def _check_worker_calls(self) -> None:
        key, calls = self._ref.key, worker_calls_of(self.state)
        sql = "SELECT wait, name, tool, holder FROM worker_calls WHERE session = $1"
        if set(await self._view.fetch(sql, key)) != {(id, *call) for id, call in calls.items()}:
            again = derived_writes(Commit(self._ref, worker_calls=calls))
            problem = "its calls for workers differ from its journal"
            self.flag(problem, (DELETE_WORKER_CALLS, [(key,)]), *again)

    async def _check_blobs(self) -> None:
        key, tenant, _ = self._ref
        derived: set[Row] = set()
        for blob_id, seq in self._blobs.items():
            sql = "SELECT 1 FROM blobs WHERE tenant = $1 AND id = $2"
            if await self._view.fetch(sql, tenant, blob_id):
                derived.add((key, tenant, blob_id, seq))
            else:
                self.flag(f"the blob {blob_id} of event {seq} is missing")
        stored = set(await self._view.fetch("SELECT * FROM blob_refs WHERE session = $1", key))
        if stored != derived:
            self.flag(
                "its references to blobs differ from its journal",
                ("DELETE FROM blob_refs WHERE session = ?", [(key,)]),
                ("INSERT INTO blob_refs VALUES (?, ?, ?, ?)", list(derived)),
            )
