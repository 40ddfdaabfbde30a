"""The store on PostgreSQL, which any number of servers share."""

import asyncio
import contextlib
import functools
import itertools
import re
import secrets
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

import asyncpg

from sojourn_server.errors import StartupError
from sojourn_server.store import schema
from sojourn_server.store.database import Conflict, Damaged, Row, StoreError, Unwritable, Write
from sojourn_server.store.postgres_url import PostgresUrl, read_url
from sojourn_server.turnstile import aside

if TYPE_CHECKING:
    from asyncpg.pool import PoolConnectionProxy

    Connection = asyncpg.Connection[asyncpg.Record] | PoolConnectionProxy[asyncpg.Record]

FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)
# Nodes insert and sweep the blobs that sessions share. Whichever loses has written nothing.
_LOST_RACE = asyncpg.ForeignKeyViolationError, asyncpg.DeadlockDetectedError
_RACE_RETRIES = 2
_CONNECTIONS = 6
_CONNECT_TIMEOUT = 5
_TIMEOUT = 30
_CONVERSION_POLL = 0.5
_MIGRATION_LOCK = 0x534A524E


class Postgres:
    # A transaction's id is not its place in commit order, so readers stop short of the oldest
    # one that is still open.
    next_position = "pg_current_xact_id()::text::bigint"
    horizon = "pg_snapshot_xmin(pg_current_snapshot())::text::bigint"
    # With "=", the planner may walk the primary key instead, and guess that matches come soon.
    equals = "{0} BETWEEN ? AND ?"
    one_at_a_time: Sequence[Write] = (("UPDATE sojourn SET version = version", [()]),)

    def __init__(self, url: str) -> None:
        self.url = read_url(url)
        self.name = f"sojourn-{secrets.token_hex(8)}"
        self.node = 0
        """Once set, a transaction commits only while this node is in the `nodes` table."""
        self.fenced_node = 0
        """The last id that was found missing there."""
        # A commit that the database has not synced would break the promise of an ack.
        self.settings = {"application_name": self.name, "synchronous_commit": "on"}
        self._pool: asyncpg.Pool[asyncpg.Record]
        self._opened: weakref.WeakSet[asyncpg.Connection[asyncpg.Record]] = weakref.WeakSet()

    @classmethod
    async def open(cls, url: str) -> "Postgres":
        self = cls(url)
        try:
            async with contextlib.AsyncExitStack() as stack:
                self._pool = await asyncpg.create_pool(
                    self.url.dsn,
                    # With a minimum, the pool logs a traceback for each failure to reconnect.
                    min_size=0,
                    max_size=_CONNECTIONS,
                    timeout=self.url.connect_timeout,
                    command_timeout=_TIMEOUT,
                    server_settings=self.settings,
                    init=self._note,
                    reset=_keep_as_is,
                )
                stack.callback(self._pool.terminate)
                async with self._pool.acquire() as connection, connection.transaction():
                    await _prepare(connection, self.url.shown)
                stack.pop_all()
        except (*FAILURES, ValueError) as error:
            raise unusable(self.url, error) from None
        return self

    async def _note(self, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        self._opened.add(connection)

    def hang_up(self) -> None:
        """Fails what is under way. What comes next gets a new connection."""
        for connection in list(self._opened):
            connection.terminate()

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator["Connection"]:
        try:
            async with self._pool.acquire(timeout=_TIMEOUT) as connection:
                yield connection
        except asyncpg.UniqueViolationError as error:
            raise Conflict(cause(error)) from None
        except (asyncpg.DataError, asyncpg.ProgramLimitExceededError) as error:
            raise Unwritable(cause(error)) from None
        except (asyncpg.DataCorruptedError, asyncpg.IndexCorruptedError) as error:
            raise Damaged(cause(error)) from None
        except FAILURES as error:
            raise StoreError(cause(error)) from None

    async def fetch(self, sql: str, *parameters: object) -> Sequence[Row]:
        async def read() -> Sequence[Row]:
            async with self.connection() as connection:
                return [tuple(row) for row in await connection.fetch(_numbered(sql), *parameters)]

        # All tenants share the connections.
        return await aside(read())

    async def transact(self, writes: Sequence[Write], *, erasing: bool = False) -> None:
        async with self.connection() as connection:
            node = self.node
            for _ in range(_RACE_RETRIES):
                with contextlib.suppress(*_LOST_RACE):
                    return await self._transact(connection, node, writes)
            return await self._transact(connection, node, writes)

    async def _transact(self, connection: "Connection", node: int, writes: Sequence[Write]) -> None:
        # The fence. The row's lock lasts to the commit, so a node cannot be struck off
        # while it writes, and cannot write once it has been.
        fence = f"; SELECT FROM nodes WHERE id = {node} FOR KEY SHARE" if node else ""
        try:
            if await connection.execute("BEGIN" + fence) == "SELECT 0":
                self.fenced_node = node
                raise StoreError("this node was taken for dead, and is joining again")
            for sql, rows in writes:
                if rows:
                    await connection.executemany(_numbered(sql), rows)
            await connection.execute("COMMIT")
        except BaseException:
            with contextlib.suppress(*FAILURES):
                await connection.execute("ROLLBACK", timeout=_CONNECT_TIMEOUT)
            raise

    async def scrub(self) -> bool:
        """PostgreSQL's own vacuum does this, in its own time."""
        return True

    @contextlib.asynccontextmanager
    async def converting(self) -> AsyncIterator[None]:
        lock = f"({_MIGRATION_LOCK}, 'sojourn'::regclass::oid::int)"
        async with self.connection() as connection:
            # Waiting in the statement would run into its time limit.
            while not await connection.fetchval(f"SELECT pg_try_advisory_lock{lock}"):
                await asyncio.sleep(_CONVERSION_POLL)
            try:
                yield
            finally:
                await connection.execute(f"SELECT pg_advisory_unlock{lock}")

    async def announce(self, address: str) -> None:
        """The `nodes` table does."""

    async def close(self) -> None:
        with contextlib.suppress(*FAILURES):
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                await self._pool.close()
        self._pool.terminate()


def unusable(url: PostgresUrl, error: Exception) -> StartupError:
    why = "it did not answer in time" if isinstance(error, TimeoutError) else cause(error)
    return StartupError(f"cannot use the database {url.shown}: {why}{url.explain(error)}")


def cause(error: Exception) -> str:
    """Without the detail lines, which can quote what was being written."""
    return str(error).partition("\n")[0] or type(error).__name__


async def _keep_as_is(_: object) -> None:
    """Nothing here changes a connection, so the pool's reset would be a wasted round trip."""


@functools.lru_cache(maxsize=1024)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


async def _prepare(connection: "Connection", name: str) -> None:
    await connection.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    if await connection.fetchval("SHOW server_encoding") != "UTF8":
        raise StartupError(f"{name} must use the encoding UTF8")
    if await connection.fetchval("SELECT current_schema") is None:
        raise StartupError(f"{name} lacks the schema that search_path names: create it first")
    if not await connection.fetchval("SELECT to_regclass('sojourn') IS NOT NULL"):
        if await connection.fetchval(
            "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema"
        ):
            raise StartupError(
                f"{name} is not a Sojourn database: give Sojourn a database of its own, "
                "or an empty schema with ?search_path=NAME"
            )
        await connection.execute("CREATE TABLE sojourn (version INTEGER, secret TEXT)")
        await connection.execute("INSERT INTO sojourn VALUES (0, $1)", secrets.token_hex(32))
    version = await connection.fetchval("SELECT version FROM sojourn")
    schema.check_not_newer(name, version)
    dialect = {"int64": "BIGINT", "bytes": "BYTEA", "clustered": ""}
    for reached, statements in schema.migrations_after(version, **dialect):
        await connection.execute(";".join([*statements, f"UPDATE sojourn SET version = {reached}"]))
    if version < len(schema.MIGRATIONS):
        await connection.execute(schema.FIRST_EVENTS)
