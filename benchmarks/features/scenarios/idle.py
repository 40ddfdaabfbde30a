"""The SDKs' first turn after they have let go of a stream, against the turn right after that.

A relay on loopback delays each direction by half of the round trip.
"""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Awaitable, Callable

import sojourn
from benchmarks.features.timing import elapsed_ms
from benchmarks.rig import Rig
from benchmarks.script import CHAT, check_reply, message
from benchmarks.server import Server
from sojourn._connection import SPARE_SECONDS

UNIT, SIZES, QUICK = "ms a round trip", (0, 50), (0, 10)
SESSIONS = 30


async def relay(rig: Rig, address: str, delay: float) -> str:
    loop, (host, port) = asyncio.get_running_loop(), address.split(":")

    async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.closing(sink), contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 16):
                loop.call_later(delay, lambda data=data: sink.is_closing() or sink.write(data))

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(host, port)
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer))

    listener = await asyncio.start_server(forward, "127.0.0.1", 0)
    rig.stack.callback(listener.close)
    return f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"


async def compare(name: str, turn_ms: Callable[[int], Awaitable[float]]) -> dict[str, float]:
    for index in range(SESSIONS):
        await turn_ms(index)
    await asyncio.sleep(SPARE_SECONDS + 0.2)
    pairs = [(await turn_ms(index), await turn_ms(index)) for index in range(SESSIONS)]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    return {
        f"{name}, after idleness: ms": first,
        f"{name}, next turn: ms": second,
        f"{name}: % added": (first / second - 1) * 100,
    }


async def measure(rig: Rig, size: int) -> dict[str, float]:
    async with Server(rig) as server:
        address = await relay(rig, server.address, size / 2e3) if size else server.address
        async with sojourn.AsyncClient(address) as async_client:
            async_sessions = [async_client.session() for _ in range(SESSIONS)]

            async def async_turn(index: int) -> None:
                check_reply((await async_sessions[index].call(message(CHAT))).text, CHAT)

            figures = await compare("async SDK", lambda index: elapsed_ms(async_turn(index)))
        with sojourn.Client(address) as client:
            sessions = [client.session() for _ in range(SESSIONS)]

            def sync_ms(index: int) -> float:
                began = time.perf_counter()
                check_reply(sessions[index].call(message(CHAT)).text, CHAT)
                return (time.perf_counter() - began) * 1e3

            return figures | await compare("sync SDK", lambda i: asyncio.to_thread(sync_ms, i))
