"""Finds what an erasure or a redaction concerns."""

from collections.abc import AsyncIterator

from sojourn import v1 as pb
from sojourn_server.store.authors import mark_of
from sojourn_server.store.database import Database, marks
from sojourn_server.store.journal import NOT_DELETED, Journal, SessionRef
from sojourn_server.store.rows import KINDS
from sojourn_server.store.slices import SLICE_ROWS

_FORKED = f"kind + 0 IN ({KINDS['session_forked']}, {KINDS['session_imported']})"
_SHARED_START = f"""SELECT e.session, s.id FROM events e
    LEFT JOIN sessions s ON s.key = e.session AND s.tenant = ? AND {NOT_DELETED}
    WHERE e.seq = 1 AND e.checksum = ? AND e.session > ?
    AND (s.id IS NOT NULL OR e.session IN (SELECT session FROM staged WHERE tenant = ?))
    ORDER BY e.session LIMIT {SLICE_ROWS}"""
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
        """The checksums of their first events. A fork and an import have their original's."""
        sql = f"SELECT checksum FROM events WHERE seq = 1 AND session IN ({marks(len(refs))})"
        rows = await self._database.fetch(sql, *(ref.key for ref in refs)) if refs else ()
        return {row[0] for row in rows}

    async def relabelled(self, tenant: str, label: pb.Label, starts: list[int]) -> list[str]:
        """The sessions with one of these starts that began with the label, and now lack it."""
        sql = f"""SELECT s.key, s.id FROM events e CROSS JOIN sessions s
            WHERE e.seq = 1 AND e.checksum IN ({marks(len(starts))})
            AND s.key = e.session AND s.tenant = ? AND NOT {_HAS_LABEL}
            LIMIT {2 * SLICE_ROWS}"""
        rows = await self._database.fetch(sql, *starts, tenant, label.key, label.value)
        found = []
        for key, session_id in rows:
            for first in await self._journal.at(key, [1]):
                if first.session_created.metadata.get(label.key) == label.value:
                    found.append(session_id)
        return found

    async def sharing(
        self, ref: SessionRef, start: int, target: pb.Event, known: set[int]
    ) -> tuple[list[SessionRef], bool]:
        """The other sessions that hold this very event, and whether one may be on its way.

        `known` has the keys that were judged before, and gains those that are judged now.
        """
        found, pending, after, tenant = list[SessionRef](), False, 0, ref.tenant
        own = None
        while rows := await self._database.fetch(_SHARED_START, tenant, start, after, tenant):
            for after, session_id in rows:
                if session_id is None:
                    pending = True
                elif after != ref.key and after not in known:
                    known.add(after)
                    own = own or await self._descent(ref.key, target.seq)
                    earlier, is_copy = await self._descent(after, target.seq)
                    # Journals that were alike by chance, or parted before the event, do not count.
                    if earlier == own[0] and (is_copy or own[1]):
                        events = await self._journal.at(after, [target.seq])
                        if [event.time for event in events] == [target.time]:
                            found.append(SessionRef(after, tenant, session_id))
        return found, pending

    async def _descent(self, key: int, seq: int) -> tuple[list[tuple[int, int]], bool]:
        """The forks and imports that a journal records up to a position, and if any follows."""
        sql = f"SELECT seq, checksum FROM events WHERE session = ? AND {_FORKED} ORDER BY seq"
        rows = await self._database.fetch(sql, key)
        return [(at, total) for at, total in rows if at <= seq], any(at > seq for at, _ in rows)

    async def told(self, ref: SessionRef, since_ms: int, limit: int) -> list[str]:
        """The session's parent, and its children that have worked since a time."""
        sql = f"""SELECT parent_id FROM sessions WHERE key = ? AND parent_id IS NOT NULL
            UNION ALL SELECT id FROM sessions s
            WHERE tenant = ? AND parent_id = ? AND changed_ms >= ? AND {NOT_DELETED} LIMIT ?"""
        rows = await self._database.fetch(sql, ref.key, *ref.name, since_ms, limit)
        return [row[0] for row in rows]
