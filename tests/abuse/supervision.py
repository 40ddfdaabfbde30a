"""Servers that load the poisons, and that are started again whenever they die."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import grpc

from sojourn import v1 as pb
from sojourn_server.testing import Call, Gate, Reply, ScriptedModel
from tests.harness import Client, lasting_port, model_config, send

CONFIG = """
    tools = ["sync", "async", "threaded", "once", "aside", "pay", "look", "busy"]
    input_guards = ["tests.abuse.poisons:guard"]
    context = ["tests.abuse.poisons:context"]
    [tools]
    sync = { python = "tests.abuse.poisons:sync_tool", on_crash = "retry" }
    async = { python = "tests.abuse.poisons:async_tool", on_crash = "retry" }
    threaded = { python = "tests.abuse.poisons:threaded_tool", on_crash = "retry" }
    once = { python = "tests.abuse.poisons:sync_tool" }
    aside = { python = "tests.abuse.poisons:sync_tool", on_crash = "retry", background = true }
    pay = { python = "tests.abuse.poisons:slow" }
    look = { python = "tests.abuse.poisons:slow", on_crash = "retry" }
    busy = { python = "tests.abuse.poisons:busy", on_crash = "retry" }
    [planners.fatal]
    python = "tests.abuse.poisons:planner"
    [checks.fatal]
    python = "tests.abuse.poisons:check"
    [workflows.checked]
    steps.only = { participant = "default", task = "Answer.", checks = ["fatal"] }
"""
PATIENCE = 90


class Farm:
    """Its nodes share a store. With `apart`, none finds a file that another process has left."""

    def __init__(self, folder, *, store="", nodes=1, apart=False):
        self.folder, self.crashes, self.gate = folder, 0, Gate()
        self._store, self._apart, self._starts = store, apart, 0
        self._addresses = [f"127.0.0.1:{lasting_port()}" for _ in range(nodes)]
        self._processes = {}
        self._stack = contextlib.AsyncExitStack()

    def _script(self, request):
        """A message is "TOOL ARGUMENT", or "slow" for a reply that waits at the gate."""
        first, _, rest = request.text.partition(" ")
        if request.results:
            return request.results[0].text
        if first in request.tools:
            return Call(first, {"name" if first in ("pay", "look", "busy") else "how": rest})
        return Reply(["Slow ", self.gate, "reply."]) if "slow" in request.text else request.text

    async def __aenter__(self):
        model = self._stack.enter_context(ScriptedModel(self._script))
        (self.folder / "sojourn.toml").write_text("lease = 3\n" + model_config(model) + CONFIG)
        (self.folder / "ledger").touch()
        os.mkfifo(self.folder / "pipe")
        self._stack.callback(self._end_all)
        for address in self._addresses:
            self._start(address)
        self.client = await self._stack.enter_async_context(Client(self._addresses[0]))
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def _end_all(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _start(self, address):
        self._starts += 1
        (temporary := self.folder / f"tmp{self._starts * self._apart}").mkdir(exist_ok=True)
        env = os.environ | {"POISON_FOLDER": str(self.folder), "TMPDIR": str(temporary)}
        env["PYTHONPATH"] = os.pathsep.join([*sys.path, str(Path(__file__).parents[2])])
        env |= {"SOJOURN_STORE": self._store} if self._store else {}
        command = [sys.executable, "-m", "sojourn_server", "serve", "--listen", address]
        with (self.folder / "log").open("ab") as log:
            self._processes[address] = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log
            )

    def kill(self):
        """An unrelated `kill -9`, which does not count among the crashes."""
        self._end_all()
        for address in self._addresses:
            self._start(address)

    async def until(self, probe, condition=bool):
        """Restarts whatever dies, until a call that may be cut gives a result that is wanted."""
        async with asyncio.timeout(PATIENCE):
            while True:
                for address, process in self._processes.items():
                    if process.poll() is not None:
                        self.crashes += 1
                        self._start(address)
                with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError):
                    if condition(found := await asyncio.wait_for(probe(), 1)):
                        return found
                await asyncio.sleep(0.02)

    async def begin(self, session_id, command, **metadata):
        client, command = self.client, send(command) if isinstance(command, str) else command
        await self.until(lambda: client.CreateSession(session_id=session_id, metadata=metadata))
        await self.until(lambda: client.submit(command, session_id))

    async def session(self, session_id, condition):
        return await self.until(lambda: self.client.session(session_id), condition)

    async def result(self, session_id):
        over = (pb.SESSION_STATUS_FINISHED, pb.SESSION_STATUS_ERROR)
        return (await self.session(session_id, lambda each: each.status in over)).last_result

    async def happened(self, session_id, kind, times=1):
        def enough(events):
            return sum(event.HasField(kind) for event in events) >= times

        await self.until(lambda: self.client.events(session_id), enough)

    async def ran(self, name, times=1):
        async def count():
            return self.ledger.count(name)

        await self.until(count, lambda found: found >= times)

    async def logged(self, words):
        async def log():
            return self.log

        await self.until(log, lambda found: words in found)

    async def add_bystanders(self):
        await self.begin("reply", "slow")
        await self.happened("reply", "reply_started")
        for name in ("pay", "look"):
            await self.begin(name, f"{name} {name}")
            await self.ran(name)

    async def assert_bystanders_finish(self):
        self.gate.open()
        (self.folder / "released").touch()
        self._stack.callback(os.close, os.open(self.folder / "pipe", os.O_RDWR))
        assert (await self.result("reply")).text == "Slow reply."
        assert (await self.result("look")).text == "done"
        assert (await self.result("pay")).status == pb.TURN_STATUS_COMPLETED
        assert self.ledger.count("pay") == 1
        blamed = [line for line in self.log.splitlines() if "crashed the server" in line]
        assert not [line for line in blamed for n in ("reply", "pay", "look") if f"'{n}'" in line]

    @property
    def ledger(self):
        return (self.folder / "ledger").read_text().split()

    @property
    def log(self):
        return (self.folder / "log").read_text()
