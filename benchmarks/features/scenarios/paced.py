"""Replies that stream 50 tokens a second each. A load is held if its p99 delay is under 100 ms.

A token's delay runs from the model's write to the client's read, so it includes the time for
which the server merges deltas, and any lag of this driver's own.
"""

import asyncio
import statistics
import time
from typing import Any

from benchmarks.features.timing import p99
from benchmarks.rig import PATIENCE, Rig
from benchmarks.script import message
from benchmarks.server import Server, Stream

UNIT, SIZES, QUICK = "streams", (100, 200, 300, 400), (20, 50)
ENDLESS = {"tokens": 1_000_000, "gap_ms": 20}
WINDOW_SECONDS = 4
PROBES = 10


async def _follow(stream: Stream, delays_ms: list[float]) -> None:
    await stream.submit(send={"input": {"text": message([ENDLESS | {"stamped": True}])}})
    async for update in stream.until_turn_ends():
        now = time.monotonic()
        delays_ms += [(now - float(sent)) * 1e3 for sent in update.delta.text.split()]


async def _abort_ms(server: Server, label: str, **command: Any) -> float:
    """From sending the command until the model sees its caller hang up."""
    stream = await server.attach()
    await stream.submit(send={"input": {"text": message([ENDLESS | {"label": label}])}})
    while not any(update.delta.text for update in await stream.read()):
        pass
    sent = time.monotonic()
    await stream.submit(**command)
    await stream.close()
    while label not in (hangups := await server.rig.ask_model("/hangups")):
        await asyncio.sleep(0.01)
    return float(hangups[label] - sent) * 1e3


async def measure(rig: Rig, size: int) -> dict[str, float]:
    delays_ms: list[float] = []
    server = Server(rig, settings="shutdown_grace = 0")
    async with server, asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
        load = [group.create_task(_follow(await server.attach(), delays_ms)) for _ in range(size)]
        await asyncio.sleep(1)
        delays_ms.clear()
        before, began = server.cpu_seconds(), time.monotonic()
        await asyncio.sleep(WINDOW_SECONDS)
        seconds = time.monotonic() - began
        cores = (server.cpu_seconds() - before) / seconds
        figures = {
            "tokens a second in each stream": len(delays_ms) / seconds / size,
            "added delay: median ms": statistics.median(delays_ms),
            "added delay: p99 ms": p99(delays_ms),
            "server CPU: % of a core": cores * 100,
        }
        for kind, body in {"steer": {"input": {"text": "stop"}}, "cancel": {}}.items():
            times = [await _abort_ms(server, f"{kind}{n}", **{kind: body}) for n in range(PROBES)]
            figures[f"{kind} to abort: median ms"] = statistics.median(times)
            figures[f"{kind} to abort: worst ms"] = max(times)
        for task in load:
            assert task.cancel(), "a stream ended early"
    return figures
