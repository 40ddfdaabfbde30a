"""Tells the store that a call waits in a line, so that a crash meanwhile does not count it."""

import asyncio
from collections.abc import Callable

from sojourn_server.store import StoreError

# A shorter wait is not worth two writes.
_DELAY_SECONDS = 1.0
_RETRY_SECONDS = 0.5


class Unsent:
    def __init__(self, say: Callable[[bool], asyncio.Future[None]]) -> None:
        self.has_row = False
        """Whether the round that ends the effect has something to erase."""
        self._say = say
        self._is_said = False
        self._timer: asyncio.TimerHandle | None = None

    def begin(self) -> None:
        if not (self._timer or self._is_said):
            self._timer = asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._write, True)

    def stop(self) -> bool:
        """Says whether something must be taken back before a request goes out."""
        if timer := self._timer:
            self._timer = None
            timer.cancel()
        return self._is_said

    async def take_back(self) -> None:
        try:
            await self._say(False)
            self._is_said = False
        except StoreError:
            await asyncio.sleep(_RETRY_SECONDS)

    def abandon(self) -> None:
        """The effect may begin again under the same name, with a tab that knows nothing of this."""
        if self._is_said:
            self._write(False)

    def _write(self, is_unsent: bool) -> None:
        self.has_row, self._is_said = True, is_unsent
        self._say(is_unsent).add_done_callback(lambda done: done.exception())
