"""Finds what an erasure or a redaction concerns."""

import asyncio
import bisect
from collections.abc import AsyncIterator
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.redaction.content import may_be_same
from sojourn_server.core.repeats import REDACTED_DIGEST
from sojourn_server.core.units import journal_mark
from sojourn_server.errors import Code, Fault
from sojourn_server.store.authors import mark_of
from sojourn_server.store.database import Database, marks
from sojourn_server.store.journal import Journal, SessionRef
from sojourn_server.store.reader import NOT_DELETED
from sojourn_server.store.rows import KINDS
from sojourn_server.store.slices import SLICE_ROWS

_COPY_POLL = 0.05
_COPY_POLLS = 200
_BEGINNINGS = f"(seq = 1 OR kind + 0 IN ({KINDS['session_forked']}, {KINDS['session_imported']}))"
_SHARED_START = f"""SELECT s.key, s.id FROM events e CROSS JOIN sessions s
    WHERE e.seq = 1 AND e.landmark = (SELECT landmark FROM events WHERE session = ? AND seq = 1)
    AND s.key = e.session AND s.tenant = ? AND {NOT_DELETED} AND e.session > ?
    ORDER BY e.session LIMIT {SLICE_ROWS}"""
_START = "(SELECT landmark FROM events WHERE session = {} AND seq = 1)"
_ORIGINAL = f"""SELECT key FROM sessions s WHERE tenant = ? AND id = ? AND {NOT_DELETED}
    AND {_START.format("s.key")} = {_START.format("?")}"""
_STAGED = """SELECT session, (SELECT landmark FROM events WHERE session = s.session AND seq = 1)
    FROM staged s WHERE tenant = ?"""
_HAS_LABEL = "EXISTS (SELECT 1 FROM labels WHERE session = s.key AND name = ? AND value = ?)"


def scope_of(wanted: pb.EraseRequest) -> str:
    label = wanted.label
    return f"owner/{wanted.owner}" if wanted.owner else f"metadata/{label.key}/{label.value}"


def _selected(tenant: str, wanted: pb.EraseRequest) -> tuple[str, str, list[object]]:
    """The FROM and WHERE of the sessions `s` that a request selects, their key, and parameters."""
    if wanted.owner:
        where = f"s.tenant = ? AND s.owner = ? AND {NOT_DELETED}"
        return f"FROM sessions s WHERE {where}", "s.key", [tenant, wanted.owner]
    where = f"""l.label = ? AND l.name = ? AND l.value = ?
        AND s.key = l.session AND s.tenant = ? AND {NOT_DELETED}"""
    given: list[object] = [mark_of(tenant, wanted), wanted.label.key, wanted.label.value, tenant]
    return f"FROM labels l CROSS JOIN sessions s WHERE {where}", "l.session", given


class _Descent(NamedTuple):
    """How a journal came by the event at some position."""

    beginnings: list[pb.Event]
    """Its first event, and its forks and imports up to there."""
    copying: pb.Event | None
    """The first fork or import that follows."""
    writer: bytes = b""
    """The mark of the session that wrote the event, where it is needed and known."""

    def shares_with(self, other: "_Descent") -> bool:
        """Journals that were alike by chance, or parted before the event, do not."""
        if len(self.beginnings) != len(other.beginnings):
            return False
        if self.writer and other.writer and self.writer != other.writer:
            return False
        is_alike = all(map(_is_same_beginning, self.beginnings, other.beginnings))
        return is_alike and bool(self.copying or other.copying)


def _is_same_beginning(first: pb.Event, second: pb.Event) -> bool:
    digests = {first.command_digest, second.command_digest} - {REDACTED_DIGEST}
    return (first.seq, first.time) == (second.seq, second.time) and len(digests) <= 1


