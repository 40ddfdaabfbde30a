"""A client's calls to its server, tried again while the server is away."""

import random
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Protocol, TypeVar

import grpc

from sojourn._endpoint import MAX_REQUEST_BYTES
from sojourn._errors import ResourceExhaustedError, SojournError, UnavailableError, error_for
from sojourn._io import IO, Cancel

R = TypeVar("R")

SPARE_SECONDS = 2.0
MAX_SPARES = 256
_PASSING_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_PASSING_REASONS = (
    *("", "SHUTTING_DOWN", "STORE_UNAVAILABLE"),
    *("SESSION_MOVING", "NODE_UNREACHABLE", "KEYS_UNAVAILABLE", "OVERLOADED"),
)


class Connection:
    def __init__(
        self, io: IO, address: str, timeout: float | None, reconnect_timeout: float
    ) -> None:
        self.io = io
        self.address = address
        self.reconnect_timeout = reconnect_timeout
        self.spares = Spares(io)
        self.reached = False
        self._timeout = timeout
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise error_for(grpc.StatusCode.CANCELLED, "the client is closed", "CLIENT_CLOSED")

    async def retrying(self, attempt: Callable[[], Awaitable[R]]) -> R:
        backoff = Backoff(self)
        while True:
            try:
                return await attempt()
            except SojournError as error:
                await backoff.pause(error)

    async def ask_once(self, method: str, request: Any, *, timed: bool = True) -> Any:
        self.check_open()
        check_size(request)
        response = await self.io.unary(method, request, self._timeout if timed else None)
        self.reached = True
        return response

    async def ask(self, method: str, request: Any) -> Any:
        return await self.retrying(lambda: self.ask_once(method, request))

    async def ask_patiently(self, method: str, request: Any) -> Any:
        """For a call whose time grows with the data, and so has no deadline."""
        return await self.retrying(lambda: self.ask_once(method, request, timed=False))

    async def pages(self, method: str, request: Any, field: str) -> AsyncGenerator[Any, None]:
        while True:
            page = await self.ask(method, request)
            for item in getattr(page, field):
                yield item
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def download_once(
        self, method: str, request: Any, take: Callable[[bytes], Awaitable[object]]
    ) -> None:
        self.check_open()
        call = self.io.open(method, request)
        try:
            while (response := await call.read()) is not None:
                self.reached = True
                await take(response.data)
        finally:
            call.cancel()

    async def close(self) -> None:
        self._closed = True
        self.spares.clear()
        await self.io.close()


class Backoff:
    """Decides whether one operation is tried again, and when."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._delay = 0.02

    async def pause(self, error: SojournError) -> None:
        """Returns when it is time for the next attempt, or raises."""
        connection = self._connection
        connection.check_open()
        if error.code not in _PASSING_CODES or error.reason not in _PASSING_REASONS:
            connection.reached |= bool(error.reason)
            raise error
        address = connection.address
        if not (connection.reached or error.reason):
            message = f"cannot reach a Sojourn server at {address}: {error}"
            raise UnavailableError(message, "UNREACHABLE") from None
        connection.reached = True
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since >= connection.reconnect_timeout:
            message = f"gave up on {address} after {connection.reconnect_timeout:g} s: {error}"
            raise UnavailableError(message, error.reason or "UNREACHABLE") from None
        pause = connection.io.sleep if error.reason else connection.io.reconnect
        await pause(self._delay * random.uniform(0.5, 1))
        self._delay = min(self._delay * 2, 0.5)


class Closable(Protocol):
    def close(self) -> None: ...


class Spares:
    """Streams kept for a moment after a turn, so that the next turn need not open one.

    Nobody reads a spare, so flow control bounds what it buffers.
    """

    def __init__(self, io: IO) -> None:
        self._io = io
        self._lock = threading.RLock()
        self._streams: dict[object, Closable] = {}
        self._cancel_sweep: Cancel | None = None

    def take(self, owner: object) -> Any:
        with self._lock:
            return self._streams.pop(owner, None)

    def keep(self, owner: object, stream: Closable) -> None:
        with self._lock:
            if owner in self._streams or len(self._streams) >= MAX_SPARES:
                stream.close()
                return
            self._streams[owner] = stream
            self._cancel_sweep = self._cancel_sweep or self._io.later(SPARE_SECONDS, self.clear)

    def clear(self) -> None:
        with self._lock:
            streams, self._streams = self._streams, {}
            cancel_sweep, self._cancel_sweep = self._cancel_sweep, None
        if cancel_sweep:
            cancel_sweep()
        for stream in streams.values():
            stream.close()


def check_size(request: Any) -> None:
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:
        message = f"the request is {size:,} bytes, over the limit of 32 MiB"
        raise ResourceExhaustedError(message, "REQUEST_TOO_LARGE")
