"""The node's memory, counted in bytes. Whatever holds much of it has a claim on a pool.

A pool that is full first sheds what can be read again, then has new claims wait, and at last
refuses those that cannot wait. Each stage of a request's life has a pool of its own, and nothing
waits for a pool in which it holds a claim, so claims cannot wait for each other in a circle.

An end user's claim first takes room in that user's share of the pool, and waits in a line of
their own for that, so the tenant's other users never stand behind their backlog.
"""

import asyncio
import contextvars
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from sojourn_server.config import Config
from sojourn_server.config.access import USER_PART, Limits
from sojourn_server.errors import Code, Fault

MIB = 2**20
SMALL = 64 * 1024
"""A claim of at most this size is counted, but never waits."""
COPIES = 5
"""A request is copied so often on its way through parsing, its event and the store."""
PATIENCE = 30.0
"""How many seconds a call waits for room before it is refused."""
_RETRY_DELAY = 1
# As with places, a tenant may hold this many times what stays free, which is 80% if it is alone.
_HELD_PER_FREE = 4
# A tenant that holds less than this part of a pool may use all that is free.
_MODEST = 16
_SHED_AT_ONCE = 32
# A claim that fits may pass one that does not, until that has waited this many seconds.
_PASSED_FOR = 10.0
# What a user's calls hold beyond this many times their share takes no room from the tenant.
_OVERDRAFT = 1.5

USER: contextvars.ContextVar[str] = contextvars.ContextVar("USER", default="")
"""The end user whose call is being served, if it is one's."""
_SHORT_OF_SHARE = contextvars.ContextVar("short of share", default=False)
"""Whether the task's last claim failed for its user's share, and not for its tenant's."""


def no_room_for_user(what: str, code: Code = Code.RESOURCE_EXHAUSTED) -> Fault:
    message = f"there is no room for {what} within user_max_memory_mib: try again later"
    return Fault(code, "USER_MEMORY_LIMIT", message, _RETRY_DELAY)


def no_room(what: str, code: Code = Code.RESOURCE_EXHAUSTED) -> Fault:
    """The refusal for a claim that the running task has just been denied."""
    return (no_room_for_user if _SHORT_OF_SHARE.get() else overloaded)(what, code)


def overloaded(what: str, code: Code = Code.RESOURCE_EXHAUSTED) -> Fault:
    message = f"there is no room for {what} within max_memory_mib: try again later"
    return Fault(code, "OVERLOADED", message, _RETRY_DELAY)


class Claim:
    """Some bytes of a pool, held for a tenant. A `with` block releases them at its end."""

    __slots__ = ("_admitted", "_pool", "size", "tenant")

    def __init__(self, pool: "Pool", tenant: str) -> None:
        self.tenant = tenant
        self.size = 0
        self._pool = pool
        self._admitted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.set(0)

    def set(self, size: int) -> None:
        """Counts bytes that are in memory already, whether or not they fit."""
        if self._admitted:
            self._admitted = False
            self._pool.count_admitted(self.tenant, -self.size)
        if size != self.size:
            self._pool.count(self.tenant, size - self.size)
            self.size = size

    def grow(self, size: int) -> bool:
        """Takes this size if there is room now, and says whether there was."""
        if size > max(SMALL, self.size) and not self._pool.fits(self.tenant, size - self.size):
            return False
        self.set(size)
        return True

    async def take(self, size: int, patience: float | None = None) -> bool:
        """Lets go of what it holds, and waits in line for this size. It is false after `patience`.

        Without `patience` it waits for as long as other admitted work runs, and then goes alone.
        """
        if size <= SMALL:
            self.set(size)
            return True
        self.set(0)
        return await self._pool.wait(self, size, patience)

    async def need(self, size: int, what: str) -> None:
        """As `take`, for a call that is refused in the end."""
        if not await self.take(size, PATIENCE):
            raise no_room(what)

    def admit(self, size: int) -> None:
        self.set(size)
        self._admitted = True
        self._pool.count_admitted(self.tenant, size)


