"""Runs a case, and times another tenant's small turns meanwhile."""

import asyncio
import subprocess
import sys
import time
from dataclasses import dataclass, field

from benchmarks import meter
from benchmarks.abuse.caller import Caller, outcome, tally
from benchmarks.abuse.case import BEGUN, CASES, Case
from benchmarks.abuse.site import Site
from benchmarks.script import message
from benchmarks.server import Stream
from sojourn import v1 as pb

MOST_MS = 100
MOST_MIB = 1e9 / 2**20
_PAUSE = 0.01
_GIVE_UP = 15
_AFTERMATH = 0.5


@dataclass
class Finding:
    what: str
    got: str
    peak_mib: float
    worst_ms: float | None = None
    """None where the server or its disk is down for everyone."""
    problems: list[str] = field(default_factory=list)
    busy_ms: float | None = None
    """The most CPU time that the server's loop spent during one of the bystander's turns."""

    @property
    def passed(self) -> bool:
        return not self.problems and (self.worst_ms or 0) <= MOST_MS and self.peak_mib <= MOST_MIB


class Bystander:
    def __init__(self, caller: Caller, case: Case, server: int) -> None:
        self.worst_ms = self.busy_ms = 0.0
        self.failures: list[str] = []
        self.leaving = False
        self._caller, self._case, self._server = caller, case, server
        self._stream: Stream | None = None

    async def attach(self) -> None:
        """From now on its turns go over one open stream, and are no new calls."""
        self._stream = Stream(self._caller.stub.Converse(metadata=self._caller.headers))
        attach = pb.Attach(agent=pb.AgentSpec(name=self._case.agent))
        await self._stream.call.write(pb.ConverseRequest(attach=attach))

    async def _ask(self) -> object:
        script = self._case.script
        if not self._stream:
            return await self._caller.turn(script or "hi", agent=self._case.agent)
        await self._stream.submit(reset={})
        return await self._stream.turn(message(script) if script else "hi")

    def forget(self) -> None:
        self.worst_ms = self.busy_ms = 0.0

    async def turn(self) -> None:
        began, spent = time.perf_counter(), meter.main_thread_seconds(self._server)
        try:
            got = await asyncio.wait_for(outcome(self._ask()), _GIVE_UP)
        except TimeoutError:
            got, self.leaving = "unanswered", True
        self.worst_ms = max(self.worst_ms, (time.perf_counter() - began) * 1e3)
        self.busy_ms = max(self.busy_ms, (meter.main_thread_seconds(self._server) - spent) * 1e3)
        if got != "done":
            self.failures.append(got)

    async def keep_talking(self) -> None:
        while not self.leaving:
            await self.turn()
            await asyncio.sleep(_PAUSE)


async def _listen(abuser: asyncio.subprocess.Process, bystander: Bystander) -> str:
    assert abuser.stdout
    while (line := (await abuser.stdout.readline()).decode().strip()) == BEGUN:
        bystander.forget()
    await asyncio.sleep(_AFTERMATH)
    bystander.leaving = True
    return line


async def endure(name: str, *, attached: bool = False) -> Finding:
    case = CASES[name]
    async with Site.open(case.sections, case.settings) as site:
        bystander = Bystander(site.caller("bystander"), case, site.server.pid)
        if attached:
            await bystander.attach()
        # The first turn opens connections and loads code.
        await bystander.turn()
        bystander.forget()
        ports = site.server.address, site.server.http_port
        command = [sys.executable, "-m", "benchmarks.abuse.abuser", *ports, name]
        abuser = await site.rig.spawn(["nice", *command], stdout=subprocess.PIPE)
        listening = asyncio.create_task(_listen(abuser, bystander))
        await bystander.keep_talking()
        got = listening.result() if listening.done() else "no answer"
        listening.cancel()
        if not got:
            raise RuntimeError(f"the case {name} is broken")
        problems = [f"the bystander got {tally(bystander.failures)}"] if bystander.failures else []
        if "DEADLINE_EXCEEDED" in got:
            problems.append("the case did not end")
        if not site.alive:
            problems = ["the server passed the cap" if site.capped else "the server died"]
        what = str(case.abuse.__doc__)
        return Finding(what, got, site.peak_mib, bystander.worst_ms, problems, bystander.busy_ms)
