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
from sojourn_server.access.callers import Caller, Callers
from sojourn_server.access.quotas import Quotas
from sojourn_server.access.scopes import SCOPES
from sojourn_server.access.tokens import Grant
from sojourn_server.core import commands
from sojourn_server.core.authority import Actor
from sojourn_server.core.conversation import view
from sojourn_server.core.session.spec import overrides
from sojourn_server.errors import Fault, forget_frames
from sojourn_server.memory import USER, Pool, no_room_for_user
from sojourn_server.store import Store
from sojourn_server.turnstile import STRANGERS, Turnstile

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
# These carry one file and cannot be resumed, so they outlast their token's expiry.
_TRANSFERS = ("ExportSession", "ImportSession", "ReadBlob")
# A user can cancel and delete, however much they have left unread.
_ENDINGS = ("Submit", "DeleteSession")
# To check a stream again may take the verifying of a signature.
_STREAMS_PER_PASS = 16


@dataclasses.dataclass(eq=False, slots=True)
class _Stream:
    authorization: str = dataclasses.field(repr=False)
    caller: Caller
    lifetime: asyncio.Timeout
    refusal: Fault | None = None


class Gate:
    def __init__(
        self, callers: Callers, store: Store, quotas: Quotas, turnstile: Turnstile, responses: Pool
    ) -> None:
        self.callers = callers
        """A reload replaces it, and then calls `end_revoked_streams`."""
        self.turnstile = turnstile
        self._responses = responses
        self._store = store
        self._quotas = quotas
        self._streams: set[_Stream] = set()

    @contextlib.asynccontextmanager
    async def admit(
        self, method: MethodDescriptor, headers: Mapping[str, object], *, forwarded: bool
    ) -> AsyncIterator[Actor]:
        """Lasts as long as the call. `forwarded` says that another node has admitted it too."""
        clock.make_way()
        callers, authorization = self.callers, _authorization(headers)
        try:
            caller = await callers.identify(authorization)
        except Fault:
            await self.turnstile.enter(STRANGERS)
            raise
        actor, expiry = caller.actor, caller.grant.expiry
        await self.turnstile.enter(actor.tenant)
        while callers is not self.callers:
            caller = await (callers := self.callers).confirm(authorization, caller)
        if _TRACEPARENT.fullmatch(traceparent := str(headers.get("traceparent", ""))):
            actor = dataclasses.replace(actor, traceparent=traceparent)
        if method.name in _TRANSFERS:
            expiry = math.inf
        try:
            if not forwarded:
                self._quotas.take_request(actor)
            actor.require(method.name, *SCOPES.get(method.name, ()))
            if user := actor.user:
                USER.set(user)
                if self._responses.is_overdrawn(user) and method.name not in _ENDINGS:
                    raise no_room_for_user("more responses that have not been read")
            if method.client_streaming or method.server_streaming:
                with self._quotas.stream(actor):
                    async with self._revocable(authorization, caller, expiry):
                        yield actor
            elif method.name == "RunTurn":
                # Like a stream, it lasts as long as a turn, and gives what was said meanwhile.
                async with self._revocable(authorization, caller, math.inf):
                    yield actor
            else:
                yield actor
        except Fault as fault:
            if not actor.is_end_user:
                raise
            forget_frames(fault)
            raise view.refusal(fault) from None

    @contextlib.asynccontextmanager
    async def _revocable(
        self, authorization: str, caller: Caller, expiry: float
    ) -> AsyncIterator[None]:
        lifetime = asyncio.timeout(None if expiry == math.inf else expiry - time.time())
        self._streams.add(stream := _Stream(authorization, caller, lifetime))
        try:
            async with lifetime:
                yield
        except TimeoutError:
            if lifetime.expired():
                raise stream.refusal or tokens.expired() from None
            raise
        finally:
            self._streams.discard(stream)

    async def end_revoked_streams(self) -> None:
        """Ends each stream and each RunTurn whose token no longer allows all that it did."""
        for count, stream in enumerate(list(self._streams), 1):
            try:
                stream.caller = await self.callers.confirm(stream.authorization, stream.caller)
            except Fault as refusal:
                forget_frames(refusal)
                if stream in self._streams and not stream.lifetime.expired():
                    stream.refusal = refusal
                    stream.lifetime.reschedule(0)
            if not count % _STREAMS_PER_PASS:
                await asyncio.sleep(0)

    async def confirm(self, headers: Mapping[str, object], actor: Actor) -> None:
        """For a request that has come only after a reload. A client can hold one back."""
        await self.callers.confirm(_authorization(headers), Caller(actor, Grant("", "", ())))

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
            await end_users.check_reach(self.callers.config, self._store, actor, request)
        elif actor.agents is not None:
            await reach.check_reach(self.callers.config, self._store, actor, request)
        if (
            isinstance(request, pb.Attach)
            and actor.scopes.isdisjoint(creators := SCOPES["CreateSession"])
            and reach.may_create(request)
            and not await reach.exists(self._store, actor.tenant, request.session_id)
        ):
            actor.require("creating a session", *creators)


def _authorization(headers: Mapping[str, object]) -> str:
    return str(headers.get("authorization", ""))
