"""Runs the server's own jobs and callbacks, so that a bug in one neither hides nor spreads."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from sojourn_server.errors import Fault

RESTART_DELAY = 2.0
_T = TypeVar("_T")
# The event loop keeps only weak references to tasks.
_unfinished = set[asyncio.Task[Any]]()
log = logging.getLogger(__name__)

Job = Callable[[], Awaitable[object]]


async def supervise(job: Job) -> None:
    """Runs a job until it returns. If it raises, this logs the cause and starts it again."""
    while True:
        try:
            await job()
            return
        except Exception as error:
            # A Fault, such as a store that is down, is no bug and needs no traceback.
            name, bug = getattr(job, "__qualname__", job), not isinstance(error, Fault)
            level = logging.ERROR if bug else logging.WARNING
            log.log(level, "%s failed, and starts again: %s", name, error, exc_info=bug)
            await asyncio.sleep(RESTART_DELAY)


def finished(work: Coroutine[Any, Any, _T]) -> asyncio.Future[_T]:
    """Runs the work to its end, even if whoever awaits it is cancelled."""
    _unfinished.add(task := asyncio.create_task(work))
    awaited = asyncio.shield(task)

    def ended(_: object) -> None:
        _unfinished.discard(task)
        if awaited.cancelled() and not task.cancelled() and (error := task.exception()):
            bug = None if isinstance(error, Fault) else error
            log.warning("work failed after its caller had left: %s", error, exc_info=bug)

    task.add_done_callback(ended)
    return awaited


def contained(call: Callable[..., object], *arguments: object) -> bool:
    """Makes one of several calls, none of which may stop the rest. Says whether it returned."""
    try:
        call(*arguments)
    except Exception:
        log.exception("%s failed", getattr(call, "__qualname__", call))
        return False
    return True


@contextlib.asynccontextmanager
async def running(*jobs: Job) -> AsyncIterator[None]:
    """Supervises the jobs for the length of a block."""
    tasks = [asyncio.create_task(supervise(job)) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
