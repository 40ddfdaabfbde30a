"""A wall clock that a test sets, and a handle on a session's first loop."""

import types
from datetime import UTC, datetime, timedelta

from sojourn import v1 as pb
from sojourn_server import clock
from tests.harness import command, kinds


class Clock:
    """Stands still until it is moved. It reaches every server in this process."""

    def __init__(self, monkeypatch):
        self.now = datetime.now(UTC).replace(microsecond=0)
        source = types.SimpleNamespace(time_ns=lambda: int(self.now.timestamp()) * 10**9)
        monkeypatch.setattr(clock, "time", source)

    def advance(self, seconds):
        self.now += timedelta(seconds=seconds)

    def until(self, timestamp):
        return timestamp.seconds - self.now.timestamp()


def start_loop(**spec):
    spec = {"input": {"text": "Check."}, "limits": {"unlimited": True}} | spec
    return command(start_loop={"spec": spec})


class Loop:
    """Loop 1 of the session "s", on a server whose scheduler is off."""

    def __init__(self, client, model, clock):
        self.client, self.model, self.clock = client, model, clock

    async def view(self):
        return (await self.client.ListLoops(session_id="s")).loops[0]

    async def settled(self):
        await self.client.until(lambda session: session.status != pb.SESSION_STATUS_RUNNING)
        return await self.view()

    async def after(self, seconds):
        """Lets time pass, delivers what is due, and sees it through."""
        await self.settled()
        self.clock.advance(seconds)
        await self.client.DeliverDue()
        return await self.settled()

    async def control(self, verb, **fields):
        return await self.client.submit(command(**{f"{verb}_loop": {"loop": 1, **fields}}))

    async def signal(self, key, payload_json="", id=None, **fields):
        signal = {"key": key, "payload_json": payload_json, **fields}
        return await self.client.submit(command(id, signal=signal))

    async def count(self, kind):
        return kinds(await self.client.events()).count(kind)