class _UsersClaim(Claim):
    __slots__ = ("_of_tenant", "_of_user")

    def __init__(self, pool: "Pool", tenant: str, user: str) -> None:
        super().__init__(pool, tenant)
        self._of_user, self._of_tenant = Claim(pool.users, user), Claim(pool, tenant)

    def set(self, size: int) -> None:
        self._of_user.set(size)
        is_left_out = self._pool.follows_calls and self._pool.is_overdrawn(self._of_user.tenant)
        self._of_tenant.set(min(size, self._of_tenant.size) if is_left_out else size)
        self.size = size

    def grow(self, size: int) -> bool:
        grown = self._of_user.grow(size) and self._of_tenant.grow(size)
        self.set(size if grown else self.size)
        return grown

    async def take(self, size: int, patience: float | None = None) -> bool:
        if size <= SMALL:
            self.set(size)
            return True
        self.set(0)
        has_share = await self._of_user.take(size, patience)
        if self._pool.follows_calls:
            _SHORT_OF_SHARE.set(not has_share)
        if has_share and await self._of_tenant.take(size, patience):
            self.size = self._of_tenant.size
            return True
        self.set(0)
        return False


class HeldRequest:
    """A call's request, which the transport keeps in case another node must serve it."""

    __slots__ = ("claim", "message")

    def __init__(self, claim: Claim, message: Any) -> None:
        self.claim = claim
        self.message = message

    def release(self) -> None:
        """For a call that lasts long after its request has been stored."""
        self.message = None
        self.claim.set(0)


REQUEST: contextvars.ContextVar[HeldRequest] = contextvars.ContextVar("REQUEST")


class _Waiter(NamedTuple):
    claim: Claim
    size: int
    must_run: bool
    turn: asyncio.Future[None]
    since: float


