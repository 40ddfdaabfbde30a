"""A flight recorder: a small memory-mapped file that says whose work the process is running.

The file outlives the process, however that ends, and a write to it costs no system call. Each
piece of work is a stint, and has a slot there. `wreck.py` reads what a dead process has left.

    header   the loop's thread, the slot whose code the loop is running, and the run's number
    slot     the session's key, the thread that works for it, three flags, and the subject
    tally    how far a model call has come: its session's key, its effect, and counts of tokens
    tail     faulthandler's dump, where a fatal signal has ended the process
"""

import asyncio
import contextlib
import faulthandler
import functools
import mmap
import os
import struct
import sys
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from sojourn_server.heap import resident_bytes
from sojourn_server.pacer import Pacer

HEADER = struct.Struct("=QQQ")
SLOT = struct.Struct("=QQ??B45s")
"""The key, the thread, whether it is users' code and watched, how it stirs, and the subject."""
WAITING, STIRRING, STEADY = range(3)
"""A steady thread has run for long, and the process has not swollen meanwhile."""
TALLY = struct.Struct("=QQIIII")
TALLIED = "input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens"
TALLY_SECONDS = 0.2
_MOST_TALLIED = 2**32 - 1
SLOTS_END = SLOT.size * 8192
SIZE = SLOTS_END + TALLY.size * 8192
_WORDS = SLOT.size // 8
_ON_LOOP, _STIR = 1, 18
# Work that finds every slot taken shares this one, which is never read.
OVERFLOW = 1
_LOOK_EVERY = 0.02
_BUSY_SECONDS = 0.002
_LOOKS_UNTIL_STEADY = 25

_T = TypeVar("_T")
_current: ContextVar["Stint | None"] = ContextVar("stint", default=None)


