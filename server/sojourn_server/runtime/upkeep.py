"""The server's background work: takes up whatever a crash, a node or a provider left undone."""

import asyncio
import contextlib
import functools
from collections.abc import Iterable

from sojourn_server.core import workflows
from sojourn_server.core.advance import advance
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime.scheduler import Scheduler
from sojourn_server.runtime.services import Services
from sojourn_server.runtime.waker import PAGE, RETRY_DELAY, Wake, Waker


class Upkeep:
    def __init__(self, services: Services, waker: Waker, scheduler: Scheduler) -> None:
        self._config = services.config
        self._store = services.store
        self._waker = waker
        self._scheduler = scheduler
        self._tasks: list[asyncio.Task[None]] = []
        self._node_left = asyncio.Event()
        self._changed_providers: set[str] = set()
        self._provider_changed = asyncio.Event()
        self._unswept: set[int] = set()
        self._sweep_wanted = asyncio.Event()
        services.bindings.on_change = self.provider_changed

    async def start(self) -> None:
        """Call it before any request is taken."""
        self.sweep_later(await self._store.directory.abandoned())
        jobs = [self._clear_backlog(), self._announce_providers(), self._sweep()]
        if self._config.recover:
            jobs.append(self._take_over())
        if self._config.scheduler:
            jobs.append(self._scheduler.keep_time())
        self._tasks = [asyncio.create_task(job) for job in jobs]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _clear_backlog(self) -> None:
        if self._config.recover:
            await self._wake_needy(self._waker.to_the_end(advance))
        if self._config.scheduler:
            await self._scheduler.catch_up()

    def sessions_freed(self) -> None:
        """Another node has died or left."""
        self._node_left.set()
        self._scheduler.expect(0)

    async def _take_over(self) -> None:
        """Unlike a backlog, these ran a moment ago, so none waits for another to finish."""
        while await self._node_left.wait():
            self._node_left.clear()
            await self._wake_needy(self._waker.briefly(advance))
            with contextlib.suppress(Fault):
                self.sweep_later(await self._store.directory.abandoned())

    def provider_changed(self, name: str) -> None:
        self._changed_providers.add(name)
        self._provider_changed.set()

    async def _announce_providers(self) -> None:
        while await self._provider_changed.wait():
            self._provider_changed.clear()
            names, self._changed_providers = self._changed_providers, set()
            await self._store.flush()  # a wait that is being committed must be found
            decide = functools.partial(workflows.provider_returned, names=names)
            await self._wake_needy(self._waker.briefly(decide))

    async def _wake_needy(self, wake: Wake) -> None:
        """Wakes every session that has work or waits for a provider, again if any fails to."""
        while True:
            after = failed = 0
            with contextlib.suppress(Fault):
                while refs := await self._store.directory.needing_server(after, PAGE):
                    faults = await self._waker.each(refs, wake)
                    # Only these pass. A damaged session must not hold up what comes next.
                    failed += sum(fault.code == Code.UNAVAILABLE for fault in faults)
                    after = refs[-1].key
                if not failed:
                    return
            await asyncio.sleep(RETRY_DELAY)

    def sweep_later(self, keys: Iterable[int]) -> None:
        """Finishes the deletions, and undoes the forks and imports, that a fault cut short."""
        self._unswept.update(keys)
        self._sweep_wanted.set()

    async def _sweep(self) -> None:
        while await self._sweep_wanted.wait():
            self._sweep_wanted.clear()
            while self._unswept:
                try:
                    await self._store.directory.sweep(key := min(self._unswept))
                    self._unswept.discard(key)
                except Fault:
                    await asyncio.sleep(RETRY_DELAY)