class Census:
    def __init__(self, database: Database, journal: Journal) -> None:
        self._database = database
        self._journal = journal

    async def sessions(
        self, tenant: str, wanted: pb.EraseRequest, before: int, *, topmost: bool = False
    ) -> AsyncIterator[list[SessionRef]]:
        """Pages of the sessions that are selected and older than a key, oldest first."""
        source, key, given = _selected(tenant, wanted)
        sql = f"""SELECT s.key, s.id, s.parent_id {source} AND {key} > ? AND {key} < ?
            ORDER BY {key} LIMIT {SLICE_ROWS}"""
        after = 0
        while rows := await self._database.fetch(sql, *given, after, before):
            after = rows[-1][0]
            yield [SessionRef(row[0], tenant, row[1]) for row in rows if not (topmost and row[2])]

    async def next_key(self) -> int:
        """One above that of every session there is, whichever node's clock gave it."""
        return int((await self._database.fetch("SELECT max(key) FROM sessions"))[0][0] or 0) + 1

    async def memories(self, tenant: str, wanted: pb.EraseRequest) -> int:
        """How many are in the scope of an owner or a label, or were written by its sessions."""
        source, _, given = _selected(tenant, wanted)
        sql = f"""SELECT count(*) FROM (
            SELECT key FROM memories WHERE session IN (SELECT s.key {source})
            UNION SELECT key FROM memories
                WHERE session IN (SELECT key FROM authors WHERE label = ? AND tenant = ?)
            UNION SELECT key FROM memories WHERE tenant = ? AND scope = ?
                AND session NOT IN (SELECT session FROM staged)) AS found"""
        more = mark_of(tenant, wanted), tenant, tenant, scope_of(wanted)
        return int((await self._database.fetch(sql, *given, *more))[0][0])

    async def starts(self, refs: list[SessionRef]) -> set[int]:
        """The `start_of` each, which a fork and an import have from their original."""
        sql = f"""SELECT landmark FROM events
            WHERE seq = 1 AND landmark IS NOT NULL AND session IN ({marks(len(refs))})"""
        rows = await self._database.fetch(sql, *(ref.key for ref in refs)) if refs else ()
        return {row[0] for row in rows}

    async def relabelled(self, tenant: str, label: pb.Label, starts: list[int]) -> list[str]:
        """The sessions with one of these starts that began with the label, and now lack it."""
        sql = f"""SELECT s.key, s.id FROM events e CROSS JOIN sessions s
            WHERE e.seq = 1 AND e.landmark IN ({marks(len(starts))})
            AND s.key = e.session AND s.tenant = ? AND NOT {_HAS_LABEL}
            LIMIT {2 * SLICE_ROWS}"""
        rows = await self._database.fetch(sql, *starts, tenant, label.key, label.value)
        found = []
        for key, session_id in rows:
            for first in await self._journal.at(key, [1]):
                if first.session_created.metadata.get(label.key) == label.value:
                    found.append(session_id)
        return found

    async def wait_for_copies(self, tenant: str, starts: set[int]) -> None:
        """A fork or an import that is being made cannot be reached until it appears or fails."""
        awaited = await self._staged(tenant, starts)
        for _ in range(_COPY_POLLS):
            if not awaited:
                return
            await asyncio.sleep(_COPY_POLL)
            awaited &= await self._staged(tenant, starts)
        raise Fault(Code.ABORTED, "SESSION_CHANGED", "a session is being forked: try again")

    async def _staged(self, tenant: str, starts: set[int]) -> set[int]:
        rows = await self._database.fetch(_STAGED, tenant) if starts else ()
        return {key for key, start in rows if start in starts}

    async def sharing(self, ref: SessionRef, target: pb.Event, known: set[int]) -> list[SessionRef]:
        """The other sessions that hold this very event.

        `known` has the keys that were judged before, and gains those that are judged now.
        """
        found, after, own = list[SessionRef](), 0, None
        while rows := await self._database.fetch(_SHARED_START, ref.key, ref.tenant, after):
            for after, session_id in rows:
                if after == ref.key or after in known:
                    continue
                known.add(after)
                events = await self._journal.at(after, [target.seq])
                if events and may_be_same(events[0], target):
                    own = own or await self._traced(ref, target.seq)
                    other = SessionRef(after, ref.tenant, session_id)
                    if own.shares_with(await self._traced(other, target.seq)):
                        found.append(other)
        return found

    async def _descent(self, key: int, seq: int) -> _Descent:
        sql = f"SELECT seq FROM events WHERE session = ? AND {_BEGINNINGS} ORDER BY seq"
        seqs = [at for (at,) in await self._database.fetch(sql, key)]
        count = bisect.bisect(seqs, seq)
        found = sorted(await self._journal.at(key, seqs[: count + 1]), key=lambda event: event.seq)
        return _Descent(found[:count], next(iter(found[count:]), None))

    async def _traced(self, ref: SessionRef, seq: int) -> _Descent:
        """Release 0.1.0 marked no journal, so its forks are followed back to the event's writer."""
        own = descent = await self._descent(ref.key, seq)
        if any(event.session_created.journal_mark for event in own.beginnings):
            return own
        seen = {ref.key}
        while descent.copying and descent.copying.HasField("session_forked"):
            parent_id = descent.copying.session_forked.parent.session_id
            rows = await self._database.fetch(_ORIGINAL, ref.tenant, parent_id, ref.key)
            if not rows or rows[0][0] in seen:
                return own
            seen.add((ref := SessionRef(rows[0][0], ref.tenant, parent_id)).key)
            descent = await self._descent(ref.key, seq)
        if descent.copying:
            return own._replace(writer=descent.copying.session_imported.source_mark)
        return own._replace(writer=journal_mark(ref.id))

    async def parent(self, child: SessionRef) -> tuple[SessionRef, pb.Event] | None:
        """A child's parent, with the event there that comes just before the child's first order."""
        sql = f"""SELECT s.key, s.id FROM sessions s WHERE tenant = ? AND {NOT_DELETED}
            AND id = (SELECT parent_id FROM sessions WHERE key = ?)"""
        for key, parent_id in await self._database.fetch(sql, child.tenant, child.key):
            for taken in await self._journal.at(child.key, [2]):
                for began in await self._journal.at(key, [max(1, taken.order_taken.number - 1)]):
                    return SessionRef(key, child.tenant, parent_id), began
        return None

    async def told(self, ref: SessionRef, since_ms: int, limit: int) -> list[str]:
        """The session's parent, and its children that have worked since a time."""
        sql = f"""SELECT parent_id FROM sessions WHERE key = ? AND parent_id IS NOT NULL
            UNION ALL SELECT id FROM sessions s
            WHERE tenant = ? AND parent_id = ? AND changed_ms >= ? AND {NOT_DELETED} LIMIT ?"""
        rows = await self._database.fetch(sql, ref.key, *ref.name, since_ms, limit)
        return [row[0] for row in rows]
