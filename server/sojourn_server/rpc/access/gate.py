"""Admits a call: finds its caller, checks the scope, and counts it."""

import asyncio
import contextlib
import dataclasses
import math
import re
import time
from collections.abc import AsyncIterator

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.rpc.access import tokens
from sojourn_server.rpc.access.caller import Caller
from sojourn_server.rpc.access.quotas import Quotas
from sojourn_server.rpc.access.reach import Reach, exists, may_create
from sojourn_server.rpc.access.scopes import EVERY_SCOPE, SCOPES
from sojourn_server.rpc.access.tokens import Grant
from sojourn_server.rpc.status import RpcContext
from sojourn_server.runtime.host import Host

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


class Gate:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._config = config = host.services.config
        self._shared = bool(config.jwt) or len({t.tenant for t in config.tokens.values()}) > 1
        self._quotas = Quotas(config, shared=self._shared)
        host.services.observers.append(self._quotas)
        grants = tokens.configured_grants(config)
        self._callers = {digest: self._caller(grant) for digest, grant in grants.items()}
        is_open = not (config.tokens or config.jwt)
        self._anyone = self._caller(Grant("default", "", EVERY_SCOPE)) if is_open else None
        self._jwts = None
        if config.jwt:
            from sojourn_server.rpc.access.jwts import Jwts  # cryptography is slow to import

            self._jwts = Jwts(config, config.jwt)

    @contextlib.asynccontextmanager
    async def admit(
        self, method: MethodDescriptor, context: RpcContext, *, forwarded: bool
    ) -> AsyncIterator[Caller]:
        """Lasts as long as the call. `forwarded` says that another node has admitted it too."""
        headers = dict(context.invocation_metadata() or ())
        caller, expiry = self._anyone, math.inf
        if caller is None:
            caller, expiry = await self._identify(str(headers.get("authorization", "")))
        if _TRACEPARENT.fullmatch(traceparent := str(headers.get("traceparent", ""))):
            caller = dataclasses.replace(caller, traceparent=traceparent)
        if not forwarded:
            self._quotas.take_request(caller.tenant)
        caller.require(method.name, *SCOPES.get(method.name, ()))
        if not (method.client_streaming or method.server_streaming):
            yield caller
            return
        lifetime = asyncio.timeout(None if expiry == math.inf else expiry - time.time())
        try:
            with self._quotas.stream(caller.tenant):
                async with lifetime:
                    yield caller
        except TimeoutError:
            if lifetime.expired():
                raise tokens.expired() from None
            raise

    async def check(self, caller: Caller, request: Message) -> None:
        """Checks a call's request, or the first of a stream."""
        if isinstance(request, pb.ConverseRequest):
            if not request.HasField("attach"):
                return  # its handler refuses it
            request = request.attach
        caller.check_request(request)
        if caller.reach:
            await caller.reach.check(self._host, caller.tenant, request)
        if (
            isinstance(request, pb.Attach)
            and caller.scopes.isdisjoint(creators := SCOPES["CreateSession"])
            and may_create(request)
            and not await exists(self._host, caller.tenant, request.session_id)
        ):
            caller.require("creating a session", *creators)

    async def _identify(self, authorization: str) -> tuple[Caller, float]:
        """The caller, and when its token expires."""
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() == "bearer":
            if caller := self._callers.get(tokens.digest(secret := secret.strip())):
                return caller, math.inf
            if self._jwts:
                grant = await self._jwts.verify(secret)
                return self._caller(grant), grant.expiry
        raise tokens.unauthenticated()

    def _caller(self, grant: Grant) -> Caller:
        scopes = set(grant.scopes)
        if "admin" in scopes and not self._shared:  # the only tenant's admin is the server's
            scopes.add("operate")
        limited = grant.agents is not None or grant.session_id
        barred = (
            "reconcile" if "review" not in scopes else "" if "chat" in scopes else "client_tool"
        )
        return Caller(
            grant.tenant,
            grant.name,
            scopes=frozenset(scopes),
            quotas=self._quotas,
            reach=Reach(self._config, grant.agents, grant.session_id) if limited else None,
            barred_wait=barred,
        )
