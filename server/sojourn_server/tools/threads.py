"""Threads for code that blocks, and may never return.

The standard executor will not do: it joins its threads at exit, so one hung call would keep the
process alive, and it never lets an idle thread go.
"""

import asyncio
import contextlib
import contextvars
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from sojourn_server.recorder import recorded
from sojourn_server.shares import TENANT, Slots

MAX_THREADS = 1024
IDLE_SECONDS = 30
# A cancel or two leave threads running in any healthy server.
_MANY_ABANDONED = 8
_COMPLAINT_SECONDS = 60
log = logging.getLogger(__name__)

T = TypeVar("T")
Outcome = tuple[Any, BaseException | None]


class Threads:
    """Daemon threads, started on demand. A call waits while its tenant's share of them is busy."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._slots = Slots(MAX_THREADS)
        self._idle = threading.Semaphore(0)
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Outcome]]]
        self._jobs = queue.SimpleQueue()
        self._owners: dict[asyncio.Future[Outcome], str] = {}
        self._abandoned: set[asyncio.Future[Outcome]] = set()
        self._complain_at = _MANY_ABANDONED
        self._complained = -math.inf

    async def start(self, call: Callable[[], Any]) -> asyncio.Future[Outcome]:
        """Returns once a thread has the call. If it is cancelled earlier, the call never runs."""
        tenant, outcome = TENANT.get(), asyncio.get_running_loop().create_future()
        if not self._slots.has_room(tenant):
            self._note_shortage(tenant)
        await self._slots.acquire(tenant, outcome)
        if not self._idle.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
            except RuntimeError:  # The system has no more threads to give.
                self._slots.leave(tenant, outcome)
                raise
        self._owners[outcome] = tenant
        self._jobs.put((functools.partial(contextvars.copy_context().run, recorded(call)), outcome))
        return outcome

    async def run(self, call: Callable[[], T]) -> T:
        """Runs a call. A thread cannot be stopped, so a cancellation waits until it returns."""
        running = await self.start(call)
        try:
            value: T
            value, error = await asyncio.shield(running)
        except asyncio.CancelledError:
            self.abandon(running)
            await running
            raise
        if error is not None:
            raise error
        return value

    def abandon(self, outcome: asyncio.Future[Outcome]) -> None:
        """Nobody wants this call any more. The log tells each time that such calls double."""
        if (tenant := self._owners.get(outcome)) is None:
            return
        self._abandoned.add(outcome)
        if (count := len(self._abandoned)) >= self._complain_at:
            self._complain_at = 2 * count
            log.warning(
                "%s: %d calls hang on after their timeout or cancel, and each keeps a thread%s",
                self._name,
                count,
                f". The latest is of the tenant {tenant!r}" if tenant else "",
            )

    def _note_shortage(self, tenant: str) -> None:
        if (now := time.monotonic()) >= self._complained + _COMPLAINT_SECONDS:
            self._complained = now
            log.warning(
                "%s: calls%s wait for a thread, since they hold %d of %d. %d calls hang",
                self._name,
                f" of the tenant {tenant!r}" if tenant else "",
                self._slots.held(tenant),
                MAX_THREADS,
                len(self._abandoned),
            )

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
        self._slots.leave(self._owners.pop(future), future)
        self._abandoned.discard(future)
        if not self._abandoned:
            self._complain_at = _MANY_ABANDONED
        if not future.done():
            future.set_result(outcome)
