"""Shares the event loop between tenants.

Each pass of the loop runs all that is ready, and a turn takes dozens of passes. So a burst that
became ready at once would be served whole between two steps of another tenant's turn. Each step of
a call, a round or an effect therefore passes a turnstile. A tenant that takes little of the loop's
time walks through. One that takes much stands in line, and goes on for a quantum at a time.
"""

import asyncio
import types
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from time import monotonic, thread_time
from typing import Any, TypeVar

STRANGERS = ""
"""Stands for a tenant where a call has no valid token."""
LONGEST_LINE = 8192
"""No more calls of a tenant wait, since each holds memory that no budget counts."""
LEAST_STEP = 2**-13
"""A step counts as this many seconds at least, for what the loop and the libraries do around it."""
QUANTUM = 8 * LEAST_STEP
CREDIT = 64 * LEAST_STEP
"""A tenant walks through until it has taken this much more than half of the loop's time."""
# What comes from outside needs a few passes to reach its task, so these follow each quantum.
_FREE_PASSES = 4
# A step is often followed by another, and a call by the next that gRPC holds. So the lines stand
# back for a moment after each, though never for longer in all than these.
_WAY, _MOST_WAY_AHEAD = 0.0002, 0.003
_LONGEST_WAY_FOR_STEPS, _LONGEST_WAY_FOR_CALLS = 0.004, 0.02
# After a step that could not be cut, its tenant rests for as long, if others have come lately.
_LONG_STEP, _LONGEST_REST, _LATELY = 0.005, 0.05, 1.0
# Work that is under way goes first, but a new call gets in at least this often.
_CALL_EVERY = 0.004
_TIMER_RESOLUTION = 0.001
_FEW_SHARES = 64
# Work that is told to stop hears of it at once, so that it can stop what it has started.
_STOPS = asyncio.CancelledError, GeneratorExit
_T = TypeVar("_T")
_Line = deque[asyncio.Future[None]]


class _Share:
    """What one tenant has had of the loop, and what it has waiting."""

    def __init__(self) -> None:
        self.steps, self.calls = _Line(), _Line()
        self.passed_over: list[tuple[_Line, asyncio.Future[None]]] = []
        self.paid_at = self.rests_until = self.call_is_due = self.left = 0.0

    def charge(self, seconds: float, now: float) -> None:
        self.paid_at = min(max(self.paid_at, now - seconds) + 2 * seconds, now + 3 * CREDIT)

    def restore(self) -> None:
        """Those for whom the last quantum had no time left keep their places."""
        while self.passed_over:
            line, turn = self.passed_over.pop()
            line.appendleft(turn)

    def begin_quantum(self, now: float) -> None:
        self.left, places = QUANTUM, round(QUANTUM / LEAST_STEP)
        if self.calls and now >= self.call_is_due:
            self.call_is_due = now + _CALL_EVERY
            places -= _let_through(self.calls, 1)
        _let_through(self.calls, places - _let_through(self.steps, places))


def _let_through(line: _Line, most: int) -> int:
    count = 0
    while line and count < most:
        if not (turn := line.popleft()).cancelled():
            turn.set_result(None)
            count += 1
    return count


