"""Health's List, and both versions of reflection."""

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from sojourn_server.testing import ScriptedServer
from tests.operations.support import READY, SECRET

VERSIONS = [f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha")]


@pytest.fixture
def channel(monkeypatch):
    monkeypatch.setenv("SERVICES_TOKEN", SECRET * 4)
    with (
        ScriptedServer([], tokens={"backend": {"token_env": "SERVICES_TOKEN"}}) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        yield channel


def test_health_lists_every_name_to_a_caller_with_no_token(channel):
    listed = health_pb2_grpc.HealthStub(channel).List(health_pb2.HealthListRequest())
    statuses = {name: each.status for name, each in listed.statuses.items()}
    assert statuses == dict.fromkeys(READY, health_pb2.HealthCheckResponse.SERVING)


@pytest.mark.parametrize("version", VERSIONS)
def test_reflection_describes_every_service_that_it_lists_and_needs_a_token(channel, version):
    info = channel.stream_stream(
        f"/{version}/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )

    def ask(token=SECRET * 4, **request):
        metadata = [("authorization", f"Bearer {token}")]
        (response,) = info(iter([ServerReflectionRequest(**request)]), metadata=metadata)
        return response

    names = [each.name for each in ask(list_services="").list_services_response.service]
    assert names == ["grpc.health.v1.Health", *VERSIONS, "sojourn.v1.SessionService"]
    for name in names:
        files = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
        file = FileDescriptorProto.FromString(files[0])
        assert name in [f"{file.package}.{service.name}" for service in file.service]
    assert ask(file_containing_symbol="absent").error_response.error_message == "not found"
    with pytest.raises(grpc.RpcError) as refused:
        ask("wrong", list_services="")
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
