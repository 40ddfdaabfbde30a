"""The sessions that are in memory: wakes them on demand, and lets idle ones go."""

import asyncio
import contextlib
import time
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator

from sojourn_server.core import checks, lifecycle
from sojourn_server.core.advance import advance
from sojourn_server.errors import Fault, moved, shutting_down
from sojourn_server.runtime.faults import not_found
from sojourn_server.runtime.jobs import Job
from sojourn_server.runtime.scheduler import Scheduler
from sojourn_server.runtime.services import Services
from sojourn_server.runtime.session import LiveSession
from sojourn_server.runtime.upkeep import Upkeep
from sojourn_server.runtime.waker import Waker
from sojourn_server.store import SessionRef, Stored

_FAREWELL_TIMEOUT = 5


class Host:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.store = services.store
        waker = Waker(self.session, services.config.max_waking_sessions)
        self.scheduler = Scheduler(services, waker)
        self.upkeep = Upkeep(services, waker, self.scheduler)
        self._sessions: dict[tuple[str, str], LiveSession] = {}
        # Each with its time to hibernate, soonest first.
        self._idle: OrderedDict[LiveSession, float] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None
        self._rested = asyncio.Event()
        self._closed = False

    def session(self, tenant: str, session_id: str, *, internal: bool = False) -> LiveSession:
        """The session's one writer. Post to it or watch it before the next await.

        While the server drains, only one session's messages to another get through.
        """
        if self._closed or (self.draining and not internal):
            raise shutting_down()
        if (session := self._sessions.get((tenant, session_id))) is None:
            checks.check_name("session_id", session_id)
            session = LiveSession(self.services, self, tenant, session_id)
            self._sessions[tenant, session_id] = session
            self._evict()
        self._idle.pop(session, None)
        return session

    def session_or_new(self, tenant: str, session_id: str) -> LiveSession:
        session = self.session(tenant, session_id or str(uuid.uuid4()))
        if not session_id:
            session.assume_new()
        return session

    def in_memory(self, ref: SessionRef) -> LiveSession | None:
        return self._sessions.get(ref.name)

    @property
    def draining(self) -> bool:
        return self.services.policy().draining

    async def find(self, tenant: str, session_id: str) -> Stored:
        """Looks a session up without waking it."""
        checks.check_name("session_id", session_id)
        stored, deleted = await self.store.directory.find(tenant, session_id)
        if stored is None:
            raise not_found(session_id, deleted=deleted)
        return stored

    @contextlib.asynccontextmanager
    async def exclusive(self, tenant: str, session_id: str) -> AsyncIterator[LiveSession]:
        """Holds off the session's rounds, for work that makes or removes its journal."""
        session = self.session(tenant, session_id)
        session.holders += 1
        try:
            async with session.lock:
                yield session
        finally:
            session.holders -= 1
            self.rested(session)

    def expect_due(self, due_ms: int) -> None:
        self.scheduler.expect(due_ms)

    def rouse(self, tenant: str, child_ids: list[str]) -> None:
        if self.services.config.recover:  # then none of them was left asleep with work
            return
        for child_id in child_ids:
            with contextlib.suppress(Fault):
                self.session(tenant, child_id).post(Job(advance, failed=lambda _: None))

    def rested(self, session: LiveSession) -> None:
        self._rested.set()
        if self._sessions.get(session.ref.name) is not session:
            return
        if self.draining and not (session.busy or session.holders):
            self._hibernate(session)
            session.dismiss(shutting_down())
            return
        if not session.idle:
            return
        self._idle.pop(session, None)
        if session.deleted or not session.last_seq:
            self._hibernate(session)
        else:
            self._idle[session] = time.monotonic() + self.services.config.hibernate_after
            self._evict()

    def _evict(self) -> None:
        """Hibernates what has been idle for long enough, and more while above the cap."""
        now, most = time.monotonic(), self.services.config.max_resident_sessions
        while self._idle:
            session, due = next(iter(self._idle.items()))
            if due > now and len(self._sessions) <= most:
                break
            del self._idle[session]
            if session.idle:
                self._hibernate(session)
        if self._idle and self._timer is None:
            delay = next(iter(self._idle.values())) - now
            self._timer = asyncio.get_running_loop().call_later(max(delay, 0.01), self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._evict()

    def _hibernate(self, session: LiveSession) -> None:
        del self._sessions[session.ref.name]
        self._idle.pop(session, None)
        if commit := session.parting_snapshot():
            # Nobody waits for it. If it fails, the next waking folds more events.
            self.store.journal.append(commit).add_done_callback(lambda done: done.exception())
        if session.leased:
            unfinished = session.listing is not None and session.listing.needs_server
            self.store.leases.release(*session.ref.name, unfinished=unfinished and self.draining)
        for observer in self.services.observers:
            observer.released(session.ref)
        session.retire()

    @property
    def resident(self) -> int:
        return len(self._sessions)

    async def drop_all(self) -> None:
        """For a node that has lost its leases. Its writes must fail before it joins again."""
        await self._close_all(moved())
        await self.store.flush()

    async def _close_all(self, fault: Fault) -> None:
        sessions = list(self._sessions.values())
        for session in sessions:
            self._hibernate(session)
        await asyncio.gather(*(session.close(fault) for session in sessions))

    async def drain(self) -> None:
        """Takes no more work, gives running steps their grace, and leaves the rest on disk."""
        self.services.policy().draining = True
        await self.upkeep.stop()
        for session in list(self._sessions.values()):
            self.rested(session)  # which hands over those with nothing running
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.services.config.shutdown_grace):
                while any(session.busy for session in self._sessions.values()):
                    self._rested.clear()
                    await self._rested.wait()
        self._closed = True
        cut = [
            session.ask(lifecycle.suspend) for session in self._sessions.values() if session.busy
        ]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_TIMEOUT):
                await asyncio.gather(*cut, return_exceptions=True)
        await self._close_all(shutting_down())
        if self._timer is not None:
            self._timer.cancel()
