"""One chaos run: servers, a crowd of clients, a moody model, and faults one after another."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import signal
from random import Random

from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply, ScriptedModel
from sojourn_server.testing.script import as_reply
from tests.chaos import checker, usage
from tests.chaos.crowd import LAST_WORD, Crowd
from tests.chaos.server import ForkedServer
from tests.chaos.wire import Wire
from tests.chaos.worker import TOOLS, ForkedWorker
from tests.harness import Client, until
from tests.postgres import Postgres

LEASE = 2
# Where nothing is killed, a busy machine must not cost a node or a worker its lease.
LONG_LEASE = 30
# How many of each other fault go with a kill.
ON_WORKERS = {"kill_worker": 0.3, "freeze_worker": 0.1, "cut_worker": 0.3, "mute_worker": 0.1}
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
    agents.default = {{ model = "moody:model", tools = ["count", "later", "once", "again"] }}
    tools.count.python = "tests.chaos.ledger:count"
    tools.later = {{ python = "tests.chaos.ledger:count", background = true }}
    workers.once = {{ lease = {lease} }}
    workers.again = {{ lease = {lease}, on_crash = "retry" }}
"""
# A reload makes some of these changes to that config.
_EDITS = [
    ("retry_delay = 0.01", "retry_delay = 0.02"),
    ('model = "moody:model"', 'model = "moody:model", instructions = "Count."'),
    ("background = true", "background = true, timeout = 60"),
    ('on_crash = "retry"', 'on_crash = "retry", timeout = 60'),
    ("hibernate_after = 0.2", "hibernate_after = 0.1\nmax_running_turns = 100"),
    ("tools.count", "workers.spare = {}\nagents.spare = {}\ntools.count"),
    ("tools.later", "prices.moody = { input = 1, output = 2 }\ntools.later"),
]


