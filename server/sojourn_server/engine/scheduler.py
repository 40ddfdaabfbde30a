"""Delivers due times from an index in the store. A sleeping session has no task or timer."""

import asyncio
import contextlib

from sojourn import v1 as pb
from sojourn_server.background import RESTART_DELAY, supervise
from sojourn_server.clock import now_ms
from sojourn_server.core.inputs import Tick
from sojourn_server.core.machine import Round
from sojourn_server.effects.scene import Deliverer
from sojourn_server.engine.observers import Observer
from sojourn_server.engine.waker import PAGE, Visit, Waker
from sojourn_server.errors import Fault
from sojourn_server.shares import Line
from sojourn_server.store import Damaged, SessionRef
from sojourn_server.store.directory import Directory
from sojourn_server.store.journal import LAST

_RETRY_MS = round(RESTART_DELAY * 1000)
# The scheduler sleeps no longer, so that it notices a wall clock that jumps forward.
_LONGEST_SLEEP_MS = 60_000
# Most looks find a few sessions due, and thousands that are not.
_FIRST_PAGE = 32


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

    def reset(self) -> int:
        """Returns the time that it was set to."""
        was_ms, self._due_ms = self._due_ms, now_ms() + _LONGEST_SLEEP_MS
        return was_ms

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
        self._line: Line[SessionRef] = Line()
        self._couriers: set[asyncio.Task[None]] = set()
        # These sessions have a tick on its way, or have just failed to take one.
        self._left_alone: set[SessionRef] = set()

    def look_again(self) -> None:
        self._alarm.bring_forward(0)

    async def keep_time(self) -> None:
        """It looks while ticks go out, so one tenant's rush does not hide another's due time."""
        read_ms = 0
        try:
            while True:
                # What stands in line need not be read again.
                news_ms = min(self._alarm.reset() - 1, read_ms)
                after_ms, read_ms = max(self._missed_ms, news_ms if self._line else 0), now_ms()
                ripe, next_ms = await self._due_between(after_ms, read_ms)
                self._send_out([ref for ref in ripe if ref not in self._left_alone])
                self._alarm.bring_forward(next_ms or LAST)
                await self._alarm.rung()
        finally:
            self._line = Line()
            for courier in self._couriers:
                courier.cancel()

    def _send_out(self, refs: list[SessionRef]) -> None:
        for ref in refs:
            self._line.add(ref.tenant, ref)
            if len(self._couriers) < self._waker.at_once:
                self._couriers.add(courier := asyncio.create_task(supervise(self._deliver_line)))
                courier.add_done_callback(self._courier_ended)

    async def _deliver_line(self) -> None:
        while self._line:
            self._left_alone.add(ref := self._line.pop())
            delivered = False
            try:
                delivered = await self._waker.one(ref, self._tick) is None
            finally:
                if delivered:
                    self._left_alone.discard(ref)
                else:
                    asyncio.get_running_loop().call_later(RESTART_DELAY, self._retry, ref)

    def _courier_ended(self, courier: asyncio.Task[None]) -> None:
        self._couriers.discard(courier)
        # A tick may have led to a new due time on another node, which no commit here tells of.
        self.look_again()

    def _retry(self, ref: SessionRef) -> None:
        self._left_alone.discard(ref)
        self.look_again()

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
        ripe, _ = await self._due_between(after_ms, until_ms)
        line = Line((ref.tenant, ref) for ref in ripe)
        delivered, retry_ms = 0, None
        while line and delivered < most:
            refs = [line.pop() for _ in range(min(len(ripe), most - delivered)) if line]
            failed = len(await self._waker.each(refs, visit))
            delivered += len(refs) - failed
            if failed:
                retry_ms = now_ms() + _RETRY_MS
        soonest = await self._directory.due((until_ms if retry_ms else after_ms, LAST), 1)
        times = [due_ms for due_ms, _ in soonest] + ([retry_ms] if retry_ms else [])
        return delivered, min(times, default=None)

    async def _due_between(
        self, after_ms: int, until_ms: int
    ) -> tuple[list[SessionRef], int | None]:
        """The sessions that are due in this span, soonest first, and the next time after it."""
        cursor, ripe, size = (after_ms, LAST), list[SessionRef](), _FIRST_PAGE
        while page := await self._directory.due(cursor, size):
            for due_ms, ref in page:
                if due_ms > until_ms:
                    return ripe, due_ms
                ripe.append(ref)
            if len(page) < size:
                break
            cursor, size = (page[-1][0], page[-1][1].key), PAGE
        return ripe, None

    async def _tick(self, ref: SessionRef) -> None:
        try:
            await self._deliver(pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, tick=True))
        except Damaged:
            await self._directory.set_aside(ref)
            raise
