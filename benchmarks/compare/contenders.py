"""Sojourn, a library and an HTTP server, each behind the interface that the workloads drive."""

import asyncio
import importlib
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks import meter, tool
from benchmarks.compare.peers.host import DATABASE
from benchmarks.rig import ROOT, Rig, free_port, until_served
from benchmarks.server import Server, Stream
from sojourn import v1 as pb
from tests.postgres import Postgres, sql

PINS = Path(__file__).with_name("pins")
PEERS = sorted(path.stem for path in PINS.glob("*.txt"))
# The model's window, in tokens. It is so large that no contender has to summarise.
CONTEXT_WINDOW = 1_000_000
# No telemetry, tracing or version checks. ADK's is off without consent, which it looks for in HOME.
QUIET = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "AGNO_TELEMETRY": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class Contender:
    ready_seconds: float

    def __init__(self, rig: Rig, size: int) -> None:
        self.rig, self.size = rig, size
        self.pids: list[int] = []
        """The main process, then any services that work for it."""
        self._sqlite = rig.folder / DATABASE
        self._postgres: Postgres | None = None

    async def start(self) -> None:
        raise NotImplementedError

    async def turn(self, session: str, text: str) -> tuple[str, float]:
        """Gives the streamed reply, and the clock's reading when its first token came."""
        raise NotImplementedError

    async def leave(self, session: str) -> None:
        """The session will get no more messages."""

    def start_postgres(self) -> Postgres:
        """A server of its own, in place of SQLite, whose CPU time counts as the contender's."""
        self._postgres = self.rig.stack.enter_context(Postgres())
        self.pids.append(self._postgres.pid)
        return self._postgres

    def database_bytes(self) -> int:
        if self._postgres is None:
            return meter.sqlite_bytes(self._sqlite)
        sql(self._postgres.url, "CHECKPOINT")
        query = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return int(sql(self._postgres.url, query)[0][0])


class Sojourn(Contender):
    """With default settings: one node, on SQLite."""

    def __init__(self, rig: Rig, size: int, launcher: Sequence[str]) -> None:
        super().__init__(rig, size)
        self._launcher = launcher
        self._streams: dict[str, Stream] = {}

    async def start(self) -> None:
        self._node = await self._start_node()
        self._sqlite = self._node.store

    async def turn(self, session: str, text: str) -> tuple[str, float]:
        if session not in self._streams:
            self._streams[session] = await self._attach(session)
        return await self._streams[session].turn(text)

    async def leave(self, session: str) -> None:
        await self._streams.pop(session).close()

    async def _attach(self, session: str) -> Stream:
        return await self._node.attach(session)

    async def _start_node(self) -> Server:
        settings = f'store = "{self._postgres.url}"' if self._postgres else ""
        node = Server(self.rig, settings, launcher=self._launcher)
        if self.size:
            node.config.write_text(f"{settings}\n{self._working_agent()}")
        await self.rig.stack.enter_async_context(node)
        self.pids.insert(0, node.pid)
        self.ready_seconds = node.ready_seconds
        return node

    def _working_agent(self) -> str:
        (self.rig.folder / "instructions.md").write_text(tool.instructions(self.size), "utf-8")
        names = [each.__name__ for each in tool.tools(self.size)]
        return f"""
            [providers.bench]
            base_url = "{self.rig.model_url}"
            context_window = {CONTEXT_WINDOW}
            [agents.default]
            model = "bench:fake"
            instructions_file = "instructions.md"
            tools = {json.dumps(names)}
        """ + "".join(f'[tools.{name}]\npython = "benchmarks.tool:{name}"\n' for name in names)


class SojournOnPostgres(Sojourn):
    async def start(self) -> None:
        self.start_postgres()
        self._node = await self._start_node()


class SojournForwarding(Sojourn):
    """Two nodes. Each session is made on one, and its client then talks to the other."""

    async def start(self) -> None:
        database = self.start_postgres()
        self._node = await self._start_node()
        self._holder = await self._start_node()
        await (await self._attach(str(uuid.uuid4()))).close()
        holders = sql(database.url, "SELECT address FROM leases JOIN nodes ON nodes.id = node")
        assert holders == [(self._holder.address,)], f"nothing is forwarded: {holders}"

    async def _attach(self, session: str) -> Stream:
        await self._holder.stub.CreateSession(pb.CreateSessionRequest(session_id=session))
        return await self._node.attach(session)


