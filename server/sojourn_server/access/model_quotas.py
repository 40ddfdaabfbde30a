"""What tenants and owners may spend on models. Every answer is read from the ledger.

So a quota is the same on every node, and a restart does not reset it. A call under a quota in
money also reserves its highest cost: among this node's calls, and then among those of all nodes.
"""

import asyncio
import functools
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from sojourn_server import clock
from sojourn_server.access.meters import REMEMBERED_TENANTS, exhausted
from sojourn_server.config.access import Limits
from sojourn_server.core.costs import NANOS
from sojourn_server.errors import Fault, Outage
from sojourn_server.models.tabs import Tab
from sojourn_server.store import Store
from sojourn_server.store.reserves import Release
from sojourn_server.store.totals import DAY_MS, Calls

# A bucket's level is worked out from this many periods, and the last in this many steps.
_PERIODS = 30
_STEPS = 100


class _Bucket(NamedTuple):
    """A tenant's tokens, which refill evenly."""

    full_ms: float
    """When it is full again."""
    counted_from_ms: int
    counted: int
    """The tokens in the ledger since then that `full_ms` takes into account."""
    read_ms: int
    token_ms: float
    """How long a token takes to refill, which a reload can change."""


@dataclass(eq=False, slots=True)
class _Purse:
    """What this node knows of one quota in money, in billionths of a dollar."""

    left: int = 0
    reserved: int = 0
    """The most that the calls under way can cost."""
    settled: int = 0
    """What all the calls that had a reserve have cost."""
    line: asyncio.Lock = field(default_factory=asyncio.Lock)
    freed: asyncio.Event = field(default_factory=asyncio.Event)

    def settle(self, reserve: int, cost: int) -> None:
        self.reserved -= reserve
        self.left -= cost
        self.settled += cost
        self.freed.set()


