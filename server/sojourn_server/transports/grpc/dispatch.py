"""Puts every RPC in the schema behind the gate, and sends it on to the node that can serve it."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sojourn import v1 as pb
from sojourn_server.access.gate import Gate
from sojourn_server.api.service import SERVICE, Handlers
from sojourn_server.engine.workers.pool import Exchange
from sojourn_server.errors import Code, Fault
from sojourn_server.store.leases import Elsewhere
from sojourn_server.transports.grpc.peers import NODE_SERVICE, Peers
from sojourn_server.transports.grpc.status import Rpc, abort, decoder, headers_of, requests_of

Handle = Callable[[Any, Rpc], Awaitable[object]]

_SHAPES: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def session_service(api: Handlers, gate: Gate, peers: Peers) -> grpc.GenericRpcHandler:
    return _service(SERVICE, lambda method: _gated(method, api[method.name], gate, peers))


def node_service(receive: Exchange, peers: Peers) -> grpc.GenericRpcHandler:
    async def handle(request: pb.DeliverRequest, rpc: Rpc) -> pb.DeliverResponse:
        if not peers.is_node(headers_of(rpc)):
            raise Fault(Code.UNAUTHENTICATED, "UNAUTHENTICATED", "this service is for nodes only")
        return await receive(request)

    return _service(NODE_SERVICE, lambda _: handle)


def _gated(method: MethodDescriptor, serve: Callable[..., Any], gate: Gate, peers: Peers) -> Handle:
    async def handle(request: Any, rpc: Rpc) -> object:
        headers, rest = headers_of(rpc), []
        async with gate.admit(method, headers, forwarded=peers.is_node(headers)) as actor:
            if method.client_streaming:
                rest.append(requests_of(rpc))
                request = await anext(rest[0], None) or GetMessageClass(method.input_type)()
            await gate.check(actor, request)
            try:
                if not method.server_streaming:
                    return await serve(actor, request, *rest)
                async with contextlib.aclosing(serve(actor, request, *rest)) as responses:
                    async for response in responses:
                        await rpc.write(response)
                return None
            except Elsewhere as holder:
                return await peers.forward(holder, method, request, rpc)

    return handle


def _service(
    service: ServiceDescriptor, make: Callable[[MethodDescriptor], Handle]
) -> grpc.GenericRpcHandler:
    methods = {
        method.name: _SHAPES[method.client_streaming, method.server_streaming](
            _with_status(make(method)),
            request_deserializer=decoder(GetMessageClass(method.input_type)),
            response_serializer=_encoded,
        )
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, methods)


def _with_status(handle: Handle) -> Handle:
    async def answer(request: Any, rpc: Rpc) -> object:
        try:
            if isinstance(request, Fault):
                raise request
            return await handle(request, rpc)
        except Exception as error:
            await abort(rpc, error)

    return answer


def _encoded(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()
