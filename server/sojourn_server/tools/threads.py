"""Threads for code that blocks, and may never return.

The standard executor will not do: it joins its threads at exit, so one hung call would keep the
process alive, and it never lets an idle thread go.
"""

import asyncio
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from sojourn_server.recorder import recorded

MAX_THREADS = 1024
IDLE_SECONDS = 30

T = TypeVar("T")
Outcome = tuple[Any, BaseException | None]


class Threads:
    """Daemon threads, started on demand. With all of them busy, a call waits for one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._slots = asyncio.Semaphore(MAX_THREADS)
        self._idle = threading.Semaphore(0)
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Outcome]]]
        self._jobs = queue.SimpleQueue()

    async def start(self, call: Callable[[], Any]) -> asyncio.Future[Outcome]:
        """Returns once a thread has the call. If it is cancelled earlier, the call never runs."""
        await self._slots.acquire()
        if not self._idle.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            except RuntimeError:  # The system has no more threads to give.
                self._slots.release()
                raise
        outcome = asyncio.get_running_loop().create_future()
        self._jobs.put((functools.partial(contextvars.copy_context().run, recorded(call)), outcome))
        return outcome

    async def run(self, call: Callable[[], T]) -> T:
        """Runs a call. A thread cannot be stopped, so a cancellation waits until it returns."""
        running = await self.start(call)
        try:
            value: T
            value, error = await asyncio.shield(running)
        except asyncio.CancelledError:
            await running
            raise
        if error is not None:
            raise error
        return value

    def _work(self) -> None:
        while True:
            try:
                self._do(*self._jobs.get(timeout=IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def _do(self, call: Callable[[], Any], future: asyncio.Future[Outcome]) -> None:
        outcome: Outcome
        try:
            outcome = call(), None
        except BaseException as error:
            outcome = None, error
        self._idle.release()
        with contextlib.suppress(RuntimeError):  # The call outlived the loop.
            future.get_loop().call_soon_threadsafe(self._finish, future, outcome)

    def _finish(self, future: asyncio.Future[Outcome], outcome: Outcome) -> None:
        self._slots.release()
        if not future.done():
            future.set_result(outcome)
