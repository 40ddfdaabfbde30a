"""Moves a SQLite store to PostgreSQL, in one transaction."""

from collections.abc import AsyncIterator

from sojourn_server.config import Config
from sojourn_server.errors import StartupError
from sojourn_server.store.database import Row
from sojourn_server.store.maintenance.postgres import without_servers
from sojourn_server.store.maintenance.progress import Advance, Progress
from sojourn_server.store.maintenance.view import View, held, open_view
from sojourn_server.store.schema import NEW_LINEAGE
from sojourn_server.store.store import is_postgres

_TABLES = """SELECT name FROM sqlite_master WHERE type = 'table'
    AND name NOT IN ('nodes', 'leases', 'reserves')
    AND name NOT IN ('workers', 'worker_offers', 'worker_stragglers')
    AND name != 'lineage' AND name NOT LIKE 'sqlite%'"""
# A position counts commits in SQLite and transactions in PostgreSQL. 0 is before them all.
_COLUMNS = {"notices": "session, tenant, 0"}


async def copy(config: Config, url: str, progress: Progress) -> dict[str, int]:
    """Returns how many rows each table had."""
    if is_postgres(config.store) or not url.startswith("postgres") or not is_postgres(url):
        raise StartupError("a copy goes from a SQLite store to a postgresql:// URL")
    # Holding the store keeps a server from acknowledging what the copy would lack.
    async with held(config), open_view(config) as source, without_servers(url) as target:
        counts = {}
        for (table,) in await source.fetch(_TABLES):
            if await target.fetchval(f"SELECT EXISTS (SELECT FROM {table})"):
                raise StartupError(f"the PostgreSQL store is not empty: it has rows in {table}")
            ((counts[table],),) = await source.fetch(f"SELECT count(*) FROM {table}")
        with progress("Rows", sum(counts.values())) as advance:
            for table in counts:
                await target.copy_records_to_table(table, records=_rows(source, table, advance))
                await target.execute(f"ANALYZE {table}")
        await target.execute(NEW_LINEAGE)
    return counts


async def _rows(source: View, table: str, advance: Advance) -> AsyncIterator[Row]:
    async for row in source.stream(f"SELECT {_COLUMNS.get(table, '*')} FROM {table}"):
        yield row
        advance(1)
