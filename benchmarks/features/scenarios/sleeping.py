"""Sessions whose loops are asleep for a day."""

import asyncio
import itertools

from benchmarks.features.seeding import Journal, seed
from benchmarks.rig import Rig
from benchmarks.server import Server

UNIT, SIZES, QUICK = "loops", (1, 100_000), (1, 5_000)
IDLE_SECONDS = 3


async def measure(rig: Rig, size: int) -> dict[str, float]:
    server = Server(rig)
    await seed(server, itertools.repeat(Journal(server).loop(86_400), size))
    async with server:
        before = server.cpu_seconds()
        await asyncio.sleep(IDLE_SECONDS)
        return {
            "start to ready: ms": server.ready_seconds * 1e3,
            "idle CPU: ms a second": (server.cpu_seconds() - before) / IDLE_SECONDS * 1e3,
            "RSS: MiB": server.rss_mib(),
        }
