"""Measures the process's memory, and hands what is freed back to the system."""

import asyncio
import ctypes
import mmap
import os
import resource
import sys
from collections.abc import Callable

_LOOK_EVERY = 0.25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_REUSED = 256 * 2**20
_QUIET_LOOKS, _MOST_LOOKS = 4, 40
_WORTH_A_TRIM = 32 * 2**20
_WORTH_A_TRIM_AT_REST = 2**20


def resident_bytes() -> int:
    """Only Linux tells the present size. macOS tells the peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # This runs twenty times a second, and a file object would cost several times as much.
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(file, 256).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(file)


def reuse_large_blocks() -> None:
    """A large copy takes five times as long into new pages, and nothing can interrupt it."""
    tune = getattr(ctypes.CDLL(None), "mallopt", None)
    if tune and tune(_M_MMAP_THRESHOLD, _LARGEST_REUSED):
        tune(_M_TRIM_THRESHOLD, _LARGEST_REUSED)
        # Otherwise each thread would keep large blocks of its own.
        tune(_M_ARENA_MAX, 1)


async def keep_trimming(freed: Callable[[], int]) -> None:
    """`freed` counts the bytes that were ever released. Only the GNU C library needs asking."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is None:
        return
    trimmed_at = seen = freed()
    quiet = looks = 0
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        before, seen = seen, freed()
        # Large work will soon want the same pages again.
        quiet = quiet + 1 if seen - before < _WORTH_A_TRIM // 2 else 0
        worth = _WORTH_A_TRIM_AT_REST if seen == before else _WORTH_A_TRIM
        looks = looks + 1 if seen - trimmed_at >= worth else 0
        if looks >= (1 if quiet >= _QUIET_LOOKS else _MOST_LOOKS):
            trimmed_at, looks = seen, 0
            await asyncio.to_thread(trim, ctypes.c_size_t(0))
