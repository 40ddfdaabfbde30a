"""A store of hibernated sessions, with one turn each. A listing asks for ten."""

import itertools
import random
from typing import Any

from benchmarks import meter
from benchmarks.features.seeding import Journal, seed, session_id
from benchmarks.features.timing import median_ms
from benchmarks.rig import Rig
from benchmarks.server import Server
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "sessions", (1_000, 1_000_000), (1_000, 50_000)
SAMPLES = 50


async def measure(rig: Rig, size: int) -> dict[str, float]:
    server = Server(rig)
    oldest = Journal(server, {"app": "shop", "ticket": "7"}).turn()
    teams = [Journal(server, {"app": "shop", "team": str(team)}).turn() for team in range(100)]
    await seed(server, itertools.islice(itertools.chain([oldest], itertools.cycle(teams)), size))
    sleepers = map(session_id, random.Random(0).sample(range(size), SAMPLES))

    async def wake() -> None:
        await server.run_turn(next(sleepers))

    async def list_ms(found: int, **wanted: Any) -> float:
        async def list_sessions() -> None:
            page = await server.stub.ListSessions(pb.ListSessionsRequest(page_size=10, **wanted))
            assert len(page.sessions) == found, page

        return await median_ms(list_sessions, SAMPLES)

    common, failed = {"app": "shop"}, pb.SESSION_STATUS_ERROR
    async with server:
        return {
            "database: MB": meter.sqlite_bytes(server.store) / 1e6,
            "start to ready: ms": server.ready_seconds * 1e3,
            "RSS at the start: MiB": server.rss_mib(),
            "list the newest: ms": await list_ms(10),
            "by a label of one in 100: ms": await list_ms(10, metadata={"team": "0"}),
            "by a common and a rare label: ms": await list_ms(1, metadata=common | {"ticket": "7"}),
            "by a status that none has: ms": await list_ms(0, status=failed),
            "by that and a common label: ms": await list_ms(0, status=failed, metadata=common),
            "wake and run a turn: ms": await median_ms(wake, SAMPLES),
            "RSS at the end: MiB": server.rss_mib(),
        }
