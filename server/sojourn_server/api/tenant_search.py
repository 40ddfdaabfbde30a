"""Finds the sessions that hold some text.

A listing names the sessions that pass the filters, and each one's journal is read backwards until
it has a hit. A page ends once it has done its share of work, also in the middle of a journal.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.api.filters import filters_of
from sojourn_server.api.paging import page_size, position
from sojourn_server.api.queries import Query, parse_query, snippet_of
from sojourn_server.api.reads import Reads
from sojourn_server.api.search import KINDS, KINDS_BY_ROLE, hit_of, mark_rewound, searched_text
from sojourn_server.clock import Pace
from sojourn_server.core import views
from sojourn_server.core.authority import Actor
from sojourn_server.core.conversation.view import seen_by
from sojourn_server.core.units import millis
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.slices import sliced
from sojourn_server.store import Damaged, Store, Stored
from sojourn_server.store.journal import LAST, PAGE_BYTES, PAGE_EVENTS
from sojourn_server.store.listings import Place

MOST_SESSIONS = 500
MOST_EVENTS = 20_000
MOST_BYTES = 4 * 1024 * 1024
"""A page ends at the first of these three that it reaches. It never ends inside an event."""
# Most journals are short, or have few events in a recent range, so the first read is small.
_FIRST_EVENTS = 100


class _Cursor(NamedTuple):
    """Where a search goes on. A page token holds these numbers."""

    key: int = LAST
    before: int = 0
    """That session's events before this one are left, and then the sessions with lower keys."""
    stems_at: int = 0
    """The newest event seen so far in that session that holds the words' stems."""


class TenantSearch:
    def __init__(self, store: Store, reads: Reads) -> None:
        self._store = store
        self._reads = reads

    async def search_sessions(
        self, actor: Actor, request: pb.SearchSessionsRequest
    ) -> pb.SearchSessionsResponse:
        query, start = parse_query(request.query), _cursor(request.page_token)
        if request.role not in ("", *KINDS_BY_ROLE):
            raise invalid("role", f"must be one of {', '.join(KINDS_BY_ROLE)}")
        filters = await filters_of(listings := self._store.listings, actor, request)
        first = min(start.key + 1, LAST) if start.before else start.key
        places, resume = await listings.find(filters, (first,), MOST_SESSIONS)
        kinds = KINDS_BY_ROLE.get(request.role, KINDS)
        page = _Page(self._store, self._reads, actor, query, kinds, filters.times)
        rest = await page.fill(places, start, page_size(request.page_size))
        if rest := rest or (_Cursor(*resume) if resume else None):
            page.response.next_page_token = ".".join(map(str, rest))
        return page.response


def _cursor(token: str) -> _Cursor:
    parts = token.split(".", len(_Cursor._fields)) if token else []
    if parts and (len(parts) != len(_Cursor._fields) or not all(parts)):
        raise invalid("page_token", "is not one that this server gave out for a search")
    return _Cursor(*map(position, parts))


