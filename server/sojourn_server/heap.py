"""Measures the process's memory, and hands what is freed back to the system."""

import asyncio
import ctypes
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path

_LOOK_EVERY = 0.25
_WORTH_A_TRIM = 32 * 2**20
_WORTH_A_TRIM_AT_REST = 2**20


def resident_bytes() -> int:
    """Only Linux tells the present size. macOS tells the peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def keep_trimming(freed: Callable[[], int]) -> None:
    """`freed` counts the bytes that were ever released. Only the GNU C library needs asking."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is None:
        return
    trimmed_at = seen = freed()
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        before, seen = seen, freed()
        if seen - trimmed_at >= (_WORTH_A_TRIM_AT_REST if seen == before else _WORTH_A_TRIM):
            trimmed_at = seen
            await asyncio.to_thread(trim, ctypes.c_size_t(0))
