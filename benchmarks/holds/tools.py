"""Runs inside the server: the probe, and the tools that the cases call."""

import asyncio
import signal
import time
from collections import Counter
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from pydantic import BaseModel

_BEAT = 0.001


class _Probe:
    """Takes the loop thread's CPU time between two beats, and samples the stack meanwhile."""

    def __init__(self) -> None:
        self.longest = 0.0, Counter[str]()
        self._places = Counter[str]()
        self._last = self._sampled = time.thread_time()
        signal.signal(signal.SIGALRM, self._sample)
        signal.setitimer(signal.ITIMER_REAL, _BEAT, _BEAT)
        self._beat()

    def _beat(self) -> None:
        now = time.thread_time()
        if now - self._last > self.longest[0]:
            self.longest = now - self._last, self._places
        self._last, self._places = now, Counter()
        asyncio.get_running_loop().call_later(_BEAT, self._beat)

    def _sample(self, _: int, frame: FrameType | None) -> None:
        now = time.thread_time()
        if frame:
            place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self._places[place] += round((now - self._sampled) * 1e6)
        self._sampled = now


_probes: list[_Probe] = []


async def longest_hold() -> str:
    """Gives the longest hold since the last call, and where its time went."""
    if not _probes:
        _probes.append(_Probe())
    (seconds, places), _probes[0].longest = _probes[0].longest, (0.0, Counter())
    where = ", ".join(f"{place} {micros // 1000}" for place, micros in places.most_common(4))
    return f"{seconds * 1000:5.0f} ms  {where}"


class Group(BaseModel):
    args: list["Group | Negation | Match"]
    op: Literal["and", "or"]


class Negation(BaseModel):
    args: list["Group | Negation | Match"]
    op: Literal["not"]


class Match(BaseModel):
    field: str


async def query(where: Group | Negation | Match) -> str:
    """Takes a filter."""
    return "none"


async def take(value: Any, limit: int = 10) -> str:
    """Takes anything."""
    return "taken"


def give(words: int) -> str:
    """Returns a long text."""
    return "word " * words
