"""Adds up the ledger. Whole days come from the totals by day, and the rest from the records."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sojourn_server.store.database import Database, Row, marks

DAY_MS = 86_400_000
END_MS = 3_000_000 * DAY_MS
"""It is later than any call."""
KEYS = ("tenant", "owner", "day", "agent", "model", "purpose")
"""What calls can be grouped by, in the order of the stored totals."""
DAY_OF_CALL = f"time_ms / {DAY_MS}"
_TOKENS = "input_tokens + output_tokens"
MEASURES = {
    "calls": "1",
    "estimated_calls": "estimated",
    "unpriced_calls": "1 - priced",
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_input_tokens": "cached_input_tokens",
    "cache_write_tokens": "cache_write_tokens",
    "reasoning_tokens": "reasoning_tokens",
    "estimated_tokens": f"estimated * ({_TOKENS})",
    "priced_tokens": f"priced * ({_TOKENS})",
    "cost_nanos": "cost_nanos",
}
"""The columns of the totals, each with what one record adds to it."""


@dataclass(frozen=True, slots=True)
class Calls:
    """Those that began from `start_ms` and before `end_ms`, and have these values of keys."""

    having: Mapping[str, str] = field(default_factory=dict)
    start_ms: int = 0
    end_ms: int = END_MS

    @property
    def whole_days(self) -> range:
        return range(-(-self.start_ms // DAY_MS), self.end_ms // DAY_MS)

    def edges(self) -> Iterator[tuple[int, int]]:
        """The spans of time that lie outside the whole days."""
        spans = [(self.start_ms, self.end_ms)]
        if days := self.whole_days:
            spans = [(self.start_ms, days.start * DAY_MS), (days.stop * DAY_MS, self.end_ms)]
        return (span for span in spans if span[0] < span[1])


class Spent(NamedTuple):
    last_ms: int
    """When the last of the calls began."""
    tokens: int
    cost_nanos: int


class _Sql(NamedTuple):
    text: str
    given: Sequence[object] = ()


def _joined(separator: str, parts: Sequence[_Sql]) -> _Sql:
    given = [value for part in parts for value in part.given]
    return _Sql(separator.join(part.text for part in parts), given)


def _compared(keys: Sequence[str], operator: str, values: Row) -> _Sql:
    return _Sql(f"({', '.join(keys)}) {operator} ({marks(len(keys))})", values)


def _conditions(calls: Calls) -> list[_Sql]:
    return [_Sql(f"{key} = ?", [value]) for key, value in calls.having.items()]


def _within(column: str, start: int, end: int) -> _Sql:
    return _Sql(f"{column} >= ? AND {column} < ?", [start, end])


def _select(columns: str, table: str, conditions: Sequence[_Sql]) -> _Sql:
    return _joined(
        " WHERE ", [_Sql(f"SELECT {columns} FROM {table}"), _joined(" AND ", conditions)]
    )


def _of_days(columns: str, calls: Calls, by: Sequence[str], more: Sequence[_Sql]) -> _Sql:
    table = "ledger_owner_days" if "owner" in (*by, *calls.having) else "ledger_days"
    days = _within("day", calls.whole_days.start, calls.whole_days.stop)
    return _select(columns, table, [*_conditions(calls), *more, days])


def _rows(
    calls: Calls,
    by: Sequence[str],
    measures: Sequence[str],
    more: Sequence[_Sql] = (),
    *,
    by_day: bool = True,
) -> _Sql:
    """Rows that together count each call once, with the keys, the measures and `last_ms`."""
    of_call = [f"{DAY_OF_CALL} AS day" if key == "day" else key for key in by]
    of_call += [*(f"{MEASURES[name]} AS {name}" for name in measures), "time_ms AS last_ms"]
    columns, conditions = ", ".join(of_call), [*_conditions(calls), *more]
    whole = calls.start_ms, calls.end_ms
    parts = [_select(columns, "ledger_recent", [*conditions, _within("time_ms", *whole)])]
    for start, end in calls.edges() if by_day else [whole]:
        found = [_within("time_ms", start, end)]
        if "tenant" not in calls.having:
            # The records are in order of time only within each tenant.
            tenants = "tenant IN (SELECT tenant FROM ledger_days WHERE day >= ? AND day <= ?)"
            found.append(_Sql(tenants, [start // DAY_MS, end // DAY_MS]))
        parts.append(_select(columns, "ledger", [*conditions, *found]))
    if by_day and calls.whole_days:
        parts.append(_of_days(", ".join([*by, *measures, "last_ms"]), calls, by, more))
    union = _joined(" UNION ALL ", parts)
    return _Sql(f"({union.text}) AS counted", union.given)


def _sum(expression: str) -> str:
    return f"CAST(coalesce(sum({expression}), 0) AS BIGINT)"


_SPENT = f"coalesce(max(last_ms), 0), {_sum(_TOKENS)}, {_sum('cost_nanos')}"
_SPENT_MEASURES = ("input_tokens", "output_tokens", "cost_nanos")


class Totals:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def page(self, calls: Calls, by: Sequence[str], after: Row, limit: int) -> Sequence[Row]:
        """Each row has the keys `by`, which are in the order of KEYS, and then the MEASURES."""
        rows = _rows(calls, by, list(MEASURES), await self._bounds(calls, by, after, limit))
        keys = ", ".join(by)
        parts = [_Sql(f"SELECT {', '.join([*by, *map(_sum, MEASURES)])} FROM"), rows]
        if after:
            parts += _Sql("WHERE"), _compared(by, ">", after)
        if by:
            parts.append(_Sql(f"GROUP BY {keys} ORDER BY {keys} LIMIT {limit}"))
        return await self._fetch(_joined(" ", parts))

    async def _bounds(self, calls: Calls, by: Sequence[str], after: Row, limit: int) -> list[_Sql]:
        """Confines a page to the tenants and owners that it can hold, so that it reads no more."""
        leading = [key for key in by if key in KEYS[:2] and key not in calls.having]
        if not leading:
            return []
        first = [after[by.index(key)] for key in leading] if after else []
        bounds = [_compared(leading, ">=", first)] if after else []
        if calls.whole_days:
            keys = ", ".join(leading)
            found = _of_days(f"DISTINCT {keys}", calls, by, bounds)
            last = _Sql(f"ORDER BY {keys} LIMIT 1 OFFSET {limit}")
            for row in await self._fetch(_joined(" ", [found, last])):
                if len(leading) == 2 and first[:1] == [row[0]]:
                    # PostgreSQL would read on to the tenant's end for a bound of two columns.
                    return [_Sql("tenant = ? AND owner >= ? AND owner <= ?", [*first, row[1]])]
                bounds.append(_compared(leading, "<=", row))
        return bounds

    async def gaps(self, calls: Calls, tenants: Collection[str] | None) -> dict[str, int]:
        """Until when calls went unrecorded, for each of these tenants, or under "" for any."""
        found = [_Sql("until_ms > ?", [calls.start_ms])]
        if tenants is None:
            sql = _select("'', max(until_ms)", "ledger_gaps", found)
        else:
            found.append(_Sql(f"tenant IN ({marks(len(tenants))})", list(tenants)))
            sql = _select("tenant, until_ms", "ledger_gaps", found)
        return {tenant: until_ms for tenant, until_ms in await self._fetch(sql) if until_ms}

    async def spent(self, calls: Calls) -> Spent:
        parts = _Sql(f"SELECT {_SPENT} FROM"), _rows(calls, (), _SPENT_MEASURES)
        return Spent(*(await self._fetch(_joined(" ", parts)))[0])

    async def history(self, calls: Calls, step_ms: int) -> list[Spent]:
        """What was spent in each step of time, oldest first."""
        rows = _rows(calls, (), _SPENT_MEASURES, by_day=step_ms >= DAY_MS)
        steps = _Sql(f"GROUP BY last_ms / {step_ms} ORDER BY 1")
        found = await self._fetch(_joined(" ", [_Sql(f"SELECT {_SPENT} FROM"), rows, steps]))
        return [Spent(*row) for row in found]

    async def _fetch(self, sql: _Sql) -> Sequence[Row]:
        return await self._database.fetch(sql.text, *sql.given)
