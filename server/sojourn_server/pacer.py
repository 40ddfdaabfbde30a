"""Runs many callbacks on one shared beat, which costs far less than a timer for each."""

import asyncio
import contextvars
from collections.abc import Callable
from time import monotonic

from sojourn_server.background import contained

_PER_PASS = 8


class Pacer:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._waiting: dict[Callable[[], None], None] = {}
        self._beat_is_coming = False

    def soon(self, callback: Callable[[], None]) -> None:
        """Calls it on the next beat, outside the present context, and once however often given."""
        if not self._beat_is_coming:
            self._beat_is_coming = True
            loop = asyncio.get_running_loop()
            loop.call_later(self._interval, self._beat, context=contextvars.Context())
        self._waiting[callback] = None

    def forget(self, callback: Callable[[], None]) -> None:
        """Lets go of it, unless its beat has begun."""
        self._waiting.pop(callback, None)

    def _beat(self) -> None:
        waiting, self._waiting = list(self._waiting), {}
        self._call(waiting, 0, monotonic() + self._interval)

    def _call(self, waiting: list[Callable[[], None]], start: int, next_beat: float) -> None:
        """A few go in each pass, since gRPC accepts a new call only every few passes."""
        for callback in waiting[start : (end := start + _PER_PASS)]:
            contained(callback)
        loop = asyncio.get_running_loop()
        if end < len(waiting):
            loop.call_soon(self._call, waiting, end, next_beat)
        elif self._waiting:
            loop.call_later(next_beat - monotonic(), self._beat)
        else:
            self._beat_is_coming = False
