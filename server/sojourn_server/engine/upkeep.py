"""Takes up whatever a crash, another node or a provider has left undone."""

import asyncio
from collections.abc import Callable, Container, Iterable

from sojourn_server import background
from sojourn_server.config import Config
from sojourn_server.config.telemetry import retention_seconds
from sojourn_server.core.inputs import ProvidersChanged, Wake
from sojourn_server.core.state import State
from sojourn_server.engine.deletion import Eraser
from sojourn_server.engine.retention import Retention
from sojourn_server.engine.scheduler import Scheduler
from sojourn_server.engine.waker import PAGE, Visit, Waker
from sojourn_server.errors import Code
from sojourn_server.store import SessionRef, Store


class Upkeep:
    def __init__(
        self,
        config: Config,
        store: Store,
        waker: Waker,
        scheduler: Scheduler,
        eraser: Eraser,
        changed_providers: asyncio.Queue[str],
        at_work: Callable[[], list[SessionRef]],
    ) -> None:
        self._config = config
        self._store = store
        self._waker = waker
        self._scheduler = scheduler
        self._eraser = eraser
        self._changed_providers = changed_providers
        self._at_work = at_work
        self._node_left = asyncio.Event()
        self._retention = None
        if config.retention is not None:
            self._retention = Retention(store, eraser, retention_seconds(config.retention))

    async def jobs(self) -> list[background.Job]:
        """Call it before any request is taken, or a fork under way would pass for abandoned."""
        config = self._config
        await self._store.sweeper.take_up_abandoned()
        jobs = [self._clear_backlog, self._announce_providers, self._store.sweeper.keep_sweeping]
        jobs.append(self._eraser.keep_removing_folders)
        if config.recover:
            jobs.append(self._take_over)
        if config.scheduler:
            jobs.append(self._scheduler.keep_time)
        if self._retention:
            jobs.append(self._retention.keep_expiring)
        return [*jobs]

    async def resume_all(self) -> None:
        """Returns once the work that a start takes up has begun."""
        if self._config.recover:
            await self._wake_needy(self._waker.briefly(Wake()))

    async def expire_now(self) -> None:
        if self._retention:
            await self._retention.expire_now(paced=False)

    async def _clear_backlog(self) -> None:
        if self._config.recover:
            await self._wake_needy(self._waker.to_the_end(Wake()))
        if self._config.scheduler:
            await self._scheduler.catch_up()

    def sessions_freed(self) -> None:
        """Another node has died or left."""
        self._node_left.set()
        self._scheduler.look_again()

    async def _take_over(self) -> None:
        """Unlike a backlog, these ran a moment ago, so none waits for another to finish."""

        async def take_over() -> None:
            await self._wake_needy(self._waker.briefly(Wake()))
            await self._store.sweeper.take_up_abandoned()

        # The news comes only once, so what must be tried again is the work and not the wait.
        while await self._node_left.wait():
            self._node_left.clear()
            await background.supervise(take_over)

    async def _announce_providers(self) -> None:
        async def announce() -> None:
            # A wait that is still being decided or committed must be found.
            deciding = self._at_work()
            await self._store.flush()
            visit = self._waker.briefly(ProvidersChanged(names))
            if not self._config.recover:
                visit = self._unless_cut(visit, {ref.name for ref in deciding})
            await self._wake_needy(visit, deciding)

        changes = self._changed_providers
        while names := {await changes.get()}:
            names.update(changes.get_nowait() for _ in range(changes.qsize()))
            await background.supervise(announce)

    def _unless_cut(self, visit: Visit, awake: Container[tuple[str, str]]) -> Visit:
        """To wake a session resumes its cut work, so one that is asleep is read first."""

        async def careful(ref: SessionRef) -> None:
            if ref.name in awake or _waits_for_config((await self._store.read(*ref.name))[1]):
                await visit(ref)

        return careful

    async def _wake_needy(self, visit: Visit, also: Iterable[SessionRef] = ()) -> None:
        """Wakes every session that has work or waits for a provider. Raises if one must wait."""
        # All are read first, so that one tenant's backlog does not stand before the others'.
        after, refs = 0, list(also)
        while page := await self._store.directory.needing_server(after, PAGE):
            refs += page
            after = page[-1].key
        for fault in await self._waker.each(refs, visit):
            # Only these faults pass. A damaged session must not hold up what comes next.
            if fault.code == Code.UNAVAILABLE:
                raise fault


def _waits_for_config(state: State) -> bool:
    if any(state.waits[wait_id].HasField("provider") for wait_id in state.server_waits):
        return True
    is_cut = state.effects or (state.active and state.active.suspended)
    held_calls = state.worker_calls or state.background.keys() & state.ready_calls
    return bool(held_calls and not is_cut)
