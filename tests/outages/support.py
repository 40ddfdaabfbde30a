"""A provider that a test makes fail, and clocks that it moves."""

import contextlib
import time
import types

import grpc

from sojourn import v1 as pb
from sojourn_server.models import account, evidence, throttle
from sojourn_server.models.evidence import PROBE
from sojourn_server.testing import Reply
from tests.harness import send, until
from tests.history.support import bodies, plain
from tests.loops.support import Clock

DOWN = Reply(status=503, error="Service unavailable")
FALLBACK = {"fallback_models": ["scripted:spare"]}


class Provider:
    """A script. While `fault` is set, the model named "model" gives it to what `hits` accepts."""

    def __init__(self, fault=None, hits=lambda _: True, script=plain):
        self.fault, self.hits, self.script = fault, hits, script

    def __call__(self, request):
        if self.fault and request.model == "model" and self.hits(request):
            return self.fault
        return self.script(request)


def poisoned(request):
    return b"POISON" in request.raw


class Time:
    """Moves the wall clock, and the clock of the throttle and the probes with it."""

    def __init__(self, monkeypatch):
        self.wall, self._ahead = Clock(monkeypatch), 0
        source = types.SimpleNamespace(monotonic=lambda: time.monotonic() + self._ahead)
        for module in (account, evidence, throttle):
            monkeypatch.setattr(module, "time", source)

    def advance(self, seconds):
        self.wall.advance(seconds)
        self._ahead += seconds

    async def passes(self, client, seconds):
        self.advance(seconds)
        await client.DeliverDue()

    async def repark(self, client, seconds, session_id="s"):
        """Lets the time pass, and gives the turn's next wait."""
        earlier = await parked(client, session_id)
        await self.passes(client, seconds)
        session = await client.until(lambda s: s.waits and s.waits[0] != earlier, session_id)
        return session.waits[0]

    async def finish(self, client, session_id="s"):
        """Moves on to each due time until the session has no turn, and gives the last result."""

        async def moved():
            session = await client.session(session_id)
            if session.waits:
                await self.passes(client, 60)
            return session

        return (await until(moved, lambda s: not s.active_turn and not s.queued_turns)).last_result

    async def run(self, client, text, session_id="s"):
        await start(client, text, session_id)
        return await self.finish(client, session_id)


async def start(client, text="hi", session_id="s"):
    await begin(client, send(text), session_id)


async def begin(client, command, session_id="s"):
    """Submits a command to a session that is created if need be."""
    with contextlib.suppress(grpc.aio.AioRpcError):
        await client.CreateSession(session_id=session_id)
    assert not (await client.submit(command, session_id)).HasField("failure")


async def parked(client, session_id="s"):
    session = await client.until(lambda s: s.waits, session_id)
    assert session.status == pb.SESSION_STATUS_RUNNING and session.waits[0].HasField("outage")
    return session.waits[0]


async def untouched(client, session_id="s"):
    withdrawals = await bodies(client, "content_withdrawn", session_id)
    return not withdrawals and not await bodies(client, "compaction_started", session_id)


def probes(model):
    return [request for request in model.requests if request.text == PROBE]


def logged(caplog, words):
    return [message for message in caplog.messages if words in message]
