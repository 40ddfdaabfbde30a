"""A real server as a process, and a client on nothing but the generated stubs."""

import asyncio
import contextlib
import inspect
import os
import random
import signal
import socket
import subprocess
import sys
import uuid

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from sojourn import v1 as pb
from sojourn.v1.service_pb2_grpc import SessionServiceStub

PATIENCE = 30


async def until(probe, condition=bool):
    """Calls `probe`, sync or async, until its result meets the condition. Returns that result."""
    async with asyncio.timeout(PATIENCE):
        while True:
            found = await result if inspect.isawaitable(result := probe()) else result
            if condition(found):
                return found
            await asyncio.sleep(0.01)


async def insist(call, despite=grpc.StatusCode.UNAVAILABLE):
    """Repeats a call for as long as it is refused with this status, as a client should."""
    refused = object()

    async def attempt():
        try:
            return await call()
        except grpc.aio.AioRpcError as error:
            if error.code() != despite:
                raise
            return refused

    return await until(attempt, lambda result: result is not refused)


class ServerProcess:
    """`sojourn serve` in `folder`. A restart keeps the port and the store."""

    stand_ins = None  # set while a test runs on PostgreSQL
    options = ()

    def __init__(self, folder, config="", env=None):
        self.folder, self.env = folder, env or {}
        self.address = "127.0.0.1:0"
        self.process = None
        self.configure(config)

    def configure(self, config):
        (self.folder / "sojourn.toml").write_text(config)

    def start(self, **popen):
        settings = self.stand_ins.settings(self.folder / "sojourn.db") if self.stand_ins else {}
        store_env = {f"SOJOURN_{key.upper()}": str(value) for key, value in settings.items()}
        serve = sys.executable, "-m", "sojourn_server", "serve", *self.options
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*serve, "--listen", self.address],
                cwd=self.folder,
                env=os.environ | store_env | self.env,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                **popen,
            )
        ready = self.process.stdout.readline()
        assert "listening" in ready, self.log
        self.address = ready.split()[-1]
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        status = self.process.wait(PATIENCE)
        self.process.stdout.close()
        return status

    def kill(self):
        self.stop(signal.SIGKILL)

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


def lasting_port():
    """A free port below those that the system hands out, so none takes it during a restart."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def model_config(model, api="openai-chat"):
    """TOML that points the default agent at a ScriptedModel. More of its keys can follow."""
    return f"""
        [providers.scripted]
        api = "{api}"
        base_url = "{model.provider(api)["base_url"]}"
        [agents.default]
        model = "scripted:model"
    """


def command(id=None, **kind):
    """command(cancel={}), command(send={"input": {"text": "hi"}}), ..."""
    return pb.Command(id=str(uuid.uuid4()) if id is None else id, **kind)


def send(text, id=None, **fields):
    return command(id, send={"input": {"text": text}, **fields})


def steer(text, id=None, **fields):
    return command(id, steer={"input": {"text": text}, **fields})


def kinds(events):
    return [event.WhichOneof("kind") for event in events]


def reason(error):
    """The ErrorInfo reason of a failed call."""
    status = Status.FromString(dict(tuple(error.trailing_metadata()))["grpc-status-details-bin"])
    return ErrorInfo.FromString(status.details[0].value).reason


async def refusal(call):
    """Awaits a call that must fail, and gives its error."""
    try:
        result = await call
    except grpc.aio.AioRpcError as error:
        return error
    raise AssertionError(f"it was not refused: {result}")


class Stream:
    """One Converse call. It checks the order of events and the sum of deltas as it reads."""

    def __init__(self, call):
        self.call = call
        self.session = None
        self.updates, self.events, self.acks = [], [], []
        self.preview = ""
        self._taken = 0

    async def read(self):
        """Reads one response, and says whether there was one."""
        response = await asyncio.wait_for(self.call.read(), PATIENCE)
        if response is grpc.aio.EOF:
            return False
        for update in response.updates:
            self.updates.append(update)
            match update.WhichOneof("kind"):
                case "attached":
                    self.session = update.attached
                case "ack":
                    self.acks.append(update.ack)
                case "delta":
                    self.preview = (
                        "" if update.delta.restart else self.preview
                    ) + update.delta.text
                case "event":
                    self._check(update.event)
                    self.events.append(update.event)
        return True

    def _check(self, event):
        assert not self.events or event.seq == self.events[-1].seq + 1
        if event.HasField("assistant_message"):
            if event.seq > self.session.last_seq and not event.whole_blob_id:
                assert self.preview == event.assistant_message.text
            self.preview = ""

    async def until(self, condition):
        while not (found := condition()):
            assert await self.read(), "the stream ended"
        return found

    async def submit(self, command):
        sent = len(self.acks)
        await self.call.write(pb.ConverseRequest(command=command))
        await self.until(lambda: len(self.acks) > sent)
        return self.acks[sent]

    async def next(self, kind):
        """The body of the next event of this kind, after the one that `next` last gave."""
        while True:
            await self.until(lambda: self._taken < len(self.events))
            event, self._taken = self.events[self._taken], self._taken + 1
            if event.HasField(kind):
                return getattr(event, kind)

    async def result(self):
        return (await self.next("turn_finished")).result


class Client:
    """`client.GetSession(session_id="a")` makes the request from its keywords."""

    def __init__(self, address, token=None, credentials=None):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 100)]
        self.channel = (
            grpc.aio.secure_channel(address, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(address, options)
        )
        self.stub = SessionServiceStub(self.channel)
        self.metadata = [("authorization", f"Bearer {token}")] if token else []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.channel.close()

    def __getattr__(self, rpc):
        method, request = getattr(self.stub, rpc), getattr(pb, f"{rpc}Request")
        return lambda **fields: method(
            request(**fields), metadata=self.metadata, timeout=PATIENCE, wait_for_ready=True
        )

    async def attach(self, session_id="", **fields):
        stream = Stream(self.stub.Converse(metadata=self.metadata, wait_for_ready=True))
        attach = pb.Attach(session_id=session_id, **fields)
        with contextlib.suppress(grpc.aio.AioRpcError):  # reading gives the true status
            await stream.call.write(pb.ConverseRequest(attach=attach))
        await stream.until(lambda: stream.session)
        return stream

    async def run(self, text, session_id="s", **fields):
        """One turn, in a session that is created if need be. Gives the RunTurnResponse."""
        fields.setdefault("agent", {})
        return await self.RunTurn(session_id=session_id, input={"text": text}, **fields)

    async def submit(self, command, session_id="s"):
        return (await self.Submit(session_id=session_id, command=command)).ack

    async def session(self, session_id="s"):
        return (await self.GetSession(session_id=session_id)).session

    async def events(self, session_id="s"):
        events = []
        while page := (await self.ListEvents(session_id=session_id, after_seq=len(events))).events:
            events += page
        return events

    async def until(self, condition, session_id="s"):
        """Polls the session, which does not wake it, until the condition holds."""
        return await until(lambda: self.session(session_id), condition)
