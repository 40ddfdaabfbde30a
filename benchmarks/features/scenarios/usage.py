"""A month's totals, over the calls of one tenant with one owner for every ten calls.

PostgreSQL is measured too where there is one: `python -m tests.postgres make bench-features`.
"""

import datetime
import functools

import sojourn
from benchmarks.features.timing import elapsed_ms, median_ms
from benchmarks.rig import Rig
from benchmarks.server import Server
from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.store import Store
from sojourn_server.store.ledger import MOVE
from sojourn_server.store.totals import DAY_MS
from tests import postgres

UNIT, SIZES, QUICK = "calls", (10_000, 1_000_000), (1_000, 20_000)
_FIRST = datetime.datetime(2026, 6, 1, tzinfo=datetime.UTC)
_BATCH = 50_000
_CALLS = """WITH RECURSIVE calls(n) AS (
        SELECT CAST({first} AS BIGINT) UNION ALL SELECT n + 1 FROM calls WHERE n < {last})
    INSERT INTO ledger_recent SELECT 'default', {start_ms} + n * {step_ms}, n,
        'user-' || (n * 7919 % {owners}), 'session-' || (n / 5), 'agent-' || (n % 3),
        'bench:model-' || (n % 4), 'reply', 0, 2000, 300, 1000, 0, 0, 5000000, 1, NULL FROM calls"""


async def _seed(server: Server, size: int) -> None:
    store = await Store.open(load(server.config))
    month = {"start_ms": round(_FIRST.timestamp()) * 1000, "step_ms": 30 * DAY_MS // size}
    for first in range(0, size, _BATCH):
        sql = _CALLS.format(
            first=first, last=min(first + _BATCH, size) - 1, owners=size // 10, **month
        )
        await store.database.transact([(each, [()]) for each in (sql, *MOVE)])
    if store.leases.shared:
        # PostgreSQL would have done this by itself in the course of a month.
        await store.database.fetch("VACUUM ANALYZE")
    await store.close()


async def _on(server: Server, name: str, size: int) -> dict[str, float]:
    await _seed(server, size)

    async def first_page(by: list[str], hours_off: int) -> None:
        request = pb.ListUsageRequest(by=by)
        request.start_time.FromDatetime(_FIRST + datetime.timedelta(hours=hours_off))
        request.end_time.FromDatetime(_FIRST + datetime.timedelta(days=30, hours=-hours_off))
        assert (await server.stub.ListUsage(request)).totals[0].calls

    async def every_owner() -> None:
        async with sojourn.AsyncClient(server.address) as client:
            assert sum([total.calls async for total in client.usage("owner")]) == size

    asked = {
        "by tenant": (["tenant"], 0),
        "by day, agent and model": (["day", "agent", "model"], 0),
        "by model, in another time zone": (["model"], 2),
        "a page of 1,000 owners": (["owner"], 0),
        "a page by owner and model": (["owner", "model"], 0),
    }
    async with server:
        figures = {
            f"{name}, {what}: ms": await median_ms(functools.partial(first_page, *how), 3)
            for what, how in asked.items()
        }
        return figures | {f"{name}, every owner: ms": await elapsed_ms(every_owner())}


async def measure(rig: Rig, size: int) -> dict[str, float]:
    figures = await _on(Server(rig), "SQLite", size)
    if postgres.URL:
        with postgres.schema() as url:
            figures |= await _on(Server(rig, f'store = "{url}"'), "PostgreSQL", size)
    return figures
