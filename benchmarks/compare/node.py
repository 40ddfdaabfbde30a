"""The peers whose agent runs on Node: Restate and pi-durable."""

import inspect
import json
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from benchmarks import meter, tool
from benchmarks.compare.contenders import CONTEXT_WINDOW, Contender, Library
from benchmarks.compare.install import NODE, install
from benchmarks.compare.peers.host import DATABASE
from benchmarks.rig import Rig, free_port, until_served

SCRIPTS = Path(__file__).with_name("peers")
JSON_TYPES = {int: "integer", str: "string", bool: "boolean"}


class OnNode(Contender):
    name: str

    def __init__(self, rig: Rig, size: int) -> None:
        super().__init__(rig, size)
        self.packages = install(self.name) / "node_modules"
        # Node looks for packages beside the script that imports them.
        (rig.folder / "node_modules").symlink_to(self.packages)
        for script in ("agent.mjs", f"{self.name}.mjs"):
            shutil.copy(SCRIPTS / script, rig.folder)
        agent = {
            "modelUrl": rig.model_url,
            "contextWindow": CONTEXT_WINDOW,
            "instructions": tool.instructions(size),
            "tools": [_definition(each) for each in tool.tools(size)],
            "pages": tool.pages() if size else [],
        }
        (rig.folder / "agent.json").write_text(json.dumps(agent))


def _definition(function: tool.Tool) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    schema = {
        "type": "object",
        "properties": {each.name: {"type": JSON_TYPES[each.annotation]} for each in parameters},
        "required": [each.name for each in parameters if each.default is each.empty],
    }
    return {"name": function.__name__, "description": function.__doc__, "parameters": schema}


class PiDurable(OnNode, Library):
    name = "pi-durable"
    command = (NODE, "pi-durable.mjs", DATABASE)


class Restate(OnNode):
    """The server with its default settings, and the process that runs its handler."""

    name = "restate"

    async def start(self) -> None:
        began, rig = time.perf_counter(), self.rig
        handler_port, node_port, admin_port, ingress_port = (free_port() for _ in range(4))
        rig.env |= {
            "RESTATE_DISABLE_TELEMETRY": "true",
            "RESTATE_LISTEN_MODE": "tcp",
            "RESTATE_ADVERTISED_HOST": "127.0.0.1",
            "RESTATE_BIND_ADDRESS": f"127.0.0.1:{node_port}",
            "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin_port}",
            "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress_port}",
            # By default both processes log each invocation, which no other contender does.
            "RESTATE_LOG_FILTER": "warn",
            "RESTATE_LOGGING": "WARN",
        }
        server = await rig.spawn([next(self.packages.glob("@restatedev/*/bin/restate-server"))])
        handler = await rig.spawn([NODE, "restate.mjs", handler_port], stdout=subprocess.PIPE)
        self.pids = [server.pid, handler.pid]
        assert handler.stdout
        if not await handler.stdout.readline():
            raise RuntimeError("the handler did not start")
        admin, self._ingress = rig.http(admin_port), rig.http(ingress_port)
        await until_served(admin, "/health")
        deployment = {"uri": f"http://127.0.0.1:{handler_port}"}
        async with admin.post("/deployments", json=deployment, raise_for_status=True):
            await until_served(self._ingress, "/restate/health")
        self.ready_seconds = time.perf_counter() - began

    async def turn(self, session: str, text: str) -> tuple[str, float]:
        path = f"/Session/{session}/turn"
        async with self._ingress.post(path, json=text, raise_for_status=True) as response:
            return await response.json(), time.perf_counter()

    def rss_mib(self) -> float:
        return sum(map(meter.rss_mib, self.pids))

    def database_bytes(self) -> None:
        """RocksDB's files grow and shrink in steps far larger than one session."""


ON_NODE = {each.name: each for each in (Restate, PiDurable)}
