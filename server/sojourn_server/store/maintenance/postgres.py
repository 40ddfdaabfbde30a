"""Operators' own connections to PostgreSQL."""

import contextlib
from collections.abc import AsyncIterator

from sojourn_server.errors import StartupError
from sojourn_server.store.database import Damaged, Row
from sojourn_server.store.schema import NoStore, check_not_newer

try:
    import asyncpg

    from sojourn_server.store.postgres import FAILURES, Postgres, cause, check_escaping, shown
except ModuleNotFoundError:
    raise StartupError('PostgreSQL needs an extra: pip install ".[postgres]"') from None

_CONNECT_TIMEOUT = 5
_VERSION = "SELECT version FROM sojourn"
_LIVE_NODES = "SELECT count(*) FROM nodes WHERE expire_ms > extract(epoch FROM now()) * 1000"


@contextlib.asynccontextmanager
async def connected(url: str) -> AsyncIterator["asyncpg.Connection[asyncpg.Record]"]:
    """Unlike a server's, it lets a statement take as long as it needs."""
    try:
        try:
            check_escaping(url)
            connection = await asyncpg.connect(
                url, timeout=_CONNECT_TIMEOUT, server_settings={"synchronous_commit": "on"}
            )
        except ValueError:
            # The error's own text may quote the password.
            raise StartupError("that is no valid URL: percent-encode its password") from None
        try:
            yield connection
        finally:
            connection.terminate()
    except FAILURES as error:
        raise StartupError(f"cannot use the database {shown(url)}: {cause(error)}") from None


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
            raise StartupError(f"the database {shown(url)} is in use by a Sojourn server")
        yield connection


@contextlib.asynccontextmanager
async def postgres_view(url: str) -> AsyncIterator["_PostgresView"]:
    async with (
        connected(url) as connection,
        connection.transaction(isolation="repeatable_read", readonly=True),
    ):
        if not await connection.fetchval("SELECT to_regclass('sojourn') IS NOT NULL"):
            if not await connection.fetchval("SELECT current_schema"):
                raise StartupError(f"{shown(url)} has no schema that search_path names")
            tables = "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema"
            if await connection.fetchval(tables):
                raise StartupError(f"{shown(url)} is not a Sojourn database")
            raise NoStore(f"there is no store at {shown(url)}")
        check_not_newer(shown(url), version := await connection.fetchval(_VERSION))
        yield _PostgresView(connection, shown(url), version)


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
