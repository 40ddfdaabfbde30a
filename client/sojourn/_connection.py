"""A client's calls to its server, tried again while the server is away."""

import contextlib
import random
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, Protocol, TypeVar

import grpc

from sojourn import v1 as pb
from sojourn._endpoint import MAX_REQUEST_BYTES
from sojourn._errors import (
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    SojournError,
    UnauthenticatedError,
    UnavailableError,
    error_for,
)
from sojourn._io import IO, Cancel, StreamingRpc
from sojourn._messages import new_id
from sojourn._token import Bearer, JudgedRpc, Refusals, Token, TokenRefusedError

R = TypeVar("R")

SPARE_SECONDS = 2.0
MAX_SPARES = 256
_PASSING_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_PASSING_REASONS = (
    *("", "SHUTTING_DOWN", "STORE_UNAVAILABLE"),
    *("SESSION_MOVING", "TOKEN_CHANGED", "NODE_UNREACHABLE", "KEYS_UNAVAILABLE", "OVERLOADED"),
    "USER_MEMORY_LIMIT",
    "CONFIG_BEHIND",
)


class Connection:
    def __init__(
        self, io: IO, address: str, token: Token, timeout: float | None, reconnect_timeout: float
    ) -> None:
        self.io = io
        self.address = address
        self.reconnect_timeout = reconnect_timeout
        self.spares = Spares(io)
        self.reached = False
        self._token = token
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
        async def attempt() -> Any:
            timeout = self._timeout if timed else None
            with (bearer := await self._bearer()).judged():
                return await self.io.unary(method, request, bearer.metadata, timeout)

        check_size(request)
        response = await self._admitted(attempt)
        self.reached = True
        return response

    async def open(self, method: str, request: Any = None) -> StreamingRpc:
        """Starts a streaming call. Without a request, it streams both ways."""
        bearer = await self._bearer()
        return JudgedRpc(self.io.open(method, request, bearer.metadata), bearer)

    async def upload(self, requests: Iterator[pb.ImportSessionRequest]) -> pb.Session:
        if self._token.is_renewable:
            # A file may be readable only once, so another call tries the token first.
            with contextlib.suppress(NotFoundError, PermissionDeniedError):
                await self.ask_once("GetSession", pb.GetSessionRequest(session_id=new_id()))
        return await self.io.upload(requests, (await self._bearer()).metadata)

    async def _bearer(self) -> Bearer:
        self.check_open()
        try:
            return await self._token.bearer(self.io)
        finally:
            self.check_open()

    async def _admitted(self, attempt: Callable[[], Awaitable[R]]) -> R:
        """For a call whose token is checked only at its start, so a refused one did nothing."""
        refusals = Refusals(self.io)
        while True:
            try:
                return await attempt()
            except TokenRefusedError as error:
                await refusals.pause(error)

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
        self,
        method: str,
        request: Any,
        take: Callable[[Any], Awaitable[object]],
        field: str = "data",
    ) -> None:
        async def begin() -> tuple[StreamingRpc, Any]:
            call = await self.open(method, request)
            try:
                return call, await call.read()
            except BaseException:
                call.cancel()
                raise

        call, response = await self._admitted(begin)
        try:
            while response is not None:
                self.reached = True
                await take(getattr(response, field))
                response = await call.read()
        except TokenRefusedError as error:
            # Part of it has been taken, so only the caller can say whether to begin again.
            raise UnauthenticatedError(error.message, error.reason) from None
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
        self._refusals = Refusals(connection.io)
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._delay = 0.02

    async def pause(self, error: SojournError) -> None:
        """Returns when it is time for the next attempt, or raises."""
        connection = self._connection
        connection.check_open()
        if isinstance(error, TokenRefusedError):
            connection.reached = True
            await self._refusals.pause(error)
            return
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
