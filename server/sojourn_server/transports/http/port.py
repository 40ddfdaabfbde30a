"""The HTTP server: its socket, and the checks that every request meets before its handler."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiohttp import web

from sojourn_server.api.service import SERVICE
from sojourn_server.config import Config
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import Budget
from sojourn_server.transports import tls
from sojourn_server.transports.addresses import cannot_listen, takes_both_families
from sojourn_server.transports.http import origins, refusals
from sojourn_server.transports.http.chat.ag_ui import AgUi
from sojourn_server.transports.http.chat.ai_sdk import AiSdk
from sojourn_server.transports.http.chat.endpoint import Chat
from sojourn_server.transports.http.connect import Connect
from sojourn_server.transports.http.connections import Connections, limit_silence
from sojourn_server.transports.http.inspector import Inspector
from sojourn_server.transports.http.json_codec import JsonCodec
from sojourn_server.transports.routes import LAST_WRITES, Destination

Handler = Callable[[web.BaseRequest, dict[str, str]], Awaitable[web.StreamResponse]]
"""It is given the headers that its response must have, and may change them."""

# No response may be run as a page of this origin, or be embedded in one of another.
_SAFE = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "sojourn",
}
_BACKLOG = 4096
_COMPLAIN_EVERY = 60.0
log = logging.getLogger(__name__)


class Port:
    def __init__(
        self,
        config: Callable[[], Config],
        routes: Mapping[str, Destination],
        budget: Budget,
        is_ready: Callable[[], bool],
    ) -> None:
        self._config, self._is_ready = config, is_ready
        self._json = JsonCodec()
        self._connections = Connections(self._handle)
        self._socket: asyncio.Server | None = None
        self._quiet_until = 0.0
        self._handlers: dict[str, Handler] = {
            SERVICE.full_name: Connect(routes, budget, self._json).handle,
            "ai-sdk": Chat(AiSdk, routes, budget, self._json).handle,
            "ag-ui": Chat(AgUi, routes, budget, self._json).handle,
            "health": self._health,
            **dict.fromkeys(("", "ui"), Inspector().handle),
        }
        """By the first part of the path."""

    async def start(self, certificates: tls.Certificates | None) -> str:
        """Gives the address, with the port that it has taken."""
        name, _, port = (address := self._config().http).rpartition(":")
        try:
            self._socket = await asyncio.get_running_loop().create_server(
                self._connections.accept,
                **_place(name.strip("[]"), int(port)),
                ssl=certificates.for_http() if certificates else None,
                backlog=_BACKLOG,
            )
        except OSError as error:
            raise cannot_listen(address, error) from None
        for listener in self._socket.sockets:
            limit_silence(listener)
        return f"{name}:{self._socket.sockets[0].getsockname()[1]}"

    async def stop(self) -> None:
        if self._socket:
            self._socket.close()
        await self._connections.close(LAST_WRITES)
        self._json.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = _SAFE.copy()
        try:
            headers |= self._admit(request)
            if request.method == "OPTIONS":
                return web.Response(status=204, headers=headers | origins.PREFLIGHT)
            if not (handler := self._handlers.get(request.path[1:].partition("/")[0])):
                raise refusals.no_such_path(request)
            return await handler(request, headers)
        except Exception as error:
            return refusals.response(refusals.fault_of(request, error), headers)

    def _admit(self, request: web.BaseRequest) -> dict[str, str]:
        try:
            return origins.admit(request, self._config())
        except Fault as fault:
            # A browser hides this refusal from the page, whose author sees only a failed fetch.
            if (now := time.monotonic()) >= self._quiet_until:
                self._quiet_until = now + _COMPLAIN_EVERY
                log.warning("the HTTP port refused a request: %s", fault.message)
            raise

    async def _health(self, request: web.BaseRequest, headers: dict[str, str]) -> web.Response:
        if not self._is_ready():
            message = "the server is shutting down, or its store does not answer"
            raise Fault(Code.UNAVAILABLE, "NOT_SERVING", message)
        return web.Response(text="SERVING\n", headers=headers)


def _place(host: str, port: int) -> dict[str, Any]:
    if not takes_both_families(host):
        return {"host": host, "port": port}
    # A socket that asyncio makes for IPv6 would refuse IPv4.
    return {"sock": socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)}