class Chaos:
    """It has two workers, and one server on SQLite or two on a PostgreSQL of its own."""

    def __init__(self, folder, *, postgres=False, seed=0, seats=6, without=None, calm=False):
        """`calm` is for a run whose only faults are reloads. No stream may then end."""
        self._calm = calm
        self.figures = collections.Counter()
        self._folder, self._postgres, self._seats, self._without = folder, postgres, seats, without
        self._random, self._moods = Random(seed), Random(seed)
        self._tokens = itertools.count()
        self._provider = usage.Provider()

    def schedule(self, kills, reloads=0):
        faults = ["kill"] * kills + ["reload"] * reloads
        for fault, share in ((ON_POSTGRES if self._postgres else ON_SQLITE) | ON_WORKERS).items():
            faults += [fault] * max(min(kills, 1), round(kills * share))
        return self._random.sample(faults, len(faults))

    async def run(self, faults):
        """Gives the checker's problems."""
        (ledger := self._folder / "ledger").touch()
        async with contextlib.AsyncExitStack() as stack:
            self._model = stack.enter_context(ScriptedModel(self._billed_reply))
            self._model.probe_script = self._billed_probe
            await self._start(stack, {"LEDGER": str(ledger)})
            clients = [await stack.enter_async_context(Client(w.address)) for w in self._wires]
            crowd = Crowd(clients, Random(self._random.random()), self._seats)
            async with crowd.at_work():
                await crowd.progress(2 * self._seats)
                for fault in faults:
                    victims = self._workers if fault in ON_WORKERS else self._nodes
                    await getattr(self, f"_{fault}")(self._random.choice(victims))
                    self.figures[fault] += 1
                    await crowd.progress(self._random.randint(1, 5 * self._seats))
                    self._model.requests.clear()
            await crowd.last_words()
            miscounts = await self._miscounts(clients[0], crowd)
            dropped = self._dropped(crowd) if self._calm else []
        runs = ledger.read_text().split()
        self._count(crowd, runs)
        logs = [process.log for process in (*self._nodes, *self._workers)]
        crashed = [log for log in logs if "Traceback" in log.read_text()]
        logged = [f"surprised: there is a traceback in {log}" for log in crashed]
        return checker.problems(crowd.records, runs) + miscounts + logged + dropped

    async def _start(self, stack, env):
        if self._postgres:
            self._database = stack.enter_context(Postgres())
            direct = f"127.0.0.1:{self._database.port}"
            self._database_wire = wire = await stack.enter_async_context(Wire(direct))
            env["SOJOURN_STORE"] = self._database.url.replace(direct, wire.address)
        self._config = _CONFIG.format(
            lease=LONG_LEASE if self._calm else LEASE, url=self._model.url
        )
        self._nodes, self._wires = [], []
        for name in "ab" if self._postgres else "a":
            (folder := self._folder / name).mkdir()
            self._nodes.append(node := ForkedServer(folder, self._config, env, self._without))
            await asyncio.to_thread(node.start)
            stack.callback(node.kill)
            self._wires.append(await stack.enter_async_context(Wire(node.address)))
        self._workers = []
        for number, node in enumerate((self._nodes[0], self._nodes[-1])):
            wire = await stack.enter_async_context(Wire(node.address))
            log = self._folder / f"worker-{number}.log"
            self._workers.append(worker := ForkedWorker(wire, log, env, self._without))
            worker.start()
            stack.callback(worker.kill)

    async def _miscounts(self, client, crowd):
        for session_id in crowd.records:
            # A background call's outcome may yet begin a turn.
            await client.until(
                lambda s: not (s.active_turn or s.queued_turns or s.background_calls), session_id
            )
        store = self._database.url if self._postgres else self._folder / "a" / "sojourn.db"
        records = await usage.records_in(store)
        (total,) = (await client.ListUsage()).totals
        self.figures["model calls"] = self._provider.taken
        self.figures.update({"ledger records": total.calls, "estimates": total.estimated_calls})
        return list(usage.problems(self._provider, records, total))

    async def _billed_reply(self, request):
        self._provider.taken += 1
        if (reply := as_reply(await self._reply(request))).status != 200:
            self._provider.taken -= 1
            return reply
        return dataclasses.replace(reply, usage=self._provider.report(request))

    def _billed_probe(self, request):
        self._provider.taken += 1
        return Reply("Yes.", usage=self._provider.report(request))

    async def _reply(self, request):
        if request.text.endswith(LAST_WORD):
            return "Yes."
        await asyncio.sleep(self._moods.uniform(0, 0.1))
        if (mood := self._moods.random()) < 0.08:
            self.figures["provider faults"] += 1
            return self._moods.choice(_PROVIDER_FAULTS)
        if mood < 0.5 and not request.results:
            tokens = itertools.islice(self._tokens, self._moods.randint(1, 2))
            tool = self._moods.choice(["count", "later", *2 * [*TOOLS.values()]])
            return Reply(calls=[Call(tool, {"token": f"{tool}-{token}"}) for token in tokens])
        return f"Reply {next(self._tokens)} of many."

    def _dropped(self, crowd):
        lines = [line for node in self._nodes for line in node.log.read_text().splitlines()]
        left = [line for line in lines if "the worker" in line and "has left" in line]
        return [f"dropped: {how}" for how in crowd.dropped + left]

    async def _reload(self, node):
        """Each node is reloaded by itself, so two mostly run different configs."""
        config = self._config
        for old, new in self._random.sample(_EDITS, self._random.randint(1, len(_EDITS))):
            assert old in config
            config = config.replace(old, new)
        async with Client(node.address) as client:
            if self._random.random() < 0.2:
                node.config.write_text(config.replace("ledger:count", "ledger:none"))
                assert (await client.ReloadConfig(this_node_only=True)).nodes[0].faults
                self.figures["refused configs"] += 1
            node.config.write_text(config)
            (answer,) = (await client.ReloadConfig(this_node_only=True)).nodes
        # A new section of workers is looked up in the store, which may be just coming back.
        assert all(not self._calm and "try again" in fault for fault in answer.faults), answer

    async def _kill(self, node):
        node.kill()
        if self._postgres and self._random.random() < 0.2:  # the other node has to notice
            await asyncio.sleep(1.5 * LEASE)
        await asyncio.to_thread(node.start)

    async def _freeze(self, node):
        node.signal(signal.SIGSTOP)
        await asyncio.sleep(self._random.uniform(1.2, 2.5) * LEASE if self._postgres else 0.5)
        node.signal(signal.SIGCONT)

    async def _kill_worker(self, worker):
        await self._mid_call()
        worker.kill()
        worker.start()

    async def _freeze_worker(self, worker):
        await self._mid_call()
        worker.signal(signal.SIGSTOP)
        await asyncio.sleep(self._random.uniform(0.3, 2) * LEASE)
        worker.signal(signal.SIGCONT)

    async def _cut_worker(self, worker):
        await self._mid_call()
        worker.wire.cut()

    async def _mute_worker(self, worker):
        await self._mid_call()
        worker.wire.silence()

    async def _mid_call(self):
        """Returns as a worker begins a call, or after a lease without one."""
        ledger = self._folder / "ledger"
        size = ledger.stat().st_size
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LEASE):
                await until(lambda: "count_" in ledger.read_text()[size:])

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
                "runs in workers": sum(run.startswith("count_") for run in runs),
                "workers lost": sum(e.wait_ended.outcome == pb.WAIT_OUTCOME_LOST for e in events),
                "background calls": sum(event.HasField("call_deferred") for event in events),
                "tool outcomes unknown": outcomes.count(pb.TOOL_OUTCOME_UNKNOWN),
            }
        )