class Turnstile:
    def __init__(self, *, shared: bool) -> None:
        """`shared` says that there are several tenants. If not, only strangers ever wait."""
        self.shared = shared
        self._shares: dict[str, _Share] = {}
        self._most_shares = _FEW_SHARES
        self._in_line: OrderedDict[_Share, None] = OrderedDict()
        self._serving: _Share | None = None
        self._look_again: asyncio.Handle | None = None
        self._is_asleep = False
        self._passes = 0
        self._served = self._way_for_steps = self._way_for_calls = 0.0
        self._last_tenant, self._last_came, self._other_came = STRANGERS, 0.0, 0.0
        self._cpu_read = self._cpu = 0.0

    async def enter(self, tenant: str) -> None:
        """Returns when a call of the tenant may begin. Its calls keep their order."""
        if not self.shared and tenant != STRANGERS:
            return
        if not self._walks(share := self._share(tenant), now := monotonic()):
            self._way_for_calls = _more_way(self._way_for_calls, now)
            if len(share.calls) >= LONGEST_LINE:
                _let_through(share.calls, 1)
            await self._wait(share, share.calls)
        share.left -= LEAST_STEP
        share.charge(LEAST_STEP, monotonic())

    def run(
        self,
        tenant: str,
        work: Callable[..., Coroutine[Any, Any, _T]],
        *args: object,
        entered: bool = False,
    ) -> Coroutine[Any, Any, _T]:
        """Runs the work on the tenant's share. If it has just `entered`, it begins at once."""
        return self._run(tenant, work, args, entered) if self.shared else work(*args)

    async def _run(
        self, tenant: str, work: Callable[..., Any], args: tuple[object, ...], entered: bool
    ) -> Any:
        steps = self._steps(tenant, work(*args), entered)
        del work, args
        return await steps

    @types.coroutine
    def _steps(
        self, tenant: str, work: Coroutine[Any, Any, Any], entered: bool
    ) -> Generator[Any, None, Any]:
        """To the work, a wait in line is as if the loop had been slow to resume it."""
        thrown: BaseException | None = None
        while True:
            share, began = self._share(tenant), monotonic()
            if not (entered or isinstance(thrown, _STOPS) or self._walks(share, began)):
                try:
                    yield from self._wait(share, share.steps).__await__()
                except BaseException as error:
                    thrown = error
                share, began = self._share(tenant), monotonic()
            if began - self._cpu_read > QUANTUM:
                self._cpu_read, self._cpu = began, thread_time()
            try:
                awaited = work.send(None) if thrown is None else work.throw(thrown)
            except StopIteration as end:
                return end.value
            finally:
                thrown, entered = None, False
                self._count(tenant, share, began)
            try:
                yield awaited
            except BaseException as error:
                thrown = error
            del awaited

    def _share(self, tenant: str) -> _Share:
        if (share := self._shares.get(tenant)) is None:
            if len(self._shares) >= self._most_shares:
                now, known = monotonic(), self._shares.items()
                self._shares = {t: s for t, s in known if s in self._in_line or s.paid_at > now}
                self._most_shares = 2 * len(self._shares) + _FEW_SHARES
            share = self._shares[tenant] = _Share()
        return share

    def _walks(self, share: _Share, now: float) -> bool:
        if share in self._in_line or share.paid_at - now >= 2 * CREDIT or now < share.rests_until:
            return False
        if self._in_line:
            self._way_for_steps = _more_way(self._way_for_steps, now)
        return True

    def _count(self, tenant: str, share: _Share, began: float) -> None:
        took = (now := monotonic()) - began
        if tenant != self._last_tenant:
            self._last_tenant, self._other_came = tenant, self._last_came
        self._last_came = now
        share.left -= max(took, LEAST_STEP)
        if took > QUANTUM:
            # The step may only have waited for the GIL or for a processor.
            took = min(took, thread_time() - self._cpu)
            if took > _LONG_STEP and began - self._other_came < _LATELY:
                share.rests_until = now + min(took, _LONGEST_REST)
        share.charge(max(took, LEAST_STEP), now)

    async def _wait(self, share: _Share, line: _Line) -> None:
        loop = asyncio.get_running_loop()
        line.append(turn := loop.create_future())
        if share not in self._in_line:
            if not self._in_line:
                self._served = monotonic()
            self._in_line[share] = None
            # The look that is planned may be for the end of another tenant's rest.
            if self._look_again is None or self._is_asleep:
                self._plan_look(0)
        await turn
        while share.left <= 0 and share is self._serving:
            share.passed_over.append((line, turn := loop.create_future()))
            await turn

    def _plan_look(self, delay: float) -> None:
        loop = asyncio.get_running_loop()
        if self._look_again:
            self._look_again.cancel()
        self._is_asleep = delay >= _TIMER_RESOLUTION
        later = loop.call_later(delay, self._look) if self._is_asleep else None
        self._look_again = later or loop.call_soon(self._look)

    def _look(self) -> None:
        """Runs again and again for as long as anyone waits. The tenants in line take turns."""
        now, self._look_again = monotonic(), None
        if share := self._serving:
            self._serving, self._served, self._passes = None, now, 0
            share.restore()
            if share.steps or share.calls:
                self._in_line.move_to_end(share)
            else:
                del self._in_line[share]
        if not self._in_line:
            return
        self._passes += 1
        share = min(self._in_line, key=lambda each: max(each.rests_until, now))
        due = max(
            share.rests_until,
            self._served + QUANTUM if self._passes <= _FREE_PASSES else 0,
            min(self._way_for_steps, self._served + _LONGEST_WAY_FOR_STEPS),
            min(self._way_for_calls, self._served + _LONGEST_WAY_FOR_CALLS),
        )
        if now >= due:
            self._serving = share
            share.begin_quantum(now)
        self._plan_look(due - now)


def aside(work: Coroutine[Any, Any, _T]) -> Awaitable[_T]:
    """Keeps work out of the line, where it would hold up others or run into its own timeout."""
    return asyncio.create_task(work)


def _more_way(until: float, now: float) -> float:
    return min(max(until, now) + _WAY, now + _MOST_WAY_AHEAD)
