"""Loops of hibernated sessions that are all due at one instant. Lateness is read from journals."""

import asyncio
import itertools
import statistics
import time

from benchmarks.features.seeding import Journal, seed, session_id
from benchmarks.features.timing import p99
from benchmarks.rig import PATIENCE, Rig
from benchmarks.server import Server
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "loops", (100, 1_000), (20, 200)
PERIOD_SECONDS = 3600
LEAD_SECONDS = 5  # to fill the store and start the server


async def measure(rig: Rig, size: int) -> dict[str, float]:
    server, due = Server(rig), int(time.time()) + LEAD_SECONDS
    journal = Journal(server, time_ms=(due - PERIOD_SECONDS) * 1000).loop(PERIOD_SECONDS)
    await seed(server, itertools.repeat(journal, size))

    async def lateness_ms(index: int) -> dict[str, int]:
        after_seq = journal.state.last_seq
        request = pb.ListEventsRequest(session_id=session_id(index), after_seq=after_seq)
        while True:
            events = (await server.stub.ListEvents(request)).events
            if any(e.turn_finished.result.status == pb.TURN_STATUS_COMPLETED for e in events):
                return {e.WhichOneof("kind"): e.time.ToMilliseconds() - due * 1000 for e in events}
            await asyncio.sleep(0.2)

    async with server, asyncio.timeout(PATIENCE):
        await server.run_turn("")
        assert time.time() < due, "the server started too late"
        before = server.cpu_seconds()
        # The last to wake comes first, so that reading does not compete with the others.
        await lateness_ms(size - 1)
        figures = {"server CPU until the last ends: ms": (server.cpu_seconds() - before) * 1e3}
        samples = [await lateness_ms(index) for index in reversed(range(size))]
    for name, kind in {"starts": "turn_started", "ends": "turn_finished"}.items():
        late = [sample[kind] for sample in samples]
        figures[f"iteration {name} after: median ms"] = statistics.median(late)
        figures[f"iteration {name} after: p99 ms"] = p99(late)
    return figures
