"""Bounds what connections have sent and no handler has read, since it takes no token to send it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from sojourn_server.memory import MIB

MAX_UNREAD_BYTES = 64 * MIB
IDLE_SECONDS = 75
"""A connection has this long to send the headers of its next request."""
_MAX_HEADER_BYTES = 16 * 1024

log = logging.getLogger(__name__)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """aiohttp would log a traceback for each malformed request, and quote the token in it."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


log.addFilter(_is_worth_logging)


class Connections(web.Server):
    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        async def handle_next(request: web.BaseRequest) -> web.StreamResponse:
            try:
                return await handle(request)
            finally:
                note_read(request)

        super().__init__(handle_next, handler_cancellation=True)
        self._unread: dict[_Connection, int] = {}
        self._total = 0

    def __call__(self) -> web.RequestHandler:
        return _Connection(self)

    def add_unread(self, connection: "_Connection", size: int) -> None:
        self._unread[connection] = self._unread.get(connection, 0) + size
        self._total += size
        if self._total > MAX_UNREAD_BYTES:
            # Many go at once, or each further read would sort them all again.
            for largest in sorted(self._unread, key=self._unread.__getitem__, reverse=True):
                if self._total <= MAX_UNREAD_BYTES * 3 // 4:
                    break
                self.forget_unread(largest)
                largest.abort()

    def forget_unread(self, connection: "_Connection") -> None:
        self._total -= self._unread.pop(connection, 0)

    async def close(self, grace: float) -> None:
        connections = cast(list[_Connection], self.connections)
        sockets = [each.transport for each in connections if each.transport]
        self.pre_shutdown()
        await self.shutdown(grace)
        # A socket that is merely closed stays until its client has read all that was sent.
        for socket in sockets:
            socket.abort()


class _Connection(web.RequestHandler):
    def __init__(self, server: Connections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            logger=log,
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=IDLE_SECONDS,
            max_field_size=_MAX_HEADER_BYTES,
            read_bufsize=64 * 1024,
            # A small body could otherwise grow into a large one, at the cost of the loop's time.
            auto_decompress=False,
        )
        self.server = server

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.transport:
            self.server.add_unread(self, len(data))

    def connection_lost(self, exc: BaseException | None) -> None:
        self.server.forget_unread(self)
        super().connection_lost(exc)

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()


def note_read(request: web.BaseRequest) -> None:
    """Says that what has come so far is done with, or is counted in the memory budget."""
    connection = cast(_Connection, request.protocol)
    connection.server.forget_unread(connection)
