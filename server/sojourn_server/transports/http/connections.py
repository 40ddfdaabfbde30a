"""Stands between the sockets and aiohttp, since it takes no token to send bytes to its parser.

Bytes are read a few at a time. Parsing gets a small share of the loop's time, and the connection
that has sent the least goes first. What has been parsed and not yet admitted has a limit.
"""

import asyncio
import contextlib
import heapq
import itertools
import logging
import socket
from collections.abc import Awaitable, Callable
from time import monotonic, thread_time
from typing import Any, cast

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError, RawRequestMessage

from sojourn_server.memory import MIB

MAX_UNREAD_BYTES = 64 * MIB
IDLE_SECONDS = 75
"""A connection has this long to send the headers of its next request."""
STALLED_SECONDS = 120
"""A client that has gone silently, or takes nothing of its response, is dropped after this long."""
_MAX_HEADER_BYTES, _MAX_HEAD_BYTES = 16 * 1024, 32 * 1024
# So many bytes of tiny chunks take half a millisecond to parse. A plain body takes almost none.
_SIP, _GULP = 4 * 1024, 128 * 1024
# A read counts as so many times its parsing, and as so many seconds at least, for what follows it.
_READ_WEIGHT, _LEAST_READ = 8, 0.0002
_CREDIT, _REST = 0.004, 0.002
_IN_LINE, _FULL = "in line", "full"

log = logging.getLogger(__name__)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """aiohttp would log a traceback for each malformed request, and quote the token in it."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


log.addFilter(_is_worth_logging)


def _request(
    message: RawRequestMessage, payload: Any, protocol: Any, writer: Any, task: Any
) -> web.BaseRequest:
    """A URL's host is left out. aiohttp would abandon the connection if it could not decode it."""
    if message.url.absolute:
        message = message._replace(url=message.url.relative())
    return web.BaseRequest(message, payload, protocol, writer, task, asyncio.get_running_loop())


def limit_silence(listener: socket.socket) -> None:
    """A lost client would keep its stream's place for two hours. Connections inherit these."""
    options = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_USER_TIMEOUT": STALLED_SECONDS * 1000}
    for name, value in options.items():
        with contextlib.suppress(AttributeError, OSError):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), round(value))


class Connections:
    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        async def handle_next(request: web.BaseRequest) -> web.StreamResponse:
            if sum(len(name) + len(value) for name, value in request.raw_headers) > _MAX_HEAD_BYTES:
                return web.Response(status=431)
            response = await handle(request)
            if connection := _connection_of(request):
                connection.read_size = _SIP
            if not (request.content.is_eof() or response.prepared):
                # The rest of the body is thrown away, and would count against the next request.
                response.force_close()
            return response

        self.buffer = memoryview(bytearray(_GULP))
        self.open: set[_Connection] = set()
        self.is_closed = False
        self._server = web.Server(
            handle_next,
            request_factory=_request,
            handler_cancellation=True,
            logger=log,
            access_log=None,
            keepalive_timeout=IDLE_SECONDS,
            max_field_size=_MAX_HEADER_BYTES,
            read_bufsize=_GULP,
            # A small body could otherwise grow into a large one, at the cost of the loop's time.
            auto_decompress=False,
        )
        self._unread, self._paid_at = 0, 0.0
        self._line: list[tuple[int, int, _Connection, bytes]] = []
        self._tickets = itertools.count()

    def accept(self) -> asyncio.BaseProtocol:
        handler = self._server()
        # aiohttp has no public way to hear of its parser's errors.
        handler._parser = cast(Any, _Parser(handler._parser))  # noqa: SLF001
        return _Connection(self, handler)

    async def close(self, grace: float) -> None:
        self.is_closed = True
        self._server.pre_shutdown()
        await self._server.shutdown(grace)
        # A socket that is merely closed stays until its client has read all that was sent.
        for connection in list(self.open):
            connection.socket.abort()

    def receive(self, connection: "_Connection", data: bytes) -> None:
        if not self._line and self._paid_at - monotonic() < _CREDIT:
            self._parse(connection, data)
            return
        if not self._line:
            asyncio.get_running_loop().call_later(_REST, self._serve_line)
        connection.hold(_IN_LINE)
        heapq.heappush(self._line, (connection.unread, next(self._tickets), connection, data))

    def _serve_line(self) -> None:
        served = []
        while self._line and self._paid_at - monotonic() < _CREDIT:
            *_, connection, data = heapq.heappop(self._line)
            if connection in self.open:
                self._parse(connection, data)
                served.append(connection)
        if self._line:
            asyncio.get_running_loop().call_later(_REST, self._serve_line)
        for connection in served:
            connection.release(_IN_LINE)

    def _parse(self, connection: "_Connection", data: bytes) -> None:
        began = thread_time()
        connection.unread += len(data)
        self._unread += len(data)
        connection.handler.data_received(data)
        cost = min(max(_READ_WEIGHT * (thread_time() - began), _LEAST_READ), 2 * _CREDIT)
        if self._unread > MAX_UNREAD_BYTES:
            # Many go at once, or each further read would sort them all again.
            for largest in sorted(self.open, key=lambda each: -each.unread):
                if self._unread <= MAX_UNREAD_BYTES * 7 // 8:
                    break
                self.forget_unread(largest, largest.unread)
                largest.socket.abort()
        self._paid_at = max(self._paid_at, monotonic()) + cost

    def forget_unread(self, connection: "_Connection", size: int) -> None:
        size = min(size, connection.unread)
        self._unread -= size
        connection.unread -= size


