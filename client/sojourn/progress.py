"""Thins out a function's progress, which it may report in a tight loop from any thread."""

import asyncio
import contextlib
from collections.abc import Callable

from sojourn import v1 as pb
from sojourn.context import Line

INTERVAL = 0.1


class PacedLine(Line):
    """Passes on the first progress at once, and then the latest at most once in each interval."""

    def __init__(self, send: Callable[[pb.ToolProgress], None]) -> None:
        """Make it on the event loop on which `send` is to be called."""
        super().__init__()
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._latest: pb.ToolProgress | None = None
        self._sent: pb.ToolProgress | None = None
        self._due = False

    def report(self, progress: pb.ToolProgress) -> None:
        self._latest = progress
        if not self._due:
            self._due = True
            # A thread can outlive the loop.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        # The flag is cleared before the latest is read, so that no report falls between the two.
        self._due = False
        if (latest := self._latest) is not None and latest is not self._sent:
            self._due, self._sent = True, latest
            self._loop.call_later(INTERVAL, self._flush)
            self._send(latest)