class Recorder:
    def __init__(self, file: int, run: int) -> None:
        """`file` is a descriptor of SIZE bytes, or -1 where no file could be made."""
        self.loop = asyncio.get_running_loop()
        self.bytes = mmap.mmap(file, SIZE)
        self.words = memoryview(self.bytes).cast("Q")
        self.free = list(range(SLOTS_END // SLOT.size - 1, OVERFLOW, -1))
        self.free_tallies = list(range(SLOTS_END, SIZE, TALLY.size))
        self.tally_pacer = Pacer(TALLY_SECONDS)
        self._file = file
        HEADER.pack_into(self.bytes, 0, threading.get_ident(), 0, run)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Follows the tasks that stints spawn, and fatal signals, unless the program does so."""
        with contextlib.ExitStack() as stack:
            if self.loop.get_task_factory() is None:
                self.loop.set_task_factory(_task)
                stack.callback(self.loop.set_task_factory, None)
            if self._file >= 0 and not faulthandler.is_enabled():
                faulthandler.enable(self._file)
                stack.callback(faulthandler.disable)
                # The crash of a process that a tool has forked must not pass for the server's.
                os.register_at_fork(after_in_child=faulthandler.disable)
            yield


class Tally:
    """What one effect's latest model call has spent. It takes a place only once it has counts."""

    __slots__ = ("_effect", "_place", "_recorder")

    def __init__(self, recorder: Recorder, key: int, began: int) -> None:
        self._recorder, self._effect, self._place = recorder, (key, began), 0

    @property
    def pacer(self) -> Pacer:
        """The beat on which all tallies are brought up to date."""
        return self._recorder.tally_pacer

    def note(self, *counts: int) -> None:
        """Takes those that TALLIED names."""
        if not self._place and self._recorder.free_tallies:
            self._place = self._recorder.free_tallies.pop()
        if self._place:
            if max(counts) > _MOST_TALLIED:
                counts = tuple(min(count, _MOST_TALLIED) for count in counts)
            TALLY.pack_into(self._recorder.bytes, self._place, *self._effect, *counts)

    def clear(self) -> None:
        if place := self._place:
            self._place = self._recorder.words[place // 8] = 0
            self._recorder.free_tallies.append(place)


class Stint:
    """One piece of a session's work."""

    __slots__ = ("_watched", "recorder", "slot")

    def __init__(
        self, recorder: Recorder, key: int, subject: str, users: bool = False, watched: bool = False
    ) -> None:
        """The threads of a `watched` stint are slower, and record when they are not waiting."""
        self.recorder, self._watched = recorder, watched
        self.slot = slot = recorder.free.pop() if recorder.free else OVERFLOW
        SLOT.pack_into(
            recorder.bytes, slot * SLOT.size, key, 0, users, watched, WAITING, subject.encode()
        )

    def _close(self) -> None:
        slot, self.slot = self.slot, OVERFLOW
        if slot != OVERFLOW:
            self.recorder.words[slot * _WORDS] = 0
            self.recorder.free.append(slot)

    async def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Runs the whole of the stint, to which the tasks and threads that it starts belong too."""
        token = _current.set(self)
        try:
            result: _T = await self.steps(work)
            return result
        finally:
            self._close()
            with contextlib.suppress(ValueError):  # The collector closes it from another context.
                _current.reset(token)

    @types.coroutine
    def steps(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
        """Awaits `work`, and has the header name this stint during each of its steps."""
        words, thrown = self.recorder.words, None
        while True:
            outer, words[_ON_LOOP] = words[_ON_LOOP], self.slot
            try:
                awaited = work.send(None) if thrown is None else work.throw(thrown)
            except StopIteration as end:
                return end.value
            finally:
                words[_ON_LOOP], thrown = outer, None
            try:
                yield awaited
            except BaseException as error:
                thrown = error

    def on_loop(self, call: Callable[[bytes], _T], data: bytes) -> _T:
        words = self.recorder.words
        outer, words[_ON_LOOP] = words[_ON_LOOP], self.slot
        try:
            return call(data)
        finally:
            words[_ON_LOOP] = outer

    def in_thread(self, call: Callable[[], _T]) -> _T:
        self._note_thread(threading.get_ident())
        try:
            if not self._watched:
                return call()
            with contextlib.closing(_Watch(self)):
                return call()
        finally:
            self._note_thread(0)

    def _note_thread(self, thread: int) -> None:
        self.recorder.words[self.slot * _WORDS + 1] = thread

    def note_stir(self, stir: int) -> None:
        self.recorder.bytes[self.slot * SLOT.size + _STIR] = stir


class _Watch:
    """Tells a thread that runs from one that waits, since only the first can end the process.

    The thread raises a flag at each call and return. The loop lowers it as soon as it gets the GIL,
    unless the thread is using the processor.
    """

    def __init__(self, stint: Stint) -> None:
        self._stint, self._loop = stint, stint.recorder.loop
        self._open, self._asked = True, False
        # Only some systems let one thread read another's clock.
        clock_of = getattr(time, "pthread_getcpuclockid", None)
        self._clock = clock_of(threading.get_ident()) if clock_of else None
        self._used = time.thread_time()
        self._busy = False
        self._stir, self._stirring_looks, self._first_size = STIRRING, 0, resident_bytes()
        self._loop.call_soon_threadsafe(self._sample)
        self._profiler = sys.getprofile()
        sys.setprofile(self._stirred)

    def close(self) -> None:
        sys.setprofile(self._profiler)
        self._open = False
        self._stint.note_stir(WAITING)

    def _stirred(self, *_: object) -> None:
        if not self._asked:
            self._asked = True
            with contextlib.suppress(RuntimeError):  # The thread has outlived the loop.
                self._loop.call_soon_threadsafe(self._settle)
        self._stint.note_stir(self._stir)

    def _settle(self) -> None:
        self._asked = False
        if self._open:
            self._stint.note_stir(self._stir if self._busy else WAITING)

    def _sample(self) -> None:
        if self._open and self._clock is not None:
            used = time.clock_gettime(self._clock)
            self._busy, self._used = used - self._used > _BUSY_SECONDS, used
            self._stirring_looks += (stirring := self._busy or self._asked)
            if self._stirring_looks > _LOOKS_UNTIL_STEADY:
                self._stir = STEADY if resident_bytes() < 2 * self._first_size else STIRRING
            self._stint.note_stir(self._stir if stirring else WAITING)
            self._loop.call_later(_LOOK_EVERY, self._sample)


def recorded(call: Callable[[], _T]) -> Callable[[], _T]:
    """Makes a call that is bound for a thread a part of the present stint."""
    stint = _current.get()
    return call if stint is None else lambda: stint.in_thread(call)


def recorded_on_loop(call: Callable[[bytes], _T]) -> Callable[[bytes], _T]:
    """Makes a callback that the loop will run outside of any task a part of the present stint."""
    stint = _current.get()
    return call if stint is None else functools.partial(stint.on_loop, call)


class RecordedExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`, with which async tools run code that blocks."""

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        return super().submit(recorded(lambda: fn(*args, **kwargs)))


def _task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    stint = _current.get()
    if stint is None or stint.slot == OVERFLOW:
        return asyncio.Task(work, loop=loop, **options)

    async def followed() -> Any:
        return await stint.steps(work)

    task = asyncio.Task(followed(), loop=loop, **options)
    # A task that is cancelled before its first step would leave the work never awaited.
    task.add_done_callback(lambda _: work.close())
    return task
