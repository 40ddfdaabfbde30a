"""Leases on PostgreSQL.

A node has one row in `nodes`, whose expiry it keeps moving on, and one in `leases` for each
session that it has in memory. Whoever finds a node expired deletes its row. That one deletion
frees all of its leases and fences its writes, so nodes need no protocol of their own.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

import asyncpg

from sojourn_server import background, clock
from sojourn_server.store.database import StoreError
from sojourn_server.store.leases import Elsewhere, Leases
from sojourn_server.store.postgres import FAILURES, Postgres, cause
from sojourn_server.store.writer import Writer

if TYPE_CHECKING:
    from sojourn_server.store.postgres import Connection

_NOW_MS = "(extract(epoch FROM clock_timestamp()) * 1000)::bigint"
_BEATS_PER_LEASE = 10
_LISTEN_TIMEOUT = 10
_CLAIM = """WITH held AS (
        INSERT INTO leases VALUES (?, ?, ?)
        ON CONFLICT (tenant, id) DO UPDATE SET node = leases.node RETURNING node
    ) SELECT node, coalesce((SELECT address FROM nodes WHERE id = node), '') FROM held"""
_RELEASE = """DELETE FROM leases WHERE node = ?
    AND (tenant, id) IN (SELECT * FROM unnest(CAST(? AS TEXT[]), CAST(? AS TEXT[])))"""
_SET_REVISIONS = "UPDATE nodes SET revisions = {} WHERE id = {}"
# The database may not have seen this node's connections break, and would keep their locks.
_END_ORPHANS = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = current_setting('application_name')
    AND xact_start < now() - make_interval(secs => $1)"""
log = logging.getLogger(__name__)


def _entry(agent: str, revision: str) -> str:
    return f"[{agent} {revision}]"