class _Page:
    def __init__(
        self,
        store: Store,
        reads: Reads,
        actor: Actor,
        query: Query,
        kinds: Sequence[str],
        times: range,
    ) -> None:
        self.response = pb.SearchSessionsResponse()
        self._listings = store.listings
        self._journal = store.journal
        self._reads = reads
        self._actor = actor
        self._query = query
        self._kinds = kinds
        self._times = times
        self._pace = Pace()
        self._events_read = self._bytes_read = self._chars_searched = self._bytes_answered = 0

    @property
    def _is_spent(self) -> bool:
        size = max(self._bytes_read, self._chars_searched)
        return self._events_read >= MOST_EVENTS or size >= MOST_BYTES

    async def fill(self, places: Sequence[Place], start: _Cursor, size: int) -> _Cursor | None:
        """Gives the cursor, unless it got through all of the places."""
        keys = [key for (key,) in places]
        ends = await self._listings.ends(self._actor.tenant, keys)
        for key in filter(ends.__contains__, keys):
            cursor = start if key == start.key else _Cursor(key, LAST)
            is_full = len(self.response.matches) == size or self._bytes_answered >= PAGE_BYTES
            if is_full or self._is_spent:
                return cursor
            try:
                if rest := await self._search(ends[key], cursor):
                    return rest
            except Damaged:
                self.response.damaged_session_ids.append(ends[key].ref.id)
        return None

    async def _search(self, stored: Stored, cursor: _Cursor) -> _Cursor | None:
        """Adds the session if it matches. Gives the cursor, if the page ends inside its journal."""
        self._journal.check_not_quarantined(stored.ref)
        if stored.damaged:
            raise Damaged("the end of the session's journal cannot be found")
        (key, before, stems_at), (exact, stems) = cursor, self._query
        if self._actor.is_end_user and await self._began_as_child(key):
            return None
        before, count = min(before, stored.last_seq + 1), _FIRST_EVENTS
        while before > 1:
            if self._is_spent:
                return _Cursor(key, before, stems_at)
            events, before = await self._read_back(key, before, count)
            count = min(4 * count, PAGE_EVENTS)
            for event in events:
                text = await self._text(key, event)
                if (snippet := await snippet_of(text, exact, self._pace)) is not None:
                    await self._add(key, pb.SessionMatch(hit=hit_of(event, snippet)))
                    return None
                if stems and not stems_at and await snippet_of(text, stems, self._pace):
                    stems_at = event.seq
                if self._chars_searched >= MOST_BYTES:
                    return _Cursor(key, event.seq, stems_at)
        # An earlier page may have found this event, so it may have been redacted since.
        for event in await self._journal.at(key, [stems_at]) if stems and stems_at else ():
            if snippet := await snippet_of(await self._text(key, event), stems, self._pace):
                await self._add(key, pb.SessionMatch(hit=hit_of(event, snippet), by_stems=True))
        return None

    async def _began_as_child(self, key: int) -> bool:
        """An end user must learn nothing of a child's copy, and a cursor can tell of its words."""
        firsts = await self._journal.at(key, [1])
        return any(first.session_created.HasField("parent") for first in firsts)

    async def _read_back(self, key: int, before: int, count: int) -> tuple[list[pb.Event], int]:
        """The events to search among the next `count`, and the position before which more lie."""
        after = max(0, before - 1 - count)
        events = await self._journal.page_back(key, before, self._kinds, after)
        size = sum(event.ByteSize() for event in events)
        self._events_read += before - 1 - after
        self._bytes_read += size
        if events and millis(events[-1].time) < self._times.start:
            return events, 0
        # A read that is this large may have stopped short.
        return events, events[-1].seq if size >= PAGE_BYTES // 2 else after + 1

    async def _text(self, key: int, event: pb.Event) -> str:
        await self._pace.breathe()
        if event.WhichOneof("kind") not in self._kinds or millis(event.time) not in self._times:
            return ""
        try:
            text = await searched_text(self._journal, key, seen_by(self._actor, event))
        except Fault as fault:
            if fault.code != Code.NOT_FOUND:
                raise
            # A file goes only with a deletion, or with a redaction of the event that names it.
            if await self._journal.at(key, [event.seq]) == [event]:
                raise Damaged(f"a file of event {event.seq} is missing") from None
            return ""
        self._chars_searched += len(text)
        return text

    async def _add(self, key: int, match: pb.SessionMatch) -> None:
        """Leaves out a session that has been deleted or handed out of reach since it was listed."""
        for stored in (await self._listings.stored(self._actor.tenant, [key])).values():
            self._bytes_read += len(stored.snapshot or b"")
            self._events_read += 0 if stored.snapshot else stored.last_seq
            try:
                state, hibernated = await self._reads.state(stored)
            except Fault as fault:
                if fault.code != Code.NOT_FOUND:
                    raise
                return
            if self._actor.reaches(state):
                await mark_rewound(self._journal, key, state, [match.hit])
                view = await sliced(views.brief_view, stored.ref.id, state, hibernated=hibernated)
                match.session.CopyFrom(view)
                self.response.matches.append(match)
                self._bytes_answered += match.ByteSize()
