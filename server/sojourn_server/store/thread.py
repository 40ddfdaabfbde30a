"""A thread that runs functions for the event loop, in order.

A trip through `run_in_executor` costs twice as much, since it chains two futures with locks.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_Job = tuple[asyncio.Future[Any], Callable[..., object], tuple[object, ...]]


class JobThread:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs = queue.SimpleQueue[_Job | None]()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def run(self, function: Callable[..., _T], *arguments: object) -> asyncio.Future[_T]:
        """Cancelling the wait does not take the job back."""
        if not self._thread.is_alive():
            raise RuntimeError("the thread has stopped")
        self._jobs.put((done := self._loop.create_future(), function, arguments))
        return done

    def stop(self) -> None:
        """Blocks until the jobs that were given have ended."""
        self._jobs.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            # An idle thread must not keep the bytes of its last job alive.
            del job

    def _do(self, done: asyncio.Future[Any], function: Callable[..., object], given: Any) -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = done.set_result, function(*given)
        except Exception as error:
            outcome = done.set_exception, error
        # The loop may have closed meanwhile.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(_settle, done, *outcome)


def _settle(done: asyncio.Future[Any], settle: Callable[[Any], None], outcome: object) -> None:
    if not done.cancelled():
        settle(outcome)
