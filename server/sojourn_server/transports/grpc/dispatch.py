"""Serves the RPCs in the schema over gRPC.

Each is given to gRPC as if its client streamed, since gRPC would otherwise receive the whole
request before the gate has seen the headers.
"""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.api.service import SERVICE
from sojourn_server.engine.workers.pool import Exchange
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import Budget, Claim
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.transports.grpc.status import Rpc, abort, headers_of, refusal_of
from sojourn_server.transports.peers import NODE_SERVICE, Peers
from sojourn_server.transports.routes import Route
from sojourn_server.transports.wire import as_bytes, parsed

Handle = Callable[[Rpc], Awaitable[bytes | None]]


def session_service(routes: Mapping[str, Route], intake: Intake) -> grpc.GenericRpcHandler:
    def handler(method: MethodDescriptor) -> Handle:
        handle, streams = routes[method.name].handle, method.client_streaming
        return lambda rpc: handle(_Call(rpc, intake, streams=streams))

    return service(SERVICE, handler)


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


class _Call:
    __slots__ = ("_intake", "_rpc", "_streams", "headers")

    def __init__(self, rpc: Rpc, intake: Intake, *, streams: bool) -> None:
        self._rpc, self._intake, self._streams = rpc, intake, streams
        self.headers = headers_of(rpc)
        intake.note_headers(rpc, self.headers)

    async def first(self, kind: type[Message], claim: Claim) -> Message:
        if kind in (pb.RunTurnRequest, pb.SubmitRequest):
            request = await self._intake.in_turn(self._rpc, kind, claim)
        else:
            request = await self._intake.request(self._rpc, kind, claim, streamed=self._streams)
        if request is None and not self._streams:
            raise Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", "the call has no request")
        return request or kind()

    def rest(self, kind: type[Message], claim: Claim) -> "_Requests":
        return _Requests(self._intake, self._rpc, kind, claim)

    async def encode(self, response: Message | bytes, tenant: str) -> bytes:
        return as_bytes(response)

    def write(self, data: bytes) -> Awaitable[None]:
        return self._rpc.write(data)

    def when_done(self, callback: Callable[[], None]) -> None:
        self._rpc.add_done_callback(cast(Any, lambda _: callback()))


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
