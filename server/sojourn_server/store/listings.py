"""Finds the sessions of a listing, a page at a time.

A search walks down one index, and asks of each entry whether it passes the other filters. That
question is a column and not a WHERE, so no query reads more rows than its LIMIT.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.store.database import Damaged, Database, Row, marks
from sojourn_server.store.filters import Filters, Index, Term, joined, plan
from sojourn_server.store.journal import SessionRef, Stored
from sojourn_server.store.reader import NOT_DELETED
from sojourn_server.store.rows import sound
from sojourn_server.store.stored import LAST_SEQ, LEASED, STORED_COLUMNS, stored_by_key, stored_of

Place = tuple[int, ...]
"""Where a session stands in a listing: its key, after its time of activity if that is the order."""

MOST_EXAMINED = 10_000
"""About how many sessions are looked at for one page, where it may be short."""
_STRIDE = 2000
# It hops from agent to agent along the index.
_AGENTS = """WITH RECURSIVE agents (name) AS (
        SELECT (SELECT agent FROM sessions WHERE tenant = ? AND agent >= '' ORDER BY agent LIMIT 1)
        UNION ALL
        SELECT (SELECT agent FROM sessions WHERE tenant = ? AND agent > name ORDER BY agent LIMIT 1)
        FROM agents WHERE name IS NOT NULL
    ) SELECT name FROM agents WHERE name IS NOT NULL"""
_ENDS = f"SELECT s.key, s.tenant, s.id, {LAST_SEQ}, 0, NULL, NULL FROM sessions s"
_CARDS = f"""SELECT s.key, s.id, s.status, s.agent, s.activity_ms, {LAST_SEQ}, {LEASED},
    (SELECT body FROM cards WHERE session = s.key),
    (SELECT checksum FROM cards WHERE session = s.key) FROM sessions s"""


class Found(NamedTuple):
    places: list[Place]
    resume: Place | None
    """Where the next page begins, unless there is none."""


class Card(NamedTuple):
    """A session's row, and what `views.card_of` made of the rest."""

    ref: SessionRef
    status: pb.SessionStatus.ValueType
    agent: str
    activity_ms: int
    last_seq: int
    leased: bool
    body: bytes


class Listings:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def agents(self, tenant: str) -> list[str]:
        """Every value of `Listing.agent` among the tenant's sessions."""
        return [row[0] for row in await self._database.fetch(_AGENTS, tenant, tenant)]

    async def find(self, wanted: Filters, before: Place, size: int) -> Found:
        """The length of `before` gives the order."""
        if wanted.agents is not None and not wanted.agents:
            return Found([], None)
        filters, indexes = plan(wanted, by_activity=len(before) > 1)
        index = await self._shortest(indexes, before)
        test = joined(" AND ", (term for term in filters if term not in index.implies))
        places, stride, examined = list[Place](), size + 1, 0
        while not (wanted.allow_short_pages and examined >= MOST_EXAMINED):
            runs = [await self._step(index, value, test, before, stride) for value in index.values]
            # Below the end of a full run, that run may have entries which were not read.
            floor = max((run[-1][:-1] for run in runs if len(run) == stride), default=())
            # A session has an entry for each of its failures, and for each turn with feedback.
            passed = {row[:-1] for run in runs for row in run if row[-1]}
            places += sorted((place for place in passed if place >= floor), reverse=True)
            if len(places) > size:
                return Found(places[:size], places[size - 1])
            if not floor:
                return Found(places, None)
            before, examined = floor, examined + sum(map(len, runs))
            stride = max(size + 1, min(4 * stride, _STRIDE // len(index.values)))
        return Found(places, before)

    def _entries(self, index: Index, value: object, before: Place, limit: int) -> Term:
        pinned = self._database.equals.format(index.column)
        bound = Term(f"({', '.join(index.place)}) < ({marks(len(before))})", before)
        where = joined(" AND ", [*index.within, Term(pinned, [value] * pinned.count("?")), bound])
        order = ", ".join(f"{column} DESC" for column in (index.column, *index.place))
        sql = f"FROM {index.table} WHERE {where.sql} ORDER BY {order} LIMIT ?"
        return Term(sql, [*where.given, limit])

    async def _shortest(self, indexes: list[Index], before: Place) -> Index:
        if len(indexes) == 1:
            return indexes[0]
        lengths = [0] * len(indexes)
        for number, index in enumerate(indexes):
            for value in index.values:
                if lengths[number] < _STRIDE:
                    entries = self._entries(index, value, before, _STRIDE - lengths[number])
                    sql = f"SELECT count(*) FROM (SELECT 1 {entries.sql}) AS some_rows"
                    lengths[number] += (await self._database.fetch(sql, *entries.given))[0][0]
        return indexes[lengths.index(min(lengths))]

    async def _step(
        self, index: Index, value: object, test: Term, before: Place, limit: int
    ) -> list[Place]:
        """The next entries' places, each followed by whether it passes."""
        entries, place = self._entries(index, value, before, limit), ", ".join(index.place)
        test_one = f"SELECT {test.sql} FROM sessions s WHERE s.key ="
        column = test.sql if index.table == "sessions s" else f"{test_one} {index.place[-1]}"
        with contextlib.suppress(Damaged):
            sql = f"SELECT {place}, ({column}) {entries.sql}"
            return list(map(tuple, await self._database.fetch(sql, *test.given, *entries.given)))
        run = []
        for row in await self._database.fetch(f"SELECT {place} {entries.sql}", *entries.given):
            passes = False
            with contextlib.suppress(Damaged):
                answers = await self._database.fetch(f"{test_one} ?", *test.given, row[-1])
                passes = any(answer for (answer,) in answers)
            run.append((*row, passes))
        return run

    async def stored(self, tenant: str, keys: Sequence[int]) -> dict[int, Stored]:
        """By key, those that still exist."""
        try:
            rows = await self._rows(f"SELECT {STORED_COLUMNS} FROM sessions s", keys)
        except Damaged:
            found = [await stored_by_key(self._database, tenant, key) for key in keys]
            return {stored.ref.key: stored for stored in found if stored}
        return {row[0]: stored_of(row) for row in rows}

    async def ends(self, tenant: str, keys: Sequence[int]) -> dict[int, Stored]:
        """As `stored`, where no snapshot is needed."""
        try:
            rows = await self._rows(_ENDS, keys)
        except Damaged:
            return await self.stored(tenant, keys)
        return {row[0]: stored_of(row) for row in rows}

    async def cards(self, tenant: str, keys: Sequence[int]) -> dict[int, Card]:
        """By key, those that exist and are sound. The others must be read from their journals."""
        cards = {}
        with contextlib.suppress(Damaged):
            for row in await self._rows(_CARDS, keys):
                key, name, status, agent, activity_ms, last_seq, leased, body, crc = row
                if last_seq and activity_ms is not None and sound(body, crc):
                    ref = SessionRef(key, tenant, name)
                    cards[key] = Card(ref, status, agent, activity_ms, last_seq, bool(leased), body)
        return cards

    async def _rows(self, select: str, keys: Sequence[int]) -> Sequence[Row]:
        sql = f"{select} WHERE s.key IN ({marks(len(keys))}) AND {NOT_DELETED}"
        return await self._database.fetch(sql, *keys) if keys else ()