class _Connection(asyncio.BufferedProtocol):
    socket: asyncio.Transport

    def __init__(self, connections: Connections, handler: web.RequestHandler) -> None:
        self.connections, self.handler = connections, handler
        self.unread, self.read_size = 0, _SIP
        self._holds: set[str] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)
        self.connections.open.add(self)
        self.handler.connection_made(cast(asyncio.Transport, _Transport(self)))
        # A TLS handshake can end after the server has stopped.
        if self.connections.is_closed:
            self.socket.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.connections.open.discard(self)
        self.connections.forget_unread(self, self.unread)
        self.handler.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.connections.buffer[: self.read_size]

    def buffer_updated(self, nbytes: int) -> None:
        self.connections.receive(self, bytes(self.connections.buffer[:nbytes]))

    def pause_writing(self) -> None:
        self.handler.pause_writing()

    def resume_writing(self) -> None:
        self.handler.resume_writing()

    def hold(self, reason: str) -> None:
        self._holds.add(reason)
        if not self.socket.is_closing():
            self.socket.pause_reading()

    def release(self, reason: str) -> None:
        self._holds.discard(reason)
        if not (self._holds or self.socket.is_closing()):
            self.socket.resume_reading()


class _Parser:
    """Tells a body's reader of a malformed chunk. aiohttp's own parser would leave it waiting."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser
        self._body: StreamReader | None = None

    def feed_data(self, data: bytes) -> Any:
        try:
            parsed = self._parser.feed_data(data)
        except HttpProcessingError:
            if self._body and not self._body.is_eof():
                self._body.set_exception(web.RequestPayloadError())
            raise
        for _, body in parsed[0]:
            self._body = body
        return parsed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)


class _Transport:
    """What aiohttp takes for the socket, so that it cannot resume one that stands in line."""

    def __init__(self, connection: _Connection) -> None:
        self.connection = connection

    def pause_reading(self) -> None:
        self.connection.hold(_FULL)

    def resume_reading(self) -> None:
        self.connection.release(_FULL)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection.socket, name)


def note_read(request: web.BaseRequest, size: int) -> None:
    """Says that a call which has been admitted has taken so many bytes of its body."""
    if connection := _connection_of(request):
        is_plain = request.content_length and not request.content.is_eof()
        connection.read_size = _GULP if is_plain else _SIP
        # Its headers and framing go too. Anything more is of requests that wait behind it.
        connection.connections.forget_unread(connection, size + 2 * _MAX_HEAD_BYTES)


def _connection_of(request: web.BaseRequest) -> _Connection | None:
    transport = cast(_Transport | None, request.transport)
    return transport.connection if transport else None
