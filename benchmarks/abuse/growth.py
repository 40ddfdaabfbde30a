"""How the server's CPU time and memory grow when an input is ten times as large."""

import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from benchmarks import meter
from benchmarks.abuse.caller import Caller, calls, outcome
from benchmarks.abuse.cases.files import archive, image
from benchmarks.abuse.cases.history import long_export
from benchmarks.abuse.site import Site
from benchmarks.table import number, table

Work = Callable[[], Awaitable[Any]]
Prepare = Callable[[Caller, int], Awaitable[Work]]
_MOST_GROWTH = 15
# Below these, a figure is mostly noise, and would make any ratio look large.
_LEAST_MS, _LEAST_MIB = 10, 4


def _turn(fields: Callable[[int], dict[str, Any]]) -> Prepare:
    async def prepare(caller: Caller, size: int) -> Work:
        return lambda: caller.turn(**fields(size))

    return prepare


def _typed(size: int) -> dict[str, Any]:
    schema = {"properties": {f"p{n}": {"type": "integer"} for n in range(size)}}
    return {"say": [{"text": "{}"}], "options": {"output_schema_json": json.dumps(schema)}}


async def _search(caller: Caller, size: int) -> Work:
    await caller.turn(calls("read", words=size // 5), "s", "tools")
    return lambda: caller.SearchSession(session_id="s", query="absent")


async def _import(caller: Caller, size: int) -> Work:
    pieces = await long_export(caller, size)
    return lambda: caller.import_(pieces)


def _on_events(act: Callable[[Caller], Awaitable[Any]]) -> Prepare:
    async def prepare(caller: Caller, size: int) -> Work:
        await caller.import_(await long_export(caller, size), "s")
        return lambda: act(caller)

    return prepare


# Each input, with the larger of its two sizes.
INPUTS: dict[str, tuple[int, Prepare]] = {
    "Bytes of a message": (
        20_000_000,
        _turn(lambda n: {"say": "word " * (n // 5), "agent": "roomy"}),
    ),
    "Bytes of an image": (20_000_000, _turn(lambda n: {"files": [image(size=n)]})),
    "Attachments": (100, _turn(lambda n: {"files": [archive(k, 50_000) for k in range(n)]})),
    "Bytes of a result": (
        30_000_000,
        _turn(lambda n: {"say": calls("read", words=n // 5), "agent": "tools"}),
    ),
    "Pieces of a reply": (100_000, _turn(lambda n: {"say": [{"tokens": n}]})),
    "Calls in a reply": (1000, _turn(lambda n: {"say": calls("add", n, a=1, b=2)})),
    "Properties of a schema": (2000, _turn(_typed)),
    "Bytes searched": (30_000_000, _search),
    "Events imported": (50_000, _import),
    "Events forked": (50_000, _on_events(lambda caller: caller.ForkSession(session_id="s"))),
    "Events exported": (50_000, _on_events(lambda caller: caller.export("s"))),
    "Events deleted": (50_000, _on_events(lambda caller: caller.DeleteSession(session_id="s"))),
}


async def _cost(prepare: Prepare, size: int) -> tuple[str, float, float]:
    async with Site.open() as site:
        caller, pid = site.caller("abuser"), site.server.pid
        await caller.turn()
        work = await prepare(caller, size)
        # This resets the peak, so that the preparation's does not count.
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        seconds, mib = site.server.cpu_seconds(), site.server.rss_mib()
        got = await outcome(work())
        return got, (site.server.cpu_seconds() - seconds) * 1e3, meter.peak_rss_mib(pid) - mib


async def growth() -> tuple[str, bool]:
    rows, linear = [["Input", "Sizes", "Got", "CPU, ms", "Times", "Memory, MiB", "Times"]], True
    for name, (size, prepare) in INPUTS.items():
        _, small_ms, small_mib = await _cost(prepare, size // 10)
        got, ms, mib = await _cost(prepare, size)
        slower, larger = ms / max(small_ms, _LEAST_MS), mib / max(small_mib, _LEAST_MIB)
        linear &= got == "done" and max(slower, larger) <= _MOST_GROWTH
        times = [f"{number(small_ms)} and {number(ms)}", f"{slower:.1f}"]
        sizes = [f"{number(small_mib)} and {number(mib)}", f"{larger:.1f}"]
        rows.append([name, f"{size // 10:,} and {size:,}", got, *times, *sizes])
    return table(rows), linear
