"""Finding one conversation of a hundred days'. Each has two turns, and one in 1,000 has failed.

PostgreSQL is measured too where there is one: `python -m tests.postgres make bench-features`.
"""

import time
from typing import Any

from benchmarks.features.seeding import Journal, seed
from benchmarks.rig import Rig
from benchmarks.server import Server
from sojourn import v1 as pb
from sojourn_server.clock import now_ms
from sojourn_server.core.units import timestamp
from tests import postgres

UNIT, SIZES, QUICK = "sessions", (10_000, 1_000_000), (2_000,)
DAYS, DAY_MS, RARE = 100, 86_400_000, 1000
COMPLAINT = "Why was my refund denied?"


async def measure(rig: Rig, size: int) -> dict[str, float]:
    figures = await _measure(Server(rig), size, "SQLite")
    if postgres.URL:
        with postgres.schema() as url:
            figures |= await _measure(Server(rig, f'store = "{url}"'), size, "PostgreSQL")
    return figures


async def _measure(server: Server, size: int, store: str) -> dict[str, float]:
    starts = [now_ms() - (DAYS - day) * DAY_MS for day in range(DAYS)]
    usual = [Journal(server, time_ms=start).turn().turn() for start in starts]
    failed = Journal(server, time_ms=starts[0]).turn().failed_turn("REFUSED")
    wanted = Journal(server, time_ms=starts[-2], owner="ann").turn(COMPLAINT).turn()
    wanted.submit(feedback={"turn": 1, "rating": pb.RATING_BAD})
    journals = [usual[n * DAYS // size] if n % RARE else failed for n in range(size)]
    journals[size * (DAYS - 2) // DAYS + 1] = wanted
    await seed(server, journals)
    day = {"start_time": timestamp(starts[-2]), "end_time": timestamp(starts[-1])}
    figures: dict[str, float] = {}

    async def walk(name: str, expected: int, **fields: Any) -> None:
        """Goes through every page, of a search if it is given a query."""
        rpc, items = (
            ("SearchSessions", "matches") if "query" in fields else ("ListSessions", "sessions")
        )
        request, found, took = getattr(pb, f"{rpc}Request")(**fields), 0, list[float]()
        while not took or request.page_token:
            began = time.perf_counter()
            page = await getattr(server.stub, rpc)(request)
            took.append((time.perf_counter() - began) * 1e3)
            found += len(getattr(page, items))
            request.page_token = page.next_page_token
        assert found == expected, (name, found)
        figures[f"{store}, {name}: ms"] = sum(took)
        figures[f"{store}, {name}, its slowest page: ms"] = max(took)

    async with server:
        await walk("list the rated bad", 1, feedback=pb.FEEDBACK_FILTER_BAD)
        await walk("list the refused", journals.count(failed), failure="REFUSED")
        await walk("list any failure of one day", 0, failure="any", **day)
        await walk("search one owner", 1, query="refund denied", owner="ann")
        await walk("search one day", 1, query="refund denied", **day)
    return figures