class Cluster(Leases):
    shared = True

    def __init__(self, database: Postgres, writer: Writer, lease_seconds: float) -> None:
        self._writer = writer
        self._database = database
        self._lease = lease_seconds
        self._address = ""
        self._revisions = self._stored_revisions = ""
        self._task: asyncio.Task[None] | None = None
        # This is a time on the monotonic clock, which goes on while a process is frozen.
        self._safe_until = 0.0
        self._in_touch_since = 0.0
        self._renewed = asyncio.Event()
        self._to_release: set[tuple[str, str]] = set()
        self._releasing: set[tuple[str, str]] = set()
        self._released = asyncio.Event()
        self._announce = False
        self._listening = asyncio.Event()
        self._releaser: asyncio.Task[None] | None = None
        self._hear: Callable[[str], None] = lambda _: None
        self._to_tell: set[str] = set()
        self._teller: asyncio.Task[None] | None = None

    async def join(
        self, address: str, lost: Callable[[], Awaitable[None]], freed: Callable[[], None]
    ) -> None:
        self._address, self._lost, self._freed = address, lost, freed
        async with self._database.connection() as connection:
            # Stores in other schemas of the database have other channels.
            sql = "SELECT secret, 'sojourn_' || tableoid FROM sojourn"
            ((self.secret, self._channel),) = await connection.fetch(sql)
            # This server has the address now, so whoever had it before is gone.
            await self._strike_off(connection, "address = $1", address)
            await self._register(connection)
        self._task = asyncio.create_task(background.supervise(self._keep_alive))
        # Until this node listens, it would not notice sessions that another node leaves.
        try:
            async with asyncio.timeout(_LISTEN_TIMEOUT):
                await self._listening.wait()
        except TimeoutError:
            raise StoreError("no connection could be opened for the lease") from None

    async def _register(self, connection: "Connection") -> None:
        node, began = secrets.randbits(62) + 1, time.monotonic()
        sql = f"INSERT INTO nodes VALUES ($1, $2, $3, {_NOW_MS} + $4, $5)"
        row = node, self._address, self._database.name, round(self._lease * 1000)
        await connection.execute(sql, *row, revisions := self._revisions)
        self.node = self._database.node = node
        self._stored_revisions = revisions
        self._extend(began)

    def _extend(self, began: float) -> None:
        if (now := time.monotonic()) > self._safe_until - self._lease * 0.4:
            self._in_touch_since = now
        self._safe_until = began + self._lease * 0.9
        self._renewed.set()

    async def _strike_off(self, connection: "Connection", where: str, *given: object) -> None:
        if not await connection.fetchval(f"SELECT count(*) FROM nodes WHERE {where}", *given):
            return
        # A frozen node may be in the middle of a transaction, and hold its row's lock.
        await connection.execute(
            f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid != pg_backend_pid()
            AND application_name IN (SELECT name FROM nodes WHERE {where})""",
            *given,
        )
        await connection.execute(
            f"""WITH gone AS (DELETE FROM nodes WHERE {where} RETURNING id)
            SELECT pg_notify('{self._channel}', '') FROM gone""",
            *given,
        )

    async def _keep_alive(self) -> None:
        """On a connection of its own, so that no amount of other work can delay it."""
        while True:
            try:
                connection = await asyncpg.connect(
                    self._database.url.dsn,
                    server_settings=self._database.settings,
                    timeout=self._lease / 2,
                    command_timeout=self._lease / 2,
                )
                try:
                    await self._beat(connection)
                finally:
                    connection.terminate()
            except FAILURES as error:
                log.warning("the lease could not be renewed: %s", cause(error))
                if isinstance(error, TimeoutError):
                    # After a failover, the other connections are silent too.
                    self._database.hang_up()
            await asyncio.sleep(self._lease / _BEATS_PER_LEASE)

    async def _beat(self, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        await connection.add_listener(self._channel, self._notified)
        if self._listening.is_set():
            await connection.execute(_END_ORPHANS, self._lease / _BEATS_PER_LEASE)
            # Sessions may have been freed while this node was not listening.
            self._freed()
        self._listening.set()
        renew = (
            f"UPDATE nodes SET expire_ms = {_NOW_MS} + $2 WHERE id = $1 RETURNING expire_ms - $2"
        )
        while True:
            began = time.monotonic()
            database_ms = await connection.fetchval(renew, self.node, round(self._lease * 1000))
            if database_ms is None:
                log.warning(
                    "this node was taken for dead, or another has joined as %s: "
                    "it drops its sessions",
                    self._address,
                )
                self._safe_until = 0
                await self._lost()
                await self._register(connection)
                self._freed()
                continue
            self._extend(began)
            clock.follow(database_ms, round((time.monotonic() - began) * 1000))
            if (revisions := self._revisions) != self._stored_revisions:
                await connection.execute(_SET_REVISIONS.format("$1", "$2"), revisions, self.node)
                self._stored_revisions = revisions
            # What kept this node from the database may have kept the others too, so they get
            # a lease's time to come back.
            if began > self._in_touch_since + self._lease:
                await self._strike_off(connection, f"expire_ms < {_NOW_MS} AND id != $1", self.node)
            await asyncio.sleep(self._lease / _BEATS_PER_LEASE)

    def _notified(self, _connection: object, _pid: int, _channel: str, payload: object) -> None:
        sender, _, news = str(payload).partition(" ")
        if not news:
            self._freed()
        elif sender != str(self.node):
            background.contained(self._hear, news)

    def listen(self, hear: Callable[[str], None]) -> None:
        self._hear = hear

    def tell(self, news: str) -> None:
        self._to_tell.add(f"{self.node} {news}")
        if self._teller is None:
            self._teller = asyncio.create_task(self._tell_all())

    async def _tell_all(self) -> None:
        sql = "SELECT pg_notify(?, line) FROM unnest(CAST(? AS TEXT[])) AS line"
        while lines := list(self._to_tell):
            self._to_tell.clear()
            with contextlib.suppress(StoreError):
                await self._database.fetch(sql, self._channel, lines)
        self._teller = None

    async def identity(self) -> str:
        return str((await self._database.fetch("SELECT secret FROM sojourn"))[0][0])

    async def any_address(self) -> str | None:
        sql = f"SELECT address FROM nodes WHERE expire_ms > {_NOW_MS} ORDER BY expire_ms DESC"
        return next((row[0] for row in await self._database.fetch(sql)), None)

    async def other_addresses(self) -> list[str]:
        sql = f"SELECT address FROM nodes WHERE expire_ms > {_NOW_MS} AND id != ? ORDER BY address"
        return [row[0] for row in await self._database.fetch(sql, self.node)]

    async def run(self, revisions: Mapping[str, str]) -> None:
        """Its next beat stores them too, so a failure here only delays that."""
        self._revisions = "".join(_entry(*each) for each in revisions.items())
        if self.node:
            with contextlib.suppress(StoreError):
                sql = _SET_REVISIONS.format("?", "?")
                await self._database.fetch(sql, self._revisions, self.node)

    async def another_runs(self, agent: str, revision: str) -> bool:
        sql = f"""SELECT 1 FROM nodes
            WHERE expire_ms > {_NOW_MS} AND id != ? AND strpos(revisions, ?) > 0 LIMIT 1"""
        return bool(await self._database.fetch(sql, self.node, _entry(agent, revision)))

    @property
    def _certain(self) -> bool:
        return time.monotonic() < self._safe_until and self._database.fenced_node != self.node

    def check(self) -> None:
        if not self._certain:
            raise StoreError("this node has not been able to renew its lease")

    async def confirm(self) -> None:
        while not self._certain:
            self._renewed.clear()
            await self._renewed.wait()

    async def claim(self, tenant: str, session_id: str) -> None:
        key = tenant, session_id
        while key in self._releasing:
            await self._released.wait()
        self._to_release.discard(key)
        node = self.node
        ((holder, address),) = await self._database.fetch(_CLAIM, tenant, session_id, node)
        if holder != node:
            raise Elsewhere(address)

    def release(self, tenant: str, session_id: str, *, unfinished: bool = False) -> None:
        self._to_release.add((tenant, session_id))
        self._announce |= unfinished
        if self._releaser is None:
            self._releaser = asyncio.create_task(background.supervise(self._release_all))

    async def _release_all(self) -> None:
        while self._to_release:
            try:
                await self._release_batch()
            except StoreError:
                await asyncio.sleep(self._lease / _BEATS_PER_LEASE)
        self._releaser = None

    async def _release_batch(self) -> None:
        self._releasing, self._to_release = self._to_release, set()
        announce, self._announce = self._announce, False
        self._released.clear()
        try:
            # The next holder must find all that this one wrote.
            await self._writer.flush()
            await self._database.fetch(_RELEASE, self.node, *zip(*self._releasing, strict=True))
            if announce:
                await self._database.fetch(f"NOTIFY {self._channel}")
        except Exception:
            self._to_release |= self._releasing
            self._announce |= announce
            raise
        finally:
            self._releasing = set()
            self._released.set()

    async def leave(self) -> None:
        if self._task is None:
            return
        running = [task for task in (self._task, self._releaser, self._teller) if task]
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        # If the node's row cannot be deleted, it expires.
        with contextlib.suppress(StoreError):
            async with self._database.connection() as connection:
                await connection.execute(
                    f"DELETE FROM nodes WHERE id = {self.node}; NOTIFY {self._channel}"
                )
