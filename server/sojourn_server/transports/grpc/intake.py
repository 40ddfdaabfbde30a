"""Reads the requests of calls that were admitted, within the budget.

Until a request is asked for, gRPC takes only a flow-control window of it. From then on it takes
all of it, and tells nobody its size until it is whole. So the requests that carry files are asked
for a few at a time, and what gRPC holds of the others is worked out from the sockets' counters.
"""

import asyncio
import sys
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server import heap
from sojourn_server.clock import after_copying
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import COPIES, MIB, PATIENCE, SMALL, Budget, Claim, no_room
from sojourn_server.transports.grpc import sockets
from sojourn_server.transports.grpc.status import Rpc
from sojourn_server.transports.wire import MAX_REQUEST_BYTES, parsed, parsed_large

_BRIEF_BYTES = 4096
_READ_AT_ONCE = 2
_LONGEST_LINE = 1000
_STALLED_AFTER = 5.0
_BEAT = 0.05
_SCAN_AFTER_GROWTH = 32 * MIB
_SCAN_EVERY = 60
_HEADER_BYTES = 1024
_COUNTS = sys.platform == "linux"
# Less than this may be a connection's pings and flow control.
_NOTABLE = MIB


class _Line:
    """One connection's requests that take turns. It widens for as long as they prove small."""

    def __init__(self) -> None:
        self.calls = 0
        self.free = _READ_AT_ONCE
        self.waiting: deque[asyncio.Future[None]] = deque()
        self.moved = time.monotonic()

    async def wait(self) -> None:
        if len(self.waiting) >= _LONGEST_LINE:
            # So many are hardly all large, and each one that waits holds a window of bytes.
            self.advance(1)
        self.waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            while not turn.done() and time.monotonic() < self.moved + _STALLED_AFTER:
                await asyncio.wait([turn], timeout=_STALLED_AFTER)
        finally:
            turn.cancel()

    def advance(self, places: int) -> None:
        self.moved = time.monotonic()
        while places and self.waiting:
            if not (turn := self.waiting.popleft()).done():
                turn.set_result(None)
                places -= 1
        self.free = min(self.free + places, _READ_AT_ONCE)


