"""Passes each call on to a server's gRPC port, with the caller's own token and no other."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from sojourn_server.api.service import SERVICE
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import Budget
from sojourn_server.transports.details import DETAILS, fault_of
from sojourn_server.transports.routes import Call


def relays(channel: grpc.aio.Channel, budget: Budget) -> dict[str, "Relay"]:
    return {each.name: Relay(each, channel, budget) for each in SERVICE.methods}


class Relay:
    """It decides nothing: the server admits the call as it would any client's."""

    def __init__(self, method: MethodDescriptor, channel: grpc.aio.Channel, budget: Budget) -> None:
        self.method = method
        self._path = f"/{SERVICE.full_name}/{method.name}"
        self._channel: Any = channel
        self._budget = budget

    async def handle(self, call: Call) -> bytes | None:
        headers = tuple((name, value) for name, value in call.headers.items() if value)
        with self._budget.requests.claim("") as claim, _refusals_as_faults():
            request = await call.first(GetMessageClass(self.method.input_type), claim)
            data = request.SerializeToString()
            if not self.method.server_streaming:
                response = await self._channel.unary_unary(self._path)(data, metadata=headers)
                return await call.encode(response, "")
            stream = self._channel.unary_stream(self._path)(data, metadata=headers)
            try:
                async for response in stream:
                    await call.write(await call.encode(response, ""))
            finally:
                stream.cancel()
        return None

    async def scopes(self, headers: dict[str, Any]) -> frozenset[str]:
        """Only the server knows them."""
        return frozenset()


@contextlib.contextmanager
def _refusals_as_faults() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if isinstance(details := dict(tuple(error.trailing_metadata() or ())).get(DETAILS), bytes):
            raise fault_of(details) from None
        message = f"the server does not answer: {error.details()}"
        raise Fault(Code.UNAVAILABLE, "NODE_UNREACHABLE", message) from None
