"""What the tests of tools share."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import psutil

from sojourn import v1 as pb
from sojourn.context import Line
from sojourn_server.config import load
from sojourn_server.hooks import Context
from sojourn_server.tools import Toolbox
from tests.harness import until

CONTEXT = Context("s1", "acme", "default", 3, {"user": "u1"}, {"cart": 2}, "key-1")
SUCCEEDED = pb.TOOL_OUTCOME_SUCCEEDED
FAILED = pb.TOOL_OUTCOME_FAILED
UNKNOWN = pb.TOOL_OUTCOME_UNKNOWN
SDK_SERVER = [sys.executable, str(Path(__file__).with_name("sdk_server.py"))]
DESK_SERVER = [sys.executable, str(Path(__file__).with_name("desk_server.py"))]
OAUTH_SERVER = [sys.executable, str(Path(__file__).with_name("oauth_server.py"))]
RECORDING_SERVER = [sys.executable, str(Path(__file__).with_name("recording_server.py"))]
RAW_SERVER = [sys.executable, str(Path(__file__).with_name("raw_server.py"))]


async def call(tool, /, **arguments):
    return await tool.run(json.dumps(arguments), CONTEXT)


class User(Line):
    """A session's end of the line, which takes the progress and questions of its calls."""

    def __init__(self, session, can_ask=True):
        super().__init__()
        self.can_ask, self.progress, self.withdrawn = can_ask, [], 0
        self.questions, self._answers = asyncio.Queue(), asyncio.Queue()
        self._context = replace(CONTEXT, session_id=session, line=self)

    def report(self, progress):
        self.progress.append((progress.message, progress.done, progress.total))

    async def ask(self, question):
        self.questions.put_nowait(question)
        try:
            return await self._answers.get()
        except asyncio.CancelledError:
            self.withdrawn += 1
            raise

    def answer(self, answer="", outcome=pb.WAIT_OUTCOME_SATISFIED):
        self._answers.put_nowait(pb.WaitEnded(outcome=outcome, answer=answer))

    def calls(self, tool, **arguments):
        return asyncio.create_task(tool.run(json.dumps(arguments, default=str), self._context))


@contextlib.asynccontextmanager
async def connected(listed=(), /, **servers):
    """`listed` is what the default agent has in `tools`."""
    toolbox = Toolbox(load({"mcp": servers, "agents": {"default": {"tools": listed}}}))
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

    def control(self, **changes):
        """Changes and returns the state of a server that has /control."""
        url = self.url.replace("/mcp", "/control")
        return httpx.post(url, json=changes, trust_env=False).json()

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
