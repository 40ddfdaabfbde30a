"""An item of a map, against a plain turn. The target is 1.5 plain turns or less, at any length.

The plain turns come 100 at a time, as the items do, and every reply has 20 tokens. Each item is an
object of about 80 bytes in the workflow's input.
"""

import json
import statistics

from benchmarks.features.scenarios.workflows import at_once, run_workflow
from benchmarks.features.timing import elapsed_ms
from benchmarks.rig import Rig
from benchmarks.server import Server, Stream

UNIT, SIZES, QUICK = "items", (200, 2000), (4,)
ROUNDS, WIDTH, PLAIN = 3, 100, "plain turn"
KINDS = {
    "function": 'python = "benchmarks.features.check:length"',
    "participant": 'participant = "default"\ntask = "hi"',
    "checked-participant": 'participant = "default"\ntask = "hi"\nchecks = ["passes"]',
}
SECTIONS = '[checks.passes]\npython = "benchmarks.features.check:passes"\n' + "".join(
    f'[workflows.{name}.steps.each]\nfor_each = "input"\n{keys}\n' for name, keys in KINDS.items()
)


async def one_round(
    server: Server, streams: list[Stream], size: int, title: str
) -> dict[str, float]:
    items = json.dumps([{"path": f"src/{n}.py", "change": "x" * 40} for n in range(size)])
    cpu, wall = {}, {}
    for name in (PLAIN, *KINDS):
        before = server.cpu_seconds()
        if name == PLAIN:
            count, work = len(streams), at_once(streams)
        else:
            count, work = size, run_workflow(server, name, f"{name}-{title}", items)
        wall[name] = await elapsed_ms(work) / count
        cpu[name] = (server.cpu_seconds() - before) * 1e3 / count
    figures = {}
    for clock, taken in (("CPU", cpu), ("wall", wall)):
        figures |= {f"{name}: {clock} ms each": ms for name, ms in taken.items()}
        figures |= {f"{name}: {clock} in plain turns": taken[name] / taken[PLAIN] for name in KINDS}
    return figures


async def measure(rig: Rig, size: int) -> dict[str, float]:
    async with Server(rig, sections=SECTIONS) as server:
        streams = [await server.attach() for _ in range(min(size, WIDTH))]
        await one_round(server, streams, len(streams), "warm-up")
        rounds = [await one_round(server, streams, size, str(index)) for index in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
