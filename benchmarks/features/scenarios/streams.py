"""Idle streams, each attached to a session of its own. The memory includes the session."""

import asyncio
import contextlib

import grpc

from benchmarks.rig import Rig
from benchmarks.server import Server, Stream
from sojourn.v1.service_pb2_grpc import SessionServiceStub

UNIT, SIZES, QUICK = "streams", (500, 5_000), (500,)
AT_ONCE = 50
IDLE_SECONDS = 2


async def measure(rig: Rig, size: int) -> dict[str, float]:
    figures = {}
    for name, connections in {"one connection": 1, "a connection each": size}.items():
        async with Server(rig) as server, contextlib.AsyncExitStack() as stack:
            await server.run_turn("")
            rss_before = server.rss_mib()
            stubs = []
            for _ in range(connections):
                unshared = [("grpc.use_local_subchannel_pool", 1)]
                channel = grpc.aio.insecure_channel(server.address, unshared)
                stubs.append(SessionServiceStub(await stack.enter_async_context(channel)))
            streams: list[Stream] = []
            while len(streams) < size:
                indexes = range(len(streams), len(streams) + AT_ONCE)
                batch = [await Stream.open(stubs[index % connections]) for index in indexes]
                await asyncio.gather(*(stream.read() for stream in batch))
                streams += batch
            cpu_before = server.cpu_seconds()
            await asyncio.sleep(IDLE_SECONDS)
            idle_ms = (server.cpu_seconds() - cpu_before) / IDLE_SECONDS * 1e3
            assert not any(stream.call.done() for stream in streams)
            figures[f"{name}: KiB a stream"] = (server.rss_mib() - rss_before) * 1024 / size
            figures[f"{name}: idle CPU ms a second"] = idle_ms
    return figures