class ModelQuotas:
    def __init__(self, store: Store, limits: Callable[[str], Limits]) -> None:
        self._totals, self._reserves = store.ledger.totals, store.reserves
        self._limits = limits
        self._buckets: OrderedDict[str, _Bucket] = OrderedDict()
        self._purses: OrderedDict[tuple[str, ...], _Purse] = OrderedDict()
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    def limits_money(self, tenant: str, owner: str) -> bool:
        return bool(_in_money(tenant, owner, self._limits(tenant)))

    async def refusal(self, tenant: str, owner: str) -> Fault | None:
        """Why no model may be asked for this owner of this tenant."""
        limits = self._limits(tenant)
        for name, most in reversed(_in_money(tenant, owner, limits).items()):
            if isinstance(left := await self._left(name, most, limits), Fault):
                return left
        if limits.tokens_per_period:
            period = limits.token_period or DAY_MS / 1000
            return await self._out_of_tokens(tenant, limits.tokens_per_period, period)
        return None

    async def reserve(self, tenant: str, tab: Tab, nanos: int) -> Fault | None:
        """Waits until the calls under way cannot spend all that is left, and joins them."""
        limits = self._limits(tenant)
        for name, most in _in_money(tenant, tab.owner, limits).items():
            if name not in tab.reserves and (fault := await self._reserve_here(name, tab, nanos)):
                return fault
            if self._reserves and (key := (self._reserves, name)) not in tab.reserves:
                left = functools.partial(self._left_or_refuse, name, most, limits)
                release = await self._reserves.take(("quota", *name), nanos, left)
                tab.reserves[key] = functools.partial(_whatever_it_cost, release)
        return None

    async def _reserve_here(self, name: tuple[str, ...], tab: Tab, nanos: int) -> Fault | None:
        async with (purse := self._purse(*name)).line:
            while purse.reserved >= purse.left:
                purse.freed.clear()
                if purse.reserved:
                    await purse.freed.wait()
                elif fault := await self.refusal(name[0], tab.owner):
                    return fault
                else:
                    break
            purse.reserved += nanos
            tab.reserves[name] = functools.partial(purse.settle, nanos)
        return None

    def _purse(self, *name: str) -> _Purse:
        if (purse := self._purses.get(name)) is None:
            purse = self._purses[name] = _Purse()
            if len(self._purses) > REMEMBERED_TENANTS:
                self._purses.popitem(last=False)
        self._purses.move_to_end(name)
        return purse

    async def _left(self, name: tuple[str, ...], most: float, limits: Limits) -> int | Fault:
        period, now_ms = limits.cost_period or "month", clock.now_ms()
        start_ms, end_ms = _calendar_period(period, now_ms)
        who = dict(zip(("tenant", "owner"), name, strict=False))
        settled = (purse := self._purse(*name)).settled
        left = round(most * NANOS) - (await self._totals.spent(Calls(who, start_ms))).cost_nanos
        # The read may have missed the calls that ended meanwhile.
        purse.left = left - (purse.settled - settled)
        if left > 0:
            return left
        spender = "session's owner" if "owner" in who else "tenant"
        day = time.strftime("%Y-%m-%d", time.gmtime(end_ms // 1000 - 1))
        problem = f"the {spender} has spent the budget for this {period}, up to {day} in UTC"
        return exhausted("COST_QUOTA", problem, (end_ms - now_ms) / 1000)

    async def _left_or_refuse(self, name: tuple[str, ...], most: float, limits: Limits) -> int:
        if isinstance(left := await self._left(name, most, limits), Fault):
            left.outage = Outage.DOWN
            raise left
        return left

    async def _out_of_tokens(self, tenant: str, most: int, period: float) -> Fault | None:
        period_ms = period * 1000
        # Otherwise all of a tenant's sessions would replay its history at once after a restart.
        async with self._locks.setdefault(tenant, asyncio.Lock()):
            full_ms = await self._full_time(tenant, period_ms, period_ms / most)
        # It must hold one token.
        if (delay_ms := full_ms - clock.now_ms() - period_ms * (most - 1) / most) <= 0:
            return None
        problem = f"the tenant has spent its {most} tokens per {period:g} s"
        return exhausted("TOKEN_QUOTA", problem, delay_ms / 1000)

    async def _full_time(self, tenant: str, period_ms: float, token_ms: float) -> float:
        bucket, now_ms = self._buckets.get(tenant), clock.now_ms()
        # What is new counts as spent all at once, which is fair only over a short time.
        recent = bucket and now_ms - bucket.read_ms <= max(period_ms / _STEPS, 1000)
        recent = recent and bucket and bucket.token_ms == token_ms
        if not (bucket and recent and now_ms - bucket.counted_from_ms < 3 * DAY_MS):
            bucket = await self._replayed(tenant, period_ms, token_ms)
        else:
            spent = await self._totals.spent(Calls({"tenant": tenant}, bucket.counted_from_ms))
            if (new := spent.tokens - bucket.counted) > 0:
                full_ms = max(bucket.full_ms, spent.last_ms) + new * token_ms
                bucket = bucket._replace(full_ms=full_ms, counted=spent.tokens)
        self._buckets[tenant] = bucket._replace(read_ms=now_ms)
        self._buckets.move_to_end(tenant)
        if len(self._buckets) > REMEMBERED_TENANTS:
            self._buckets.popitem(last=False)
        return bucket.full_ms

    async def _replayed(self, tenant: str, period_ms: float, token_ms: float) -> _Bucket:
        who, now_ms = {"tenant": tenant}, clock.now_ms()
        coarse_ms = min(max(round(period_ms), 1), DAY_MS)
        fine_ms = DAY_MS if period_ms >= 7 * DAY_MS else max(round(period_ms / _STEPS), 1)
        oldest_ms, recent_ms = (
            max(0, int(now_ms - periods * period_ms) // coarse_ms * coarse_ms)
            for periods in (_PERIODS, 1)
        )
        counted_from_ms = (now_ms // DAY_MS - 1) * DAY_MS
        # A call that lands between these reads counts as new once more, until the next replay.
        # The other order would leave it out.
        counted = (await self._totals.spent(Calls(who, counted_from_ms))).tokens
        steps = await self._totals.history(Calls(who, oldest_ms, recent_ms), coarse_ms)
        steps += await self._totals.history(Calls(who, recent_ms), fine_ms)
        full_ms = 0.0
        for last_ms, tokens, _ in steps:
            # No call begins while the bucket is in debt, unless the quota was higher at the time.
            full_ms = min(max(full_ms, last_ms), last_ms + period_ms) + tokens * token_ms
        return _Bucket(full_ms, counted_from_ms, counted, now_ms, token_ms)


def _in_money(tenant: str, owner: str, limits: Limits) -> dict[tuple[str, ...], float]:
    """The owner's comes first, so that one owner's backlog does not stand in the tenant's line."""
    quotas: dict[tuple[str, ...], float] = {}
    if owner and limits.owner_cost_per_period:
        quotas[(tenant, owner)] = limits.owner_cost_per_period
    if limits.cost_per_period:
        quotas[(tenant,)] = limits.cost_per_period
    return quotas


def _whatever_it_cost(release: Release, _cost: int) -> None:
    release()


def _calendar_period(period: str, now_ms: int) -> tuple[int, int]:
    """The start and the end of the day or the month, in UTC."""
    today_ms = now_ms // DAY_MS * DAY_MS
    if period == "day":
        return today_ms, today_ms + DAY_MS
    first = datetime.fromtimestamp(today_ms // 1000, UTC).replace(day=1)
    following = (first + timedelta(31)).replace(day=1)
    return round(first.timestamp()) * 1000, round(following.timestamp()) * 1000
