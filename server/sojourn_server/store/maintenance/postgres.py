"""Operators' own connections to PostgreSQL."""

import contextlib
from collections.abc import AsyncIterator

from sojourn_server.errors import StartupError
from sojourn_server.store.database import Damaged, Row
from sojourn_server.store.postgres_url import read_url
from sojourn_server.store.schema import NoStore, check_not_newer

try:
    import asyncpg

    from sojourn_server.store.postgres import FAILURES, Postgres, cause, unusable
except ModuleNotFoundError:
    raise StartupError('PostgreSQL needs an extra: pip install ".[postgres]"') from None

_VERSION = "SELECT version FROM sojourn"
_LIVE_NODES = "SELECT count(*) FROM nodes WHERE expire_ms > extract(epoch FROM now()) * 1000"


@contextlib.asynccontextmanager
async def connected(url: str) -> AsyncIterator["asyncpg.Connection[asyncpg.Record]"]:
    """Unlike a server's, it lets a statement take as long as it needs."""
    read = read_url(url)
    try:
        connection = await asyncpg.connect(
            read.dsn, timeout=read.connect_timeout, server_settings={"synchronous_commit": "on"}
        )
    except (*FAILURES, ValueError) as error:
        raise unusable(read, error) from None
    try:
        yield connection
    except FAILURES as error:
        raise unusable(read, error) from None
    finally:
        connection.terminate()


@contextlib.asynccontextmanager
async def without_servers(url: str) -> AsyncIterator["asyncpg.Connection[asyncpg.Record]"]:
    """One transaction on a store, made if need be, that no node can join or write to meanwhile."""
    await (await Postgres.open(url)).close()
    async with connected(url) as connection, connection.transaction():
        try:
            await connection.execute("LOCK TABLE nodes IN EXCLUSIVE MODE NOWAIT")
            in_use = await connection.fetchval(_LIVE_NODES)
        except asyncpg.LockNotAvailableError:
            in_use = True
        if in_use:
            raise StartupError(f"the database {read_url(url).shown} is in use by a Sojourn server")
        yield connection


@contextlib.asynccontextmanager
async def postgres_view(url: str) -> AsyncIterator["_PostgresView"]:
    shown = read_url(url).shown
    async with (
        connected(url) as connection,
        connection.transaction(isolation="repeatable_read", readonly=True),
    ):
        if not await connection.fetchval("SELECT to_regclass('sojourn') IS NOT NULL"):
            if not await connection.fetchval("SELECT current_schema"):
                raise StartupError(f"{shown} has no schema that search_path names")
            tables = "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema"
            if await connection.fetchval(tables):
                raise StartupError(f"{shown} is not a Sojourn database")
            raise NoStore(f"there is no store at {shown}")
        check_not_newer(shown, version := await connection.fetchval(_VERSION))
        yield _PostgresView(connection, shown, version)


class _PostgresView:
    shared = True

    def __init__(
        self, connection: "asyncpg.Connection[asyncpg.Record]", name: str, version: int
    ) -> None:
        self._connection = connection
        self.name = name
        self.version = version

    async def fetch(self, sql: str, *parameters: object) -> list[Row]:
        return [tuple(row) for row in await self._connection.fetch(sql, *parameters)]

    @contextlib.asynccontextmanager
    async def apart(self) -> AsyncIterator[None]:
        try:
            async with self._connection.transaction():
                yield
        except (asyncpg.DataCorruptedError, asyncpg.IndexCorruptedError) as error:
            raise Damaged(cause(error)) from None

    async def stream(self, sql: str, *parameters: object, batch: int = 64) -> AsyncIterator[Row]:
        async for row in self._connection.cursor(sql, *parameters, prefetch=batch):
            yield tuple(row)
