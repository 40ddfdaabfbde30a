"""What the model calls under way on all nodes may yet spend, of each quota or budget.

A call adds a row to its purse's line, and goes out once the rows ahead of it leave some room. A row
goes when its call's cost is on disk, or with its node. Only PostgreSQL needs this: a server with a
store of its own knows all of its calls.
"""

import asyncio
import contextlib
import functools
import secrets
import weakref
from collections.abc import Awaitable, Callable, Sequence

from sojourn_server import background
from sojourn_server.store.database import Database
from sojourn_server.store.leases import Leases
from sojourn_server.store.ledger import MOST_NANOS
from sojourn_server.store.rows import hash64
from sojourn_server.store.writer import Writer

_FIRST_POLL, _LONGEST_POLL = 0.005, 0.1
# The lock lasts to the commit, so whoever has a position can see all the earlier ones. That commit
# waits for no sync, which would hold up the purse's other calls.
_JOIN = """INSERT INTO reserves SELECT ?, ?, {}, ?, ?
    FROM pg_advisory_xact_lock(?), set_config('synchronous_commit', 'off', true)
    RETURNING position"""
_AHEAD = "SELECT coalesce(sum(amount), 0) FROM reserves WHERE purse = ? AND position < ?"
_LEAVE = "DELETE FROM reserves WHERE id = ?"

Left = Callable[[], Awaitable[int]]
"""Reads what a purse still holds. Where that is nothing, it raises the refusal."""
Release = Callable[[], None]


class Reserves:
    def __init__(self, database: Database, writer: Writer, leases: Leases) -> None:
        self._database = database
        self._writer = writer
        self._leases = leases
        self._join = _JOIN.format(database.next_position)
        self._pollers = weakref.WeakValueDictionary[int, asyncio.Lock]()
        self._leaving: set[asyncio.Task[None]] = set()

    async def take(self, name: Sequence[str], amount: int, left: Left) -> Release:
        """Waits until the calls ahead cannot spend all that is left, and joins them."""
        purse, amount = hash64(*name), min(amount, MOST_NANOS)
        release = await self._stand(purse, amount, left, waits=False)
        while release is None:
            # One call on each node asks the database, and the others wait behind it.
            async with self._pollers.setdefault(purse, asyncio.Lock()):
                release = await self._stand(purse, amount, left, waits=True)
        return release

    async def _stand(self, purse: int, amount: int, left: Left, *, waits: bool) -> Release | None:
        row_id, fetch = secrets.randbits(63), self._database.fetch
        row = row_id, purse, amount, self._leases.node
        joining = asyncio.ensure_future(fetch(self._join, *row, purse))
        with contextlib.ExitStack() as stack:
            stack.callback(self._release, row_id, joining)
            ((position,),) = await asyncio.shield(joining)
            before, delay = None, _FIRST_POLL
            while True:
                # In this order, a call that ends between the two reads counts twice and not never.
                ((ahead,),) = await fetch(_AHEAD, purse, position)
                if ahead != before and ahead < await left():
                    return stack.pop_all().close
                if not waits:
                    return None
                await asyncio.sleep(delay)
                before, delay = ahead, min(2 * delay, _LONGEST_POLL)

    def _release(self, row_id: int, joining: Awaitable[object]) -> None:
        leave = functools.partial(self._leave, row_id, joining)
        self._leaving.add(task := asyncio.create_task(background.supervise(leave)))
        task.add_done_callback(self._leaving.discard)

    async def _leave(self, row_id: int, joining: Awaitable[object]) -> None:
        # An insert that was given up, or that failed, may land all the same.
        await asyncio.gather(joining, return_exceptions=True)
        # In the writer's queue, it comes after any record of the call that no round has taken.
        await self._writer.write([(_LEAVE, [(row_id,)])])

    async def close(self) -> None:
        """The rows that are left go with the node's."""
        for task in self._leaving:
            task.cancel()
        await asyncio.gather(*self._leaving, return_exceptions=True)
