"""A scratch folder, the model, and processes that end when the benchmark does."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import trustme

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def until_served(http: aiohttp.ClientSession, path: str) -> None:
    async with asyncio.timeout(PATIENCE):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with http.get(path, raise_for_status=True):
                    return
            await asyncio.sleep(0.01)


class Rig:
    def __init__(self, stack: contextlib.AsyncExitStack) -> None:
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.log = stack.enter_context((self.folder / "log").open("ab"))
        self.model_port = free_port()
        self.model_url = f"http://127.0.0.1:{self.model_port}/v1"
        # Nothing else is inherited, so no setting or key of the user's reaches what is measured.
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "PYTHONPATH": os.pathsep.join(str(ROOT / each) for each in ("", "server", "client")),
        }
        self._model = self.http(self.model_port)

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, tls: bool = False) -> AsyncIterator["Rig"]:
        async with contextlib.AsyncExitStack() as stack:
            rig = cls(stack)
            try:
                command = [sys.executable, "-m", "benchmarks.model", rig.model_port]
                await rig.spawn([*command, *(rig._move_model_to_tls() if tls else ())])
                await until_served(rig._model, "/latest")
                yield rig
            except Exception:
                print((rig.folder / "log").read_text()[-4000:], file=sys.stderr)
                raise

    def _move_model_to_tls(self) -> tuple[int, Path]:
        """Gives the model's further arguments. Its plain port stays open for the driver."""
        authority, port = trustme.CA(), free_port()
        trusted, pem = self.folder / "authority.pem", self.folder / "model.pem"
        authority.cert_pem.write_to_path(trusted)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        self.env |= dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(trusted))
        self.model_url = f"https://127.0.0.1:{port}/v1"
        return port, pem

    async def spawn(
        self, command: Sequence[object], stop: int = signal.SIGKILL, **options: Any
    ) -> asyncio.subprocess.Process:
        options = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log, **options}
        process = await asyncio.create_subprocess_exec(
            *map(str, command), cwd=self.folder, env=self.env, limit=2**24, **options
        )

        async def end() -> None:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(stop)
            await process.wait()

        self.stack.push_async_callback(end)
        return process

    def http(self, port: int) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        url = f"http://127.0.0.1:{port}"
        session = aiohttp.ClientSession(url, connector=connector, read_bufsize=2**22)
        self.stack.push_async_callback(session.close)
        return session

    async def ask_model(self, path: str) -> Any:
        async with self._model.get(path, raise_for_status=True) as response:
            return await response.json()
