"""Logs when work waits for workers that do not come."""

import asyncio
import logging
from collections.abc import Callable

from sojourn_server.store import Store
from sojourn_server.store.backlog import backlog_of

log = logging.getLogger(__name__)


async def watch_workers(store: Store, name: str, lease: Callable[[], float]) -> None:
    """Asks the store, since a worker may be on another node. A lease is the time for a restart."""
    is_stalled = False
    while True:
        await asyncio.sleep(lease())
        trouble = await _trouble(store, name, lease())
        if trouble and not is_stalled:
            log.warning("workers.%s: %s. Start a worker, as with `sojourn worker`", name, trouble)
        elif is_stalled and not trouble:
            log.warning("workers.%s: nothing waits for a missing worker any more", name)
        is_stalled = bool(trouble)


async def _trouble(store: Store, name: str, lease: float) -> str:
    backlog = await backlog_of(store.database, name)
    if backlog.running:
        return ""
    if backlog.longest_wait >= lease:
        waited = f"{backlog.waiting} waiting, for up to {backlog.longest_wait:.0f} s"
        return f"no worker takes its calls ({waited})"
    if await store.workers.offered(name) is None:
        return "no worker has ever connected, so turns that need its tools wait"
    return ""
