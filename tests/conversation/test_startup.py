"""Starting a server: embedding, the address, the config, health and reflection."""

import socket
import subprocess
import sys

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from sojourn import v1 as pb
from sojourn.v1.service_pb2_grpc import SessionServiceStub
from sojourn_server import Server
from sojourn_server.config import load
from sojourn_server.errors import StartupError
from tests.harness import PATIENCE, Client

SERVICE = "sojourn.v1.SessionService"


@pytest.fixture
def config(tmp_path):
    return {"listen": "127.0.0.1:0", "store": str(tmp_path / "sojourn.db")}


def run_turn(server):
    with grpc.insecure_channel(server.address) as channel:
        request = pb.RunTurnRequest(session_id="s", agent={}, input={"text": "hello"})
        return SessionServiceStub(channel).RunTurn(request, timeout=PATIENCE).turn


def test_with_runs_a_server_on_its_own_thread_and_frees_its_port_and_store(config):
    with Server(config) as server:
        assert "hello" in run_turn(server).result.text
    with Server(config, listen=server.address) as server:
        assert run_turn(server).number == 2


async def test_a_server_runs_on_the_callers_loop_and_can_start_again(config):
    server = Server(config)
    async with server, Client(server.address) as client:
        await client.run("one")
    await server.stop()
    await server.start()
    try:
        async with Client(server.address) as client:
            assert (await client.run("two")).turn.number == 2
    finally:
        await server.stop()


def test_health_and_reflection_are_on(config):
    with Server(config) as server, grpc.insecure_channel(server.address) as channel:
        for name in ("", SERVICE):
            request = health_pb2.HealthCheckRequest(service=name)
            answer = health_pb2_grpc.HealthStub(channel).Check(request)
            assert answer.status == answer.SERVING
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in reflected.get_services()
        assert "Converse" in DescriptorPool(reflected).FindServiceByName(SERVICE).methods_by_name


def test_a_port_in_use_is_named_and_its_holder_goes_on(config, tmp_path):
    with Server(config) as first:
        second = Server(listen=first.address, store=tmp_path / "other.db", config={})
        with pytest.raises(StartupError, match=f"{first.address}: Address already in use"), second:
            pass
        assert run_turn(first).number == 1


def test_a_failed_start_frees_the_port_and_the_store(config):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        config["listen"] = f"127.0.0.1:{probe.getsockname()[1]}"
    broken = Server(config, tools={"refund": {"python": "no_such_module:refund"}})
    with pytest.raises(StartupError, match="no_such_module") as kept, broken:
        pass
    with Server(config) as server:
        assert run_turn(server).number == 1, kept


def test_only_loopback_is_served_without_tokens(config):
    assert load({}).listen == "127.0.0.1:50051"
    with pytest.raises(StartupError, match="allow_unauthenticated"):
        Server(config, listen="0.0.0.0:0").__enter__()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("hibernate_afer = 1", "hibernate_afer"),
        ("hibernate_after = -1", "hibernate_after"),
        ("hibernate_after = nan", "hibernate_after"),
        ('max_queued_turns = "many"', "max_queued_turns"),
        ('listen = "50051"', "HOST:PORT"),
        ('store = ""', "store"),
        ('store = "missing/sojourn.db"', "missing/sojourn.db"),
        ('store = "a\\u0000b"', "store"),
        ('folder = "elsewhere"', "folder"),
        ("\nlisten = ", "sojourn.toml"),
        ('[agents]\nmodel = "demo:echo"', r"\[agents.NAME\]"),
        ('[agents.default]\nmodle = "demo:echo"', "agents.default.*modle"),
        ('[agents.default]\nmodel = "nowhere:x"', "nowhere"),
        ('[agents.default]\nmodel = "echo"', "PROVIDER:MODEL"),
        ('[agents.default]\ntools = ["refund"]', "tools.refund"),
        ('[providers.local]\nbase_url = "localhost:8000"', "providers.local.*base_url"),
        ('[tokens.app]\ntoken_env = "SOJOURN_TEST_UNSET"', "SOJOURN_TEST_UNSET"),
    ],
)
async def test_a_bad_config_names_its_fault(tmp_path, text, named):
    path = tmp_path / "sojourn.toml"
    path.write_text(text)
    with pytest.raises(StartupError, match=named):
        async with Server(path, listen=None if "listen" in text else "127.0.0.1:0"):
            pass


def test_arguments_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    path = tmp_path / "sojourn.toml"
    lines = ["\ufeffhibernate_after = 1", "shutdown_grace = 1", "max_queued_turns = 1"]
    path.write_bytes("\r\n".join([*lines, 'store = "here.db"']).encode())
    monkeypatch.setenv("SOJOURN_SHUTDOWN_GRACE", "2")
    monkeypatch.setenv("SOJOURN_MAX_QUEUED_TURNS", "2")

    config = load(path, max_queued_turns=3)
    assert (config.hibernate_after, config.shutdown_grace, config.max_queued_turns) == (1, 2, 3)
    assert config.path(config.store) == tmp_path / "here.db"


def test_serve_reports_a_failed_start_in_one_line(config):
    with Server(config):
        options = ["--store", config["store"], "--listen", config["listen"]]
        second = subprocess.run(
            [sys.executable, "-m", "sojourn_server", "serve", *options],
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
    assert second.returncode != 0
    (line,) = second.stderr.splitlines()
    assert "in use by another Sojourn server" in line
