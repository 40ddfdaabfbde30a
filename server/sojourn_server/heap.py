"""Hands freed memory back to the system, which the GNU C library does only when it is asked."""

import asyncio
import ctypes
from collections.abc import Callable

_LOOK_EVERY = 0.25
_WORTH_A_TRIM = 32 * 2**20
_WORTH_A_TRIM_AT_REST = 2**20


async def keep_trimming(freed: Callable[[], int]) -> None:
    """`freed` counts the bytes that were ever released. Other C libraries need no asking."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is None:
        return
    trimmed_at = seen = freed()
    while True:
        await asyncio.sleep(_LOOK_EVERY)
        before, seen = seen, freed()
        if seen - trimmed_at >= (_WORTH_A_TRIM_AT_REST if seen == before else _WORTH_A_TRIM):
            trimmed_at = seen
            await asyncio.to_thread(trim, ctypes.c_size_t(0))
