"""The wall clock, which stamps events and decides what is due, and the pace of long jobs."""

import asyncio
import time

_TOLERANCE_MS = 50
_STRETCH_SECONDS = 0.002
_offset_ms = 0


def now_ms() -> int:
    return time.time_ns() // 1_000_000 + _offset_ms


def follow(database_ms: int, round_trip_ms: int) -> None:
    """Keeps to a shared database's clock, so that all of its nodes agree on what is due."""
    global _offset_ms
    error_ms = database_ms + round_trip_ms // 2 - now_ms()
    if abs(error_ms) > round_trip_ms + _TOLERANCE_MS:
        _offset_ms += error_ms


class Pace:
    """Lets a long computation share the event loop, at little cost to a short one."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    async def breathe(self) -> None:
        if time.monotonic() - self._began > _STRETCH_SECONDS:
            await asyncio.sleep(0)
            self._began = time.monotonic()
