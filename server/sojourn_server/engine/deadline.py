"""The timer for a session's time limits."""

import asyncio
import math
import time
from collections.abc import Callable


class Deadline:
    """A check that comes early does no harm, so one timer can serve many rounds and turns."""

    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def set(self, left_ms: int | None, check: Callable[[], None]) -> None:
        if left_ms is None or (due := time.monotonic() + left_ms / 1000) >= self._due:
            return
        self.clear()
        self._due, self._timer = due, asyncio.get_running_loop().call_later(left_ms / 1000, check)

    def clear(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due, self._timer = math.inf, None
