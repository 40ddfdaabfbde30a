"""Puts every RPC in the schema behind the gate, and sends it on to the node that can serve it.

Each is given to gRPC as if its client streamed, since gRPC would otherwise receive the whole
request before the gate has seen the headers.
"""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Self, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sojourn import v1 as pb
from sojourn_server.access.callers import Callers
from sojourn_server.access.gate import Gate
from sojourn_server.api.service import SERVICE, Handlers
from sojourn_server.core.authority import Actor
from sojourn_server.engine.workers.pool import Exchange
from sojourn_server.errors import Code, Fault, forget_frames
from sojourn_server.memory import COPIES, REQUEST, SMALL, Budget, Claim, HeldRequest
from sojourn_server.store.leases import Elsewhere
from sojourn_server.transports.grpc.intake import Intake, parsed
from sojourn_server.transports.grpc.peers import NODE_SERVICE, Peers
from sojourn_server.transports.grpc.status import Rpc, abort, headers_of, refusal_of

Handle = Callable[[Rpc], Awaitable[bytes | None]]

# These change nothing, so they can be refused after their response is made.
_READS = ("Get", "List", "Search", "Preview")
_READS_AT_ONCE = 4
# A response is held as a message, as its bytes and as gRPC's copy of those.
_RESPONSE_COPIES = 3


def session_service(
    api: Handlers, gate: Gate, peers: Peers, intake: Intake, budget: Budget
) -> grpc.GenericRpcHandler:
    return service(
        SERVICE, lambda method: _Gated(method, api[method.name], gate, peers, intake, budget).handle
    )


def node_service(
    receive: Exchange,
    reload: Callable[[], Awaitable[pb.NodeReload]],
    peers: Peers,
    intake: Intake,
    budget: Budget,
) -> grpc.GenericRpcHandler:
    async def handle(method: MethodDescriptor, rpc: Rpc) -> bytes:
        if not peers.is_node(headers_of(rpc)):
            raise Fault(Code.UNAUTHENTICATED, "UNAUTHENTICATED", "this service is for nodes only")
        if method.name == "Reload":
            await intake.brief(rpc, pb.ReloadRequest)
            return pb.ReloadResponse(node=await reload()).SerializeToString()
        request = parsed(pb.DeliverRequest, await intake.read(rpc) or b"")
        # It never waits, since it carries the work that frees room.
        with budget.requests.claim(request.tenant) as claim:
            claim.set(request.ByteSize())
            return (await receive(request)).SerializeToString()

    return service(NODE_SERVICE, lambda method: functools.partial(handle, method))


