"""Shares whatever is scarce between tenants.

Tenants that wait take turns, and the one that holds least goes first. Where a place may be held
for long, no tenant gets them all, so a newcomer never waits for another's slow work to end.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import Generic, TypeVar

_HELD_PER_FREE = 4
_T = TypeVar("_T", bound=Hashable)

TENANT: ContextVar[str] = ContextVar("tenant", default="")
"""For whom the running task works. It is empty on a server with one tenant, who may hold all."""


def within_share(held: int, free: int) -> bool:
    """Whether a tenant may have one more place. Alone it stops at 80%, and short of the last."""
    return held < free * _HELD_PER_FREE and (free > 1 or not held)


def neediest(
    tenants: Iterable[str], held: Callable[[str], int], has_room: Callable[[str], bool]
) -> str | None:
    """The first of the tenants that hold least, among those that may have one more place."""
    found, least = None, 0
    for tenant in filter(has_room, tenants):
        if not (count := held(tenant)):
            return tenant
        if found is None or count < least:
            found, least = tenant, count
    return found


class Line(Generic[_T]):
    """A queue in which tenants take turns, and each one's items keep their order."""

    def __init__(self, items: Iterable[tuple[str, _T]] = ()) -> None:
        self._queues: OrderedDict[str, OrderedDict[_T, None]] = OrderedDict()
        for tenant, item in items:
            self.add(tenant, item)

    def __bool__(self) -> bool:
        return bool(self._queues)

    @property
    def tenants(self) -> Iterator[str]:
        return iter(self._queues)

    def add(self, tenant: str, item: _T) -> None:
        """An item that is in line already keeps its place."""
        self._queues.setdefault(tenant, OrderedDict())[item] = None

    def remove(self, tenant: str, item: _T) -> None:
        del self._queues[tenant][item]
        if not self._queues[tenant]:
            del self._queues[tenant]

    def pop(self, tenant: str | None = None) -> _T:
        """The first item of this tenant, or of the one whose turn it is."""
        tenant = next(self.tenants) if tenant is None else tenant
        self._queues.move_to_end(tenant)
        self.remove(tenant, item := next(iter(self._queues[tenant])))
        return item


class Places:
    """Room for something, and who holds it. A tenant with none takes no memory."""

    def __init__(self, capacity: int, *, shared: bool = True) -> None:
        self.free = self._capacity = capacity
        self._shared = shared
        self._holders: dict[str, set[Hashable]] = {}

    def resize(self, capacity: int, *, shared: bool = True) -> None:
        """Those who hold a place keep it, even if there are now too few."""
        self.free += capacity - self._capacity
        self._capacity, self._shared = capacity, shared

    def held(self, tenant: str) -> int:
        return len(self._holders.get(tenant, ()))

    def holds(self, tenant: str, holder: Hashable) -> bool:
        return holder in self._holders.get(tenant, ())

    def has_room(self, tenant: str) -> bool:
        if self._shared and tenant:
            return within_share(self.held(tenant), self.free)
        return self.free > 0

    def would_fit(self, tenant: str, count: int) -> bool:
        """Whether the tenant would have room for one more, if it held so many."""
        free = self.free + self.held(tenant) - count
        return within_share(count, free) if self._shared and tenant else free > 0

    def take(self, tenant: str, holder: Hashable) -> None:
        if holder not in (holders := self._holders.setdefault(tenant, set())):
            holders.add(holder)
            self.free -= 1

    def leave(self, tenant: str, holder: Hashable) -> None:
        if holder in (holders := self._holders.get(tenant, set())):
            holders.remove(holder)
            self.free += 1
            if not holders:
                del self._holders[tenant]


class Slots(Places):
    """Places that can be waited for. `async with` holds one for the running task."""

    def __init__(
        self, capacity: int, *, shared: bool = True, most: Callable[[str], int | None] | None = None
    ) -> None:
        """`most` gives a tenant's own limit, if it has one."""
        super().__init__(capacity, shared=shared)
        self._most = most
        self._line: Line[Hashable] = Line()
        self._granted: dict[tuple[str, Hashable], asyncio.Event] = {}

    @property
    def is_wanted(self) -> bool:
        return bool(self._line)

    def has_room(self, tenant: str) -> bool:
        most = self._most and self._most(tenant)
        return not (most and self.held(tenant) >= most) and super().has_room(tenant)

    def try_to_take(self, tenant: str, holder: Hashable) -> bool:
        # Whoever is in line has no room, so a tenant that has some overtakes nobody.
        if not self.has_room(tenant):
            return self.holds(tenant, holder)
        self.take(tenant, holder)
        return True

    async def wait_for(self, tenant: str, holder: Hashable) -> None:
        """The holder stays in line, or keeps its place, until it leaves."""
        if not self.try_to_take(tenant, holder):
            self._line.add(tenant, holder)
            await self._granted.setdefault((tenant, holder), asyncio.Event()).wait()

    async def acquire(self, tenant: str, holder: Hashable) -> None:
        """Like `wait_for`, but a holder that is cancelled leaves."""
        try:
            await self.wait_for(tenant, holder)
        except asyncio.CancelledError:
            self.leave(tenant, holder)
            raise

    def leave(self, tenant: str, holder: Hashable) -> None:
        if self._granted.pop((tenant, holder), None):
            self._line.remove(tenant, holder)
        elif self.holds(tenant, holder):
            super().leave(tenant, holder)
            self._grant_all()

    def resize(self, capacity: int, *, shared: bool = True) -> None:
        super().resize(capacity, shared=shared)
        self._grant_all()

    def _grant_all(self) -> None:
        while self._line and self.free > 0 and self._grant_next():
            pass

    def _grant_next(self) -> bool:
        if (tenant := neediest(self._line.tenants, self.held, self.has_room)) is None:
            return False
        self.take(tenant, holder := self._line.pop(tenant))
        self._granted.pop((tenant, holder)).set()
        return True

    async def __aenter__(self) -> None:
        await self.acquire(TENANT.get(), asyncio.current_task())

    async def __aexit__(self, *_: object) -> None:
        self.leave(TENANT.get(), asyncio.current_task())
