"""Totals the ledger, for a tenant's admin or for the server's operator."""

import base64
import datetime
from collections.abc import Sequence

import msgspec

from sojourn import v1 as pb
from sojourn_server.api.paging import LARGEST_PAGE
from sojourn_server.core import checks
from sojourn_server.core.authority import Actor
from sojourn_server.core.costs import dollars
from sojourn_server.core.units import millis
from sojourn_server.errors import invalid
from sojourn_server.slices import paced, sliced
from sojourn_server.store.database import Row
from sojourn_server.store.totals import DAY_MS, END_MS, KEYS, MEASURES, Calls, Totals
from sojourn_server.text import quoted

_FILTERS = ("tenant", "owner", "agent", "model")
_EPOCH = datetime.date(1970, 1, 1)
_LONGEST_TOKEN = 16 * 1024


class Usage:
    def __init__(self, totals: Totals) -> None:
        self._totals = totals

    async def list_usage(self, actor: Actor, request: pb.ListUsageRequest) -> pb.ListUsageResponse:
        calls, size = _calls(actor, request), min(request.page_size or LARGEST_PAGE, LARGEST_PAGE)
        by = _keys(request)
        rows = await self._totals.page(calls, by, _after(request.page_token, by), size + 1)
        response = pb.ListUsageResponse()
        await sliced(lambda: response.totals.extend(_total(by, row) for row in paced(rows[:size])))
        # Nobody owned a session before there was a ledger.
        if response.totals and not calls.having.get("owner"):
            await self._mark_gaps(calls, by, response.totals)
        if len(rows) > size:
            last = msgspec.json.encode(rows[size - 1][: len(by)])
            response.next_page_token = base64.urlsafe_b64encode(last).decode()
        return response

    async def _mark_gaps(self, calls: Calls, by: list[str], rows: Sequence[pb.UsageTotal]) -> None:
        only = calls.having.get("tenant")
        tenants = {row.tenant for row in rows} if "tenant" in by else None
        gaps = await self._totals.gaps(calls, tenants if only is None else {only})
        for row in rows if gaps else ():
            until_ms = gaps.get(only or row.tenant, 0)
            if until_ms and not row.owner and row.day <= _day(until_ms // DAY_MS):
                row.unrecorded_until.FromMilliseconds(until_ms)
                row.ClearField("cost")


def _day(number: int) -> str:
    return (_EPOCH + datetime.timedelta(number)).isoformat()


def _keys(request: pb.ListUsageRequest) -> list[str]:
    if len(request.by) > len(KEYS):
        raise invalid("by", f"has more than {len(KEYS)} keys")
    for key in (wanted := set(request.by)).difference(KEYS):
        raise invalid("by", f"has {quoted(key)}, which is none of {', '.join(KEYS)}")
    # Two tenants' owners may have one name, and are still two people.
    return [key for key in KEYS if key in wanted or (key == "tenant" and "owner" in wanted)]


def _calls(actor: Actor, request: pb.ListUsageRequest) -> Calls:
    having = {key: getattr(request, key) for key in _FILTERS if request.HasField(key)}  # type: ignore[arg-type]
    for key, value in having.items():
        checks.check_name(key, value, required=False)
    if "operate" not in actor.scopes and having.setdefault("tenant", actor.tenant) != actor.tenant:
        actor.require("reading another tenant's usage", "operate")
    start_ms = millis(request.start_time)
    end_ms = millis(request.end_time) if request.HasField("end_time") else END_MS
    if end_ms < start_ms:
        raise invalid("end_time", "is before start_time")
    return Calls(having, max(start_ms, 0), max(end_ms, 0))


def _after(token: str, by: list[str]) -> Row:
    """A page's token holds the keys of the last row given."""
    if not token:
        return ()
    try:
        keys = msgspec.json.decode(
            base64.urlsafe_b64decode(token[:_LONGEST_TOKEN]), type=list[str | int]
        )
    except ValueError:
        keys = []
    if not keys or len(keys) != len(by) or not all(map(_fits, by, keys)):
        raise invalid("page_token", "is not one that this server gave out for these keys")
    return keys


def _fits(key: str, value: str | int) -> bool:
    if isinstance(value, int):
        return key == "day" and 0 <= value <= END_MS // DAY_MS
    return key != "day" and "\0" not in value


def _total(by: list[str], row: Row) -> pb.UsageTotal:
    keys = dict(zip(by, row, strict=False))
    if "day" in keys:
        keys["day"] = _day(keys["day"])
    sums = dict(zip(MEASURES, row[len(by) :], strict=True))
    counts = {name: sums.pop(name) for name in ("calls", "estimated_calls", "unpriced_calls")}
    total = pb.UsageTotal(**keys, **counts, usage=pb.Usage(**sums))
    if not total.unpriced_calls:
        total.cost = dollars(total.usage)
    return total
