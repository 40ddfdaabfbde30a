"""Deletes sessions that have been at rest for longer than `retention`, and unused memories."""

import asyncio
import logging

from sojourn import v1 as pb
from sojourn_server.background import finished
from sojourn_server.clock import now_ms
from sojourn_server.core.state import State
from sojourn_server.engine.deletion import Eraser, Expiry
from sojourn_server.errors import Code, Fault
from sojourn_server.store import Store
from sojourn_server.store.leases import Elsewhere

_DELETIONS_PER_SECOND = 20
_LONGEST_PAUSE = 3600
log = logging.getLogger(__name__)


class Retention:
    """Every node may run this, since a session's lease lets only one of them delete it."""

    def __init__(self, store: Store, eraser: Eraser, seconds: float) -> None:
        self._store = store
        self._eraser = eraser
        self._seconds = seconds

    async def keep_expiring(self) -> None:
        while True:
            if count := await self.expire_now():
                log.info("retention deleted %d sessions", count)
            await asyncio.sleep(min(max(self._seconds / 10, 0.1), _LONGEST_PAUSE))

    async def expire_now(self, *, paced: bool = True) -> int:
        return await self.expire(now_ms() - round(self._seconds * 1000), paced=paced)

    async def expire(self, before_ms: int, *, paced: bool = True) -> int:
        """Makes one pass over the store, and says how many sessions it deleted."""
        count = 0
        async for ref in self._store.directory.resting_since(before_ms):
            if await self._delete_if_expired(*ref.name, before_ms):
                count += 1
                await asyncio.sleep(1 / _DELETIONS_PER_SECOND if paced else 0)
        await self._store.authors.expire_unused()
        return count

    async def _delete_if_expired(self, tenant: str, session_id: str, before_ms: int) -> bool:
        try:
            if last_seq := await self._resting_at(tenant, session_id, before_ms):
                # A shutdown must not let a command in while the session is half erased.
                await finished(self._eraser.delete(tenant, session_id, expiry=Expiry(last_seq)))
                return True
        except Fault as fault:
            # A session that another node holds is left to that node.
            if not isinstance(fault, Elsewhere) and fault.code not in (
                Code.NOT_FOUND,
                Code.ABORTED,
            ):
                log.warning("retention could not delete the session %r: %s", session_id, fault)
        except Exception:
            # One damaged journal must not keep the others for ever.
            log.exception("retention could not read the session %r", session_id)
        return False

    async def _resting_at(self, tenant: str, session_id: str, before_ms: int) -> int:
        """Its newest event, if it and all that would be deleted with it have expired, or else 0."""
        stored, state = await self._store.read(tenant, session_id)
        if _goes_on(state) or state.latest_ms >= before_ms:
            return 0
        for child_id in await self._store.directory.children(stored.ref):
            if not await self._resting_at(tenant, child_id, before_ms):
                return 0
        return state.last_seq


def _goes_on(state: State) -> bool:
    """Whether its work is running or paused. A wait that nobody answers has been abandoned."""
    if state.pause is not None and (state.open_turns or state.background):
        return True
    if state.status == pb.SESSION_STATUS_RUNNING or state.has_own_work:
        return True
    # A loop may sleep for any time, but one that waits for a person has been left.
    held_up = state.active is not None and state.status == pb.SESSION_STATUS_WAITING
    return bool(state.loops) and not held_up
