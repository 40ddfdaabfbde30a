"""The server CPU that logs, metrics and traces add to a turn. Every turn is sampled.

The servers take turns, so that a noisy machine treats them alike.
"""

import asyncio
import statistics

from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.rig import Rig
from benchmarks.server import Server

UNIT, SIZES, QUICK = "rounds of 200 turns", (15,), (1,)
SESSIONS, TURNS = 50, 4
SETTINGS = {
    "none": "",
    "log": 'telemetry.log = "json"',
    "metrics": "telemetry.metrics = 0",
    "traces": "telemetry.traces = true",
}


async def start_collector(rig: Rig) -> None:
    async def discard(request: web.Request) -> web.Response:
        await request.read()
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", discard)
    collector = await rig.stack.enter_async_context(TestServer(app, host="127.0.0.1"))
    rig.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.port}"
    rig.env["OTEL_BSP_SCHEDULE_DELAY"] = "150"


async def cpu_ms_per_turn(server: Server, round_number: int) -> float:
    async def converse(session: int) -> None:
        for _ in range(TURNS):
            await server.run_turn(f"{round_number}-{session}")

    before = server.cpu_seconds()
    await asyncio.gather(*map(converse, range(SESSIONS)))
    await asyncio.sleep(0.2)  # for the exporter's thread
    return (server.cpu_seconds() - before) / (SESSIONS * TURNS) * 1e3


async def measure(rig: Rig, size: int) -> dict[str, float]:
    await start_collector(rig)
    servers = {
        name: await rig.stack.enter_async_context(Server(rig, f'store = "{name}.db"\n{settings}'))
        for name, settings in SETTINGS.items()
    }
    rounds = [
        {name: await cpu_ms_per_turn(server, index) for name, server in servers.items()}
        for index in range(size)
    ]
    figures = {"no telemetry: CPU ms a turn": statistics.median(each["none"] for each in rounds)}
    for name in ("log", "metrics", "traces"):
        added = statistics.median(each[name] - each["none"] for each in rounds)
        figures[f"{name}: CPU ms added"] = added
    return figures
