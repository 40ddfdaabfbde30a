"""Group commit: whatever arrives during one transaction goes into the next, for one sync."""

import asyncio
import contextlib
from collections.abc import Sequence

from sojourn_server.store.database import Conflict, Database, Row, StoreError, Write

_Pending = tuple[Sequence[Write], asyncio.Future[None], bool]


class Writer:
    def __init__(self, database: Database) -> None:
        self.failing = False
        self._database = database
        self._pending: list[_Pending] = []
        self._task: asyncio.Task[None] | None = None

    def write(self, writes: Sequence[Write], *, alone: bool = False) -> asyncio.Future[None]:
        """Queues writes that land together or not at all, after all that were queued before.

        Within a group, statements are regrouped by their text. Writes whose order matters must
        therefore go `alone`.
        """
        done = asyncio.get_running_loop().create_future()
        self._pending.append((writes, done, alone))
        if self._task is None:
            self._task = asyncio.create_task(self._drain())
        return done

    async def flush(self) -> None:
        """Returns once every write queued so far has landed or failed."""
        if self._task is not None:
            with contextlib.suppress(StoreError):
                await self.write([])

    async def _drain(self) -> None:
        try:
            while pending := self._pending:
                size = next((i for i, (_, _, alone) in enumerate(pending) if alone), len(pending))
                group, self._pending = pending[: size or 1], pending[size or 1 :]
                await self._commit(group)
        finally:
            self._task = None

    async def _commit(self, group: list[_Pending]) -> None:
        failure = None
        try:
            await self._database.transact(group[0][0] if len(group) == 1 else _regrouped(group))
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


def _regrouped(group: list[_Pending]) -> list[Write]:
    merged: dict[str, list[Row]] = {}
    for writes, _, _ in group:
        for sql, rows in writes:
            merged.setdefault(sql, []).extend(rows)
    return list(merged.items())
