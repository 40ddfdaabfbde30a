"""Admits a call: finds its actor, checks the scope, and counts it."""

import asyncio
import contextlib
import dataclasses
import math
import re
import time
from collections.abc import AsyncIterator, Mapping

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server import clock
from sojourn_server.access import end_users, reach, tokens
from sojourn_server.access.quotas import Quotas
from sojourn_server.access.scopes import SCOPES
from sojourn_server.access.tokens import Grant
from sojourn_server.config import Config
from sojourn_server.core import commands
from sojourn_server.core.authority import EVERY_SCOPE, Actor
from sojourn_server.core.conversation import view
from sojourn_server.core.session.spec import overrides
from sojourn_server.errors import Fault, forget_frames
from sojourn_server.store import Store
from sojourn_server.turnstile import STRANGERS, Turnstile

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
# These carry one file and cannot be resumed. As with a unary call, their token counts at the start.
_TRANSFERS = ("ExportSession", "ImportSession", "ReadBlob")


class Gate:
    def __init__(self, config: Config, store: Store, quotas: Quotas, turnstile: Turnstile) -> None:
        self._turnstile = turnstile
        self._config = config
        self._store = store
        self._quotas = quotas
        grants = tokens.configured_grants(config)
        self._actors = {digest: self._actor(grant) for digest, grant in grants.items()}
        is_open = not (config.tokens or config.jwt)
        self._anyone = self._actor(Grant("default", "", EVERY_SCOPE)) if is_open else None
        self._jwts = None
        if config.jwt:
            # The cryptography library is slow to import, so only those who use it wait.
            from sojourn_server.access.jwts import Jwts

            self._jwts = Jwts(config, config.jwt)

    @contextlib.asynccontextmanager
    async def admit(
        self, method: MethodDescriptor, headers: Mapping[str, object], *, forwarded: bool
    ) -> AsyncIterator[Actor]:
        """Lasts as long as the call. `forwarded` says that another node has admitted it too."""
        clock.make_way()
        actor, expiry = self._anyone, math.inf
        if actor is None:
            try:
                actor, expiry = await self._identify(str(headers.get("authorization", "")))
            except Fault:
                await self._turnstile.enter(STRANGERS, call=True)
                raise
        await self._turnstile.enter(actor.tenant, call=True)
        if _TRACEPARENT.fullmatch(traceparent := str(headers.get("traceparent", ""))):
            actor = dataclasses.replace(actor, traceparent=traceparent)
        if method.name in _TRANSFERS:
            expiry = math.inf
        try:
            if not forwarded:
                self._quotas.take_request(actor)
            actor.require(method.name, *SCOPES.get(method.name, ()))
            if method.client_streaming or method.server_streaming:
                async with self._stream(actor, expiry):
                    yield actor
                return
            self._turnstile.asked(actor.tenant)
            try:
                yield actor
            finally:
                self._turnstile.answered(actor.tenant)
        except Fault as fault:
            if not actor.is_end_user:
                raise
            forget_frames(fault)
            raise view.refusal(fault) from None

    @contextlib.asynccontextmanager
    async def _stream(self, actor: Actor, expiry: float) -> AsyncIterator[None]:
        lifetime = asyncio.timeout(None if expiry == math.inf else expiry - time.time())
        try:
            with self._quotas.stream(actor):
                async with lifetime:
                    yield
        except TimeoutError:
            if lifetime.expired():
                raise tokens.expired() from None
            raise

    async def check(self, actor: Actor, request: Message) -> None:
        """Checks the parts of a request, or of a stream's first, that need more than its RPC."""
        if isinstance(request, pb.ConverseRequest):
            if not request.HasField("attach"):
                return
            request = request.attach
        if actor.is_end_user:
            end_users.confine(actor, request)
        if isinstance(request, pb.CreateSessionRequest) and request.history:
            actor.require("bringing in a history", "configure")
        match request:
            case pb.Attach() | pb.RunTurnRequest() | pb.CreateSessionRequest():
                if "configure" not in actor.scopes and (
                    request.metadata
                    or request.owner not in ("", actor.owner)
                    or overrides(request.agent)
                ):
                    actor.require(
                        "overriding an agent, or setting metadata or an owner", "configure"
                    )
            case pb.SubmitRequest():
                # The machine checks this too, but a refusal here wakes no session.
                commands.check_scopes(actor, request.command)
            case pb.ForkSessionRequest() if request.metadata or request.owner:
                actor.require("setting metadata or an owner", "configure")
        if actor.is_end_user:
            await end_users.check_reach(self._config, self._store, actor, request)
        elif actor.agents is not None:
            await reach.check_reach(self._config, self._store, actor, request)
        if (
            isinstance(request, pb.Attach)
            and actor.scopes.isdisjoint(creators := SCOPES["CreateSession"])
            and reach.may_create(request)
            and not await reach.exists(self._store, actor.tenant, request.session_id)
        ):
            actor.require("creating a session", *creators)

    async def _identify(self, authorization: str) -> tuple[Actor, float]:
        """The actor, and when its token expires."""
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() == "bearer":
            if actor := self._actors.get(tokens.digest(secret := secret.strip())):
                return actor, math.inf
            if self._jwts:
                grant = await self._jwts.verify(secret)
                return self._actor(grant), grant.expiry
        raise tokens.unauthenticated()

    def _actor(self, grant: Grant) -> Actor:
        scopes = frozenset(grant.scopes)
        if "admin" in scopes and not self._config.has_many_tenants:
            # The only tenant's admin is the admin of the whole server.
            scopes |= {"operate"}
        agents = None if grant.agents is None else frozenset(grant.agents)
        successors = reach.successors(self._config, agents or frozenset())
        return Actor(
            grant.tenant,
            grant.name,
            scopes,
            agents,
            successors,
            grant.session_id,
            owner=grant.owner,
        )
