"""The wall clock, which stamps events and decides what is due, and the pace of long jobs."""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
import threading
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from time import monotonic, thread_time
from typing import Protocol

_TOLERANCE_MS = 50
_STRETCH_SECONDS = 0.002
_READING_KEEPS = 0.0005
_LONGEST_REST = 0.05
_LONGEST_SETBACK = 0.5
_COPIED_PER_SECOND = 1_000_000_000
# Long computations stand back for so long after a call has come, but never for longer in all.
_WAY_FOR_A_CALL, _LONGEST_WAY = 0.001, 0.012
_PASSES_TO_BEGIN, _LONGEST_STAGGER = 4, 0.25
_offset_ms = 0
_called = 0.0


class SetClock(Protocol):
    """A clock that a test sets."""

    ms: int


# Every task of a server descends from its start, so no other server in the process sees this.
_SET = contextvars.ContextVar[SetClock | None]("clock", default=None)


def now_ms() -> int:
    return real_ms() if (clock := _SET.get()) is None else clock.ms


def real_ms() -> int:
    """For what tells whether a process is alive, which no test's clock may move."""
    return time.time_ns() // 1_000_000 + _offset_ms


@contextlib.contextmanager
def using(clock: SetClock | None) -> Iterator[None]:
    """The tasks that begin in this block tell the time by that clock, or by the real one."""
    token = _SET.set(clock)
    try:
        yield
    finally:
        _SET.reset(token)


def bare_context() -> contextvars.Context:
    """For a task that must keep nothing of its caller's but the server's clock."""
    (context := contextvars.Context()).run(_SET.set, _SET.get())
    return context


def follow(database_ms: int, round_trip_ms: int) -> None:
    """Keeps to a shared database's clock, so that all of its nodes agree on what is due."""
    global _offset_ms
    error_ms = database_ms + round_trip_ms // 2 - real_ms()
    if abs(error_ms) > round_trip_ms + _TOLERANCE_MS:
        _offset_ms += error_ms


class _Reading(threading.local):
    """A thread's CPU time costs a system call, so the many short jobs share a recent reading."""

    cpu = good_until = 0.0


_reading = _Reading()


class Pace:
    """Lets a long computation share the event loop, at little cost to a short one."""

    __slots__ = ("_began", "_served", "_soonest")

    def __init__(self) -> None:
        if (now := monotonic()) > _reading.good_until:
            _reading.cpu, _reading.good_until = thread_time(), now + _READING_KEEPS
        self._began = _reading.cpu
        self._soonest = now + _STRETCH_SECONDS
        self._served = 0.0

    def is_due(self) -> bool:
        """Only the thread's own time counts, but the wall clock is ten times cheaper to read."""
        if (now := monotonic()) < self._soonest:
            return False
        self._soonest = now + (left := _STRETCH_SECONDS - (thread_time() - self._began))
        return left <= 0

    async def breathe(self) -> None:
        if self.is_due():
            held = thread_time() - self._began
            self._served += held
            await _line().join(self._served, held)
            self._began = thread_time()


async def after_copying(size: int) -> None:
    """Gives others their gap after a step that has copied so many bytes, and could not be cut."""
    if (held := size / _COPIED_PER_SECOND) > _STRETCH_SECONDS:
        await _line().join(held, held)


class Stagger:
    """Begins calls one at a time, and none while a thread keeps the GIL from the loop for long.

    The loop gets the GIL in turn with every such thread, so their holds would add up.
    """

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """The next call waits until this block has ended."""
        async with self._turn:
            latest = monotonic() + _LONGEST_STAGGER
            # The call before this one needs a few passes to reach its thread.
            was_held = await _is_held_up([0] * _PASSES_TO_BEGIN)
            while was_held and monotonic() < latest:
                was_held = await _is_held_up([_STRETCH_SECONDS] * _PASSES_TO_BEGIN)
            yield


async def _is_held_up(naps: list[float]) -> bool:
    """Whether the naps take much longer than they and the loop's own work explain."""
    began = monotonic() - thread_time()
    for nap in naps:
        await asyncio.sleep(nap)
    return monotonic() - thread_time() - began > sum(naps) + 2 * _STRETCH_SECONDS


def make_way() -> None:
    """A call has come. gRPC needs several passes to hand over the next, so they should be short."""
    global _called
    _called = monotonic()


class _Line:
    """The long computations of one loop. However many wait, only one goes on in each pass."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()
        self._rest = self._moved = 0.0

    def join(self, served: float, held: float) -> asyncio.Future[None]:
        """One that has had little time goes before one that has had much."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._call_next)
        if held > 2 * _STRETCH_SECONDS:
            # A turn takes many passes, so after a step that could not be cut it needs a gap.
            self._rest = min(held, _LONGEST_REST)
        place = monotonic() + min(served, _LONGEST_SETBACK)
        heapq.heappush(self._waiting, (place, next(self._numbers), turn := loop.create_future()))
        return turn

    def _call_next(self) -> None:
        loop = asyncio.get_running_loop()
        if self._rest:
            loop.call_later(self._rest, self._call_next)
            self._rest = 0
            return
        if (now := monotonic()) < min(_called + _WAY_FOR_A_CALL, self._moved + _LONGEST_WAY):
            loop.call_later(_WAY_FOR_A_CALL, self._call_next)
            return
        self._moved = now
        if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
            turn.set_result(None)
        if self._waiting:
            loop.call_soon(self._call_next)


_lines = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Line]()


def _line() -> _Line:
    if (line := _lines.get(loop := asyncio.get_running_loop())) is None:
        line = _lines[loop] = _Line()
    return line
