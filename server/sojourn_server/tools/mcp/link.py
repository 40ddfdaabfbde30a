"""The connections to one MCP server. They outlast a change to the rules for its tools."""

import asyncio
import functools
from collections.abc import Callable

from msgspec.structs import asdict

from sojourn_server.config import Config
from sojourn_server.config.fields import ASK_USER_NAME
from sojourn_server.tools.mcp.callers import Callers
from sojourn_server.tools.mcp.calls import Calls
from sojourn_server.tools.mcp.connection import Connection
from sojourn_server.tools.mcp.listing import Listing
from sojourn_server.tools.mcp.transport import Transport

_RULES = frozenset(
    {"review", "review_timeout", "on_crash", "alone", "background"}
    | {"identity", "prefix", "include", "exclude"}
)


def settings_of(name: str, config: Config) -> object:
    """All that a link is made from."""
    keys = {key: value for key, value in asdict(config.mcp[name]).items() if key not in _RULES}
    return keys, config.folder, _can_ask(name, config)


def _can_ask(name: str, config: Config) -> bool:
    return any({name, ASK_USER_NAME} <= {*agent.tools} for agent in config.agents.values())


class Link:
    def __init__(self, name: str, config: Config) -> None:
        section, transport = config.mcp[name], Transport(name, config)
        calls = functools.partial(Calls, name, section.timeout, any_can_ask=_can_ask(name, config))
        self.callers = None
        if section.has_header_function:
            self.callers = Callers(
                name, config, transport, lambda own: Connection(name, section, own, calls())
            )
        sign_in = self.callers.for_listing if self.callers else None
        self.connection = Connection(name, section, transport, calls(), self._on_list, sign_in)
        """It lists the tools. It also serves the calls, unless a function gives their headers."""
        self._listing: Listing | None = None
        self._listeners: dict[Callable[[Listing], None], None] = {}
        self._is_started = False

    async def join(self, listener: Callable[[Listing], None]) -> None:
        """Gives the listener the latest list and every later one. The first waits to connect."""
        self._listeners[listener] = None
        if not self._is_started:
            self._is_started = True
            await self.connection.start()
        elif self._listing:
            listener(self._listing)

    def leave(self, listener: Callable[[Listing], None]) -> None:
        self._listeners.pop(listener, None)

    async def close(self) -> None:
        await asyncio.gather(*(part.close() for part in (self.connection, self.callers) if part))

    def _on_list(self, listing: Listing) -> None:
        self._listing = listing
        for listener in self._listeners:
            listener(listing)
