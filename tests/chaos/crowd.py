"""Clients that send, steer, cancel, repeat themselves and read, on any node, and keep records."""

import asyncio
import contextlib

import grpc

from sojourn import v1 as pb
from sojourn_server.errors import Code
from tests.chaos.checker import Record
from tests.harness import command, send, steer

LAST_WORD = "Are you still there?"
_COMMANDS_PER_SESSION = 40
_ATTEMPT_TIMEOUT = 3
_PATIENCE = 90
_PASSING_REFUSALS = (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED)
_PASSING = {code.name for code in _PASSING_REFUSALS} | {"DEADLINE_EXCEEDED", "CANCELLED"}
_WRITE_FAILURES = (grpc.aio.AioRpcError, asyncio.InvalidStateError)


class TryAgain(Exception):
    pass


class Crowd:
    """Two writers and a reader share each seat, whose session is replaced when it is long."""

    def __init__(self, clients, random, seats):
        self.records = {}
        self.retries = 0
        self.dropped = []
        """How each stream ended that its client did not end."""
        self._clients, self._random = clients, random
        self._seats = [self._new_session() for _ in range(seats)]
        self._acked = asyncio.Semaphore(0)
        self._leaving = False

    def _new_session(self):
        self.records[name := f"s{len(self.records)}"] = Record()
        return name

    @contextlib.asynccontextmanager
    async def at_work(self):
        seats = range(len(self._seats))
        async with asyncio.TaskGroup() as group:
            writers = [group.create_task(self._write(seat)) for seat in (*seats, *seats)]
            readers = [group.create_task(self._read(seat)) for seat in seats]
            yield
            self._leaving = True
            await asyncio.wait(writers)
            for reader in readers:
                reader.cancel()

    async def progress(self, acks):
        """Returns after this many more."""
        self._acked = asyncio.Semaphore(0)
        async with asyncio.timeout(_PATIENCE):
            for _ in range(acks):
                await self._acked.acquire()

    async def _write(self, seat):
        while not self._leaving:
            if len(self.records[self._seats[seat]].commands) >= _COMMANDS_PER_SESSION:
                self._seats[seat] = self._new_session()
            record = self.records[name := self._seats[seat]]
            id = f"{name}-{len(record.commands)}"
            fresh = [send(f"send {id}", id), steer(f"steer {id}", id), command(id, cancel={})]
            (chosen,) = self._random.choices(fresh, (5, 3, 1))
            if record.acks and self._random.random() < 0.15:
                chosen = self._random.choice(list(record.commands.values()))
            record.commands[chosen.id] = chosen
            by_stream = not record.acks or self._random.random() < 0.5  # attaching creates it
            if ack := await self._insist(self._converse if by_stream else _submit, name, chosen):
                record.acks.append(ack)
                self._acked.release()
            await asyncio.sleep(self._random.uniform(0, 0.4))

    async def _read(self, seat):
        async def follow(client, name):
            async with self._attached(client, name) as stream:
                while name == self._seats[seat]:
                    if not await stream.read():
                        self.dropped.append(f"a stream of {name} was closed")
                        break

        while True:
            await self._insist(follow, self._seats[seat], patience=None)

    async def _converse(self, client, name, command):
        async with self._attached(client, name) as stream:
            with contextlib.suppress(*_WRITE_FAILURES):  # reading gives the true status
                await stream.call.write(pb.ConverseRequest(command=command))
            (ack,) = await stream.until(lambda: stream.acks)
        if ack.failure.code in _PASSING_REFUSALS:
            raise TryAgain
        assert not ack.HasField("failure"), ack.failure
        return ack

    @contextlib.asynccontextmanager
    async def _attached(self, client, name):
        """Resumes near the newest event that any client has seen, on whatever node."""
        readings = self.records[name].readings
        newest = max((cursor + len(events) for cursor, events in readings), default=0)
        cursor = max(0, newest - self._random.choice((0, 0, 5, 50)))
        stream = await client.attach(name, agent={}, after_seq=cursor)
        readings.append((cursor, stream.events))
        try:
            yield stream
        except grpc.aio.AioRpcError as error:
            self.dropped.append(f"a stream of {name} ended with {error.details()!r}")
            raise
        finally:
            stream.call.cancel()

    async def _insist(self, attempt, name, *arguments, patience=_PATIENCE):
        """Tries any node until one answers. Notes what no fault excuses, and then gives None."""
        try:
            async with asyncio.timeout(patience):
                while True:
                    try:
                        async with asyncio.timeout(patience and _ATTEMPT_TIMEOUT):
                            client = self._random.choice(self._clients)
                            return await attempt(client, name, *arguments)
                    except grpc.aio.AioRpcError as error:
                        if not _is_passing(error):
                            raise
                    except (TimeoutError, TryAgain):
                        pass
                    self.retries += 1
                    await asyncio.sleep(0.1)
        except (grpc.aio.AioRpcError, AssertionError, TimeoutError) as error:
            self.records[name].surprises.append(f"{attempt.__name__}: {error!r}")
            await asyncio.sleep(0.1)

    async def last_words(self):
        """Each session must finish its turns unaided, and then take another message."""

        async def rest(client, name):
            await client.until(lambda session: session.status != pb.SESSION_STATUS_RUNNING, name)

        async def ask(client, name):
            return (await client.run(LAST_WORD, name, command_id="last")).turn.result

        for name, record in self.records.items():
            await self._insist(rest, name)
            record.last_word = await self._insist(ask, name)
            record.journal = await self._insist(_events, name) or []


async def _submit(client, name, command):
    return await client.submit(command, name)


async def _events(client, name):
    return await client.events(name)


def _is_passing(error):
    """gRPC reports some broken connections as INTERNAL or UNKNOWN, but never with details."""
    from_server = "grpc-status-details-bin" in dict(tuple(error.trailing_metadata() or ()))
    broken = error.code().name in ("INTERNAL", "UNKNOWN") and "Unexpected" not in error.details()
    return error.code().name in _PASSING or (broken and not from_server)
