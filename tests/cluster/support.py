"""Nodes as processes, with an agent that counts, asks for reviews and delegates."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg

from sojourn_server.testing import Call
from tests import postgres
from tests.harness import Client, ServerProcess, model_config, until

SHORT_LEASE = "lease = 2\n"
_AGENTS = """
    tools = ["count", "pay", "hurry"]
    subagents = ["helper"]
    memory = "agent"
    [agents.helper]
    description = "Helps."
    tools = ["pay"]
    [tools]
    count.python = "tests.chaos.ledger:count"
    pay = { python = "tests.chaos.ledger:count", review = "always" }
    hurry = { python = "tests.chaos.ledger:count", review = "always", review_timeout = 1 }
    [workflows.flow]
    steps.only = { participant = "helper", task = "Do it." }
    output = "only"
"""


def obedient(request):
    """Calls the tool that a message's first word names, with the rest of the message."""
    if request.results:
        return f"Got: {request.results[0].text}"
    name, _, rest = request.text.partition(" ")
    if name not in request.tools:
        return f"You said: {request.text}"
    return Call(name, {"task" if name == "helper" else "token": rest})


class Node(ServerProcess):
    def __init__(self, folder, model, config, env):
        folder.mkdir()
        self._ledger = folder.parent / "ledger"
        self._ledger.touch()
        path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
        env = {"LEDGER": str(self._ledger), "PYTHONPATH": os.pathsep.join(path), **env}
        super().__init__(folder, config + model_config(model) + _AGENTS, env)
        self.client = None

    async def open(self, **client):
        await asyncio.to_thread(self.start)
        self.client = Client(self.address, **client)

    async def close(self):
        self.kill()
        if self.client:
            await self.client.channel.close()
        assert "Traceback" not in self.log

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    @property
    def counted(self):
        """By all nodes."""
        return self._ledger.read_text().split()


def holders(store):
    """The address of each session's node."""
    return dict(
        postgres.sql(store, "SELECT l.id, address FROM leases l JOIN nodes n ON n.id = node")
    )


def address_of(store):
    return urlsplit(store).netloc.rpartition("@")[2]


@contextlib.asynccontextmanager
async def blocking(store, statement):
    """Holds the locks that a statement takes."""
    connection = await asyncpg.connect(store)
    try:
        await connection.execute(f"BEGIN; {statement}")
        yield
    finally:
        await connection.close()


async def blocked(store, count=1):
    """Returns once this many of the nodes' connections wait for a lock."""
    waiting = """SELECT FROM pg_stat_activity JOIN nodes ON name = application_name
        WHERE wait_event_type = 'Lock'"""
    await until(lambda: len(postgres.sql(store, waiting)) >= count)
