"""A server that tells the time by a test's clock."""

import asyncio
import concurrent.futures
from typing import Any

from sojourn_server.clock import SetClock
from sojourn_server.config import Source
from sojourn_server.server import Server


class TimedServer(Server):
    _clock: SetClock

    def __init__(self, clock: SetClock, config: Source, /, **overrides: Any) -> None:
        super().__init__(config, **overrides)
        self._clock = clock

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that it runs on, while it runs."""
        return self._loop

    def move_clock(self, until_ms: int, patience: float) -> concurrent.futures.Future[None]:
        return self._soon(lambda parts: parts.fast_forward.run(self._clock, until_ms, patience))
