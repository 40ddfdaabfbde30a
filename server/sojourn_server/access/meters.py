"""Counts what tenants use at a rate."""

import time
from collections import OrderedDict

# An identity provider can name any number of tenants. Beyond this many, the one that has
# spent nothing for longest is forgotten.
REMEMBERED_TENANTS = 100_000


class Buckets:
    """A token bucket for each tenant, kept as the time at which it is full again."""

    def __init__(self) -> None:
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def wait(self, tenant: str, rate: float, size: float) -> float:
        """The seconds until the bucket holds one unit. It holds one now unless that is positive."""
        return self._refill_time(tenant) - (size - 1) / rate

    def spend(self, tenant: str, rate: float, units: int) -> None:
        """What exceeds the bucket is a debt."""
        self._full_at[tenant] = time.monotonic() + self._refill_time(tenant) + units / rate
        self._full_at.move_to_end(tenant)
        if len(self._full_at) > REMEMBERED_TENANTS:
            self._full_at.popitem(last=False)

    def _refill_time(self, tenant: str) -> float:
        return max(0.0, self._full_at.get(tenant, 0.0) - time.monotonic())
