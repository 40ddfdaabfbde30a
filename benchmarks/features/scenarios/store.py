"""`sojourn store` commands, on sessions of one turn.

The copy is timed where there is a PostgreSQL: `python -m tests.postgres make bench-features`.
"""

import asyncio
import contextlib
import itertools
import sys
import time

from benchmarks import meter
from benchmarks.features.seeding import Journal, seed
from benchmarks.rig import Rig
from benchmarks.server import Server
from tests import postgres

UNIT, SIZES, QUICK = "sessions", (10_000, 100_000), (100, 1_000)


async def timed(rig: Rig, verb: str, *arguments: str) -> dict[str, float]:
    began, peak = time.perf_counter(), 0.0
    process = await rig.spawn([sys.executable, "-m", "sojourn_server", "store", verb, *arguments])
    while process.returncode is None:
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            peak = meter.peak_rss_mib(process.pid)
        await asyncio.sleep(0.02)
    assert process.returncode == 0, f"{verb} failed"
    return {f"{verb}: s": time.perf_counter() - began, f"{verb}: peak MiB": peak}


async def measure(rig: Rig, size: int) -> dict[str, float]:
    server = Server(rig)
    await seed(server, itertools.repeat(Journal(server, {"app": "shop"}).turn(), size))
    figures = {"database MB": meter.sqlite_bytes(server.store) / 1e6}
    figures |= await timed(rig, "backup", "copy.db")
    figures |= await timed(rig, "verify")
    if postgres.URL:
        with postgres.schema() as url:
            figures |= await timed(rig, "copy", url)
    return figures
