"""One user's conversations among a thousand users'. A page has 20.

PostgreSQL is measured too where there is one: `python -m tests.postgres make bench-features`.
"""

import itertools
from typing import Any

from benchmarks.features.seeding import Journal, seed
from benchmarks.features.timing import median_ms
from benchmarks.rig import Rig
from benchmarks.server import Server
from sojourn import v1 as pb
from tests import postgres

UNIT, SIZES, QUICK = "sessions", (1_000, 1_000_000), (1_000, 10_000)
SAMPLES, PAGE = 50, 20
_SECTIONS = '[agents.rare]\nmodel = "bench:fake"\n'


async def measure(rig: Rig, size: int) -> dict[str, float]:
    figures = await _measure(Server(rig, sections=_SECTIONS), size, "SQLite")
    if postgres.URL:
        with postgres.schema() as url:
            server = Server(rig, f'store = "{url}"', _SECTIONS)
            figures |= await _measure(server, size, "PostgreSQL")
    return figures


async def _measure(server: Server, size: int, store: str) -> dict[str, float]:
    title = {"title": "A refund for order 7"}
    long = Journal(server, owner="long", annotations=title, agent={"name": "rare"})
    for _ in range(90):
        long.turn()
    others = [Journal(server, owner=f"user-{n}", annotations=title).turn() for n in range(1000)]
    usual = Journal(server, owner="usual", annotations=title).turn()
    journals = itertools.chain([long] * PAGE, [usual] * 10 * PAGE, itertools.cycle(others))
    # A session that is running, or was when its server died, has no snapshot of its latest events.
    await seed(server, itertools.islice(journals, size), without_snapshot=[long])

    async def page(**wanted: Any) -> Any:
        return await server.stub.ListSessions(pb.ListSessionsRequest(page_size=PAGE, **wanted))

    async def list_ms(samples: int = SAMPLES, **wanted: Any) -> float:
        titles = [each.annotations["title"] for each in (await page(**wanted)).sessions]
        assert titles == [title["title"]] * PAGE
        return await median_ms(lambda: page(**wanted), samples)

    async with server:
        token = (await page(owner="usual")).next_page_token
        figures = {
            "the first page": await list_ms(owner="usual"),
            "the next page": await list_ms(owner="usual", page_token=token),
            "sessions of 450 events with no snapshot": await list_ms(owner="long"),
            "those in full": await list_ms(3, owner="long", full=True),
            "a usual page in full": await list_ms(owner="usual", full=True),
            "the newest of one agent": await list_ms(agent="default"),
        }
    return {f"{store}, {name}: ms": figure for name, figure in figures.items()}
