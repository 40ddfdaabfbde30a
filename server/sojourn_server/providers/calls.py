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
    """Runs in a task of its own, so that code which ignores cancellation holds up nobody."""

    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[tuple[Any, BaseException | None]] = self._loop.create_future()
        self._task = self._loop.create_task(self._run(work))
        self.settled: concurrent.futures.Future[None] = concurrent.futures.Future()
        """Done once the provider's code has returned, however late."""
        self.settled.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._task.add_done_callback(lambda _: self.settled.set_result(None))

    async def outcome(self, timeout: float) -> tuple[Any, BaseException | None]:
        """The value or the error. A timeout, an abort and a cancellation wait for it to settle."""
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
        # Only once, for a second cancellation would cut the provider's cleanup short.
        if not self._outcome.done():
            self._outcome.set_result((None, Trouble(why)))
            self._task.cancel()

    async def _run(self, work: Callable[[], Awaitable[Any]]) -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = await work(), None
        except BaseException as error:  # Out of a task, SystemExit would stop the loop.
            outcome = None, error
        if not self._outcome.done():
            self._outcome.set_result(outcome)


async def abort(calls: Iterable[ProviderCall], why: str) -> None:
    """Returns when each has settled, or after SETTLE_SECONDS."""
    ends = []
    for call in list(calls):
        call.abort(why)
        ends.append(asyncio.wrap_future(call.settled))
    if ends and (late := (await asyncio.wait(ends, timeout=SETTLE_SECONDS))[1]):
        log.warning("%d calls to providers are still running after being aborted", len(late))
        for end in late:
            end.cancel()
