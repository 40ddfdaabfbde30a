"""Finds the sessions of a listing, a page at a time.

A search walks down one index, and asks of each entry whether it passes the other filters. That
question is a column and not a WHERE, so no query reads more rows than its LIMIT.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.store.database import Damaged, Database, Row, marks
from sojourn_server.store.journal import (
    LAST_SEQ,
    LEASED,
    NOT_DELETED,
    STORED_COLUMNS,
    SessionRef,
    Stored,
    stored_by_key,
    stored_of,
)
from sojourn_server.store.rows import hash64, sound

Place = tuple[int, ...]
"""Where a session stands in a listing: its key, after its time of activity if that is the order."""

MOST_EXAMINED = 10_000
"""About how many sessions are looked at for one page of an owner's or of some agents'."""
_STRIDE = 2000
# It hops from agent to agent along the index.
_AGENTS = """WITH RECURSIVE agents (name) AS (
        SELECT (SELECT agent FROM sessions WHERE tenant = ? AND agent >= '' ORDER BY agent LIMIT 1)
        UNION ALL
        SELECT (SELECT agent FROM sessions WHERE tenant = ? AND agent > name ORDER BY agent LIMIT 1)
        FROM agents WHERE name IS NOT NULL
    ) SELECT name FROM agents WHERE name IS NOT NULL"""
_HAS_LABEL = "(SELECT value FROM labels WHERE session = s.key AND name = ?) = ?"
_CARDS = f"""SELECT s.key, s.id, s.status, s.agent, s.activity_ms, {LAST_SEQ}, {LEASED},
    (SELECT body FROM cards WHERE session = s.key),
    (SELECT checksum FROM cards WHERE session = s.key) FROM sessions s"""


class _Term(NamedTuple):
    sql: str
    given: Row = ()


def _joined(word: str, terms: Iterable[_Term]) -> _Term:
    sqls, givens = zip(*terms, strict=True)
    return _Term(word.join(sqls), [value for given in givens for value in given])


@dataclasses.dataclass(frozen=True, slots=True)
class _Index:
    """The entries of an index that have one of these values in the column before their place."""

    column: str
    values: Collection[object]
    implies: Sequence[_Term] = ()
    """The filters that all of those entries pass."""
    within: Sequence[_Term] = ()
    """The columns before that one, and the condition of a partial index."""
    place: Sequence[str] = ("s.key",)
    table: str = "sessions s"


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

    async def find(
        self,
        tenant: str,
        wanted: pb.ListSessionsRequest,
        agents: Collection[str] | None,
        before: Place,
        size: int,
    ) -> Found:
        """The length of `before` gives the order. `agents` stands for the request's own filter."""
        if agents is not None and not agents:
            return Found([], None)
        filters, indexes = _plan(tenant, wanted, agents, by_activity=len(before) > 1)
        index = await self._shortest(indexes, before)
        test = _joined(" AND ", (term for term in filters if term not in index.implies))
        # The first release promised full pages, so its filters alone are not cut short.
        is_bounded = bool(wanted.owner) or agents is not None
        places, stride, examined = list[Place](), size + 1, 0
        while not (is_bounded and examined >= MOST_EXAMINED):
            runs = [await self._step(index, value, test, before, stride) for value in index.values]
            # Below the end of a full run, that run may have entries which were not read.
            floor = max((run[-1][:-1] for run in runs if len(run) == stride), default=())
            passed = (row[:-1] for run in runs for row in run if row[-1])
            places += sorted((place for place in passed if place >= floor), reverse=True)
            if len(places) > size:
                return Found(places[:size], places[size - 1])
            if not floor:
                return Found(places, None)
            before, examined = floor, examined + sum(map(len, runs))
            stride = max(size + 1, min(4 * stride, _STRIDE // len(index.values)))
        return Found(places, before)

    def _entries(self, index: _Index, value: object, before: Place, limit: int) -> _Term:
        pinned = self._database.equals.format(index.column)
        bound = _Term(f"({', '.join(index.place)}) < ({marks(len(before))})", before)
        where = _joined(" AND ", [*index.within, _Term(pinned, [value] * pinned.count("?")), bound])
        order = ", ".join(f"{column} DESC" for column in (index.column, *index.place))
        sql = f"FROM {index.table} WHERE {where.sql} ORDER BY {order} LIMIT ?"
        return _Term(sql, [*where.given, limit])

    async def _shortest(self, indexes: list[_Index], before: Place) -> _Index:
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
        self, index: _Index, value: object, test: _Term, before: Place, limit: int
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


def _plan(
    tenant: str,
    wanted: pb.ListSessionsRequest,
    agents: Collection[str] | None,
    *,
    by_activity: bool,
) -> tuple[list[_Term], list[_Index]]:
    """Every filter, and the indexes that give the order. The likeliest to be short come first."""
    of_tenant = _Term("s.tenant = ?", (tenant,))
    filters, indexes = [of_tenant, _Term(NOT_DELETED)], list[_Index]()

    def one_of(column: str, values: Collection[object]) -> _Term:
        filters.append(term := _Term(f"{column} IN ({marks(len(values))})", tuple(values)))
        indexes.append(_Index(column, values, [of_tenant, term], [of_tenant]))
        return term

    if wanted.parent_session_id:
        one_of("s.parent_id", [wanted.parent_session_id])
    if wanted.owner:
        owned = one_of("s.owner", [wanted.owner])
        if not wanted.parent_session_id:
            filters.append(topmost := _Term("s.parent_id IS NULL AND s.activity_ms IS NOT NULL"))
    for flag, column in ((wanted.with_loops, "has_loops"), (wanted.workflows, "is_workflow")):
        if flag:
            filters.append(term := _Term(f"s.{column} = 1"))
            indexes.append(_Index("s.tenant", [tenant], [of_tenant, term], [term]))
    for label in wanted.metadata.items():
        filters.append(_Term(_HAS_LABEL, label))
        hashed = [hash64(tenant, *label)]
        indexes.append(_Index("l.label", hashed, place=["l.session"], table="labels l"))
    if wanted.status:
        one_of("s.status", [wanted.status])
    if agents is not None:
        one_of("s.agent", agents)
    if by_activity:
        implies, place = [of_tenant, owned, topmost], ["s.activity_ms", "s.key"]
        indexes = [_Index("s.owner", [wanted.owner], implies, [of_tenant, topmost], place)]
    return filters, indexes or [_Index("s.tenant", [tenant], [of_tenant])]
