"""Wakes many sessions that no client is there to wake, a bounded number at a time."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime.session import LiveSession
from sojourn_server.runtime.watch import Until
from sojourn_server.store import SessionRef
from sojourn_server.store.leases import Elsewhere

PAGE = 500
RETRY_DELAY = 2.0
# How long a session of a backlog holds its place, so that slow turns cannot stall the rest.
_LONGEST_HOLD = 60
log = logging.getLogger(__name__)

Wake = Callable[[SessionRef], Awaitable[object]]


class Waker:
    def __init__(self, session: Callable[[str, str], LiveSession], at_once: int) -> None:
        self._session = session
        self._at_once = at_once

    async def each(self, refs: Sequence[SessionRef], wake: Wake) -> list[Fault]:
        """Returns a fault for each session that did not wake."""
        waiting, faults = iter(refs), list[Fault]()

        async def work() -> None:
            for ref in waiting:
                try:
                    await wake(ref)
                except Elsewhere:
                    pass  # its holder sees to it
                except Fault as fault:
                    if fault.code != Code.NOT_FOUND:
                        log.warning("session %r did not wake: %s", ref.id, fault)
                        faults.append(fault)

        await asyncio.gather(*(work() for _ in range(min(len(refs), self._at_once))))
        return faults

    def briefly(self, decide: Callable[[Draft], None]) -> Wake:
        """A session holds its place until the decision is on disk."""
        return lambda ref: self._session(ref.tenant, ref.id).ask(decide)

    def to_the_end(self, decide: Callable[[Draft], None]) -> Wake:
        """A session holds its place until it has stopped running."""

        async def wake(ref: SessionRef) -> None:
            session = self._session(ref.tenant, ref.id)
            await session.ask(decide)
            if session.running:
                stopped = Until(session, lambda _, s: s.status != pb.SESSION_STATUS_RUNNING or None)
                with stopped, contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_HOLD):
                        await stopped.wait()

        return wake
