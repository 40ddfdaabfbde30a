"""A wall clock for one server, which stands still until a test moves it."""

import asyncio
import concurrent.futures
import contextlib
import datetime
import time
from typing import TYPE_CHECKING

from sojourn.durations import Duration, seconds_in

if TYPE_CHECKING:
    from sojourn_server.testing.timed_server import TimedServer

_LONGEST_SECONDS = 100 * 366 * 86_400
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_LAST = datetime.datetime(9001, 1, 1, tzinfo=datetime.UTC)
_MILLISECOND = datetime.timedelta(milliseconds=1)


class Clock:
    """Give it to a ScriptedServer as `clock`. It begins at `start`, or else at the present.

    To see a restart, give it to two servers in turn. Time that passes between them is downtime.
    """

    def __init__(self, start: datetime.datetime | None = None) -> None:
        if start is not None and (start.utcoffset() is None or not _EPOCH < start < _LAST):
            raise ValueError("start needs a time zone, and must be after 1970 began and by 9000")
        self.ms = (start - _EPOCH) // _MILLISECOND if start else time.time_ns() // 1_000_000
        self._server: TimedServer | None = None
        self._moving: concurrent.futures.Future[None] | None = None

    @property
    def now(self) -> datetime.datetime:
        return _EPOCH + self.ms * _MILLISECOND

    async def advance(self, span: Duration, *, timeout: float = 30) -> None:
        """Visits each due time in the span in order, and returns once the server is at rest.

        It raises TimeoutError if the work of one moment takes more than `timeout` real seconds.
        """
        if moving := self._move(span, timeout):
            await asyncio.wrap_future(moving)

    def advance_blocking(self, span: Duration, *, timeout: float = 30) -> None:
        """As `advance`, for a server that runs on another thread than the caller's."""
        with contextlib.suppress(RuntimeError):
            if self._server and asyncio.get_running_loop() is self._server.loop:
                raise TypeError("on the server's own event loop, use `await clock.advance()`")
        if moving := self._move(span, timeout):
            moving.result()

    def attach(self, server: "TimedServer") -> None:
        """ScriptedServer calls it."""
        if self._server and self._server.loop:
            raise ValueError("the clock belongs to a server that is still running")
        self._server = server

    def _move(self, span: Duration, timeout: float) -> concurrent.futures.Future[None] | None:
        if not 0 <= (seconds := seconds_in("span", span)) <= _LONGEST_SECONDS:
            raise ValueError("span must be from 0 to 100 years")
        if self._moving and not self._moving.done():
            raise RuntimeError("the clock is being moved already")
        until_ms = self.ms + round(seconds * 1000)
        if not (self._server and self._server.loop):
            self.ms = until_ms
            return None
        self._moving = self._server.move_clock(until_ms, timeout)
        return self._moving
