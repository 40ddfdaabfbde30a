"""gRPC's reflection service, in both of its versions, behind the gate like any other RPC."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_reflection.v1alpha import reflection, reflection_pb2

from sojourn_server.access.gate import Gate
from sojourn_server.transports.grpc.dispatch import service
from sojourn_server.transports.grpc.intake import Intake
from sojourn_server.transports.grpc.status import Rpc, headers_of

_V1ALPHA: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class _Descriptors:
    """The default pool, and v1 of reflection, which is v1alpha under another name.

    gRPC's package lacks v1. It stays out of the default pool, where it would clash with stubs that
    a program which embeds the server has generated.
    """

    def __init__(self) -> None:
        file = descriptor_pb2.FileDescriptorProto.FromString(_V1ALPHA.file.serialized_pb)
        file.name, file.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
        file.ClearField("options")
        for field in (field for message in file.message_type for field in message.field):
            if field.type_name:
                field.type_name = field.type_name.replace("v1alpha", "v1")
        for method in file.service[0].method:
            method.input_type = method.input_type.replace("v1alpha", "v1")
            method.output_type = method.output_type.replace("v1alpha", "v1")
        self._own: Any = descriptor_pool.DescriptorPool()
        described = self._own.AddSerializedFile(file.SerializeToString())
        self.v1: Any = described.services_by_name[_V1ALPHA.name]

    def __getattr__(self, name: str) -> Any:
        usual = getattr(descriptor_pool.Default(), name)

        def find(*wanted: object) -> Any:
            try:
                return usual(*wanted)
            except KeyError:
                return getattr(self._own, name)(*wanted)

        return find


def reflection_services(
    gate: Gate, intake: Intake, names: Iterable[str]
) -> list[grpc.GenericRpcHandler]:
    """`names` are those of the server's other services."""
    pool: Any = _Descriptors()
    versions = pool.v1, _V1ALPHA
    listed = [*names, *(version.full_name for version in versions)]
    servicer: Any = reflection.aio.ReflectionServicer(listed, pool)

    async def requests(rpc: Rpc) -> AsyncIterator[Any]:
        while request := await intake.brief(rpc, reflection_pb2.ServerReflectionRequest):
            yield request

    async def handle(rpc: Rpc) -> None:
        async with gate.admit(_V1ALPHA.methods[0], headers_of(rpc), forwarded=False):
            async for response in servicer.ServerReflectionInfo(requests(rpc), rpc):
                await rpc.write(response.SerializeToString())

    return [service(version, lambda _: handle) for version in versions]
