"""Workers on the SDK, and one on nothing but the generated stubs."""

import asyncio
import contextlib

import grpc

import sojourn
from sojourn import v1 as pb
from sojourn_server.testing import Call, Reply
from tests.harness import PATIENCE, until

PAY = pb.ToolDefinition(
    name="pay", parameters_json='{"type": "object", "properties": {"amount": {"type": "integer"}}}'
)


def with_workers(agent=None, **settings):
    """A config whose default agent has the tools of [workers.shop]."""
    agents = {"default": {"tools": ["shop"], **(agent or {})}}
    return {"workers": {"shop": settings}, "agents": agents}


def paying(request):
    """Calls `pay` once for each number in the message, and then reports the results."""
    if request.messages[-1].role == "tool":
        return " ".join(result.text for result in request.results)
    amounts = [int(word) for word in request.text.split() if word.isdigit()]
    return (
        Reply(calls=[Call("pay", {"amount": amount}) for amount in amounts]) if amounts else "Hi."
    )


@contextlib.asynccontextmanager
async def working(address, *tools, name="shop", **options):
    """The SDK's worker, connected, on the test's own loop."""
    worker = sojourn.Worker(name, tools, address, **options)
    worker.task = asyncio.create_task(worker.serve())
    try:
        await until(lambda: worker.connected.is_set() or worker.task.done())
        assert worker.connected.is_set(), worker.task
        yield worker
    finally:
        worker.task.cancel()
        await asyncio.wait([worker.task])


class RawWorker:
    """It does only what a test tells it to, and sends heartbeats until it is told not to."""

    def __init__(self, client):
        self.stream = client.stub.Work(metadata=client.metadata, wait_for_ready=True)
        self._writing = asyncio.Lock()
        self._beating = None

    @classmethod
    async def connect(cls, client, **offer):
        self = cls(client)
        with contextlib.suppress(grpc.aio.AioRpcError):  # Reading gives the true status.
            await self.send(offer={"name": "shop", "tools": [PAY], **offer})
        self.welcome = await self.next("welcome")
        self._beating = asyncio.create_task(self._beat())
        return self

    async def _beat(self):
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await asyncio.sleep(self.welcome.heartbeat_interval.ToTimedelta().total_seconds())
                await asyncio.shield(self.send(heartbeat={}))

    async def send(self, **frame):
        async with self._writing:
            await self.stream.write(pb.WorkRequest(**frame))

    async def next(self, kind):
        """The next frame but for heartbeats. It must be of this kind, or with None the end."""
        async with asyncio.timeout(PATIENCE):
            while (frame := await self.stream.read()) is not grpc.aio.EOF:
                if (found := frame.WhichOneof("kind")) == kind:
                    return getattr(frame, kind)
                assert found == "heartbeat", frame
        assert kind is None, "the stream ended"
        return None

    async def answer(self, call, content="Paid.", **fields):
        await self.send(result={"ticket": call.ticket, "content": content, **fields})
        assert await self.next("settled") == call.ticket

    def fall_silent(self):
        self._beating.cancel()

    def die(self):
        self.fall_silent()
        self.stream.cancel()
