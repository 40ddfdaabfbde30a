"""Calls to the node that holds a session."""

import asyncio
import contextlib
import hmac
import logging
import time
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn.v1.node_pb2 import DESCRIPTOR
from sojourn_server.errors import Code, Fault
from sojourn_server.rpc.status import DETAILS, RpcContext, fault_of, read
from sojourn_server.runtime import courier
from sojourn_server.runtime.host import Host
from sojourn_server.store.leases import Elsewhere

NODE_SERVICE = DESCRIPTOR.services_by_name["NodeService"]
_NODE_HEADER = "sojourn-node"
_PASSED_ON = ("authorization", "traceparent", "tracestate")
_DELIVERY_TIMEOUT = 10
_CHANNELS = 256
_COMPLAIN_EVERY = 10
# What a write to a call that has ended raises. A read gives the true status.
_ENDED = (grpc.aio.AioRpcError, asyncio.InvalidStateError)
_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # A call to a frozen node must fail before its sessions have moved on.
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 4000,
    "grpc.http2.ping_timeout_ms": 4000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.min_reconnect_backoff_ms": 4000,  # despite its name, the time allowed to connect
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
}

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, host: Host, credentials: grpc.ChannelCredentials | None) -> None:
        self._host = host
        self._credentials = credentials
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._quiet_until = 0.0

    def is_node(self, context: RpcContext) -> bool:
        """Whether another node of this store made the call, for itself or for a client."""
        if not (secret := self._host.store.leases.secret):
            return False
        shown = dict(context.invocation_metadata() or ()).get(_NODE_HEADER, "")
        return hmac.compare_digest(str(shown).encode(), secret.encode())

    async def forward(
        self, moved: Elsewhere, method: MethodDescriptor, request: Message, context: RpcContext
    ) -> bytes | None:
        """Repeats a client's call at the holder, with its token, and relays what comes back.

        For a stream of requests, `request` is the first, which has been read already.
        """
        if self.is_node(context):  # one hop at most: the client's retry finds the new holder
            raise moved
        headers = [(k, v) for k, v in context.invocation_metadata() or () if k in _PASSED_ON]
        options: dict[str, Any] = {"metadata": [*headers, self._node_header()]}
        channel, path = self._channel(moved), _path(method)
        try:
            if not method.server_streaming:
                reply: bytes = await channel.unary_unary(path)(
                    request.SerializeToString(), **options
                )
                return reply
            await _relay(
                channel.stream_stream(path)(**options), request, context, method.client_streaming
            )
        except grpc.aio.AioRpcError as error:
            raise self._fault(error) from None
        return None

    async def deliver(self, request: pb.DeliverRequest) -> pb.Ack:
        try:
            return await courier.deliver(self._host, request)
        except Elsewhere as moved:
            send = self._channel(moved).unary_unary(_path(NODE_SERVICE.methods[0]))
        try:
            headers = [self._node_header()]
            reply = await send(
                request.SerializeToString(), metadata=headers, timeout=_DELIVERY_TIMEOUT
            )
        except grpc.aio.AioRpcError as error:
            raise self._fault(error) from None
        return pb.DeliverResponse.FromString(reply).ack

    async def receive(self, request: pb.DeliverRequest, context: RpcContext) -> pb.DeliverResponse:
        if not self.is_node(context):
            raise Fault(Code.UNAUTHENTICATED, "UNAUTHENTICATED", "this service is for nodes only")
        return pb.DeliverResponse(ack=await courier.deliver(self._host, request))

    def _node_header(self) -> tuple[str, str]:
        return _NODE_HEADER, self._host.store.leases.secret

    def _channel(self, moved: Elsewhere) -> Any:
        if not (address := moved.address):
            raise moved
        if (channel := self._channels.pop(address, None)) is None:
            options = list(_OPTIONS.items())
            if self._credentials is None:
                channel = grpc.aio.insecure_channel(address, options)
            else:
                channel = grpc.aio.secure_channel(address, self._credentials, options)
        self._channels[address] = channel  # last, as the most recently used
        if len(self._channels) > _CHANNELS:
            del self._channels[next(iter(self._channels))]
        return channel

    def _fault(self, error: grpc.aio.AioRpcError) -> Fault:
        if isinstance(details := dict(tuple(error.trailing_metadata() or ())).get(DETAILS), bytes):
            return fault_of(details)
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Fault(Code.RESOURCE_EXHAUSTED, "TOO_LARGE", error.details() or "")
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _COMPLAIN_EVERY
            log.warning("another node does not answer: %s", error.details())
        message = "the node that holds the session does not answer: try again"
        return Fault(Code.UNAVAILABLE, "NODE_UNREACHABLE", message)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))


def _path(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


async def _relay(call: Any, first: Message, context: RpcContext, more: bool) -> None:
    refusal: Fault | None = None

    async def send_rest() -> None:
        nonlocal refusal
        with contextlib.suppress(*_ENDED):
            try:
                while more and (request := await read(context)):
                    await call.write(request.SerializeToString())
            except Fault as fault:
                refusal = fault
                call.cancel()
            else:
                await call.done_writing()

    sender = None
    try:
        with contextlib.suppress(*_ENDED):
            await call.write(first.SerializeToString())
            if not more:
                await call.done_writing()
        while (response := await call.read()) is not grpc.aio.EOF:
            # Only now, since a write that races a refusal hides its status.
            sender = sender or asyncio.create_task(send_rest())
            await context.write(response)
    except asyncio.CancelledError:
        if refusal is None:
            raise
    finally:
        if sender:
            sender.cancel()
        call.cancel()
    if refusal:
        raise refusal
