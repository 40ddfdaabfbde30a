"""The keys of sessions, memories and blobs' pieces."""

import random
import time


class Keys:
    def __init__(self) -> None:
        self.last = 0

    def new(self) -> int:
        """A key that is later than any before, even if the clock has stepped back."""
        by_clock = time.time_ns() // 1000 * 1024 + random.getrandbits(10)
        self.last = max(self.last + 1, by_clock)
        return self.last
