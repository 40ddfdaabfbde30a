"""Wall-clock figures, in milliseconds."""

import statistics
import time
from collections.abc import Awaitable, Callable, Sequence


async def elapsed_ms(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return (time.perf_counter() - began) * 1e3


async def median_ms(work: Callable[[], Awaitable[object]], times: int) -> float:
    return statistics.median([await elapsed_ms(work()) for _ in range(times)])


def p99(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]
