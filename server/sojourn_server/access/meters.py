"""Two ways to count what tenants use: at a rate, and at a time."""

import time
from collections import OrderedDict
from collections.abc import Hashable

# An identity provider can name any number of tenants. Beyond this many, the one that has
# spent nothing for longest is forgotten.
REMEMBERED_TENANTS = 100_000
# A tenant may hold this many times what is still free: 80% if it is alone. So there is room
# for a newcomer, and tenants that all want more tend to equal shares.
_HELD_PER_FREE = 4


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


class Places:
    """A node's room for something, and who holds it. A tenant with none takes no memory."""

    def __init__(self, capacity: int, *, shared: bool) -> None:
        self._free = capacity
        self._shared = shared
        self._holders: dict[str, set[Hashable]] = {}

    def held(self, tenant: str) -> int:
        return len(self._holders.get(tenant, ()))

    def has_room(self, tenant: str) -> bool:
        return (self.held(tenant) if self._shared else 0) < self._free * _HELD_PER_FREE

    def take(self, tenant: str, holder: Hashable) -> None:
        if holder not in (holders := self._holders.setdefault(tenant, set())):
            holders.add(holder)
            self._free -= 1

    def leave(self, tenant: str, holder: Hashable) -> None:
        if holder in (holders := self._holders.get(tenant, set())):
            holders.remove(holder)
            self._free += 1
            if not holders:
                del self._holders[tenant]
