"""Which sessions a listing or a search is about, and the indexes that lead to them."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.store.database import Row, marks
from sojourn_server.store.journal import LAST
from sojourn_server.store.reader import NOT_DELETED
from sojourn_server.store.rows import hash64

ANY_FAILURE = "any"
ALL_TIME = range(-LAST, LAST)

_HAS_LABEL = "(SELECT value FROM labels WHERE session = s.key AND name = ?) = ?"
# A session that waits for its first message has no activity but its creation.
_ACTIVE_SINCE = "coalesce(s.activity_ms, s.created_ms) >= ?"
_OPEN = pb.SESSION_STATUS_RUNNING, pb.SESSION_STATUS_WAITING, pb.SESSION_STATUS_PAUSED
# Replies and results are no activity until their turn ends, and a compaction never is.
_MAY_HAVE_WRITTEN_SINCE = (
    f"({_ACTIVE_SINCE} OR s.changed_ms >= ? OR s.status IN ({', '.join(map(str, _OPEN))}))"
)


@dataclasses.dataclass(frozen=True, slots=True)
class Filters:
    """A session must pass all of them. One that is left at its default lets every session pass."""

    tenant: str
    agents: Collection[str] | None = None
    """The values of `Listing.agent` to look for."""
    owner: str = ""
    parent_id: str = ""
    status: int = 0
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    with_loops: bool = False
    workflows: bool = False
    times: range = ALL_TIME
    """In milliseconds."""
    for_search: bool = False
    """Also lets those pass that may have written text in `times` without being active."""
    failure: str = ""
    ratings: Collection[int] = ()
    only_users_feedback: bool = False

    @property
    def allow_short_pages(self) -> bool:
        """The first release promised full pages, so its filters alone are not cut short."""
        is_later = self.owner or self.failure or self.ratings or self.for_search
        return bool(is_later) or self.agents is not None or self.times != ALL_TIME


class Term(NamedTuple):
    sql: str
    given: Row = ()


def joined(word: str, terms: Iterable[Term]) -> Term:
    sqls, givens = zip(*terms, strict=True)
    return Term(word.join(sqls), [value for given in givens for value in given])


@dataclasses.dataclass(frozen=True, slots=True)
class Index:
    """The entries of an index that have one of these values in the column before their place."""

    column: str
    values: Collection[object]
    implies: Sequence[Term] = ()
    """The filters that all of those entries pass."""
    within: Sequence[Term] = ()
    """The columns before that one, and the condition of a partial index."""
    place: Sequence[str] = ("s.key",)
    table: str = "sessions s"


def plan(wanted: Filters, *, by_activity: bool) -> tuple[list[Term], list[Index]]:
    """Every filter, and the indexes that give the order. The likeliest to be short come first."""
    of_tenant = Term("s.tenant = ?", (tenant := wanted.tenant,))
    filters, indexes = [of_tenant, *_in_time(wanted), Term(NOT_DELETED)], list[Index]()

    def one_of(column: str, values: Collection[object]) -> Term:
        filters.append(term := _among(column, values))
        indexes.append(Index(column, values, [of_tenant, term], [of_tenant]))
        return term

    if wanted.parent_id:
        one_of("s.parent_id", [wanted.parent_id])
    if wanted.owner:
        owned = one_of("s.owner", [wanted.owner])
        if not wanted.parent_id:
            filters.append(topmost := Term("s.parent_id IS NULL AND s.activity_ms IS NOT NULL"))
    for flag, column in ((wanted.with_loops, "has_loops"), (wanted.workflows, "is_workflow")):
        if flag:
            filters.append(term := Term(f"s.{column} = 1"))
            indexes.append(Index("s.tenant", [tenant], [of_tenant, term], [term]))
    for label in wanted.labels.items():
        filters.append(Term(_HAS_LABEL, label))
        hashed = [hash64(tenant, *label)]
        indexes.append(Index("l.label", hashed, place=["l.session"], table="labels l"))
    if wanted.failure:
        filters.append(_has_failed(wanted))
        if wanted.failure != ANY_FAILURE:
            hashed, within = [hash64(wanted.failure)], [Term("f.tenant = ?", (tenant,))]
            indexes.append(Index("f.reason", hashed, (), within, ["f.session"], "failures f"))
    if wanted.ratings:
        filters.append(_has_feedback(wanted))
        within = [Term("f.tenant = ?", (tenant,))]
        indexes.append(Index("f.rating", wanted.ratings, (), within, ["f.session"], "feedback f"))
    if wanted.status:
        one_of("s.status", [wanted.status])
    if wanted.agents is not None:
        one_of("s.agent", wanted.agents)
    if by_activity:
        implies, place = [of_tenant, owned, topmost], ["s.activity_ms", "s.key"]
        indexes = [Index("s.owner", [wanted.owner], implies, [of_tenant, topmost], place)]
    return filters, indexes or [Index("s.tenant", [tenant], [of_tenant])]


def _among(column: str, values: Collection[object]) -> Term:
    return Term(f"{column} IN ({marks(len(values))})", tuple(values))


def _in_time(wanted: Filters) -> Iterable[Term]:
    """No index has these times, since every turn would have to write to it."""
    if (start := wanted.times.start) != ALL_TIME.start:
        if wanted.for_search:
            yield Term(_MAY_HAVE_WRITTEN_SINCE, (start, start))
        else:
            yield Term(_ACTIVE_SINCE, (start,))
    if wanted.times.stop != ALL_TIME.stop:
        yield Term("s.created_ms < ?", (wanted.times.stop,))


def _has_failed(wanted: Filters) -> Term:
    terms = [Term("time_ms >= ? AND time_ms < ?", (wanted.times.start, wanted.times.stop))]
    if wanted.failure != ANY_FAILURE:
        terms.append(Term("tenant = s.tenant AND reason = ?", (hash64(wanted.failure),)))
    return _has_row("failures", terms)


def _has_feedback(wanted: Filters) -> Term:
    terms = [Term("tenant = s.tenant"), _among("rating", wanted.ratings)]
    return _has_row(
        "feedback", [*terms, Term("by_user = 1")] if wanted.only_users_feedback else terms
    )


def _has_row(table: str, terms: Iterable[Term]) -> Term:
    """With EXISTS, PostgreSQL may read the whole table into a hash first."""
    where = joined(" AND ", [Term("session = s.key"), *terms])
    return Term(f"(SELECT 1 FROM {table} WHERE {where.sql} LIMIT 1) IS NOT NULL", where.given)
