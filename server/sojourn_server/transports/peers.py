"""Calls to the node that holds a session."""

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn.v1.node_pb2 import DESCRIPTOR
from sojourn_server.errors import Code, Fault
from sojourn_server.store.leases import Elsewhere, Leases
from sojourn_server.transports.details import DETAILS, fault_of

NODE_SERVICE = DESCRIPTOR.services_by_name["NodeService"]
_NODE_HEADER = "sojourn-node"
PASSED_ON = ("authorization", "traceparent", "tracestate")
_DELIVERY_TIMEOUT = 10
_RELOAD_TIMEOUT = 120
_CHANNELS = 256
_COMPLAIN_EVERY = 10
# A write to a call that has ended raises one of these. A read gives the true status.
_ENDED = (grpc.aio.AioRpcError, asyncio.InvalidStateError)
_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # A call to a frozen node must fail before its sessions have moved on.
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 4000,
    "grpc.http2.ping_timeout_ms": 4000,
    "grpc.http2.max_pings_without_data": 0,
    # Despite its name, this is the time that is allowed for connecting.
    "grpc.min_reconnect_backoff_ms": 4000,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.enable_http_proxy": 0,
    # Otherwise megabytes pile up here for each forwarded stream whose client does not read.
    "grpc.http2.bdp_probe": 0,
    "grpc.use_local_subchannel_pool": 1,
}

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._credentials: grpc.ChannelCredentials | None = None
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._quiet_until = 0.0

    def is_node(self, headers: dict[str, Any]) -> bool:
        """Whether another node of this store made the call, for itself or for a client."""
        if not (secret := self._leases.secret):
            return False
        shown = headers.get(_NODE_HEADER, "")
        return hmac.compare_digest(str(shown).encode(), secret.encode())

    async def forward(
        self, holder: Elsewhere, method: MethodDescriptor, request: Message, given: dict[str, Any]
    ) -> bytes:
        """Repeats a client's call at the holder, with the token among the headers `given`."""
        headers = self._passed_on(holder, given)
        call = self._channel(holder).unary_unary(_path(method))
        try:
            reply: bytes = await call(request.SerializeToString(), metadata=headers)
        except grpc.aio.AioRpcError as error:
            raise self._fault(error) from None
        return reply

    async def forward_stream(
        self,
        holder: Elsewhere,
        method: MethodDescriptor,
        first: Message,
        given: dict[str, Any],
        rest: AsyncIterator[Message] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """As `forward`, and yields what comes back."""
        headers = self._passed_on(holder, given)
        call = self._channel(holder).stream_stream(_path(method))(metadata=headers)
        refusals: list[Fault] = []
        sender = None
        try:
            with contextlib.suppress(*_ENDED):
                await call.write(first.SerializeToString())
                if rest is None:
                    await call.done_writing()
            while (response := await call.read()) is not grpc.aio.EOF:
                # The rest is sent only now, since a write that races a refusal hides its status.
                if rest is not None and sender is None:
                    sender = asyncio.create_task(_send_rest(call, rest, refusals.append))
                yield response
                del response
        except grpc.aio.AioRpcError as error:
            raise self._fault(error) from None
        except asyncio.CancelledError:
            if not refusals:
                raise
        finally:
            if sender:
                sender.cancel()
            call.cancel()
        if refusals:
            raise refusals.pop()

    def _passed_on(self, holder: Elsewhere, given: dict[str, Any]) -> list[tuple[str, Any]]:
        if self.is_node(given):
            # A call makes one hop at most. The client's retry finds the new holder.
            raise holder
        return [*((k, v) for k, v in given.items() if k in PASSED_ON), self._node_header()]

    async def send(self, holder: Elsewhere, request: pb.DeliverRequest) -> pb.DeliverResponse:
        """Hands a message for a session to the node that holds it."""
        send = self._channel(holder).unary_unary(_path(NODE_SERVICE.methods[0]))
        try:
            headers = [self._node_header()]
            reply = await send(
                request.SerializeToString(), metadata=headers, timeout=_DELIVERY_TIMEOUT
            )
        except grpc.aio.AioRpcError as error:
            raise self._fault(error) from None
        return pb.DeliverResponse.FromString(reply)

    async def reload(self, address: str) -> pb.NodeReload:
        """Has another node read its config again."""
        method = NODE_SERVICE.methods_by_name["Reload"]
        ask = self._channel(Elsewhere(address)).unary_unary(_path(method))
        try:
            reply = await ask(b"", metadata=[self._node_header()], timeout=_RELOAD_TIMEOUT)
        except grpc.aio.AioRpcError as error:
            raise self._fault(error) from None
        return pb.ReloadResponse.FromString(reply).node

    def use(self, credentials: grpc.ChannelCredentials) -> None:
        """New calls get new channels. A call under way keeps its own open."""
        self._credentials, self._channels = credentials, {}

    def _node_header(self) -> tuple[str, str]:
        return _NODE_HEADER, self._leases.secret

    def _channel(self, holder: Elsewhere) -> Any:
        if not (address := holder.address):
            raise holder
        if (channel := self._channels.pop(address, None)) is None:
            options = list(_OPTIONS.items())
            if self._credentials is None:
                channel = grpc.aio.insecure_channel(address, options)
            else:
                channel = grpc.aio.secure_channel(address, self._credentials, options)
        # It goes to the end, so that the channel unused for longest is the first to be dropped.
        self._channels[address] = channel
        if len(self._channels) > _CHANNELS:
            del self._channels[next(iter(self._channels))]
        return channel

    def _fault(self, error: grpc.aio.AioRpcError) -> Fault:
        if isinstance(details := dict(tuple(error.trailing_metadata() or ())).get(DETAILS), bytes):
            return fault_of(details)
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            message = "the message is too large to pass between nodes"
            return Fault(Code.RESOURCE_EXHAUSTED, "TOO_LARGE", message)
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _COMPLAIN_EVERY
            log.warning("another node does not answer: %s", error.details())
        message = "the node that holds the session does not answer: try again"
        return Fault(Code.UNAVAILABLE, "NODE_UNREACHABLE", message)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))


def _path(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


async def _send_rest(
    call: Any, requests: AsyncIterator[Message], refused: Callable[[Fault], None]
) -> None:
    with contextlib.suppress(*_ENDED):
        try:
            async for request in requests:
                await call.write(request.SerializeToString())
                del request
        except Fault as fault:
            refused(fault)
            call.cancel()
        else:
            await call.done_writing()
