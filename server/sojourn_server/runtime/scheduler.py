"""Delivers due times from an index in the store. A sleeping session has no task or timer."""

import asyncio
import contextlib
import logging

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import lifecycle
from sojourn_server.errors import Fault
from sojourn_server.runtime.services import Services
from sojourn_server.runtime.waker import PAGE, RETRY_DELAY, Wake, Waker
from sojourn_server.store import SessionRef
from sojourn_server.store.journal import LAST

_RETRY_MS = round(RETRY_DELAY * 1000)
# So that a wall clock that jumps forward is noticed.
_LONGEST_SLEEP_MS = 60_000
log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, services: Services, waker: Waker) -> None:
        self._services = services
        self._directory = services.store.directory
        self._waker = waker
        self._next_ms = 0
        self._sooner = asyncio.Event()
        # Times up to this one were missed while no server ran, and are left to `catch_up`.
        self._missed_ms = now_ms()

    def expect(self, due_ms: int) -> None:
        if due_ms < self._next_ms:
            self._next_ms = due_ms
            self._sooner.set()

    async def keep_time(self) -> None:
        while True:
            self._next_ms = now_ms() + _LONGEST_SLEEP_MS
            try:
                _, next_ms = await self.deliver(LAST, self._missed_ms)
            except Fault as fault:
                log.warning("due times could not be read: %s", fault)
                next_ms = now_ms() + _RETRY_MS
            self.expect(next_ms or LAST)
            with contextlib.suppress(TimeoutError):
                while (left_ms := min(self._next_ms - now_ms(), _LONGEST_SLEEP_MS)) > 0:
                    self._sooner.clear()
                    async with asyncio.timeout(left_ms / 1000):
                        await self._sooner.wait()

    async def catch_up(self) -> None:
        with contextlib.suppress(Fault):  # what is left then falls to `keep_time`
            await self._deliver(LAST, 0, self._missed_ms, self._waker.to_the_end(lifecycle.tick))
        self._missed_ms = 0
        self.expect(0)

    async def deliver(self, most: int, after_ms: int = 0) -> tuple[int, int | None]:
        """Returns to how many sessions it delivered, and when to do so again."""
        return await self._deliver(most, after_ms, now_ms(), self._tick)

    async def _deliver(
        self, most: int, after_ms: int, until_ms: int, wake: Wake
    ) -> tuple[int, int | None]:
        cursor, delivered, retry_ms = (after_ms, LAST), 0, None
        while page := await self._directory.due(cursor, PAGE):
            ripe = [ref for due_ms, ref in page if due_ms <= until_ms][: most - delivered]
            failed = len(await self._waker.each(ripe, wake))
            delivered += len(ripe) - failed
            if failed:
                retry_ms = now_ms() + _RETRY_MS
            if len(ripe) < PAGE:
                break
            cursor = page[-1][0], page[-1][1].key
        soonest = await self._directory.due((until_ms if retry_ms else after_ms, LAST), 1)
        times = [due_ms for due_ms, _ in soonest] + ([retry_ms] if retry_ms else [])
        return delivered, min(times, default=None)

    async def _tick(self, ref: SessionRef) -> None:
        await self._services.deliver(
            pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, tick=True)
        )