ON_POSTGRES = {"sojourn-postgres": SojournOnPostgres, "sojourn-forwarding": SojournForwarding}
OURS = {"sojourn": Sojourn, **ON_POSTGRES}


class Peer(Contender):
    def __init__(self, rig: Rig, size: int, module: ModuleType, python: Path) -> None:
        super().__init__(rig, size)
        self.module, self.python = module, python
        self.command: list[object] = [python, "-m", module.__name__]
        rig.env |= QUIET | {"OPENAI_API_KEY": "unused", "PEER_MODEL_URL": rig.model_url}


class Library(Peer):
    """The driver's end of `host.serve`."""

    async def start(self) -> None:
        began = time.perf_counter()
        process = await self.rig.spawn(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdin and process.stdout
        if not await process.stdout.readline():
            raise RuntimeError("the peer did not start")
        self.pids, self.ready_seconds = [process.pid], time.perf_counter() - began
        self._requests = process.stdin
        self._inboxes: dict[str, asyncio.Queue[dict[str, Any]]] = {}
        self.rig.stack.callback(asyncio.create_task(self._route(process.stdout)).cancel)

    async def _route(self, lines: asyncio.StreamReader) -> None:
        async for line in lines:
            answer = json.loads(line)
            self._inboxes[answer["session"]].put_nowait(answer)

    async def turn(self, session: str, text: str) -> tuple[str, float]:
        inbox = self._inboxes[session] = asyncio.Queue()
        self._requests.write(json.dumps({"session": session, "text": text}).encode() + b"\n")
        first = 0.0
        while "first" in (answer := await inbox.get()):
            first = time.perf_counter()
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["text"], first


class HttpServer(Peer):
    async def start(self) -> None:
        self.port = free_port()
        self.http = self.rig.http(self.port)
        self.rig.env["PEER_PORT"] = str(self.port)
        if hasattr(self.module, "prepare"):
            await self.module.prepare(self)
        began = time.perf_counter()
        self.pids.insert(0, (await self.rig.spawn(self.command)).pid)
        await until_served(self.http, self.module.HEALTH)
        self.ready_seconds = time.perf_counter() - began

    async def turn(self, session: str, text: str) -> tuple[str, float]:
        parts, first = [], 0.0
        async for part in self.module.turn(self, session, text):
            first = first or time.perf_counter()
            parts.append(part)
        return "".join(parts), first

    async def events(self, path: str, **body: Any) -> AsyncIterator[tuple[str, Any]]:
        """Posts, and yields the name and data of each server-sent event."""
        async with self.http.post(path, raise_for_status=True, **body) as response:
            name = ""
            async for line in response.content:
                if line.startswith(b"event:"):
                    name = line[6:].strip().decode()
                elif line.startswith(b"data:"):
                    yield name, json.loads(line[5:])


def peer(name: str, rig: Rig, size: int) -> Peer:
    module = importlib.import_module(f"benchmarks.compare.peers.{name.replace('-', '_')}")
    return (HttpServer if hasattr(module, "HEALTH") else Library)(rig, size, module, install(name))


def install(name: str) -> Path:
    """Builds the peer's environment if it is missing or stale, and gives its interpreter."""
    venv = Path(os.environ.get("PEERS_CACHE", ROOT / ".cache/peers"), name).absolute()
    python, stamp, pins = venv / "bin/python", venv / "built-from.txt", PINS / f"{name}.txt"
    if not stamp.exists() or stamp.read_text() != pins.read_text():
        base = sys.executable
        if name == "aegra" and sys.version_info < (3, 12):
            base = os.environ.get("AEGRA_PYTHON") or sys.exit(
                "Aegra needs Python 3.12 or later: set AEGRA_PYTHON to such an interpreter."
            )
        print(f"Installing {name} into {venv}", file=sys.stderr)
        subprocess.run([base, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "-r", pins], check=True)
        stamp.write_text(pins.read_text())
    return python
