"""Delivers due times from an index in the store. A sleeping session has no task or timer."""

import asyncio
import contextlib

from sojourn import v1 as pb
from sojourn_server.background import RESTART_DELAY
from sojourn_server.clock import now_ms
from sojourn_server.core.inputs import Tick
from sojourn_server.core.machine import Round
from sojourn_server.effects.scene import Deliverer
from sojourn_server.engine.observers import Observer
from sojourn_server.engine.waker import PAGE, Visit, Waker
from sojourn_server.errors import Fault
from sojourn_server.store import Damaged, SessionRef
from sojourn_server.store.directory import Directory
from sojourn_server.store.journal import LAST

_RETRY_MS = round(RESTART_DELAY * 1000)
# The scheduler sleeps no longer, so that it notices a wall clock that jumps forward.
_LONGEST_SLEEP_MS = 60_000


class Alarm(Observer):
    """When the scheduler must next look. A commit with an earlier due time brings it forward."""

    def __init__(self) -> None:
        self._due_ms = 0
        self._sooner = asyncio.Event()

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        if decided.listing.due_ms is not None:
            self.bring_forward(decided.listing.due_ms)

    def bring_forward(self, due_ms: int) -> None:
        if due_ms < self._due_ms:
            self._due_ms = due_ms
            self._sooner.set()

    def reset(self) -> None:
        self._due_ms = now_ms() + _LONGEST_SLEEP_MS

    async def rung(self) -> None:
        with contextlib.suppress(TimeoutError):
            while (left_ms := min(self._due_ms - now_ms(), _LONGEST_SLEEP_MS)) > 0:
                self._sooner.clear()
                async with asyncio.timeout(left_ms / 1000):
                    await self._sooner.wait()


class Scheduler:
    def __init__(
        self, directory: Directory, waker: Waker, alarm: Alarm, deliver: Deliverer
    ) -> None:
        self._directory = directory
        self._waker = waker
        self._alarm = alarm
        self._deliver = deliver
        # Times up to this one were missed while no server ran, and are left to `catch_up`.
        self._missed_ms = now_ms()

    def look_again(self) -> None:
        self._alarm.bring_forward(0)

    async def keep_time(self) -> None:
        while True:
            self._alarm.reset()
            _, next_ms = await self.deliver_due(LAST, self._missed_ms)
            self._alarm.bring_forward(next_ms or LAST)
            await self._alarm.rung()

    async def catch_up(self) -> None:
        # If the store fails, what is left falls to `keep_time`.
        with contextlib.suppress(Fault):
            await self._visit_due(LAST, 0, self._missed_ms, self._waker.to_the_end(Tick()))
        self._missed_ms = 0
        self.look_again()

    async def deliver_due(self, most: int, after_ms: int = 0) -> tuple[int, int | None]:
        """Returns to how many sessions it delivered, and when to do so again."""
        return await self._visit_due(most, after_ms, now_ms(), self._tick)

    async def _visit_due(
        self, most: int, after_ms: int, until_ms: int, visit: Visit
    ) -> tuple[int, int | None]:
        cursor, delivered, retry_ms = (after_ms, LAST), 0, None
        while page := await self._directory.due(cursor, PAGE):
            ripe = [ref for due_ms, ref in page if due_ms <= until_ms][: most - delivered]
            failed = len(await self._waker.each(ripe, visit))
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
        try:
            await self._deliver(pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, tick=True))
        except Damaged:
            await self._directory.set_aside(ref)
            raise