class Pool:
    users: "Pool"
    """The same bytes as far as they are end users', with each user in the place of a tenant."""
    follows_calls = False
    """Whether a claim is that of the end user whose call makes it."""

    def __init__(self, size: int, limit_of: Callable[[str], int], *, shared: bool) -> None:
        """`limit_of` gives a tenant's own limit, or 0. `shared` says that there are several."""
        self.used = 0
        """What a tenant holds beyond its share is left out, so it takes no room from others."""
        self.freed = 0
        """All the bytes that were ever released."""
        self.shed: Callable[[str, bool], bool] = lambda *_: False
        """Frees something that can be read again: this tenant's, or if it may, another's."""
        self._held: dict[str, int] = {}
        self._admitted: dict[str, int] = {}
        self._lines: dict[str, deque[_Waiter]] = {}
        self._crowded: set[str] = set()
        self._due = False
        self.resize(size, limit_of, shared=shared)

    def resize(self, size: int, limit_of: Callable[[str], int], *, shared: bool) -> None:
        self.size, self._limit_of, self._shared = size, limit_of, shared
        self._share = size * _HELD_PER_FREE // (_HELD_PER_FREE + 1) if shared else size
        self.used = sum(min(held, self._share) for held in self._held.values())
        if self._lines:
            self._settle_soon()

    def claim(self, tenant: str, user: str | None = None) -> Claim:
        if user is None and self.follows_calls:
            user = USER.get()
        return _UsersClaim(self, tenant, user) if user else Claim(self, tenant)

    def is_overdrawn(self, user: str) -> bool:
        beyond = self.users.held(user) * (1 - 1 / _OVERDRAFT)
        return not self.users.is_within_limit(user, -int(beyond))

    def held(self, tenant: str) -> int:
        return self._held.get(tenant, 0)

    def fits(self, tenant: str, more: int = 0) -> bool:
        held, free = self._held.get(tenant, 0) + more, self.size - self.used - more
        if free < 0 or held > self._most(tenant):
            return False
        return not self._shared or held <= max(free * _HELD_PER_FREE, self.size // _MODEST)

    def is_overrun(self, tenant: str) -> bool:
        """Whether what the tenant holds without having waited for it leaves it no room."""
        admitted = self._admitted.get(tenant, 0)
        modest = self.held(tenant) - admitted <= min(self.size // _MODEST, self._most(tenant))
        return not (modest or self.fits(tenant, -admitted))

    def is_within_limit(self, tenant: str, more: int = 0) -> bool:
        """If it is not, nothing that others give up can make room for it."""
        return self.held(tenant) + more <= self._most(tenant)

    def _most(self, tenant: str) -> int:
        return min(self._limit_of(tenant) or self._share, self._share)

    def count(self, tenant: str, change: int) -> None:
        before = self._held.pop(tenant, 0)
        if after := before + change:
            self._held[tenant] = after
        share = self._share
        self.used += change if before <= share >= after else min(after, share) - min(before, share)
        if change < 0:
            self.freed -= change
            if self._lines:
                self._settle_soon()

    def count_admitted(self, tenant: str, change: int) -> None:
        if after := self._admitted.pop(tenant, 0) + change:
            self._admitted[tenant] = after
        if self._lines:
            self._settle_soon()

    def relieve(self, tenant: str) -> None:
        """Sheds until the tenant fits again, and its claims that wait."""
        if self._lines or not self.fits(tenant):
            self._crowded.add(tenant)
            self._settle_soon()

    async def wait(self, claim: Claim, size: int, patience: float | None) -> bool:
        # Whatever the limits are, the largest legal job must fit in an empty pool.
        size = min(size, self._most(tenant := claim.tenant) * 7 // 8)
        line, now = self._lines.get(tenant), time.monotonic()
        if (not line or now < line[0].since + _PASSED_FOR) and self.fits(tenant, size):
            claim.admit(size)
            return True
        if patience == 0:
            return False
        turn = asyncio.get_running_loop().create_future()
        waiter = _Waiter(claim, size, patience is None, turn, now)
        self._lines.setdefault(tenant, deque()).append(waiter)
        self._settle_soon()
        try:
            await asyncio.wait([turn], timeout=patience)
            return turn.done()
        finally:
            if turn.cancel():
                self._settle_soon()

    def _settle_soon(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._settle)

    def _settle(self) -> None:
        """Serves each tenant's line in its order, and first the tenants that hold the least."""
        self._due, sheds = False, 0
        for tenant in sorted({*self._lines, *self._crowded}, key=self.held):
            while not self.fits(tenant, wanted := self._admit(tenant)) or wanted:
                if sheds == _SHED_AT_ONCE:
                    self._settle_soon()
                    break
                if not self.shed(tenant, self.is_within_limit(tenant, wanted)):
                    self._crowded.discard(tenant)
                    self._admit(tenant, alone=True)
                    break
                sheds += 1
            else:
                self._crowded.discard(tenant)

    def _admit(self, tenant: str, *, alone: bool = False) -> int:
        """Admits the tenant's claims while they fit, and gives the size of the next."""
        line = self._lines.get(tenant)
        while line:
            claim, size, must_run, turn, _ = line[0]
            if not turn.cancelled():
                if not (self.fits(tenant, size) or (alone and must_run and self._is_stuck(tenant))):
                    return size
                claim.admit(size)
                turn.set_result(None)
            line.popleft()
        self._lines.pop(tenant, None)
        return 0

    def _is_stuck(self, tenant: str) -> bool:
        """Whether only the tenant's own work can free its room, and none of that runs."""
        return tenant not in self._admitted and sum(self._admitted.values()) <= self.size // 2


class Budget:
    """`max_memory_mib`, cut into pools. A tenant's own limit is cut in the same way."""

    def __init__(self, config: Config) -> None:
        def pool(*, follows_calls: bool = True) -> Pool:
            made = Pool(0, lambda _: 0, shared=False)
            made.users, made.follows_calls = Pool(0, lambda _: 0, shared=False), follows_calls
            return made

        self.arrivals = pool()
        """Requests that are being received, or wait to be parsed."""
        self.requests = pool()
        """Requests and stream frames, from their parsing to their commit."""
        self.work = pool(follows_calls=False)
        """Sessions in memory, with their model requests and their tools' results."""
        self.responses = pool()
        """What is being read for clients, and what they have not taken yet."""
        self.follow(config)

    def follow(self, config: Config) -> None:
        defaults = config.tenant_defaults
        own = {name: each.over(defaults).max_memory_mib for name, each in config.tenants.items()}

        def of_user(limits: Limits) -> float:
            if limits.user_max_memory_mib is not None:
                return limits.user_max_memory_mib
            return min(limits.max_memory_mib or math.inf, config.max_memory_mib) * USER_PART

        shares = {name: of_user(each.over(defaults)) for name, each in config.tenants.items()}
        share = of_user(defaults)

        def resize(pool: Pool, part: float) -> None:
            unit = int(MIB * part)
            pool.resize(
                config.max_memory_mib * unit,
                lambda tenant: (own.get(tenant, defaults.max_memory_mib) or 0) * unit,
                shared=config.has_many_tenants,
            )
            pool.users.resize(
                2**60,
                lambda user: int(shares.get(user.partition("\0")[0], share) * unit),
                shared=False,
            )

        resize(self.arrivals, 0.25)
        resize(self.requests, 0.25)
        resize(self.work, 0.375)
        resize(self.responses, 0.125)

    @property
    def freed(self) -> int:
        return self.requests.freed + self.work.freed + self.responses.freed
