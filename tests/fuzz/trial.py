"""One seed's run: a server, the sessions that were put through it, and what must hold after."""

import asyncio
import collections
import contextlib
import os
import random

import grpc
import pytest

from sojourn import v1 as pb
from sojourn_server.testing import ScriptedModel, ScriptedServer
from tests.compatibility.agents import CONFIG
from tests.fuzz.messages import Fuzzer
from tests.fuzz.states import script
from tests.harness import Client, command, reason
from tests.operations.support import flaws, store_at

_FIRST = int(os.environ.get("FUZZ_SEED", 0))
seeds = pytest.mark.parametrize(
    "seed", range(_FIRST, _FIRST + int(os.environ.get("FUZZ_SEEDS", 1)))
)

_Code = grpc.StatusCode
_NO_REFUSALS = (_Code.INTERNAL, _Code.UNKNOWN, _Code.DEADLINE_EXCEEDED, _Code.UNAVAILABLE)


class Trial:
    def __init__(self, seed, samples, folder):
        self.random = random.Random(seed)
        self.fuzzer = Fuzzer(self.random, samples)
        self.verdicts = collections.Counter()
        self._store = folder / "sojourn.db"
        self._cases = collections.defaultdict(list)
        self._for_the_restart = []

    @contextlib.asynccontextmanager
    async def running(self):
        """After the block the server restarts, and the store is verified."""
        with ScriptedModel(script) as model:
            async with self._serving(model):
                yield self
            async with self._serving(model):
                for session_id in self._for_the_restart:
                    await self._assert_usable(session_id)
                await self._list_all()
        await self._verify()
        print(dict(self.verdicts))

    @contextlib.asynccontextmanager
    async def _serving(self, model):
        settings = {"store": str(self._store), "recover": True, "scheduler": True}
        async with (
            ScriptedServer(model, CONFIG, **settings) as server,
            Client(server.address) as self.client,
        ):
            yield

    async def attempt(self, session_id, case, call):
        """Says whether the call was accepted."""
        self._cases[session_id].append(case)
        self.verdicts[(refusal := await refusal_of(call, case)) or "accepted"] += 1
        return not refusal

    async def leave(self, session_id):
        """The session must go on: at once, after the restart, or at both times."""
        luck = self.random.random()
        if luck > 0.15:
            await self._assert_usable(session_id)
        if luck < 0.3:
            self._for_the_restart.append(session_id)

    async def _assert_usable(self, session_id):
        try:
            await self._read(session_id)
            await self._rescue(session_id)
        except Exception as error:
            error.add_note(f"{session_id} had been given {self._cases[session_id]}")
            raise

    async def _read(self, session_id):
        calls = ("ListEvents", "ListTurns", "ListLoops", "ListAnchors")
        await asyncio.gather(*(getattr(self.client, rpc)(session_id=session_id) for rpc in calls))
        if (await self.client.session(session_id)).workflow:
            await self.client.GetWorkflow(session_id=session_id)

    async def _rescue(self, session_id):
        """Does what a user would: ends all work, lifts the session's own limits, and says hello."""
        client = self.client

        async def insist(**kind):
            await refusal_of(client.submit(command(**kind), session_id), kind)

        for loop in (await client.session(session_id)).loops:
            await insist(stop_loop={"loop": loop.number})
        await insist(cancel={"clear_queue": True})
        await insist(resume={})
        await insist(update_agent={"agent": {"name": "default"}, "lift_restrictions": True})
        result = (await client.run("Still there?", session_id)).turn.result
        if result.status != pb.TURN_STATUS_COMPLETED:
            self.verdicts[f"needed a reset after {result.failure.reason}"] += 1
            await insist(reset={})
            result = (await client.run("Still there?", session_id)).turn.result
        assert (result.status, result.text) == (pb.TURN_STATUS_COMPLETED, "Fine."), result

    async def _list_all(self):
        page = await self.client.ListSessions()
        listed = {session.id for session in page.sessions}
        while page.next_page_token:
            page = await self.client.ListSessions(page_token=page.next_page_token)
            listed |= {session.id for session in page.sessions}
        assert listed >= set(self._for_the_restart)

    async def _verify(self):
        found = await flaws(store_at(self._store))
        assert not found, [(flaw.place, flaw.problem) for flaw in found]


async def refusal_of(call, case):
    """The reason why a call was refused, if it was. A refusal must name its cause."""
    try:
        await call
    except grpc.aio.AioRpcError as error:
        assert error.code() not in _NO_REFUSALS, (error.code(), error.details(), case)
        assert reason(error) and error.details(), case
        return reason(error)
    return None


def describe(path, message):
    """Names a case in a failure's message."""
    return f"{'.'.join(field.name for field in path)} in {str(message)[:600]!r}"


def tracebacks(caplog):
    return [record.getMessage() for record in caplog.records if record.exc_info]
