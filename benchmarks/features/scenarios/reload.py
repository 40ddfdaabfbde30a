"""A reload that changes the agent of every hibernated session."""

import itertools

from benchmarks.features.seeding import Journal, seed, session_id
from benchmarks.features.timing import median_ms
from benchmarks.rig import Rig
from benchmarks.server import Server
from sojourn import v1 as pb

UNIT, SIZES, QUICK = "sessions", (1_000, 1_000_000), (1_000, 50_000)
SAMPLES = 20


async def measure(rig: Rig, size: int) -> dict[str, float]:
    server = Server(rig)
    await seed(server, itertools.repeat(Journal(server, {}).turn(), size))
    config, numbers = server.config.read_text(), itertools.count()

    async def reload() -> None:
        server.config.write_text(f'{config}instructions = "Revision {next(numbers)}."\n')
        (node,) = (await server.stub.ReloadConfig(pb.ReloadConfigRequest())).nodes
        assert node.changed == ["agents.default"], node

    async def reload_and_wake() -> None:
        await reload()
        await server.run_turn(session_id(next(numbers) % size))

    async with server:
        rss_mib, cpu_seconds = server.rss_mib(), server.cpu_seconds()
        return {
            "the first reload: ms": await median_ms(reload, 1),
            "a later reload: ms": await median_ms(reload, SAMPLES),
            "CPU for each: ms": (server.cpu_seconds() - cpu_seconds) * 1e3 / (SAMPLES + 1),
            "RSS added by them all: MiB": server.rss_mib() - rss_mib,
            "a reload, and a turn that wakes a session: ms": await median_ms(
                reload_and_wake, SAMPLES
            ),
        }
