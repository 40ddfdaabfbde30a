"""`sojourn serve` as a process with default settings, and a client on the generated stubs."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

import grpc
import psutil

from benchmarks import meter
from benchmarks.rig import Rig
from benchmarks.script import CHAT, message
from sojourn import v1 as pb
from sojourn.v1.service_pb2_grpc import SessionServiceStub

HTTP = 'http = "127.0.0.1:0"'
SERVICE = "/sojourn.v1.SessionService"
CONFIG = """
{settings}
[providers.bench]
base_url = "{model_url}"
[tools.add]
python = "benchmarks.tool:add"
[agents.default]
model = "bench:fake"
tools = ["add"]
"""


class Server:
    """`settings` are top-level TOML, and `sections` follow on from [agents.default]."""

    def __init__(
        self,
        rig: Rig,
        settings: str = "",
        sections: str = "",
        launcher: Sequence[str] = (sys.executable,),
    ) -> None:
        self.rig, self._launcher = rig, launcher
        self._has_http, self.http_port = HTTP in settings, 0
        self.config = rig.folder / "sojourn.toml"
        self.store = rig.folder / "sojourn.db"
        self.config.write_text(CONFIG.format(settings=settings, model_url=rig.model_url) + sections)

    async def __aenter__(self) -> Self:
        began = time.perf_counter()
        command = [*self._launcher, "-m", "sojourn_server", "serve", "--listen", "127.0.0.1:0"]
        self._process = await self.rig.spawn(command, stdout=subprocess.PIPE)
        assert self._process.stdout
        while b"listening" not in (line := await self._process.stdout.readline()):
            if not line:
                raise RuntimeError("the server did not start")
        self.ready_seconds = time.perf_counter() - began
        self.address = line.split()[-1].decode()
        if self._has_http:
            self.http_port = int((await self._process.stdout.readline()).rpartition(b":")[2])
        # Under a profiler, the server may be a child of the process that was started.
        root = psutil.Process(self._process.pid)
        tree = [root, *root.children(recursive=True)]
        self.pid: int = [each.pid for each in tree if "sojourn_server" in each.cmdline()][-1]
        self._channel = grpc.aio.insecure_channel(self.address)
        self.stub: Any = SessionServiceStub(self._channel)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)
        await self._process.communicate()

    def cpu_seconds(self) -> float:
        return meter.cpu_seconds(self.pid)

    def rss_mib(self) -> float:
        return meter.rss_mib(self.pid)

    async def attach(self, session_id: str = "", **fields: Any) -> "Stream":
        return await Stream.open(self.stub, session_id, **fields)

    async def run_turn(self, session_id: str, text: str = message(CHAT), **fields: Any) -> str:
        request = pb.RunTurnRequest(
            session_id=session_id, agent=pb.AgentSpec(), input=pb.Input(text=text), **fields
        )
        turn = (await self.stub.RunTurn(request)).turn
        assert turn.status == pb.TURN_STATUS_COMPLETED, turn
        return str(turn.result.text)


class Stream:
    """One Converse call."""

    def __init__(self, call: Any) -> None:
        self.call = call

    @classmethod
    async def open(cls, stub: Any, session_id: str = "", **fields: Any) -> Self:
        """Creates the session if need be, and does not wait for the answer."""
        stream = cls(stub.Converse())
        attach = pb.Attach(session_id=session_id, agent=pb.AgentSpec(), **fields)
        await stream.call.write(pb.ConverseRequest(attach=attach))
        return stream

    async def submit(self, **kind: Any) -> None:
        command = pb.Command(id=str(uuid.uuid4()), **kind)
        await self.call.write(pb.ConverseRequest(command=command))

    async def read(self) -> Sequence[pb.Update]:
        updates: Sequence[pb.Update] = (await self.call.read()).updates
        return updates

    async def until_turn_ends(self) -> AsyncIterator[pb.Update]:
        ended = False
        while not ended:
            for update in await self.read():
                if update.ack.HasField("failure"):
                    raise RuntimeError(f"a command was refused: {update.ack.failure}")
                if update.event.turn_finished.result.HasField("failure"):
                    raise RuntimeError(f"the turn failed: {update.event.turn_finished.result}")
                ended = ended or update.event.HasField("turn_finished")
                yield update

    async def turn(self, text: str, **more_input: Any) -> tuple[str, float]:
        """Gives the streamed reply, and the clock's reading when its first token came."""
        await self.submit(send={"input": {"text": text, **more_input}})
        parts, first = [], 0.0
        async for update in self.until_turn_ends():
            if update.delta.text:
                first = first or time.perf_counter()
                parts.append(update.delta.text)
        return "".join(parts), first

    async def close(self) -> None:
        await self.call.done_writing()
        while await self.call.read() is not grpc.aio.EOF:
            pass
