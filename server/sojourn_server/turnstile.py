"""Shares the event loop between tenants.

Each pass of the loop runs all that is ready, and a turn takes dozens of passes. So a burst that
became ready at once would be served whole between two steps of another tenant's turn. Calls,
rounds, effects and feeds therefore pass a turnstile. A tenant that begins little walks through, and
one that begins much stands in line, and goes on whenever the loop has nothing else to do.
"""

import asyncio
from collections import OrderedDict, deque
from time import monotonic

STRANGERS = ""
"""Stands for a tenant where a call has no valid token."""
FREE_PASSAGES = 16
"""A tenant walks through so often in each window."""
LONGEST_LINE = 8192
_WINDOW = 0.1
# A pass that is shorter than this has found nothing much to do.
_IDLE_PASS = 0.0002
# A loop that is never idle lets so many through in each such span, so that no line starves.
_BUSY_SPAN, _PER_BUSY_SPAN = 0.002, 4
# While others walk through, the lines rest for as long as their last step took, up to this.
_LONGEST_REST = 0.02
# gRPC hands over calls one by one, in the order of their arrival. So each call makes its own line
# stand back for a moment, in which the calls behind it are reached. A long pass counts as a short
# one, since it hands over no more.
_WAY_PER_CALL, _LONGEST_WAY, _WAY_PER_PASS = 0.0003, 0.003, 0.00005
_SLOWEST_STEP = 0.02


class _Line:
    def __init__(self, now: float) -> None:
        self.waiting: deque[asyncio.Future[None]] = deque()
        self.way = 0.0
        self.moved = now

    def let_through(self, count: int) -> None:
        while count and self.waiting:
            if not (turn := self.waiting.popleft()).cancelled():
                turn.set_result(None)
                count -= 1


class Turnstile:
    def __init__(self, *, shared: bool) -> None:
        """`shared` says that there are several tenants. If not, only strangers ever wait."""
        self.shared = shared
        self._passages: dict[str, int] = {}
        self._requests: dict[str, int] = {}
        self._lines: OrderedDict[str, _Line] = OrderedDict()
        self._window_ends = self._looked = self._rest_ends = 0.0
        self._walker, self._walked = STRANGERS, 0.0
        self._has_moved = False

    async def enter(self, tenant: str, *, call: bool = False) -> None:
        """Returns when the tenant may begin a piece of work. Its pieces keep their order."""
        if not self.shared and tenant != STRANGERS:
            return
        if (now := monotonic()) >= self._window_ends:
            self._window_ends = now + _WINDOW
            self._passages.clear()
        self._passages[tenant] = passages = self._passages.get(tenant, 0) + 1
        if passages <= FREE_PASSAGES and tenant not in self._lines:
            self._walker, self._walked = tenant, now
            return
        loop = asyncio.get_running_loop()
        if not self._lines:
            self._looked, self._rest_ends = now, max(now, self._rest_ends)
            loop.call_soon(self._look)
        if (line := self._lines.get(tenant)) is None:
            line = self._lines[tenant] = _Line(now)
        if call:
            line.way = min(line.way + _WAY_PER_CALL, _LONGEST_WAY)
        if len(line.waiting) >= LONGEST_LINE:
            line.let_through(1)
        line.waiting.append(turn := loop.create_future())
        await turn

    def asked(self, tenant: str) -> None:
        """The tenant has begun a call that is not a stream."""
        self._requests[tenant] = self._requests.get(tenant, 0) + 1

    def answered(self, tenant: str) -> None:
        """One that waits for each answer makes no burst, however fast it asks."""
        if left := self._requests.pop(tenant) - 1:
            self._requests[tenant] = left
        else:
            self._passages.pop(tenant, None)

    def _look(self) -> None:
        """Runs once in each pass for as long as anyone waits. The lines take turns."""
        now = monotonic()
        took, self._looked = now - self._looked, now
        if self._has_moved:
            in_company = now - self._walked < _WINDOW and self._walker not in self._lines
            self._rest_ends = now + (min(took, _LONGEST_REST) if in_company else 0)
            self._has_moved = False
        if now >= self._rest_ends + (0 if took < _IDLE_PASS else _BUSY_SPAN):
            self._serve_next(now, took)
        if self._lines:
            asyncio.get_running_loop().call_soon(self._look)

    def _serve_next(self, now: float, took: float) -> None:
        tenant, line = next(iter(self._lines.items()))
        self._lines.move_to_end(tenant)
        line.way = max(0, line.way - min(took, _WAY_PER_PASS))
        if not line.waiting:
            # It goes a pass late, so that nobody overtakes the last who was let through.
            del self._lines[tenant]
        elif not line.way or now - line.moved >= _SLOWEST_STEP:
            line.let_through(1 if took < _IDLE_PASS or line.way else _PER_BUSY_SPAN)
            line.moved, self._has_moved = now, True
