"""A server with default settings and two tenants, under a cap on its memory."""

import asyncio
import contextlib
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator
from typing import Self

import psutil

from benchmarks import meter
from benchmarks.abuse.caller import TOKENS, Caller
from benchmarks.rig import Rig, free_port, until_served
from benchmarks.server import Server

CAP_MIB = 3072
SKILL = "---\nname: forms\ndescription: Fills in forms.\n---\n" + "Fill in the next field. " * 850
SECTIONS = """
[agents.small]
model = "quiet:fake"
[agents.tools]
model = "bench:fake"
tools = ["find", "read", "rows", "fetch", "parse", "chatter"]
[agents.roomy]
model = "bench:fake"
context_window = 10_000_000
[agents.skilled]
model = "bench:fake"
skills = ["skills"]
[agents.mindful]
model = "bench:fake"
memory = "agent"
[agents.boss]
model = "bench:fake"
description = "Delegates."
subagents = ["boss"]
max_session_tokens = 50_000
[agents.staffed]
model = "bench:fake"
tools = ["crew"]
[workers.crew]
tokens = ["worker"]
[tools.find]
python = "benchmarks.abuse.tools:find"
[tools.read]
python = "benchmarks.abuse.tools:read"
[tools.rows]
python = "benchmarks.abuse.tools:rows"
[tools.chatter]
python = "benchmarks.abuse.tools:chatter"
[tools.fetch]
python = "benchmarks.abuse.tools:fetch"
timeout = 2
[tools.parse]
python = "benchmarks.abuse.tools:parse"
on_crash = "retry"
[tokens]
bystander = { token_env = "TOKEN_BYSTANDER", tenant = "bystander", scopes = ["chat", "admin"] }
worker = { token_env = "TOKEN_WORKER", tenant = "abuser", scopes = ["work"] }
[tokens.abuser]
token_env = "TOKEN_ABUSER"
tenant = "abuser"
scopes = ["chat", "review", "configure", "admin"]
"""


class Site:
    """The bystander has a model process of its own, so that only the server can hold it up."""

    def __init__(self, rig: Rig, server: Server) -> None:
        self.rig, self.server = rig, server
        self.peak_mib = 0.0
        self.capped = False

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, sections: str = "", settings: str = "") -> AsyncIterator[Self]:
        async with Rig.open() as rig:
            await rig.spawn([sys.executable, "-m", "benchmarks.model", port := free_port()])
            await until_served(rig.http(port), "/latest")
            quiet = f'[providers.quiet]\nbase_url = "http://127.0.0.1:{port}/v1"\n'
            rig.env |= {f"TOKEN_{name.upper()}": token for name, token in TOKENS.items()}
            (skill := rig.folder / "skills/forms").mkdir(parents=True)
            (skill / "SKILL.md").write_text(SKILL)
            site = cls(rig, Server(rig, settings, SECTIONS + quiet + sections))
            await site.start()
            watch = asyncio.create_task(site._watch_memory())
            try:
                yield site
            finally:
                watch.cancel()
                await site.kill()

    async def start(self) -> None:
        await self.server.__aenter__()
        resource.prlimit(self.server.pid, resource.RLIMIT_CORE, (0, 0))
        self._process = psutil.Process(self.server.pid)

    async def stop(self) -> None:
        await self.server.__aexit__()

    async def kill(self) -> None:
        """A server that has been abused may be too frozen to stop in good order."""
        if self.alive:
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        await self.stop()

    @property
    def alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def caller(self, name: str) -> Caller:
        caller = Caller(self.server.address, name)
        self.rig.stack.push_async_callback(caller.close)
        return caller

    async def _watch_memory(self) -> None:
        """A limit on address space would count each thread's stack, which is hardly touched."""
        while True:
            with contextlib.suppress(OSError, IndexError):  # The process has ended.
                self.peak_mib = max(self.peak_mib, peak := meter.peak_rss_mib(self.server.pid))
                if peak > CAP_MIB:
                    self.capped = True
                    os.kill(self.server.pid, signal.SIGKILL)
            await asyncio.sleep(0.02)
