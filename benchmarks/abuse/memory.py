"""Whether a server gives its memory back, and whether it keeps to the same amount over time."""

import asyncio
import functools
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable

from benchmarks.abuse.caller import Caller, calls, outcome, tally
from benchmarks.abuse.cases.files import archive, image
from benchmarks.abuse.site import Site
from benchmarks.table import number, table

_AT_ONCE = 4
_HIBERNATE_AFTER = 30
_MOST_KEPT = 0.1
"""The share of the sessions' bytes that may stay, and by which a soak's memory may grow."""
_SESSION_BYTES = 400_000


async def hibernation(sessions: int = 2000) -> tuple[str, bool]:
    async with Site.open() as site:
        caller, waiting, got = site.caller("abuser"), iter(range(sessions)), []

        async def fill() -> None:
            for index in waiting:
                text = f"{index} " + "word " * (_SESSION_BYTES // 5)
                got.append(await outcome(caller.turn(text, agent="roomy")))

        await caller.turn()
        before = site.server.rss_mib()
        await asyncio.gather(*(fill() for _ in range(_AT_ONCE)))
        await asyncio.sleep(_HIBERNATE_AFTER + 5)
        after = site.server.rss_mib()
        rows = [
            [f"{sessions:,} sessions of 400 KB", "At the start, MiB", "Peak", "Hibernated"],
            [tally(got), *map(number, (before, site.peak_mib, after))],
        ]
        given_back = after - before <= sessions * _SESSION_BYTES / 2**20 * _MOST_KEPT
        return table(rows), given_back and set(got) == {"done"}


async def _mixed_life(caller: Caller, index: int) -> list[str]:
    """One session's life, with a little of everything. Every other one is left to hibernate."""
    name, fork, copy = f"s{index}", f"fork{index}", f"copy{index}"
    await caller.CreateSession(session_id=name, agent={"name": "tools"})
    watch = caller.WatchSession(session_id=name)
    turn = functools.partial(caller.turn, session_id=name, agent="tools")
    steps: list[Callable[[], Awaitable[object]]] = [
        lambda: turn("hi"),
        lambda: turn(calls("read", 3, words=20_000)),
        lambda: turn("Look.", files=[image(index, 100_000), archive(index, 10_000)]),
        lambda: turn([{"tokens": 20, "gap_ms": 5}]),
        lambda: caller.turn(calls("boss", 2, task="hi"), agent="boss"),
        lambda: caller.turn(calls("recall", query="fact"), agent="mindful"),
        lambda: caller.SearchSession(session_id=name, query="word"),
        lambda: caller.ListSessions(page_size=10),
        lambda: caller.ForkSession(session_id=name, new_session_id=fork),
        lambda: caller.DeleteSession(session_id=fork),
    ]
    got = [await outcome(step()) for step in steps]
    got.append(await outcome(caller.import_(await caller.export(name), copy)))
    watch.cancel()
    for doomed in [copy, name][: 1 + index % 2]:
        got.append(await outcome(caller.DeleteSession(session_id=doomed)))
    return got


async def soak(minutes: float) -> tuple[str, bool]:
    """The load is paced, so that as many sessions are awake at its end as early on."""
    async with Site.open() as site:
        callers = [site.caller("abuser"), site.caller("abuser")]
        samples, got, counter = list[float](), list[str](), itertools.count()
        ends = time.monotonic() + minutes * 60

        async def live(caller: Caller) -> None:
            while time.monotonic() < ends:
                life, _ = await asyncio.gather(_mixed_life(caller, next(counter)), asyncio.sleep(1))
                got.extend(life)

        async def sample() -> None:
            while time.monotonic() < ends:
                samples.append(site.server.rss_mib())
                await asyncio.sleep(0.25)

        await asyncio.gather(sample(), *map(live, callers * 2))
        fifth, window = len(samples) // 5, max(1, len(samples) // 30)
        early = statistics.median(samples[fifth - window : fifth])
        late = statistics.median(samples[-window:])
        rows = [
            ["Mixed calls", f"At {minutes / 5:g} min, MiB", f"At {minutes:g} min", "Growth"],
            [tally(got), number(early), number(late), f"{late / early - 1:+.1%}"],
        ]
        return table(rows), late <= early * (1 + _MOST_KEPT) and set(got) == {"done"}
