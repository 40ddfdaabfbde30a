"""Opens the connections to one provider, through TLS and any proxy, and keeps the idle ones."""

import asyncio
import base64
import re
from collections.abc import Mapping

import aiohttp
import httpx
from yarl import URL

from sojourn_server.models.connection import Connection, Silence
from sojourn_server.models.failures import misconfigured
from sojourn_server.models.http import proxy_for

CONNECT_SECONDS = 10
_TIMEOUT = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_connect=CONNECT_SECONDS)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Connections:
    """There are never more of them than there have been requests at once."""

    def __init__(self, base: httpx.URL) -> None:
        """Raises ValueError for a bad proxy, and OSError if the certificates cannot be loaded."""
        self.proxy = proxy_for(base)
        self._origin = URL(f"{base.scheme}://{base.netloc.decode()}", encoded=True)
        self._tls = httpx.create_ssl_context()
        self._for_proxy: dict[str, str] = {}
        if self.proxy and self.proxy.raw_auth:
            credentials = base64.b64encode(b":".join(self.proxy.raw_auth)).decode()
            self._for_proxy["Proxy-Authorization"] = f"Basic {credentials}"
        self._connector: aiohttp.TCPConnector | None = None
        self._open: dict[Connection, aiohttp.connector.Connection] = {}
        self._idle: dict[Connection, None] = {}

    def head(self, method: str, url: httpx.URL, headers: Mapping[str, str]) -> bytes:
        """A request's first lines, up to where the length of its body goes."""
        target, fields = url.raw_path.decode(), {"host": url.netloc.decode(), **headers}
        if self.proxy and url.scheme == "http":
            # No tunnel is opened, so the proxy reads the request itself.
            target, fields = f"http://{url.netloc.decode()}{target}", fields | self._for_proxy
        for framing in ("content-length", "transfer-encoding"):
            fields.pop(framing, None)
        lines = [f"{method} {target} HTTP/1.1", *map(": ".join, fields.items())]
        if any(map(_CONTROL.search, lines)):
            raise misconfigured("A header or a credential holds a control character.")
        return "\r\n".join([*lines, "content-length: "]).encode()

    def idle(self) -> Connection | None:
        """The one that was used last, so that those which are not needed expire."""
        while self._idle:
            if (connection := self._idle.popitem()[0]).is_open:
                return connection
        return None

    async def connect(self, idle_seconds: float) -> Connection:
        # aiohttp resolves the name, tries its addresses, asks the proxy and shakes hands.
        self._connector = self._connector or aiohttp.TCPConnector(limit=0)
        request = aiohttp.ClientRequest(
            "POST",
            self._origin,
            loop=asyncio.get_running_loop(),
            ssl=self._tls,
            proxy=URL(str(self.proxy.url)) if self.proxy else None,
            proxy_headers=self._for_proxy.copy() if self.proxy else None,
        )
        try:
            async with asyncio.timeout(idle_seconds) as patience:
                opened = await self._connector.connect(request, [], _TIMEOUT)
        except TimeoutError:
            if patience.expired():
                raise Silence from None
            raise
        if opened.transport is None or opened.closed:
            opened.close()
            raise ConnectionResetError
        self._open[connection := Connection(opened.transport, self._forget)] = opened
        return connection

    def give_back(self, connection: Connection) -> None:
        if connection.finish():
            self._idle[connection] = None

    def _forget(self, connection: Connection) -> None:
        self._idle.pop(connection, None)
        self._open.pop(connection).close()

    async def close(self) -> None:
        for connection in list(self._open):
            connection.close()
        if self._connector:
            await self._connector.close()
