"""What the tests of tools share."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from sojourn import v1 as pb
from sojourn_server.config import load
from sojourn_server.hooks import Context
from sojourn_server.tools import Toolbox
from tests.harness import until

CONTEXT = Context("s1", "acme", "default", 3, {"user": "u1"}, {"cart": 2}, "key-1")
SUCCEEDED = pb.TOOL_OUTCOME_SUCCEEDED
FAILED = pb.TOOL_OUTCOME_FAILED
UNKNOWN = pb.TOOL_OUTCOME_UNKNOWN
SDK_SERVER = [sys.executable, str(Path(__file__).with_name("sdk_server.py"))]
RAW_SERVER = [sys.executable, str(Path(__file__).with_name("raw_server.py"))]


async def call(tool, /, **arguments):
    return await tool.run(json.dumps(arguments), CONTEXT)


@contextlib.asynccontextmanager
async def connected(**servers):
    toolbox = Toolbox(load({"mcp": servers}))
    await toolbox.start()
    try:
        yield toolbox
    finally:
        await toolbox.close()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class HttpServer:
    """A process that serves MCP on a loopback port, and can be killed and started there again."""

    def __init__(self, command):
        self._command = command
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    async def start(self):
        self._process = subprocess.Popen(self._command(self.port))
        await until(self._is_listening)

    def kill(self):
        self._process.kill()
        self._process.wait()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *error):
        self.kill()

    def _is_listening(self):
        assert self._process.poll() is None
        sockets = psutil.Process(self._process.pid).net_connections()
        return any(s.status == psutil.CONN_LISTEN and s.laddr.port == self.port for s in sockets)
