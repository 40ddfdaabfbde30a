"""The filters and pages of a listing of sessions, and of a search among them."""

import dataclasses
import datetime
import logging
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Any, Literal, TypedDict

from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb
from sojourn._connection import Connection
from sojourn._errors import invalid
from sojourn._messages import build

_ORDERS = {
    None: pb.SESSION_ORDER_UNSPECIFIED,
    "creation": pb.SESSION_ORDER_CREATION,
    "activity": pb.SESSION_ORDER_ACTIVITY,
}
_FEEDBACK = {
    None: pb.FEEDBACK_FILTER_UNSPECIFIED,
    "good": pb.FEEDBACK_FILTER_GOOD,
    "bad": pb.FEEDBACK_FILTER_BAD,
    "any": pb.FEEDBACK_FILTER_ANY,
}
_NAMES = {"parent": "a parent's id", "owner": "an owner", "agent": "an agent", "failure": "failure"}
log = logging.getLogger("sojourn.search")


class _Filters(TypedDict, total=False):
    status: pb.SessionStatus.ValueType
    metadata: Mapping[str, str] | None
    with_loops: bool
    workflows: bool
    parent: str | None
    owner: str | None
    agent: str | None
    since: datetime.date | None
    until: datetime.date | None
    failure: str | None
    feedback: Literal["good", "bad", "any"] | None


class ListOptions(_Filters, total=False):
    order: Literal["creation", "activity"] | None
    full: bool


class SearchOptions(_Filters, total=False):
    role: Literal["user", "assistant", "tool", "summary"] | None


@dataclasses.dataclass(frozen=True, slots=True)
class SessionPage:
    sessions: list[pb.Session]
    next_page_token: str
    """Leads to the next page, from any process. It is empty on the last."""


@dataclasses.dataclass(frozen=True, slots=True)
class SearchPage:
    matches: list[pb.SessionMatch]
    next_page_token: str
    """Leads to the next page, from any process. It is empty on the last."""
    damaged_session_ids: list[str]
    """The sessions that this page could not search."""


def list_request(options: ListOptions) -> pb.ListSessionsRequest:
    fields = _fields(options, ListOptions.__annotations__)
    if (order := fields.pop("order", None)) not in _ORDERS:
        raise invalid('order must be "creation" or "activity"')
    return build(pb.ListSessionsRequest, order=_ORDERS[order], **fields)


def search_request(query: str, options: SearchOptions) -> pb.SearchSessionsRequest:
    fields = _fields(options, SearchOptions.__annotations__)
    return build(pb.SearchSessionsRequest, query=query, **fields)


def _fields(options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    for name in options.keys() - known:
        raise TypeError(f"unexpected keyword argument {name!r}")
    # An empty value would pass for no filter, and list everyone's sessions.
    for name, what in _NAMES.items():
        if options.get(name) == "":
            raise invalid(f"{what} cannot be empty: leave it out for all sessions")
    if (feedback := options.get("feedback")) not in _FEEDBACK:
        raise invalid('feedback must be "good", "bad" or "any"')
    fields = {**options, "feedback": _FEEDBACK[feedback]}
    fields["parent_session_id"] = fields.pop("parent", None)
    times = time_range(fields.pop("since", None), fields.pop("until", None))
    start, end = times.values()
    if start and end and end.ToNanoseconds() <= start.ToNanoseconds():
        raise invalid("until must be after since")
    return fields | times


def time_range(since: datetime.date | None, until: datetime.date | None) -> dict[str, Any]:
    """A request's `start_time` and `end_time`. A date as `until` is the last day that counts."""
    return {
        "start_time": _moment("since", since, datetime.timedelta()),
        "end_time": _moment("until", until, datetime.timedelta(1)),
    }


def _moment(
    name: str, given: datetime.date | None, into_day: datetime.timedelta
) -> Timestamp | None:
    if given is None:
        return None
    if not isinstance(given, datetime.date):
        raise invalid(f"{name} must be a date or a datetime")
    if not isinstance(given, datetime.datetime):
        start = datetime.datetime.combine(given, datetime.time())
        # The last day of the calendar has no next one.
        given = start + min(into_day, datetime.datetime.max - start)
    (moment := Timestamp()).FromDatetime(given)
    return moment


async def matches(
    connection: Connection, request: pb.SearchSessionsRequest
) -> AsyncGenerator[pb.SessionMatch, None]:
    while True:
        page: pb.SearchSessionsResponse = await connection.ask("SearchSessions", request)
        for session_id in page.damaged_session_ids:
            log.warning("the session %r is damaged, and was not searched", session_id)
        for match in page.matches:
            yield match
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token
