"""The wall clock, which stamps events and decides what is due."""

import time

_TOLERANCE_MS = 50
_offset_ms = 0


def now_ms() -> int:
    return time.time_ns() // 1_000_000 + _offset_ms


def follow(database_ms: int, round_trip_ms: int) -> None:
    """Keeps to a shared database's clock, so that all of its nodes agree on what is due."""
    global _offset_ms
    error_ms = database_ms + round_trip_ms // 2 - now_ms()
    if abs(error_ms) > round_trip_ms + _TOLERANCE_MS:
        _offset_ms += error_ms
