"""Counts of stored bytes that were read lately, with what this node has added since."""

import time
from collections.abc import Awaitable, Callable

# Other nodes' writes are seen after this many seconds at most.
_FRESH_FOR = 1.0


class RecentCounts:
    def __init__(self, count: Callable[[str], Awaitable[int]]) -> None:
        """`count` reads from the store what a name has stored: a tenant, or one of its users."""
        self._count = count
        self._by_tenant: dict[str, dict[str, int]] = {}
        self._fresh_until = 0.0

    async def read(self, tenant: str, name: str) -> int:
        if (now := time.monotonic()) > self._fresh_until:
            self._by_tenant, self._fresh_until = {}, now + _FRESH_FOR
        if name not in (known := self._by_tenant.setdefault(tenant, {})):
            known.setdefault(name, await self._count(name))
        return known[name]

    def last(self, tenant: str, name: str) -> int:
        return self._by_tenant.get(tenant, {}).get(name, 0)

    def add(self, tenant: str, name: str, size: int) -> None:
        if name in (known := self._by_tenant.get(tenant, {})):
            known[name] += size

    def forget(self, tenant: str) -> None:
        self._by_tenant.pop(tenant, None)
