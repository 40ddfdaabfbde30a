"""One session that is sent a 5 MB image in each turn.

The figures are the server's CPU time, since most of the wall time goes to the model's parsing.
"""

import random

from benchmarks import meter
from benchmarks.rig import Rig
from benchmarks.script import CHAT, message
from benchmarks.server import Server

UNIT, SIZES, QUICK = "images", (2, 20), (2, 4)


def _image(index: int) -> dict[str, object]:
    data = b"\x89PNG" + random.Random(index).randbytes(5_000_000)
    return {"media_type": "image/png", "data": data}


async def measure(rig: Rig, size: int) -> dict[str, float]:
    async def turn_cpu_ms(*attachments: object) -> float:
        before = server.cpu_seconds()
        await stream.turn(message(CHAT), attachments=attachments)
        return (server.cpu_seconds() - before) * 1e3

    async with Server(rig) as server:
        await server.run_turn("")
        stream = await server.attach()
        turns_ms = [await turn_cpu_ms(_image(index)) for index in range(size)]
        return {
            "first turn: CPU ms": turns_ms[0],
            "last turn: CPU ms": turns_ms[-1],
            "then a turn of text: CPU ms": await turn_cpu_ms(),
            "images that the model got in it": str(await rig.ask_model("/latest")).count("base64,"),
            "database: MB": meter.sqlite_bytes(server.store) / 1e6,
            "peak RSS: MiB": meter.peak_rss_mib(server.pid),
        }
