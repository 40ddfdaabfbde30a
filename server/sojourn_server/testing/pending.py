"""How a test waits for something that happens on the scripted model's thread."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
WAIT_SECONDS = 30


class Pending(Generic[T]):
    """Something yet to happen: `await` it, or call `wait()`. Either gives up after 30 s."""

    def __init__(self) -> None:
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()
        # A future that is marked as running is not cancelled when one of its waiters times out.
        self._future.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, T]:
        return self._in_time().__await__()

    async def _in_time(self) -> T:
        async with asyncio.timeout(WAIT_SECONDS):
            return await self.forever()

    def wait(self, timeout: float = WAIT_SECONDS) -> T:
        return self._future.result(timeout)

    async def forever(self) -> T:
        return await asyncio.wrap_future(self._future)

    @property
    def happened(self) -> bool:
        return self._future.done()

    def set(self, value: T) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._future.set_result(value)
