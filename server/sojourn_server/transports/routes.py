"""Puts every RPC behind the gate, and sends it on to the node that can serve it.

A transport only carries a call's messages. All that is decided about the call is decided here.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sojourn import v1 as pb
from sojourn_server.access.callers import Callers
from sojourn_server.access.gate import Gate
from sojourn_server.api.service import SERVICE, Handlers
from sojourn_server.core.authority import Actor
from sojourn_server.errors import forget_frames
from sojourn_server.memory import COPIES, REQUEST, SMALL, Budget, Claim, HeldRequest
from sojourn_server.store.leases import Elsewhere
from sojourn_server.transports.peers import Peers

LAST_WRITES = 1.0
"""At a stop, streams get this many seconds to send their last updates and their status."""
# These change nothing, so they can be refused after their response is made.
_READS = ("Get", "List", "Search", "Preview")
_READS_AT_ONCE = 4
# A response is held as a message, as its bytes and as the transport's copy of those.
_RESPONSE_COPIES = 3
# A stream's own objects take more memory than a response of this size.
_UNCOUNTED_BYTES = 1024


class Call(Protocol):
    """One RPC, as a transport carries it. Nothing but its headers is read until it is admitted."""

    headers: dict[str, Any]

    async def first(self, kind: type[Message], claim: Claim) -> Message:
        """Reads the first request. `claim` then holds the room for it."""

    def rest(self, kind: type[Message], claim: Claim) -> AsyncIterator[Message]:
        """The further requests of a client's stream."""

    async def encode(self, response: Message | bytes, tenant: str) -> bytes:
        """A response that another node has made is given as protobuf's bytes."""

    def write(self, data: bytes) -> Awaitable[None]:
        """Sends an encoded response of a stream, and waits while the client does not read."""

    def when_done(self, callback: Callable[[], None]) -> None:
        """The callback runs once the client has taken the only response, or has gone."""


class Destination(Protocol):
    """What a transport hands the calls of one RPC to."""

    method: MethodDescriptor

    async def handle(self, call: Call) -> bytes | None:
        """Gives the encoded response, unless the RPC streams its responses."""

    async def scopes(self, headers: dict[str, Any]) -> frozenset[str]:
        """Those that an admitted caller is known to have."""


def routes(api: Handlers, gate: Gate, peers: Peers, budget: Budget) -> dict[str, "Route"]:
    return {each.name: Route(each, api[each.name], gate, peers, budget) for each in SERVICE.methods}


class Route:
    def __init__(
        self,
        method: MethodDescriptor,
        serve: Callable[..., Any],
        gate: Gate,
        peers: Peers,
        budget: Budget,
    ) -> None:
        self.method = method
        self._kind = GetMessageClass(method.input_type)
        self._serve = serve
        self._gate = gate
        self._peers = peers
        self._budget = budget
        self._only_reads = method.name.startswith(_READS)
        self._readers = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    async def handle(self, call: Call) -> bytes | None:
        """Gives the encoded response, unless the RPC streams its responses."""
        gate = self._gate
        callers, forwarded = gate.callers, self._peers.is_node(call.headers)
        async with gate.admit(self.method, call.headers, forwarded=forwarded) as actor:
            return await gate.turnstile.run(
                actor.tenant, self._admitted, call, actor, callers, entered=True
            )

    async def scopes(self, headers: dict[str, Any]) -> frozenset[str]:
        """Of a caller who has been admitted."""
        caller = await self._gate.callers.identify(str(headers.get("authorization", "")))
        return caller.actor.scopes

    async def _admitted(self, call: Call, actor: Actor, callers: Callers) -> bytes | None:
        method, requests = self.method, self._budget.requests
        with requests.claim(actor.tenant) as claim:
            REQUEST.set(held := HeldRequest(claim, await call.first(self._kind, claim)))
            try:
                if callers is not self._gate.callers:
                    await self._gate.confirm(call.headers, actor)
                await self._gate.check(actor, held.message)
                if not (method.client_streaming or method.server_streaming):
                    return await self._answer(call, actor, held)
                with requests.claim(actor.tenant) as frame:
                    return await self._stream(call, actor, held, frame)
            finally:
                # The tasks that the call has started have a copy of its context.
                held.release()

    async def _answer(self, call: Call, actor: Actor, request: HeldRequest) -> bytes:
        claim = self._budget.responses.claim(actor.tenant)
        if self._only_reads:
            # The size of a response is not known ahead, so only a few are made at once.
            async with self._readers.setdefault(actor.tenant, asyncio.Semaphore(_READS_AT_ONCE)):
                data = await self._response(call, actor, request)
            if (size := len(data)) > SMALL and not await claim.take(size * 2, 0):
                del data
                with claim:
                    await claim.need(size * 2, "so large a response")
                    data = await self._response(call, actor, request)
        else:
            data = await self._response(call, actor, request)
        if len(data) > SMALL // 4:
            claim.set(len(data) * 2)
            call.when_done(lambda: claim.set(0))
        return data

    async def _response(self, call: Call, actor: Actor, request: HeldRequest) -> bytes:
        try:
            response = await self._serve(actor, request.message)
        except Elsewhere as holder:
            if request.message is None:
                raise
            forget_frames(holder)
            # The copies that storing it takes are made on the other node.
            request.claim.set(request.claim.size * 2 // COPIES)
            response = await self._peers.forward(holder, self.method, request.message, call.headers)
        return await call.encode(response, actor.tenant)

    async def _stream(
        self, call: Call, actor: Actor, first: HeldRequest, frame: Claim
    ) -> bytes | None:
        method = self.method
        rest = [call.rest(self._kind, frame)] if method.client_streaming else []
        if self._kind is not pb.ConverseRequest:
            # It is not stored, so only one copy of it lasts for as long as the stream.
            first.claim.set(first.claim.size // COPIES)
        try:
            if not method.server_streaming:
                response = await self._serve(actor, first.message, *rest)
                return await call.encode(response, actor.tenant)
            await self._write(call, actor, self._serve(actor, first.message, *rest))
        except Elsewhere as holder:
            if first.message is None:
                raise
            forget_frames(holder)
            peers, given = self._peers, call.headers
            await self._write(
                call, actor, peers.forward_stream(holder, method, first.message, given, *rest)
            )
        return None

    async def _write(self, call: Call, actor: Actor, responses: AsyncGenerator[Any, None]) -> None:
        with self._budget.responses.claim(actor.tenant) as unread:
            async with contextlib.aclosing(responses):
                async for response in responses:
                    response = await call.encode(response, actor.tenant)
                    if len(response) > _UNCOUNTED_BYTES:
                        unread.set(len(response) * _RESPONSE_COPIES)
                    await call.write(response)
                    # A stream may now be silent for hours.
                    del response
                    if unread.size:
                        unread.set(0)
