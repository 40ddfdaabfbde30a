"""An HTTP server on a thread of its own, so that blocking and async tests can both use it."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable

from aiohttp import web

from sojourn_server.testing.pending import Pending

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class HttpServer:
    """A server on loopback, which cancels the handler when its caller hangs up."""

    def __init__(self, handler: Handler, tls: ssl.SSLContext | None) -> None:
        self._handler = handler
        self._tls = tls
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._socket.getsockname()[1]
        self.connections = 0
        self._stopping: Pending[None] = Pending()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set(None)
        self._thread.join()

    async def _serve(self) -> None:
        server = web.Server(self._handler, handler_cancellation=True, access_log=None)

        def accept() -> asyncio.Protocol:
            self.connections += 1
            return server()

        loop = asyncio.get_running_loop()
        listener = await loop.create_server(accept, sock=self._socket, ssl=self._tls, backlog=4096)
        await self._stopping.forever()
        listener.close()
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        # A request that was read just before the abort may still start a reply that never ends.
        await server.shutdown(timeout=0.1)
