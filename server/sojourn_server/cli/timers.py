"""Asks a provider that was down again, on a private server that runs no timers of its own."""

import asyncio
import contextlib
import time

import sojourn
from sojourn import v1 as pb


class OutageTimers:
    """The server's scheduler cannot do this, since it would also start other sessions' work."""

    def __init__(self, client: sojourn.AsyncClient, *, needed: bool) -> None:
        self._client = client
        self._needed = needed
        self._tasks: set[asyncio.Task[None]] = set()

    def watch(self, session_id: str, wait: pb.Wait) -> None:
        if self._needed and wait.HasField("outage"):
            owner = self._client.session(wait.child_session_id or session_id)
            self._tasks.add(task := asyncio.create_task(_ask_again(owner, wait)))
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _ask_again(owner: sojourn.AsyncSession, wait: pb.Wait) -> None:
    await asyncio.sleep(wait.expire_time.ToMilliseconds() / 1000 - time.time())
    # A parent shows a child's wait under a longer id.
    own_id = wait.id.rpartition("/")[2]
    with contextlib.suppress(sojourn.FailedPreconditionError, sojourn.NotFoundError):
        for pending in (await owner.info()).waits:
            if pending.id == own_id:
                await owner.cast_retry(pending.turn)
