"""Deletes sessions that have been at rest for longer than `retention`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.config.telemetry import retention_seconds
from sojourn_server.errors import Code, Fault
from sojourn_server.runtime import deletion
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.loading import load_state
from sojourn_server.store.leases import Elsewhere

_DELETIONS_PER_SECOND = 20
_LONGEST_PAUSE = 3600
_PAGE = 500
# The filter is a column and not a WHERE, so that no query reads more than a page of rows.
_SCAN = f"""SELECT key, tenant, id, parent_id IS NULL AND has_loops = 0 AND changed_ms < ?
        AND status NOT IN ({pb.SESSION_STATUS_RUNNING}, {pb.SESSION_STATUS_WAITING})
    FROM sessions WHERE key > ? ORDER BY key LIMIT {_PAGE}"""
log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def expiring(host: Host) -> AsyncIterator[None]:
    """Every node may run this: a session's lease lets only one of them delete it."""
    if (retention := host.services.config.retention) is None:
        yield
        return
    task = asyncio.create_task(_keep_expiring(host, retention_seconds(retention)))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _keep_expiring(host: Host, seconds: float) -> None:
    while True:
        try:
            if count := await expire(host, now_ms() - round(seconds * 1000)):
                log.info("retention deleted %d sessions", count)
        except Fault as fault:
            log.warning("retention could not read the store: %s", fault)
        await asyncio.sleep(min(max(seconds / 10, 0.1), _LONGEST_PAUSE))


async def expire(host: Host, before_ms: int) -> int:
    """One pass over the store. Returns how many sessions it deleted."""
    after = count = 0
    while page := await host.store.database.fetch(_SCAN, before_ms, after):
        after = page[-1][0]
        for _, tenant, session_id, likely in page:
            if likely and await _delete_if_expired(host, tenant, session_id, before_ms):
                count += 1
                await asyncio.sleep(1 / _DELETIONS_PER_SECOND)
    return count


async def _delete_if_expired(host: Host, tenant: str, session_id: str, before_ms: int) -> bool:
    try:
        if last_seq := await _resting_at(host, tenant, session_id, before_ms):
            # A shutdown must not let a command in while the session is half erased.
            await asyncio.shield(deletion.delete(host, tenant, session_id, at_seq=last_seq))
            return True
    except Elsewhere:
        pass  # its holder sees to it
    except Fault as fault:
        if fault.code not in (Code.NOT_FOUND, Code.ABORTED):
            log.warning("retention could not delete the session %r: %s", session_id, fault)
    except Exception:  # one damaged journal must not keep the others forever
        log.exception("retention could not read the session %r", session_id)
    return False


async def _resting_at(host: Host, tenant: str, session_id: str, before_ms: int) -> int:
    """Its newest event, if it and all that would be deleted with it have expired. Else 0."""
    state = await load_state(host.store.journal, await host.find(tenant, session_id))
    if state.latest_ms >= before_ms or state.active or state.queue or state.loops or state.steps:
        return 0
    for child_id in await host.store.directory.children(tenant, session_id):
        if not await _resting_at(host, tenant, child_id, before_ms):
            return 0
    return state.last_seq
