"""Group commit: whatever arrives during one transaction goes into the next, for one sync."""

import asyncio
import collections
import enum
import itertools
import time
from collections.abc import Sequence

from sojourn_server.store.database import Conflict, Database, Row, StoreError, Write


class Lane(enum.Enum):
    GROUPED = enum.auto()
    """Within a group, statements are regrouped by their text."""
    ALONE = enum.auto()
    """For writes whose order matters."""
    LARGE = enum.auto()
    """These go alone, and whatever else is waiting goes between any two of them.

    Tenants take turns.
    """
    ERASING = enum.auto()
    """As LARGE, and they work on a full disk."""


_Pending = tuple[Sequence[Write], asyncio.Future[None], Lane]
_PROMPT = Lane.GROUPED, Lane.ALONE
_GATHERING_PASSES = 4
_GATHERING_SECONDS = 0.002


class Writer:
    def __init__(self, database: Database) -> None:
        self.failing = False
        self._database = database
        self._pending: list[_Pending] = []
        self._large = dict[str, collections.deque[_Pending]]()
        self._task: asyncio.Task[None] | None = None

    def write(
        self, writes: Sequence[Write], lane: Lane = Lane.GROUPED, tenant: str = ""
    ) -> asyncio.Future[None]:
        """Queues writes that land together or not at all. Only a large one can be overtaken."""
        done = asyncio.get_running_loop().create_future()
        if lane in _PROMPT:
            self._pending.append((writes, done, lane))
        else:
            self._large.setdefault(tenant, collections.deque()).append((writes, done, lane))
        if self._task is None:
            self._task = asyncio.create_task(self._drain())
        return done

    async def flush(self) -> None:
        """Returns once every write queued so far has landed or failed."""
        if self._task is not None:
            last = [self.write([], Lane.LARGE, tenant) for tenant in self._large]
            await asyncio.gather(self.write([]), *last, return_exceptions=True)

    async def _drain(self) -> None:
        try:
            while self._pending or self._large:
                # Choosing the tenant first keeps a large write behind all that came before it.
                tenant = next(iter(self._large), None)
                pending, self._pending = self._pending, []
                for lane, run in itertools.groupby(pending, lambda each: each[2]):
                    for group in [list(run)] if lane is Lane.GROUPED else [[each] for each in run]:
                        await self._commit(group)
                if tenant is not None:
                    await self._commit([self._large[tenant].popleft()])
                    if waiting := self._large.pop(tenant):
                        self._large[tenant] = waiting
                elif len(pending) > 1:
                    await _let_writes_gather()
        finally:
            self._task = None

    async def _commit(self, group: list[_Pending]) -> None:
        failure = None
        try:
            writes = group[0][0] if len(group) == 1 else _regrouped(group)
            await self._database.transact(writes, erasing=group[0][2] is Lane.ERASING)
        except Exception as error:
            failure = error
        self.failing = isinstance(failure, StoreError) and not isinstance(failure, Conflict)
        if failure and not self.failing and len(group) > 1:
            # The store works, so one write is at fault. Each goes again alone, to fail no other.
            for member in group:
                await self._commit([member])
            return
        for _, done, _ in group:
            if done.cancelled():
                continue
            if failure is None:
                done.set_result(None)
            else:
                done.set_exception(failure)


async def _let_writes_gather() -> None:
    """A sync costs as much as several writes, so under load the loop's ready work goes first.

    It sets no timer, and so an idle loop is back at once.
    """
    until = time.monotonic() + _GATHERING_SECONDS
    for _ in range(_GATHERING_PASSES):
        await asyncio.sleep(0)
        if time.monotonic() > until:
            return


def _regrouped(group: list[_Pending]) -> list[Write]:
    merged: dict[str, list[Row]] = {}
    for writes, _, _ in group:
        for sql, rows in writes:
            merged.setdefault(sql, []).extend(rows)
    return list(merged.items())
