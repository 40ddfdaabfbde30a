"""Takes a server through a span of time on a test's clock, from one due time to the next."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from sojourn_server.clock import SetClock
from sojourn_server.engine.host import Host
from sojourn_server.engine.scheduler import Scheduler
from sojourn_server.engine.session import LiveSession
from sojourn_server.engine.upkeep import Upkeep
from sojourn_server.engine.workers.pool import Pool
from sojourn_server.store import SessionRef, Store
from sojourn_server.store.backlog import backlog_of
from sojourn_server.store.journal import LAST

_LOOK_AGAIN = 0.001


@dataclass(frozen=True, slots=True)
class FastForward:
    store: Store
    host: Host
    scheduler: Scheduler | None
    upkeep: Upkeep
    pools: Mapping[str, Pool]

    async def run(self, clock: SetClock, until_ms: int, patience: float) -> None:
        """It waits up to `patience` real seconds for the work of each moment."""
        await self.upkeep.resume_all()
        while True:
            await self._see_moment_through(clock.ms, patience)
            if clock.ms >= until_ms:
                return
            later = await self.store.directory.due((clock.ms, LAST), 1) if self.scheduler else []
            clock.ms = min([until_ms, *(due_ms for due_ms, _ in later)])
            # What has expired on the way to this moment must not be woken by it.
            await self.upkeep.expire_now()

    async def _see_moment_through(self, now_ms: int, patience: float) -> None:
        await self._rest(patience)
        ticked = set[tuple[int, SessionRef]]()
        # A session that cannot take its tick stays due, and must not hold up the clock.
        while self.scheduler and not (due := await self._due_by(now_ms)) <= ticked:
            ticked |= due
            await self.scheduler.deliver_due(LAST)
            await self._rest(patience)
        # The scheduler's own task may have delivered them, and their work may only have begun.
        await self._rest(patience)

    async def _due_by(self, now_ms: int) -> set[tuple[int, SessionRef]]:
        return {each for each in await self.store.directory.due((0, LAST), 1) if each[0] <= now_ms}

    async def _rest(self, patience: float) -> None:
        """No event says that everything has stopped, so it looks again and again."""
        deadline = asyncio.get_running_loop().time() + patience
        while busy := await self._at_work():
            if asyncio.get_running_loop().time() > deadline:
                names = ", ".join(sorted(busy)[:10])
                raise TimeoutError(f"the clock has waited {patience:g} s for the work of {names}")
            await asyncio.sleep(_LOOK_AGAIN)

    async def _at_work(self) -> list[str]:
        """A call passes from its session to a worker and back, so sessions are looked at twice."""
        if busy := self._busy_sessions():
            return busy
        for name in [name for name, pool in self.pools.items() if pool.desks]:
            backlog = await backlog_of(self.store.database, name)
            busy += [f"workers.{name}"] if backlog.waiting or backlog.running else []
        return busy + self._busy_sessions()

    def _busy_sessions(self) -> list[str]:
        sessions = filter(None, map(self.host.in_memory, self.host.at_work()))
        return [f"the session {each.ref.id!r}" for each in sessions if not _only_asks(each)]


def _only_asks(session: LiveSession) -> bool:
    """Whether all that runs for it are tools that wait for the user."""
    state = session.machine.state
    if state is None or session.holders or not state.asking:
        return False
    return state.effects.keys() <= state.asking.keys()
