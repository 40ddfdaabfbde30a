"""Wakes sessions that no client is there to wake: after a start, and when a time is due.

It is one task over two indexes in the store. A sleeping session has no task or timer.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core import lifecycle, workflows
from sojourn_server.core.advance import advance
from sojourn_server.core.draft import Draft
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime.services import Services
from sojourn_server.runtime.session import LiveSession
from sojourn_server.runtime.watch import Until
from sojourn_server.store import SessionRef
from sojourn_server.store.journal import LAST
from sojourn_server.store.leases import Elsewhere

_PAGE = 500
_RETRY_MS = 2000
# The longest sleep, so that a wall clock that jumps forward is noticed.
_LONGEST_SLEEP_MS = 60_000
# How long a session of the backlog holds its place, so that slow turns cannot stall the rest.
_LONGEST_HOLD = 60
log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, services: Services, session: Callable[[str, str], LiveSession]) -> None:
        self._services = services
        self._config = services.config
        self._unswept: set[int] = set()
        self._litter = asyncio.Event()
        self._vacancies = asyncio.Event()
        self._directory = services.store.directory
        self._session = session
        self._tasks: list[asyncio.Task[None]] = []
        self._next_ms = 0
        self._sooner = asyncio.Event()
        # Times up to this one were missed while no server ran, and belong to the backlog.
        self._missed_ms = 0
        self._changed: set[str] = set()
        self._news = asyncio.Event()
        services.bindings.on_change = self.provider_changed

    async def start(self) -> None:
        """Call it before any request is taken."""
        self._missed_ms = now_ms()
        self.sweep_later(await self._directory.abandoned())
        self._tasks = [
            asyncio.create_task(job)
            for job in (
                self._clear_backlog(),
                self._sweep(),
                self._spread_news(),
                self._take_over(),
            )
        ]
        if self._config.scheduler:
            self._tasks.append(asyncio.create_task(self._keep_time()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def sessions_freed(self) -> None:
        """Another node has died or left."""
        self._vacancies.set()
        self.expect(0)

    async def _take_over(self) -> None:
        """Unlike a backlog, these ran a moment ago, so none waits for another to finish."""
        while await self._vacancies.wait() and self._config.recover:
            self._vacancies.clear()
            while await self._wake_needy(functools.partial(self._tell, set())):
                await asyncio.sleep(_RETRY_MS / 1000)
            with contextlib.suppress(Fault):
                self.sweep_later(await self._directory.abandoned())

    def provider_changed(self, name: str) -> None:
        """Lets the workflows that wait for a provider look again."""
        self._changed.add(name)
        self._news.set()

    async def _spread_news(self) -> None:
        while await self._news.wait():
            self._news.clear()
            names, self._changed = self._changed, set()
            await self._services.store.flush()  # a wait that is being committed must be found
            while await self._wake_needy(functools.partial(self._tell, names)):
                await asyncio.sleep(_RETRY_MS / 1000)

    async def _tell(self, names: set[str], ref: SessionRef) -> None:
        session = self._session(ref.tenant, ref.id)
        await session.ask(lambda draft: workflows.provider_returned(draft, names))

    def expect(self, due_ms: int) -> None:
        if due_ms < self._next_ms:
            self._next_ms = due_ms
            self._sooner.set()

    async def deliver(self, most: int, after_ms: int = 0) -> tuple[int, int | None]:
        """Delivers due times. Returns to how many sessions, and when to do so again."""
        return await self._deliver(most, after_ms, now_ms(), self._tick)

    async def _deliver(
        self, most: int, after_ms: int, until_ms: int, wake: Callable[[SessionRef], Awaitable[None]]
    ) -> tuple[int, int | None]:
        cursor, delivered, retry_ms = (after_ms, LAST), 0, None
        while page := await self._directory.due(cursor, _PAGE):
            ripe = [ref for due_ms, ref in page if due_ms <= until_ms][: most - delivered]
            failed = await self._each(ripe, wake)
            delivered += len(ripe) - failed
            if failed:
                retry_ms = now_ms() + _RETRY_MS
            if len(ripe) < _PAGE:
                break
            cursor = page[-1][0], page[-1][1].key
        soonest = await self._directory.due((until_ms if retry_ms else after_ms, LAST), 1)
        times = [due_ms for due_ms, _ in soonest] + ([retry_ms] if retry_ms else [])
        return delivered, min(times, default=None)

    async def _each(
        self, refs: Iterable[SessionRef], wake: Callable[[SessionRef], Awaitable[None]]
    ) -> int:
        """Wakes a bounded number at a time, and returns how many should be tried again."""
        waiting, failed = list(refs)[::-1], 0

        async def work() -> None:
            nonlocal failed
            while waiting:
                try:
                    await wake(ref := waiting.pop())
                except Elsewhere:
                    pass  # its holder sees to it
                except Fault as fault:
                    if fault.code != Code.NOT_FOUND:
                        log.warning("session %r did not wake: %s", ref.id, fault)
                        failed += 1

        workers = min(len(waiting), self._config.max_waking_sessions)
        await asyncio.gather(*(work() for _ in range(workers)))
        return failed

    async def _tick(self, ref: SessionRef) -> None:
        await self._services.deliver(
            pb.DeliverRequest(tenant=ref.tenant, session_id=ref.id, tick=True)
        )

    async def _keep_time(self) -> None:
        while True:
            self._next_ms = now_ms() + _LONGEST_SLEEP_MS
            try:
                _, next_ms = await self.deliver(LAST, self._missed_ms)
            except Fault as fault:
                log.warning("due times could not be read: %s", fault)
                next_ms = now_ms() + _RETRY_MS
            self.expect(next_ms or LAST)
            while (left_ms := self._next_ms - now_ms()) > 0:
                self._sooner.clear()
                try:
                    await asyncio.wait_for(
                        self._sooner.wait(), min(left_ms, _LONGEST_SLEEP_MS) / 1000
                    )
                except TimeoutError:
                    break

    async def _clear_backlog(self) -> None:
        while self._config.recover and await self._wake_needy(self._recover):
            await asyncio.sleep(_RETRY_MS / 1000)
        if self._config.scheduler:
            with contextlib.suppress(Fault):  # what is left then falls to `_keep_time`
                await self._deliver(LAST, 0, self._missed_ms, self._catch_up)
        self._missed_ms = 0
        self.expect(0)

    def sweep_later(self, keys: Iterable[int]) -> None:
        """Finishes the deletions, and undoes the forks and imports, that a fault cut short."""
        self._unswept.update(keys)
        self._litter.set()

    async def _sweep(self) -> None:
        while await self._litter.wait():
            self._litter.clear()
            while self._unswept:
                try:
                    await self._directory.sweep(key := min(self._unswept))
                    self._unswept.discard(key)
                except Fault:
                    await asyncio.sleep(_RETRY_MS / 1000)

    async def _wake_needy(self, wake: Callable[[SessionRef], Awaitable[None]]) -> bool:
        """Wakes the sessions that have work or wait for a provider. True asks for another try."""
        after = failed = 0
        try:
            while refs := await self._directory.needing_server(after, _PAGE):
                failed += await self._each(refs, wake)
                after = refs[-1].key
        except Fault:
            return True
        return bool(failed)

    async def _recover(self, ref: SessionRef) -> None:
        await self._see_through(ref, advance)

    async def _catch_up(self, ref: SessionRef) -> None:
        await self._see_through(ref, lifecycle.tick)

    async def _see_through(self, ref: SessionRef, decide: Callable[[Draft], None]) -> None:
        """Wakes a session, and holds its place until it has stopped running."""
        session = self._session(ref.tenant, ref.id)
        await session.ask(decide)
        if not session.running:
            return
        stopped = Until(session, lambda _, s: s.status != pb.SESSION_STATUS_RUNNING or None)
        with stopped, contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stopped.wait(), _LONGEST_HOLD)
