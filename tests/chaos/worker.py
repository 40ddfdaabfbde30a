"""A process that serves two sections of workers, forked like the servers."""

import asyncio
import os
import sys

import sojourn
from tests.chaos import sabotage
from tests.chaos.ledger import count
from tests.chaos.server import FORKS

# By section, its tool. Only calls of the second may run twice.
TOOLS = {"once": "count_once", "again": "count_again"}


class ForkedWorker:
    def __init__(self, wire, log, env, without):
        self.wire, self.log = wire, log
        self._arguments = wire.address, log, env, without

    def start(self):
        self._process = FORKS.Process(target=_work, args=self._arguments)
        self._process.start()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()


def _work(address, log, env, without):
    os.environ.update(env)
    sys.stderr = log.open("a", buffering=1)
    os.dup2(sys.stderr.fileno(), 2)
    if without:
        getattr(sabotage, without)()
    workers = [
        sojourn.Worker(section, [sojourn.Tool(count, name=tool)], address, slots=2)
        for section, tool in TOOLS.items()
    ]

    async def serve():
        await asyncio.gather(*(worker.serve() for worker in workers))

    asyncio.run(serve())
