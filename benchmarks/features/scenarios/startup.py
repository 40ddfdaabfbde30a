"""From a new process to its first answer."""

import statistics

from benchmarks.features.timing import elapsed_ms, median_ms
from benchmarks.rig import Rig
from benchmarks.server import Server

UNIT, SIZES, QUICK = "agents in the config", (1, 100), (1,)
STARTS = 5


async def measure(rig: Rig, size: int) -> dict[str, float]:
    async def show_help() -> None:
        assert await (await rig.spawn(["sojourn", "--help"])).wait() == 0

    agents = "".join(f'[agents.a{index}]\nmodel = "bench:fake"\n' for index in range(1, size))
    ready, first_turn = [], []
    for _ in range(STARTS):
        async with Server(rig, sections=agents) as server:
            ready.append(server.ready_seconds * 1e3)
            first_turn.append(await elapsed_ms(server.run_turn("")))
    return {
        "`sojourn --help`: ms": await median_ms(show_help, STARTS),
        "`sojourn serve` to ready: ms": statistics.median(ready),
        "its first turn: ms": statistics.median(first_turn),
    }
