"""What is owed to webhooks. A row is written with its event, and goes once it is settled.

Each row is one node's to send, at first the node that wrote it. So a try needs no claim, and the
others take a row over only when its node has gone.
"""

import collections
import hashlib
from typing import Literal, NamedTuple

from sojourn_server.clock import real_ms
from sojourn_server.config import Config
from sojourn_server.core.machine import Round
from sojourn_server.core.notifications import body_of, news_of
from sojourn_server.store.database import Database, Row, Write
from sojourn_server.store.journal import LAST, SessionRef
from sojourn_server.store.leases import Leases
from sojourn_server.store.slices import SLICE_ROWS
from sojourn_server.store.writer import Lane, Writer

Outcome = Literal["delivered", "retried", "dropped"]
_NO_NODE = 0
_KEY = "session, seq, webhook"
_ONE = "session = ? AND seq = ? AND webhook = ?"
_INSERT = "INSERT INTO notifications VALUES (?, ?, ?, ?, ?, 0, ?, ?, ?)"
_QUEUE = "FROM notifications WHERE webhook = ? AND node = ? AND tenant = ?"
_NEXT = f"SELECT {_KEY}, tenant, tries, due_ms, expire_ms, body {_QUEUE} ORDER BY due_ms LIMIT ?"
_TENANTS = "SELECT DISTINCT tenant FROM notifications WHERE webhook = ? AND node = ?"
_BY_TENANT = """SELECT webhook, tenant, count(*), count(CASE WHEN expire_ms <= ? THEN 1 END)
    FROM notifications GROUP BY webhook, tenant"""
_ORPHANS = """SELECT node, count(*) FROM notifications
    WHERE webhook = ? AND node != ? AND node NOT IN (SELECT id FROM nodes) GROUP BY node"""
# The second test of the node decides between two that take over at once.
_TAKE_OVER = f"""UPDATE notifications SET node = ?, due_ms = ? WHERE ({_KEY}) IN (
    SELECT {_KEY} FROM notifications WHERE webhook = ? AND node = ? LIMIT {SLICE_ROWS}
    ) AND node = ?"""
_LATER = f"{_QUEUE} AND due_ms > ?"
_HURRY = f"""UPDATE notifications SET due_ms = ? WHERE ({_KEY}) IN (
    SELECT {_KEY} {_LATER} LIMIT {SLICE_ROWS})"""
_OWED = f"SELECT {_KEY} FROM notifications WHERE webhook = ? AND tenant = ?"
# It counts from the newest, so two nodes that trim at once drop no more than one would.
_BEYOND = f"{_OWED} ORDER BY expire_ms DESC, session DESC, seq DESC LIMIT {LAST} OFFSET ?"
_DELETE = f"DELETE FROM notifications WHERE {_ONE}"


class Notification(NamedTuple):
    session: int
    seq: int
    webhook: str
    tenant: str
    tries: int
    due_ms: int
    expire_ms: int
    body: str

    @property
    def key(self) -> Row:
        return self.session, self.seq, self.webhook

    @property
    def id(self) -> str:
        """The body names its event and that event's time, so no two ids are alike."""
        return f"msg_{hashlib.sha256(f'{self.webhook} {self.body}'.encode()).hexdigest()[:32]}"


class Owed(NamedTuple):
    webhook: str
    tenant: str
    total: int
    expired: int


class Notifications:
    def __init__(self, database: Database, writer: Writer, leases: Leases, config: Config) -> None:
        self.webhooks = config.webhooks
        self.outcomes = collections.Counter[tuple[str, Outcome]]()
        """By webhook, what this server has done since it started."""
        self._sends = config.send_webhooks
        self._database = database
        self._writer = writer
        self._leases = leases

    def writes(self, ref: SessionRef, decided: Round) -> list[Write]:
        rows, now_ms = list[Row](), real_ms()
        node = self._leases.node if self._sends else _NO_NODE
        for topic, event in news_of(ref.tenant, decided):
            for name, webhook in self.webhooks.items():
                if webhook.covers(topic):
                    times = now_ms, now_ms + round(webhook.patience * 1000)
                    body = body_of(ref.id, topic, event)
                    rows.append((ref.key, event.seq, name, ref.tenant, node, *times, body))
        return [(_INSERT, rows)] if rows else []

    async def tenants(self, webhook: str) -> list[str]:
        """Those for which this node has something to send."""
        return [
            name for (name,) in await self._database.fetch(_TENANTS, webhook, self._leases.node)
        ]

    async def soonest(self, webhook: str, tenant: str, limit: int) -> list[Notification]:
        """Those that this node is to send, whether they are due or not."""
        rows = await self._database.fetch(_NEXT, webhook, self._leases.node, tenant, limit)
        return [Notification(*row) for row in rows]

    async def remove(self, notification: Notification) -> None:
        await self._writer.write([(_DELETE, [notification.key])])

    async def put_off(self, notification: Notification, due_ms: int) -> None:
        sql = f"UPDATE notifications SET tries = ?, due_ms = ? WHERE {_ONE}"
        await self._writer.write([(sql, [(notification.tries + 1, due_ms, *notification.key)])])

    async def hurry(self, webhook: str) -> None:
        """Makes due all that this node has put off."""
        for tenant in await self.tenants(webhook):
            later = webhook, self._leases.node, tenant, (now_ms := real_ms())
            while await self._database.fetch(f"SELECT 1 {_LATER} LIMIT 1", *later):
                await self._writer.write([(_HURRY, [(now_ms, *later)])], Lane.LARGE)

    async def owed(self) -> list[Owed]:
        """In the whole store."""
        return [Owed(*row) for row in await self._database.fetch(_BY_TENANT, real_ms())]

    async def take_over(self, webhook: str) -> None:
        """Takes what was left by nodes that have gone, and makes it due: their URL may be old."""
        own = self._leases.node
        for node, count in await self._database.fetch(_ORPHANS, webhook, own):
            for _ in range(0, count, SLICE_ROWS):
                row = own, real_ms(), webhook, node, node
                await self._writer.write([(_TAKE_OVER, [row])], Lane.LARGE)

    async def trim(self, owed: Owed, keep: int) -> int:
        """Drops all but the newest, and says how many that were."""
        return await self._drop(owed, _BEYOND, keep)

    async def drop_expired(self, owed: Owed) -> int:
        return await self._drop(owed, f"{_OWED} AND expire_ms <= ?", real_ms())

    async def _drop(self, owed: Owed, sql: str, bound: int) -> int:
        keys = await self._database.fetch(sql, owed.webhook, owed.tenant, bound)
        for start in range(0, len(keys), SLICE_ROWS):
            some = keys[start : start + SLICE_ROWS]
            await self._writer.write([(_DELETE, some)], Lane.ERASING, owed.tenant)
            self.outcomes[owed.webhook, "dropped"] += len(some)
        return len(keys)
