"""Sojourn, a library and an HTTP server, each behind the interface that the workloads drive."""

import asyncio
import importlib
import json
import math
import subprocess
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from types import ModuleType
from typing import Any

from benchmarks import meter, tool
from benchmarks.compare.install import install
from benchmarks.compare.peers.host import DATABASE
from benchmarks.rig import Rig, free_port, until_served
from benchmarks.server import Server, Stream
from sojourn import v1 as pb
from tests.postgres import Postgres, sql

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
    watched = False
    """Whether the present workload needs a reply's text while that is being written."""
    scale: float = 1
    """The share of each workload's sessions, and of the warm-up, that is run."""
    settling_seconds = math.inf
    """The CPU time after which a warm-up, or the wait for a steady cost, is cut short."""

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

    def cpu_seconds(self) -> float:
        return meter.cpu_seconds(*self.pids)

    def rss_mib(self) -> float:
        return meter.rss_mib(self.pids[0])

    def start_postgres(self) -> Postgres:
        """A server of its own, in place of SQLite, whose CPU time counts as the contender's."""
        self._postgres = self.rig.stack.enter_context(Postgres())
        self.pids.append(self._postgres.pid)
        return self._postgres

    def database_bytes(self) -> int | None:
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


class Library(Contender):
    """The driver's end of `host.serve`."""

    command: Sequence[object]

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
        request = {"session": session, "text": text, "watched": self.watched}
        self._requests.write(json.dumps(request).encode() + b"\n")
        first = 0.0
        while "first" in (answer := await inbox.get()):
            first = time.perf_counter()
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["text"], first or time.perf_counter()


class OnPython(Contender):
    # These cost the same from their first seconds on, and the whole warm-up would take minutes.
    settling_seconds = 2

    def __init__(self, rig: Rig, size: int, name: str, module: ModuleType) -> None:
        super().__init__(rig, size)
        self.module, self.python = module, install(name) / "bin/python"
        self.command: Sequence[object] = [self.python, "-m", module.__name__]
        rig.env |= QUIET | {"OPENAI_API_KEY": "unused"}
        rig.env |= {"PEER_MODEL_URL": rig.model_url, "PEER_AGENT_SIZE": str(size)}


class PythonLibrary(OnPython, Library):
    pass


class HttpServer(OnPython):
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


def python_peer(name: str, rig: Rig, size: int) -> Contender:
    module = importlib.import_module(f"benchmarks.compare.peers.{name.replace('-', '_')}")
    return (HttpServer if hasattr(module, "HEALTH") else PythonLibrary)(rig, size, name, module)
