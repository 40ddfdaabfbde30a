"""gRPC's reflection service, behind the gate like any other RPC."""

from collections.abc import Iterable
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from sojourn_server.access.gate import Gate
from sojourn_server.errors import Fault
from sojourn_server.transports.grpc.status import Rpc, abort, headers_of

_METHOD: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"].methods[0]


def add_reflection(server: grpc.aio.Server, gate: Gate, service_names: Iterable[str]) -> None:
    servicer = _Gated(gate, reflection.aio.ReflectionServicer(service_names))
    add: Any = reflection_pb2_grpc.add_ServerReflectionServicer_to_server
    add(servicer, server)


class _Gated:
    def __init__(self, gate: Gate, servicer: Any) -> None:
        self._gate = gate
        self._servicer = servicer

    async def ServerReflectionInfo(self, requests: Any, rpc: Rpc) -> None:
        try:
            async with self._gate.admit(_METHOD, headers_of(rpc), forwarded=False):
                async for response in self._servicer.ServerReflectionInfo(requests, rpc):
                    await rpc.write(response)
        except Fault as fault:
            await abort(rpc, fault)