class Intake:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._lines: dict[tuple[str, type[Message]], _Line] = {}
        # By peer, the tasks that wait for a request, and the most that each may be sent.
        self._readers: dict[str, dict[asyncio.Task[Any], int]] = {}
        self._refused: set[asyncio.Task[Any]] = set()
        self._delivered = Counter[str]()
        self._received: dict[str, int] = {}
        self._unread: dict[str, int] = {}

    async def request(
        self,
        rpc: Rpc,
        kind: type[Message],
        claim: Claim,
        *,
        streamed: bool = False,
        on_large: Callable[[int], Awaitable[None]] | None = None,
    ) -> Any:
        """The call's next request, or None at its end. `claim` then holds the room for it."""
        # A stream is ended in the way that makes its client connect again.
        code = Code.UNAVAILABLE if streamed else Code.RESOURCE_EXHAUSTED
        if (data := await self.read(rpc, code=code)) is None:
            return None
        if (size := len(data)) <= SMALL:
            claim.set(size * COPIES)
            return parsed(kind, data)
        if on_large:
            await on_large(size)
        if not await claim.take(size * COPIES, 0):
            with self._budget.arrivals.claim(claim.tenant) as held:
                if not (await held.take(size, 0) and await claim.take(size * COPIES, PATIENCE)):
                    raise no_room("so large a request", code)
        return await parsed_large(kind, data)

    async def in_turn(self, rpc: Rpc, kind: type[Message], claim: Claim) -> Any:
        """As `request`, after the large ones of its kind that came before it on its connection."""
        if (line := self._lines.get(key := (rpc.peer(), kind))) is None:
            line = self._lines[key] = _Line()
        line.calls += 1
        has_place = True

        async def step_aside(size: int) -> None:
            """A command may be a cancel, which must not wait for as long as another has no room."""
            nonlocal has_place
            await after_copying(size)
            has_place = False
            line.advance(1)

        try:
            if line.free:
                line.free -= 1
            else:
                await line.wait()
            on_large = step_aside if kind is pb.SubmitRequest else None
            return await self.request(rpc, kind, claim, on_large=on_large)
        finally:
            line.calls -= 1
            if not line.calls:
                del self._lines[key]
            elif has_place:
                line.advance(2 if 0 < claim.size <= SMALL * COPIES else 1)

    async def brief(self, rpc: Rpc, kind: type[Message]) -> Any:
        """As `request`, for one that holds no more than a name, and so needs no claim."""
        if (data := await self.read(rpc, _BRIEF_BYTES)) is None:
            return None
        if len(data) > _BRIEF_BYTES:
            message = f"a request to this service may have {_BRIEF_BYTES} bytes"
            raise Fault(Code.RESOURCE_EXHAUSTED, "TOO_LARGE", message)
        return parsed(kind, data)

    async def read(
        self, rpc: Rpc, most: int = MAX_REQUEST_BYTES, code: Code = Code.RESOURCE_EXHAUSTED
    ) -> bytes | None:
        task, peer = asyncio.current_task(), rpc.peer()
        assert task is not None
        (readers := self._readers.setdefault(peer, {}))[task] = most
        try:
            data = await rpc.read()
        except asyncio.CancelledError:
            if task in self._refused and not task.uncancel():
                raise no_room("all that this connection sends at once", code) from None
            raise
        finally:
            self._refused.discard(task)
            del readers[task]
            if not readers:
                del self._readers[peer]
            # A frame that names its own task would be in a cycle with the task's exception.
            del task
        if data is grpc.aio.EOF:
            return None
        if _COUNTS:
            self._delivered[peer] += len(data) + _HEADER_BYTES
        assert isinstance(data, bytes)
        return data

    def note_headers(self, rpc: Rpc, headers: Mapping[str, Any]) -> None:
        """A long token comes with every call, and must not add up to a request that is unread."""
        if (size := sum(map(len, headers.values()))) > _HEADER_BYTES // 2 and _COUNTS:
            self._delivered[rpc.peer()] += size

    async def keep_watch(self, port: int) -> None:
        """Looks at the sockets whenever the process has grown. It needs Linux."""
        least, due = heap.resident_bytes(), time.monotonic() + _SCAN_EVERY
        while True:
            await asyncio.sleep(_BEAT)
            least = min(least, now := heap.resident_bytes())
            overdue = self._delivered and time.monotonic() >= due
            if now >= least + _SCAN_AFTER_GROWTH or overdue:
                self._count(await asyncio.to_thread(sockets.bytes_received, port))
                self._refuse_excess()
                least, due = now, time.monotonic() + _SCAN_EVERY

    def _count(self, received: dict[str, int]) -> None:
        before, self._received = self._received, received
        delivered, self._delivered = self._delivered, Counter()
        unread = {}
        for peer in self._readers:
            total = received.get(address := sockets.address_of(peer), 0)
            fresh = total - earlier if total >= (earlier := before.get(address, 0)) else total
            if (size := self._unread.get(peer, 0) + fresh - delivered[peer]) > 0:
                unread[peer] = size
        self._unread = unread

    def _refuse_excess(self) -> None:
        """The connections that hold the least are served first, and their newest reads."""
        pool = self._budget.arrivals
        room = max(pool.size - pool.used, MAX_REQUEST_BYTES + _NOTABLE)
        for peer, size in sorted(self._unread.items(), key=lambda each: each[1]):
            if size < _NOTABLE:
                continue
            readers = self._readers[peer]
            possible = sum(readers.values()) + _NOTABLE
            if size > min(room, possible):
                kept = 0
                for task, most in reversed(readers.items()):
                    if size <= possible and kept + most <= room:
                        kept += most
                    elif task not in self._refused:
                        self._refused.add(task)
                        task.cancel()
                size = self._unread[peer] = min(size, kept)
            room -= size