class _Gated:
    def __init__(
        self,
        method: MethodDescriptor,
        serve: Callable[..., Any],
        gate: Gate,
        peers: Peers,
        intake: Intake,
        budget: Budget,
    ) -> None:
        self._method = method
        self._kind = GetMessageClass(method.input_type)
        self._serve = serve
        self._gate = gate
        self._peers = peers
        self._intake = intake
        self._budget = budget
        self._only_reads = method.name.startswith(_READS)
        self._readers = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    async def handle(self, rpc: Rpc) -> bytes | None:
        gate, headers = self._gate, headers_of(rpc)
        self._intake.note_headers(rpc, headers)
        callers, forwarded = gate.callers, self._peers.is_node(headers)
        async with gate.admit(self._method, headers, forwarded=forwarded) as actor:
            return await gate.turnstile.run(
                actor.tenant, self._admitted, rpc, actor, callers, entered=True
            )

    async def _admitted(self, rpc: Rpc, actor: Actor, callers: Callers) -> bytes | None:
        method, requests = self._method, self._budget.requests
        with requests.claim(actor.tenant) as claim:
            REQUEST.set(held := HeldRequest(claim, await self._first(rpc, claim)))
            try:
                if callers is not self._gate.callers:
                    await self._gate.confirm(headers_of(rpc), actor)
                await self._gate.check(actor, held.message)
                if not (method.client_streaming or method.server_streaming):
                    return await self._answer(rpc, actor, held)
                with requests.claim(actor.tenant) as frame:
                    return await self._stream(rpc, actor, held, frame)
            finally:
                # The tasks that the call has started have a copy of its context.
                held.release()

    async def _first(self, rpc: Rpc, claim: Claim) -> Message:
        intake, streamed = self._intake, self._method.client_streaming
        if self._kind in (pb.RunTurnRequest, pb.SubmitRequest):
            request = await intake.in_turn(rpc, self._kind, claim)
        else:
            request = await intake.request(rpc, self._kind, claim, streamed=streamed)
        if request is None and not streamed:
            raise Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", "the call has no request")
        return request or self._kind()

    async def _answer(self, rpc: Rpc, actor: Actor, request: HeldRequest) -> bytes:
        claim = self._budget.responses.claim(actor.tenant)
        if self._only_reads:
            # The size of a response is not known ahead, so only a few are made at once.
            async with self._readers.setdefault(actor.tenant, asyncio.Semaphore(_READS_AT_ONCE)):
                data = await self._response(rpc, actor, request)
            if (size := len(data)) > SMALL and not await claim.take(size * 2, 0):
                del data
                with claim:
                    await claim.need(size * 2, "so large a response")
                    data = await self._response(rpc, actor, request)
        else:
            data = await self._response(rpc, actor, request)
        if len(data) > SMALL // 4:
            # The call ends only once its client has taken the response.
            claim.set(len(data) * 2)
            rpc.add_done_callback(cast(Any, lambda _: claim.set(0)))
        return data

    async def _response(self, rpc: Rpc, actor: Actor, request: HeldRequest) -> bytes:
        try:
            response: Message = await self._serve(actor, request.message)
        except Elsewhere as holder:
            if request.message is None:
                raise
            forget_frames(holder)
            # The copies that storing it takes are made on the other node.
            request.claim.set(request.claim.size * 2 // COPIES)
            return await self._peers.forward(holder, self._method, request.message, headers_of(rpc))
        return response.SerializeToString()

    async def _stream(
        self, rpc: Rpc, actor: Actor, first: HeldRequest, frame: Claim
    ) -> bytes | None:
        method = self._method
        rest = [_Requests(self._intake, rpc, self._kind, frame)] if method.client_streaming else []
        if self._kind is not pb.ConverseRequest:
            # It is not stored, so only one copy of it lasts for as long as the stream.
            first.claim.set(first.claim.size // COPIES)
        try:
            if not method.server_streaming:
                response: Message = await self._serve(actor, first.message, *rest)
                return response.SerializeToString()
            await self._write(rpc, actor, self._serve(actor, first.message, *rest))
        except Elsewhere as holder:
            if first.message is None:
                raise
            forget_frames(holder)
            given = headers_of(rpc)
            forwarded = self._peers.forward_stream(holder, method, first.message, given, *rest)
            await self._write(rpc, actor, forwarded)
        return None

    async def _write(self, rpc: Rpc, actor: Actor, responses: AsyncGenerator[Any, None]) -> None:
        with self._budget.responses.claim(actor.tenant) as unread:
            async with contextlib.aclosing(responses):
                async for response in responses:
                    if not isinstance(response, bytes):
                        response = response.SerializeToString()
                    unread.set(len(response) * _RESPONSE_COPIES)
                    await rpc.write(response)
                    # A stream may now be silent for hours.
                    del response
                    unread.set(0)


class _Requests:
    """The rest of a stream. Each request keeps its room until the next is asked for."""

    def __init__(self, intake: Intake, rpc: Rpc, kind: type[Message], claim: Claim) -> None:
        self._read = functools.partial(intake.request, rpc, kind, claim, streamed=True)
        self._claim = claim

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._claim.set(0)
        if (request := await self._read()) is None:
            raise StopAsyncIteration
        return request


def service(
    described: ServiceDescriptor, make: Callable[[MethodDescriptor], Handle]
) -> grpc.GenericRpcHandler:
    methods: dict[str, Any] = {
        method.name: (
            grpc.stream_stream_rpc_method_handler
            if method.server_streaming
            else grpc.stream_unary_rpc_method_handler
        )(_with_status(make(method)))
        for method in described.methods
    }
    return grpc.method_handlers_generic_handler(described.full_name, methods)


def _with_status(handle: Handle) -> Any:
    async def answer(_: object, rpc: Rpc) -> bytes | None:
        try:
            return await handle(rpc)
        except Exception as error:
            fault = refusal_of(rpc, error)
        # gRPC keeps what this raises, so that must not have the error as its context.
        return await abort(rpc, fault)

    return answer
