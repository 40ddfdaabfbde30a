"""Replaces events that a redaction has rewritten."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from sojourn import v1 as pb
from sojourn_server.slices import paced, sliced
from sojourn_server.store.bodies import pointed_to
from sojourn_server.store.database import Database, Row, Write, marks
from sojourn_server.store.journal import Commit, Journal, SessionRef
from sojourn_server.store.meter import SNAPSHOTS, Meter
from sojourn_server.store.rows import checksum
from sojourn_server.store.slices import SLICE_ROWS
from sojourn_server.store.sweeper import Sweeper
from sojourn_server.store.writer import Lane, Writer

_REPLACE = "UPDATE events SET body = ?, checksum = ? WHERE session = ? AND seq = ?"
_SIZES = "SELECT length(body), substr(body, 1, 64) FROM events WHERE session = ? AND seq IN"
_REFER_LATER = "UPDATE blob_refs SET seq = ? WHERE session = ? AND id = ?"
_HAND_OVER = "UPDATE blob_refs SET session = ? WHERE session = ? AND id = ?"


class Revisions:
    """Each write stages a key that takes over the blobs to be erased, and stands for the scrub.

    So the sweeper finishes the work, also after a crash.
    """

    def __init__(
        self,
        database: Database,
        writer: Writer,
        meter: Meter,
        sweeper: Sweeper,
        journal: Journal,
        new_key: Callable[[], int],
    ) -> None:
        self._database = database
        self._writer = writer
        self._meter = meter
        self._sweeper = sweeper
        self._journal = journal
        self._new_key = new_key

    async def write_ahead(
        self, ref: SessionRef, events: Mapping[int, pb.Event], staged: list[int]
    ) -> None:
        """Adds a key to `staged`, which the caller must have swept whatever happens."""
        writes = await self._writes(ref, events, {}, staged)
        writes.append(self._meter.refund(ref.tenant, SNAPSHOTS, "session = ?", ref.key))
        writes.append(("DELETE FROM snapshots WHERE session = ?", [(ref.key,)]))
        await self._writer.write(writes, Lane.ERASING, ref.tenant)

    async def commit(
        self,
        commit: Commit,
        more: Sequence[Write],
        events: Mapping[int, pb.Event],
        blobs: Mapping[str, int | None],
        staged: list[int],
    ) -> None:
        """Appends a commit, whose snapshot replaces the stored one, with the rewritten events.

        `blobs` gives the first event that names each now. `staged` is as in `write_ahead`.
        """
        assert commit.snapshot is not None, "the stored snapshot may hold the message"
        writes = await self._writes(commit.ref, events, blobs, staged)
        await self._journal.append(dataclasses.replace(commit, erases=True), [*more, *writes])

    async def _writes(
        self,
        ref: SessionRef,
        events: Mapping[int, pb.Event],
        blobs: Mapping[str, int | None],
        staged: list[int],
    ) -> list[Write]:
        events = {**events, **await self._ends_that_differ(ref.key, events)}
        rows, seqs = await sliced(_rows, ref.key, events), list(events)
        growth, lost = sum(len(row[0]) for row in rows), [b for b in blobs if blobs[b] is None]
        for start in range(0, len(seqs), SLICE_ROWS):
            some = seqs[start : start + SLICE_ROWS]
            sql = f"{_SIZES} ({marks(len(some))})"
            for size, opening in await self._database.fetch(sql, ref.key, *some):
                growth -= size
                lost += filter(None, [pointed_to(opening)])
        staged.append(key := self._new_key())
        return [
            self._sweeper.stage(key, ref.tenant),
            (_REPLACE, rows),
            (_REFER_LATER, [(seq, ref.key, blob_id) for blob_id, seq in blobs.items() if seq]),
            (_HAND_OVER, [(key, ref.key, blob_id) for blob_id in lost]),
            self._meter.add(ref.tenant, growth),
        ]

    async def _ends_that_differ(
        self, key: int, events: Mapping[int, pb.Event]
    ) -> dict[int, pb.Event]:
        """An echo would change with its reply, so one that is to stay is stored whole."""
        replies = (seq for seq, event in events.items() if event.HasField("assistant_message"))
        return {
            end.seq: end
            for end in await self._journal.at(key, [s + 1 for s in replies if s + 1 not in events])
            if end.HasField("turn_finished")
            and end.turn_finished.result.text != events[end.seq - 1].assistant_message.text
        }


def _rows(key: int, events: Mapping[int, pb.Event]) -> list[Row]:
    bodies = ((seq, event.SerializeToString(deterministic=True)) for seq, event in events.items())
    return [(body, checksum(body), key, seq) for seq, body in paced(bodies)]
