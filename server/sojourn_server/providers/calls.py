"""A call to a provider, which can be aborted from any thread and then waited for."""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from sojourn_server.providers.results import Trouble

SETTLE_SECONDS = 5

log = logging.getLogger(__name__)


class ProviderCall:
    """A call in a task of its own, so that a provider that ignores cancellation holds up nobody."""

    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[tuple[Any, BaseException | None]] = self._loop.create_future()
        self._task = self._loop.create_task(self._run(work))
        self.settled: concurrent.futures.Future[None] = concurrent.futures.Future()
        """A future that is done once the provider's code has returned, however late."""
        # A future that is marked as running cannot be cancelled by one of its waiters.
        self.settled.set_running_or_notify_cancel()
        self._task.add_done_callback(lambda _: self.settled.set_result(None))

    async def outcome(self, timeout: float) -> tuple[Any, BaseException | None]:
        """Returns the value and the error. A call that is cut short first gets time to settle."""
        timer = self._loop.call_later(timeout, self._abort, f"it timed out after {timeout:g} s")
        try:
            return await asyncio.shield(self._outcome)
        finally:
            timer.cancel()
            if not self._task.done():
                await abort([self], "it was cancelled")

    def abort(self, why: str) -> None:
        with contextlib.suppress(RuntimeError):  # The call outlived its loop.
            self._loop.call_soon_threadsafe(self._abort, why)

    def _abort(self, why: str) -> None:
        # The task is cancelled only once, since a second time would cut the provider's cleanup
        # short.
        if not self._outcome.done():
            self._outcome.set_result((None, Trouble(why)))
            self._task.cancel()

    async def _run(self, work: Callable[[], Awaitable[Any]]) -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = await work(), None
        except BaseException as error:  # SystemExit would stop the event loop if it left the task.
            outcome = None, error
        if not self._outcome.done():
            self._outcome.set_result(outcome)


async def abort(calls: Iterable[ProviderCall], why: str) -> None:
    """Aborts the calls, and returns when each has settled or after SETTLE_SECONDS."""
    ends = []
    for call in list(calls):
        call.abort(why)
        ends.append(asyncio.wrap_future(call.settled))
    if ends and (late := (await asyncio.wait(ends, timeout=SETTLE_SECONDS))[1]):
        log.warning("%d calls to providers are still running after being aborted", len(late))
        for end in late:
            end.cancel()
