"""Counts what tenants and end users use at a rate, and words the refusals at a limit."""

import time
from collections import OrderedDict

from sojourn_server.config.access import Limits
from sojourn_server.errors import Code, Fault

# An identity provider can name any number of tenants. Beyond this many, the one that has
# spent nothing for longest is forgotten.
REMEMBERED_TENANTS = 100_000
# This is a guess, since nobody knows when a turn or a stream will end.
PLACE_DELAY = 1
_LONGEST_DELAY = 365 * 86_400


class Buckets:
    """A token bucket for each tenant, kept as the time at which it is full again, and its rate."""

    def __init__(self) -> None:
        self._full_at: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def wait(self, tenant: str, rate: float, size: float) -> float:
        """The seconds until the bucket holds one unit. It holds one now unless that is positive."""
        return self._refill_time(tenant, rate) - (size - 1) / rate

    def spend(self, tenant: str, rate: float, units: int) -> None:
        """What exceeds the bucket is a debt."""
        full_at = time.monotonic() + self._refill_time(tenant, rate) + units / rate
        self._full_at[tenant] = full_at, rate
        self._full_at.move_to_end(tenant)
        if len(self._full_at) > REMEMBERED_TENANTS:
            self._full_at.popitem(last=False)

    def _refill_time(self, tenant: str, rate: float) -> float:
        full_at, earlier_rate = self._full_at.get(tenant, (0.0, rate))
        left = max(0.0, full_at - (now := time.monotonic())) * (earlier_rate / rate)
        if left and earlier_rate != rate:
            # A reload has changed the rate, and what is missing now refills at the new one.
            self._full_at[tenant] = now + left, rate
        return left


def take_request(buckets: Buckets, name: str, limits: Limits, who: str) -> None:
    if rate := limits.requests_per_second:
        if (delay := buckets.wait(name, rate, limits.burst)) > 0:
            raise exhausted("RATE_LIMIT", f"the {who} may make {rate:g} requests a second", delay)
        buckets.spend(name, rate, 1)


def at_limit(reason: str, who: str, most: int, what: str) -> Fault:
    return exhausted(reason, f"the {who} is at its limit of {most} {what}", PLACE_DELAY)


def exhausted(reason: str, problem: str, delay: float) -> Fault:
    message = f"{problem}: try again later"
    return Fault(Code.RESOURCE_EXHAUSTED, reason, message, min(delay, _LONGEST_DELAY))
