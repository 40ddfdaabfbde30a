"""A child that a tool forks is no part of the server or the worker."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import sojourn
from sojourn_server.testing import Call, ScriptedModel
from tests.harness import PATIENCE, ServerProcess, lasting_port, model_config, until

HERE = Path(__file__).parent
ON_PATH = {"PYTHONPATH": os.pathsep.join([str(HERE), *sys.path])}
IN_CODE = (
    "import sys, forking, sojourn; sojourn.Worker('ours', [forking.spread], sys.argv[1]).run()"
)
WORKERS = {
    "command": ["-m", "sojourn_server", "worker", "ours", "forking:spread", "--server"],
    "sdk": ["-c", IN_CODE],
}


def script(request):
    return request.results[-1].text if request.results else Call(request.text)


def on_the_server(name):
    return f'tools = ["{name}"]\n[tools.{name}]\npython = "forking:{name}"'


def run(server, name):
    with sojourn.Client(server.address) as client:
        return client.session().call(name, timeout=PATIENCE, until_done=True).text


def test_a_servers_children_can_be_terminated(tmp_path):
    with ScriptedModel(script) as model:
        config = model_config(model) + on_the_server("spread")
        with ServerProcess(tmp_path, config, ON_PATH) as server:
            assert [run(server, "spread") for _ in range(2)] == ["[[1, 2], -15]"] * 2


@pytest.mark.parametrize("how", WORKERS)
def test_a_workers_children_can_be_terminated(tmp_path, how):
    with ScriptedModel(script) as model, contextlib.ExitStack() as stack:
        config = model_config(model) + 'tools = ["ours"]\n[workers.ours]'
        server = stack.enter_context(ServerProcess(tmp_path, config))
        command = [sys.executable, *WORKERS[how], server.address]
        environment = os.environ | ON_PATH
        environment.pop("GRPC_ENABLE_FORK_SUPPORT", None)
        worker = stack.enter_context(subprocess.Popen(command, env=environment))
        stack.callback(worker.kill)
        asyncio.run(until(lambda: "has connected" in server.log))
        assert [run(server, "spread") for _ in range(2)] == ["[[1, 2], -15]"] * 2
        worker.terminate()
        assert worker.wait(PATIENCE) == 0


def test_a_child_that_outlives_the_server_holds_neither_its_store_nor_its_port(tmp_path):
    with ScriptedModel(script) as model:
        server = ServerProcess(
            tmp_path, model_config(model) + on_the_server("leave_a_child"), ON_PATH
        )
        server.address = f"127.0.0.1:{lasting_port()}"
        with server:
            child = int(run(server, "leave_a_child"))
            recordings = list(tmp_path.glob("*.running-*"))
        try:
            with server, sojourn.Client(server.address) as client:
                assert len(list(client.list_sessions())) == 1
                asyncio.run(until(lambda: not any(map(Path.exists, recordings))))
        finally:
            os.kill(child, signal.SIGKILL)
