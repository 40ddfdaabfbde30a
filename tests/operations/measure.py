"""`python -m tests.operations.measure`: what telemetry adds to a turn, and how the store's
commands scale. The copy is timed where SOJOURN_TEST_POSTGRES is set."""

import asyncio
import contextlib
import itertools
import statistics
import sys
import time

from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks import meter
from benchmarks.features.seeding import Journal, seed
from benchmarks.rig import Rig
from benchmarks.server import Server
from benchmarks.table import machine, number, table
from tests import postgres

SETTINGS = {
    "none": "",
    "log": 'telemetry.log = "json"',
    "metrics": "telemetry.metrics = 0",
    "traces": "telemetry.traces = true",
}
ROUNDS, SESSIONS, TURNS = 15, 50, 4
SIZES = (10_000, 100_000)


async def cpu_per_turn(server, round_number):
    async def converse(session):
        for _ in range(TURNS):
            await server.run_turn(f"{round_number}-{session}")

    before = server.cpu_seconds()
    await asyncio.gather(*map(converse, range(SESSIONS)))
    await asyncio.sleep(0.2)  # for the exporter's thread
    return (server.cpu_seconds() - before) / (SESSIONS * TURNS) * 1e3


async def telemetry():
    """The servers take turns, so that a noisy machine treats them alike."""

    async def discard(request):
        await request.read()
        return web.Response()

    app, servers = web.Application(), {}
    app.router.add_post("/v1/traces", discard)
    async with contextlib.AsyncExitStack() as stack:
        collector = await stack.enter_async_context(TestServer(app, host="127.0.0.1"))
        for name, settings in SETTINGS.items():
            rig = await stack.enter_async_context(Rig.open())
            rig.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.port}"
            rig.env["OTEL_BSP_SCHEDULE_DELAY"] = "150"
            servers[name] = await stack.enter_async_context(Server(rig, settings))
        rounds = [
            {name: await cpu_per_turn(server, index) for name, server in servers.items()}
            for index in range(ROUNDS)
        ]
    rows = [["telemetry", "CPU ms per turn", "over none"]]
    for name in SETTINGS:
        added = statistics.median(each[name] - each["none"] for each in rounds)
        rows.append([name, number(statistics.median(r[name] for r in rounds)), number(added)])
    return table(rows)


async def timed(rig, *arguments):
    began, peak = time.perf_counter(), 0
    process = await rig.spawn([sys.executable, "-m", "sojourn_server", "store", *arguments])
    while process.returncode is None:
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            peak = meter.peak_rss_mib(process.pid)
        await asyncio.sleep(0.02)
    assert process.returncode == 0
    return f"{number(time.perf_counter() - began)} s, {number(peak)} MiB"


async def store_commands(size):
    async with Rig.open() as rig:
        server = Server(rig)
        await seed(server, itertools.repeat(Journal(server, {"app": "shop"}).turn(), size))
        row = [f"{size:,}", number(meter.sqlite_bytes(server.store) / 1e6)]
        row += [await timed(rig, "backup", "copy.db"), await timed(rig, "verify")]
        if not postgres.URL:
            return [*row, ""]
        with postgres.schema() as url:
            return [*row, await timed(rig, "copy", url)]


async def main():
    print(await telemetry(), flush=True)
    rows = [await store_commands(size) for size in SIZES]
    print(table([["sessions", "MB", "backup", "verify", "copy"], *rows]), machine(), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
