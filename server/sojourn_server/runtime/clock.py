"""The wall clock, which stamps events and decides what is due."""

import time


def now_ms() -> int:
    return time.time_ns() // 1_000_000
