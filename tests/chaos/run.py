"""One chaos run: servers, a crowd of clients, a moody model, and faults one after another."""

import asyncio
import collections
import contextlib
import itertools
import signal
from random import Random

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply, ScriptedModel
from tests.chaos import checker
from tests.chaos.crowd import LAST_WORD, Crowd
from tests.chaos.server import ForkedServer
from tests.chaos.wire import Wire
from tests.harness import Client
from tests.postgres import Postgres

LEASE = 2
# How many of each other fault go with a kill.
ON_SQLITE = {"cut_clients": 0.2, "freeze": 0.05}
ON_POSTGRES = {"cut_clients": 0.2, "freeze": 0.15, "cut_database": 0.2, "restart_database": 0.1}
_PROVIDER_FAULTS = [
    Reply(status=500),
    Reply(status=429),
    Reply(status=401),
    Reply("Half a", drop=True),
    Reply("Half a", garbage=True),
    Reply("Half a", stall=True),
]
_CONFIG = """
    lease = {lease}
    hibernate_after = 0.2
    providers.moody = {{ base_url = "{url}", retry_delay = 0.01, retries = 1, idle_timeout = 1 }}
    agents.default = {{ model = "moody:model", tools = ["count"] }}
    tools.count.python = "tests.chaos.ledger:count"
"""


class Chaos:
    """On SQLite it has one server. On PostgreSQL it has two, and a database of its own."""

    def __init__(self, folder, *, postgres=False, seed=0, seats=6, without=None):
        self.figures = collections.Counter()
        self._folder, self._postgres, self._seats, self._without = folder, postgres, seats, without
        self._random, self._moods = Random(seed), Random(seed)
        self._tokens = itertools.count()

    def schedule(self, kills):
        faults = ["kill"] * kills
        for fault, share in (ON_POSTGRES if self._postgres else ON_SQLITE).items():
            faults += [fault] * max(1, round(kills * share))
        return self._random.sample(faults, len(faults))

    async def run(self, faults):
        """Gives the checker's problems."""
        (ledger := self._folder / "ledger").touch()
        async with contextlib.AsyncExitStack() as stack:
            self._model = stack.enter_context(ScriptedModel(self._reply))
            await self._start(stack, {"LEDGER": str(ledger)})
            clients = [await stack.enter_async_context(Client(w.address)) for w in self._wires]
            crowd = Crowd(clients, Random(self._random.random()), self._seats)
            async with crowd.at_work():
                await crowd.progress(2 * self._seats)
                for fault in faults:
                    await getattr(self, f"_{fault}")(self._random.choice(self._nodes))
                    self.figures[fault] += 1
                    await crowd.progress(self._random.randint(1, 5 * self._seats))
                    self._model.requests.clear()
            await crowd.last_words()
        runs = ledger.read_text().split()
        self._count(crowd, runs)
        crashed = [node.log for node in self._nodes if "Traceback" in node.log.read_text()]
        logged = [f"surprised: there is a traceback in {log}" for log in crashed]
        return checker.problems(crowd.records, runs) + logged

    async def _start(self, stack, env):
        if self._postgres:
            self._database = stack.enter_context(Postgres())
            direct = f"127.0.0.1:{self._database.port}"
            self._database_wire = wire = await stack.enter_async_context(Wire(direct))
            env["SOJOURN_STORE"] = self._database.url.replace(direct, wire.address)
        self._nodes, self._wires = [], []
        for name in "ab" if self._postgres else "a":
            (folder := self._folder / name).mkdir()
            config = _CONFIG.format(lease=LEASE, url=self._model.url)
            self._nodes.append(node := ForkedServer(folder, config, env, self._without))
            await asyncio.to_thread(node.start)
            stack.callback(node.kill)
            self._wires.append(await stack.enter_async_context(Wire(node.address)))

    async def _reply(self, request):
        if request.text.endswith(LAST_WORD):
            return "Yes."
        await asyncio.sleep(self._moods.uniform(0, 0.1))
        if (mood := self._moods.random()) < 0.08:
            self.figures["provider faults"] += 1
            return self._moods.choice(_PROVIDER_FAULTS)
        if mood < 0.5 and not request.results:
            tokens = itertools.islice(self._tokens, self._moods.randint(1, 2))
            return Reply(calls=[Call("count", {"token": f"t{token}"}) for token in tokens])
        return f"Reply {next(self._tokens)} of many."

    async def _kill(self, node):
        node.kill()
        if self._postgres and self._random.random() < 0.2:  # the other node has to notice
            await asyncio.sleep(1.5 * LEASE)
        await asyncio.to_thread(node.start)

    async def _freeze(self, node):
        node.signal(signal.SIGSTOP)
        await asyncio.sleep(self._random.uniform(1.2, 2.5) * LEASE if self._postgres else 0.5)
        node.signal(signal.SIGCONT)

    async def _cut_clients(self, node):
        self._wires[self._nodes.index(node)].cut()

    async def _cut_database(self, _):
        self._database_wire.cut()

    async def _restart_database(self, _):
        await asyncio.to_thread(self._database.crash)
        await asyncio.sleep(self._random.uniform(0, 1.5) * LEASE)
        await asyncio.to_thread(self._database.start)

    def _count(self, crowd, runs):
        records = crowd.records.values()
        events = [event for record in records for event in record.journal]
        outcomes = [event.tool_finished.result.outcome for event in events]
        self.figures.update(
            {
                "sessions": len(records),
                "acked commands": sum(len({ack.command_id for ack in r.acks}) for r in records),
                "acks of repeats": sum(ack.duplicate for r in records for ack in r.acks),
                "retries": crowd.retries,
                "events": len(events),
                "events read by streams": sum(len(e) for r in records for _, e in r.readings),
                "turns recovered": sum(event.HasField("turn_recovered") for event in events),
                "tool runs": len(runs),
                "tool outcomes unknown": outcomes.count(pb.TOOL_OUTCOME_UNKNOWN),
            }
        )
