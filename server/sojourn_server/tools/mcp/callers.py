"""The connections to a server whose headers come from a function: one for each set of headers."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from sojourn_server.config import Config
from sojourn_server.hooks import Context
from sojourn_server.shares import TENANT, Slots
from sojourn_server.tools.credentials import (
    Credentials,
    CredentialsMissing,
    CredentialsUnavailable,
    Lease,
)
from sojourn_server.tools.mcp import headers
from sojourn_server.tools.mcp.connection import Connection
from sojourn_server.tools.mcp.headers import Headers
from sojourn_server.tools.mcp.transport import Transport
from sojourn_server.tools.scopes import Scope

MAX_CONNECTIONS = 256
IDLE_SECONDS = 300
ROOM_SECONDS = 15
# A server may quote a caller's earlier headers, so this many sets of them are hidden too.
_EARLIER_HIDDEN = 3
_NO_SESSION = Context("", "", "", 0, {})


class NoRoomError(Exception):
    """Every connection that the tenant may have stayed busy."""


@dataclass(eq=False, repr=False)
class _Kept:
    headers: Headers
    connection: Connection
    hidden: list[list[str]]
    tenant: str = field(default_factory=TENANT.get)
    calls: int = 0
    idle: asyncio.TimerHandle | None = None


class Callers:
    def __init__(
        self,
        name: str,
        config: Config,
        transport: Transport,
        connect: Callable[[Transport], Connection],
    ) -> None:
        section = config.mcp[name]
        check = functools.partial(headers.checked, has_oauth=section.oauth is not None)
        self.credentials = Credentials(
            section.headers, config.folder, f"mcp.{name}.headers", check, section.secrets
        )
        self._needs_secrets = bool(section.secrets)
        self._transport = transport
        self._connect = connect
        self._slots = Slots(MAX_CONNECTIONS)
        # They are in order of last use.
        self._kept: dict[Headers, _Kept] = {}
        self._latest = weakref.WeakValueDictionary[Scope, _Kept]()
        self._closing: set[asyncio.Task[None]] = set()
        self._listing: tuple[Lease[Headers] | None, Transport] = None, transport

    async def for_listing(self, refused: bool) -> Transport:
        """How to ask for the list of tools. All sessions see it, so no session's headers may."""
        last, transport = self._listing
        if self._needs_secrets:
            return transport
        if refused and last:
            self.credentials.drop(last)
        try:
            lease = await self.credentials.get(_NO_SESSION, logs_failure=last is not None)
        except (CredentialsMissing, CredentialsUnavailable) as error:
            if last and isinstance(error, CredentialsUnavailable):
                raise
            self._listing = None, self._transport
            return self._transport
        if not last or last.value != lease.value:
            hidden = headers.secrets_in(lease.value, _NO_SESSION)
            # The section's own headers win here, so that token_env can be the one for listing.
            both = dict(lease.value) | self._transport.headers
            transport = self._transport.with_headers(both.items(), hidden)
        self._listing = lease, transport
        return transport

    @contextlib.asynccontextmanager
    async def borrow(self, lease: Lease[Headers], context: Context) -> AsyncIterator[Connection]:
        """Lends the connection that has these headers. Raises NoRoomError."""
        kept = self._kept.pop(lease.value, None) or self._new(lease, context)
        self._kept[kept.headers] = self._latest[lease.scope] = kept
        kept.calls += 1
        if kept.idle:
            kept.idle.cancel()
        try:
            await self._make_room(kept)
            kept.connection.open()
            yield kept.connection
        finally:
            kept.calls -= 1
            if not kept.calls:
                self._rest(kept)

    async def close(self) -> None:
        for kept in list(self._kept.values()):
            self._close(kept)
        await asyncio.gather(self.credentials.close(), *self._closing)

    def _new(self, lease: Lease[Headers], context: Context) -> _Kept:
        earlier = self._latest.get(lease.scope)
        hidden = earlier.hidden[-_EARLIER_HIDDEN:] if earlier else []
        hidden.append(headers.secrets_in(lease.value, context))
        transport = self._transport.with_headers(lease.value, (s for each in hidden for s in each))
        return _Kept(lease.value, self._connect(transport), hidden)

    async def _make_room(self, kept: _Kept) -> None:
        while not self._slots.try_to_take(kept.tenant, kept):
            if not (idle := [each for each in self._kept.values() if not each.calls]):
                break
            # A tenant gives up its own before another's.
            self._close(min(idle, key=lambda each: each.tenant != kept.tenant))
        try:
            async with asyncio.timeout(ROOM_SECONDS):
                await self._slots.wait_for(kept.tenant, kept)
        except TimeoutError:
            raise NoRoomError("too many callers with other credentials are using it") from None

    def _rest(self, kept: _Kept) -> None:
        if self._slots.is_wanted or not self._slots.holds(kept.tenant, kept):
            self._close(kept)
        else:
            kept.idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close, kept)

    def _close(self, kept: _Kept) -> None:
        if self._kept.get(kept.headers) is not kept:
            return
        del self._kept[kept.headers]
        if kept.idle:
            kept.idle.cancel()
        self._slots.leave(kept.tenant, kept)
        self._closing.add(closing := asyncio.create_task(kept.connection.close()))
        closing.add_done_callback(self._closing.discard)
