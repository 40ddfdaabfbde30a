"""Puts every RPC in the schema behind the gate, and sends it on to the node that can serve it."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from sojourn.v1.service_pb2 import DESCRIPTOR
from sojourn_server.errors import Fault
from sojourn_server.rpc.access import Gate
from sojourn_server.rpc.peers import NODE_SERVICE, Peers
from sojourn_server.rpc.service import SessionService
from sojourn_server.rpc.status import RpcContext, abort, decoder, read
from sojourn_server.store.leases import Elsewhere

SERVICE = DESCRIPTOR.services_by_name["SessionService"]

Handle = Callable[[Any, RpcContext], Awaitable[object]]

_SHAPES: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def handlers(service: SessionService, gate: Gate, peers: Peers) -> list[grpc.GenericRpcHandler]:
    return [
        _handler(SERVICE, lambda method: _gated(method, service, gate, peers)),
        _handler(NODE_SERVICE, lambda _: peers.receive),
    ]


def _gated(method: MethodDescriptor, service: SessionService, gate: Gate, peers: Peers) -> Handle:
    serve, streams = (
        getattr(service, method.name),
        method.client_streaming or method.server_streaming,
    )

    async def handle(request: Any, context: RpcContext) -> object:
        async with gate.admit(method, context, forwarded=peers.is_node(context)) as caller:
            if method.client_streaming:
                request = await read(context) or GetMessageClass(method.input_type)()
            await gate.check(caller, request)
            try:
                return await (
                    serve(caller, request, context) if streams else serve(caller, request)
                )
            except Elsewhere as moved:
                return await peers.forward(moved, method, request, context)

    return handle


def _handler(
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
    async def answer(request: Any, context: RpcContext) -> object:
        try:
            if isinstance(request, Fault):
                raise request
            return await handle(request, context)
        except Exception as error:
            await abort(context, error)

    return answer


def _encoded(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()
