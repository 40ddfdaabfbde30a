"""Reads rows of `events`, checks them, and makes whole events of them."""

import math
from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.store.blobs import Blobs
from sojourn_server.store.bodies import event_of, is_echo, of_reply, pointed_to
from sojourn_server.store.database import Damaged, Database, Row
from sojourn_server.store.rows import sound

# A deleted session keeps its row for as long as a damaged page prevents its removal. An imported
# child has one before the rest of its tree is there.
NOT_DELETED = "NOT EXISTS (SELECT 1 FROM staged WHERE staged.session = s.key)"
_EXISTS = f"SELECT 1 FROM sessions s WHERE key = ? AND {NOT_DELETED}"
# One statement reads an echo with its reply, so no redaction can come between the two.
_COLUMNS = f"e.seq, e.body, e.checksum, {of_reply('r.body')}, {of_reply('r.checksum')}"
_SIZE = f"length(body) + coalesce({of_reply('length(r.body)')}, 0)"


class _Missing(Exception):
    """The event at this position is not there."""


class Reader:
    """Each `where` takes the session's key first. A session that is deleted has no events."""

    def __init__(self, database: Database, blobs: Blobs, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._database = database
        self._blobs = blobs

    async def all(self, where: str, key: int, *given: object) -> list[pb.Event]:
        sql = f"SELECT {_COLUMNS} FROM events e WHERE {where}"
        return await self._events(key, await self._database.fetch(sql, key, *given), math.inf)

    async def page(
        self, where: str, order: str, limit: int, key: int, *given: object
    ) -> list[pb.Event]:
        """Reads up to `limit` events, and fewer once they have filled a page.

        A turn's end counts with the whole reply before it, so a full page of ends can be small.
        """
        column, _, descending = order.partition(" ")
        place = f"-{column}" if descending else column
        sql = f"""SELECT {_COLUMNS} FROM (
                SELECT session, seq, place, size, sum(size) OVER (ORDER BY place) AS total FROM (
                    SELECT session, seq, {place} AS place, {_SIZE} AS size
                    FROM events e WHERE {where} ORDER BY {order} LIMIT ?
                ) AS candidates
            ) AS page JOIN events e ON e.session = page.session AND e.seq = page.seq
            WHERE total - size < {self._page_bytes} ORDER BY place"""
        rows = await self._database.fetch(sql, key, *given, limit)
        return await self._events(key, rows, self._page_bytes)

    async def check_deleted(self, key: int, after: int) -> None:
        """Events are missing, which only a deletion can excuse."""
        if await self._database.fetch(_EXISTS, key):
            raise Damaged(f"the session lacks an event after {after}")

    async def _events(self, key: int, rows: Sequence[Row], most_bytes: float) -> list[pb.Event]:
        events: list[pb.Event] = []
        try:
            for seq, body, stored_sum, reply, reply_sum in rows:
                if blob_id := _check_row(seq, body, stored_sum):
                    body = await self._blob(key, seq, blob_id)
                before = None
                if is_echo(body):
                    if events and events[-1].seq == seq - 1:
                        before = events[-1]
                    else:
                        before = await self._reply(key, seq - 1, reply, reply_sum)
                events.append(event := _in_place(event_of(body, before), seq))
                if (most_bytes := most_bytes - (event.ByteSize() if before else len(body))) <= 0:
                    break
        except _Missing as missing:
            await self.check_deleted(key, missing.args[0] - 1)
            return []
        return events

    async def _reply(self, key: int, seq: int, body: bytes | None, stored_sum: object) -> pb.Event:
        if body is None:
            raise _Missing(seq)
        if blob_id := _check_row(seq, body, stored_sum):
            body = await self._blob(key, seq, blob_id)
        return _in_place(pb.Event.FromString(body), seq)

    async def _blob(self, key: int, seq: int, blob_id: str) -> bytes:
        if (blob := await self._blobs.read(key, blob_id, 0, 2**30)) is None:
            raise _Missing(seq)
        return blob[0]


def _check_row(seq: int, body: bytes, stored_sum: object) -> str | None:
    """Gives the id of the blob that holds the body, where the row only points to one."""
    if not sound(body, stored_sum):
        raise Damaged(f"event {seq} of the session does not match its checksum")
    return pointed_to(body)


def _in_place(event: pb.Event, seq: int) -> pb.Event:
    if event.seq != seq:
        raise Damaged(f"event {seq} of the session is in another's place")
    return event
