"""One long session, whose context is cleared every 100 turns."""

import asyncio
import statistics
from collections.abc import Awaitable
from typing import Any

from benchmarks import meter
from benchmarks.features.seeding import Journal, seed, session_id
from benchmarks.features.timing import elapsed_ms, median_ms
from benchmarks.rig import Rig
from benchmarks.server import Server
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "turns", (200, 2_000, 20_000), (200, 2_000)
SESSION = session_id(0)


async def measure(rig: Rig, size: int) -> dict[str, float]:
    server = Server(rig, settings="hibernate_after = 0")
    journal = Journal(server).turn("needle")
    for number in range(1, size):
        if number % 100 == 0:
            journal.submit(reset={})
        journal.turn()
    await seed(server, [journal])
    last_seq, pieces = journal.state.last_seq, []

    async def wake_ms() -> float:
        request = pb.GetSessionRequest(session_id=SESSION)
        while not (await server.stub.GetSession(request)).session.hibernated:
            await asyncio.sleep(0.01)
        return await elapsed_ms(server.run_turn(SESSION))

    async def search(query: str) -> None:
        request = pb.SearchSessionRequest(session_id=SESSION, query=query, page_size=10)
        while not (page := await server.stub.SearchSession(request)).hits:
            assert page.next_page_token, "the search found nothing"
            request.page_token = page.next_page_token

    async def fork(**at: Any) -> None:
        await server.stub.ForkSession(pb.ForkSessionRequest(session_id=SESSION, **at))

    async def export() -> None:
        call = server.stub.ExportSession(pb.ExportSessionRequest(session_id=SESSION))
        pieces.extend([response.data async for response in call])

    async def import_() -> None:
        requests = [pb.ImportSessionRequest(data=data, session_id="copy") for data in pieces]
        assert (await server.stub.ImportSession(iter(requests))).session.last_seq >= last_seq

    async def transfer(name: str, work: Awaitable[None]) -> dict[str, float]:
        before, waits, running = server.cpu_seconds(), [], asyncio.ensure_future(elapsed_ms(work))
        while not running.done():
            waits.append(await elapsed_ms(server.stub.ListSessions(pb.ListSessionsRequest())))
            await asyncio.wait([running], timeout=0.1)
        return {
            f"{name}: ms": running.result(),
            f"{name}: ms of the server's CPU": (server.cpu_seconds() - before) * 1e3,
            f"{name}: another call meanwhile, median ms": statistics.median(waits),
        }

    async def catch_up() -> None:
        stream = await server.attach(SESSION, after_seq=0)
        while (await stream.read())[-1].event.seq < last_seq:
            pass
        await stream.close()

    async with server:
        return {
            "database: bytes a turn": meter.sqlite_bytes(server.store) / size,
            "wake and run a turn: ms": statistics.median([await wake_ms() for _ in range(9)]),
            "search, ten newest hits: ms": await median_ms(lambda: search("w7"), 5),
            "search, oldest turn: ms": await median_ms(lambda: search("needle"), 3),
            "fork at the end: ms": await median_ms(fork, 3),
            "fork half-way: ms": await median_ms(lambda: fork(seq=last_seq // 2), 3),
            **await transfer("export", export()),
            **await transfer("import", import_()),
            "read every event: ms": await median_ms(catch_up, 3),
            "peak RSS: MiB": meter.peak_rss_mib(server.pid),
        }
