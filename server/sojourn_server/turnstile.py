"""Shares the event loop between tenants.

Each pass of the loop runs all that is ready, and a turn takes dozens of passes. So a burst that
became ready at once would be served whole between two steps of another tenant's turn. Calls, rounds
and effects therefore begin at a turnstile. A tenant that begins few walks through, and one that
begins many stands in line, and goes on whenever the loop has nothing else to do.
"""

import asyncio
from collections import OrderedDict, deque
from time import monotonic

STRANGERS = ""
"""Stands for a tenant where a call has no valid token."""
FREE_PASSAGES = 16
LONGEST_LINE = 8192
_WINDOW = 0.02
# A pass that is shorter than this has found nothing much to do.
_IDLE_PASS = 0.0002
# A loop that is never idle lets so many through in each such span, so that no line starves.
_BUSY_SPAN, _PER_BUSY_SPAN = 0.002, 4
# gRPC hands over calls one by one, in the order of their arrival. While a tenant's follow each
# other so closely, its line moves slowly, so that the calls behind them are reached soon.
_CALL_GAP, _SLOW_STEP = 0.0004, 0.004


class _Line:
    def __init__(self) -> None:
        self.waiting: deque[asyncio.Future[None]] = deque()
        self.called = self.moved = 0.0

    def let_through(self, count: int) -> None:
        while count and self.waiting:
            if not (turn := self.waiting.popleft()).cancelled():
                turn.set_result(None)
                count -= 1


class Turnstile:
    def __init__(self, *, shared: bool) -> None:
        """`shared` says that there are several tenants. If not, only strangers ever wait."""
        self._shared = shared
        self._passages: dict[str, int] = {}
        self._lines: OrderedDict[str, _Line] = OrderedDict()
        self._window_ends = self._looked = self._moved = 0.0

    async def enter(self, tenant: str, *, call: bool = False) -> None:
        """Returns when the tenant may begin a piece of work. Its pieces keep their order."""
        if not self._shared and tenant != STRANGERS:
            return
        if (now := monotonic()) >= self._window_ends:
            self._window_ends = now + _WINDOW
            self._passages.clear()
        self._passages[tenant] = passages = self._passages.get(tenant, 0) + 1
        if passages <= FREE_PASSAGES and tenant not in self._lines:
            return
        loop = asyncio.get_running_loop()
        if not self._lines:
            loop.call_soon(self._look)
        if (line := self._lines.get(tenant)) is None:
            line = self._lines[tenant] = _Line()
        if call:
            line.called = now
        if len(line.waiting) >= LONGEST_LINE:
            line.let_through(1)
        line.waiting.append(turn := loop.create_future())
        await turn

    def _look(self) -> None:
        """Runs once in each pass for as long as anyone waits. The lines take turns."""
        looked, self._looked = self._looked, (now := monotonic())
        is_idle = now - looked < _IDLE_PASS
        if is_idle or now - self._moved >= _BUSY_SPAN:
            tenant, line = next(iter(self._lines.items()))
            self._lines.move_to_end(tenant)
            is_calling = now - line.called < _CALL_GAP
            if not line.waiting:
                # It goes a pass late, so that nobody overtakes the last who was let through.
                del self._lines[tenant]
            elif not is_calling or now - line.moved >= _SLOW_STEP:
                line.let_through(1 if is_idle or is_calling else _PER_BUSY_SPAN)
                line.moved = self._moved = now
        if self._lines:
            asyncio.get_running_loop().call_soon(self._look)
