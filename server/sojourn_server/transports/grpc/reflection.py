"""gRPC's reflection service, behind the gate like any other RPC."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from sojourn_server.access.gate import Gate
from sojourn_server.transports.grpc.dispatch import service
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.transports.grpc.status import Rpc, headers_of

_SERVICE: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


def reflection_service(gate: Gate, intake: Intake, names: Iterable[str]) -> grpc.GenericRpcHandler:
    servicer: Any = reflection.aio.ReflectionServicer(names)

    async def requests(rpc: Rpc) -> AsyncIterator[Any]:
        while request := await intake.brief(rpc, reflection_pb2.ServerReflectionRequest):
            yield request

    async def handle(rpc: Rpc) -> None:
        async with gate.admit(_SERVICE.methods[0], headers_of(rpc), forwarded=False):
            async for response in servicer.ServerReflectionInfo(requests(rpc), rpc):
                await rpc.write(response.SerializeToString())

    return service(_SERVICE, lambda _: handle)
