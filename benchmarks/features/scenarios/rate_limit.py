"""Turns that come at once, against 50 requests a second. The target is twice the ideal time.

The ideal time is the number of turns divided by the rate. Each kind of limit meets a new server.
"""

import asyncio
import itertools

from benchmarks.features.timing import elapsed_ms
from benchmarks.rig import Rig
from benchmarks.server import Server

UNIT, SIZES, QUICK = "turns", (500,), (100,)
RATE = 50


async def measure(rig: Rig, size: int) -> dict[str, float]:
    figures = {"ideal: s": size / RATE}
    for window, delay in itertools.product((0, 1), (1, 0)):
        name = ("fixed window" if window else "token bucket") + (", Retry-After" if delay else "")
        async with Server(rig) as server:
            before = await rig.ask_model(f"/strain?rate={RATE}&window={window}&delay={delay}")
            # A turn that fails raises here.
            turns = asyncio.gather(*(server.run_turn("", "hi") for _ in range(size)))
            figures[f"{name}: s"] = await elapsed_ms(turns) / 1e3
            figures[f"{name}: requests"] = await rig.ask_model("/strain") - before
    return figures
