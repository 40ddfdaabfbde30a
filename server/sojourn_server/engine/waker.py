"""Wakes many sessions that no client is there to wake, a bounded number at a time."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence

from sojourn import v1 as pb
from sojourn_server.core.input import Input
from sojourn_server.engine.session import LiveSession
from sojourn_server.engine.watch import Until
from sojourn_server.errors import Code, Fault
from sojourn_server.shares import Line
from sojourn_server.store import SessionRef
from sojourn_server.store.leases import Elsewhere

PAGE = 500
# A session of a backlog holds its place no longer, so that slow turns cannot stall the rest.
_LONGEST_HOLD = 0.5
log = logging.getLogger(__name__)

Visit = Callable[[SessionRef], Awaitable[object]]


class Waker:
    def __init__(self, session: Callable[[str, str], LiveSession], at_once: int) -> None:
        self._session = session
        self.at_once = at_once

    async def each(self, refs: Sequence[SessionRef], visit: Visit) -> list[Fault]:
        """Tenants take turns. Returns a fault for each session that did not wake."""
        waiting, faults = Line((ref.tenant, ref) for ref in refs), list[Fault]()

        async def work() -> None:
            while waiting:
                if fault := await self.one(waiting.pop(), visit):
                    faults.append(fault)

        await asyncio.gather(*(work() for _ in range(min(len(refs), self.at_once))))
        return faults

    async def one(self, ref: SessionRef, visit: Visit) -> Fault | None:
        """Says why the session did not wake. Another node's, or one that is gone, is no fault."""
        try:
            await visit(ref)
        except Fault as fault:
            if fault.code != Code.NOT_FOUND and not isinstance(fault, Elsewhere):
                log.warning("session %r did not wake: %s", ref.id, fault)
                return fault
        return None

    def briefly(self, item: Input[None]) -> Visit:
        """A session holds its place until the input's round is on disk."""
        return lambda ref: self._session(*ref.name).ask(item)

    def to_the_end(self, item: Input[None]) -> Visit:
        """A session holds its place until it has stopped running."""

        async def visit(ref: SessionRef) -> None:
            session = self._session(*ref.name)
            with Until(session, lambda _, s: s.status != pb.SESSION_STATUS_RUNNING or None) as rest:
                await session.ask(item)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LONGEST_HOLD):
                        await rest.wait()

        return visit
