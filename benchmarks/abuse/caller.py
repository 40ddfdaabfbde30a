"""A client with one of the site's tokens, and words for what its calls came to."""

import asyncio
import collections
import uuid
from collections.abc import Awaitable, Iterable
from typing import Any

import grpc

from benchmarks.script import Script, message
from sojourn import v1 as pb
from sojourn.v1.service_pb2_grpc import SessionServiceStub

TOKENS = {name: f"the-token-of-the-{name}" for name in ("abuser", "bystander", "worker")}
DEADLINE = 60


class Caller:
    """`caller.GetSession(session_id="a")` makes the request from its keywords."""

    http_port = 0

    def __init__(self, address: str, name: str = "", *options: tuple[str, int]) -> None:
        """With no name it has no token. Each caller has a connection of its own."""
        self.address = address
        own = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        self.channel = grpc.aio.insecure_channel(address, [*own, *options])
        self.stub: Any = SessionServiceStub(self.channel)
        self.headers = [("authorization", f"Bearer {TOKENS[name]}")] if name else []

    def __getattr__(self, rpc: str) -> Any:
        request = getattr(pb, f"{rpc}Request")
        return lambda **fields: self.call(rpc, request(**fields))

    def call(self, rpc: str, *request: object) -> Any:
        return getattr(self.stub, rpc)(*request, metadata=self.headers, timeout=DEADLINE)

    def raw(self, rpc: str, body: bytes) -> Awaitable[object]:
        method = self.channel.unary_unary(f"/sojourn.v1.SessionService/{rpc}")
        call: Awaitable[object] = method(body, metadata=tuple(self.headers), timeout=DEADLINE)
        return call

    def turn(
        self,
        say: str | Script = "hi",
        session_id: str = "",
        agent: str = "default",
        files: Iterable[object] = (),
        **fields: Any,
    ) -> Any:
        said = {"text": say if isinstance(say, str) else message(say), "attachments": files}
        return self.RunTurn(session_id=session_id, agent={"name": agent}, input=said, **fields)

    def submit(self, session_id: str, **kind: Any) -> Any:
        return self.Submit(session_id=session_id, command={"id": str(uuid.uuid4()), **kind})

    async def export(self, session_id: str) -> list[bytes]:
        return [piece.data async for piece in self.ExportSession(session_id=session_id)]

    def import_(self, pieces: Iterable[bytes], session_id: str = "copy") -> Any:
        requests = (
            pb.ImportSessionRequest(data=data, session_id="" if index else session_id)
            for index, data in enumerate(pieces)
        )
        return self.call("ImportSession", requests)

    async def close(self) -> None:
        await self.channel.close()


def calls(name: str, times: int = 1, **arguments: object) -> Script:
    """A reply that calls a tool, and then an ordinary one."""
    return [{"calls": [{"name": name, "arguments": arguments, "times": times}]}]


async def outcome(call: Awaitable[Any]) -> str:
    """Gives "done", or the reason of a refusal or of a failed turn."""
    try:
        response = await call
    except grpc.aio.AioRpcError as error:
        trailers = dict(tuple(error.trailing_metadata() or ()))
        return f"`{trailers.get('sojourn-reason') or error.code().name}`"
    if isinstance(response, pb.RunTurnResponse):
        if reason := response.turn.result.failure.reason:
            return f"`{reason}`"
        return "done" if response.turn.HasField("result") else "waits"
    return "done"


async def outcomes(many: Iterable[Awaitable[Any]]) -> str:
    return tally(await asyncio.gather(*map(outcome, many)))


def tally(words: Iterable[str]) -> str:
    return ", ".join(f"{n:,} {word}" for word, n in collections.Counter(words).most_common())


async def tool_outcomes(caller: Caller, turn: Awaitable[Any], session_id: str) -> str:
    """What became of the calls of a turn, unless the turn itself failed."""
    if (ended := await outcome(turn)) != "done":
        return ended
    events: list[pb.Event] = []
    while page := (await caller.ListEvents(session_id=session_id, after_seq=len(events))).events:
        events += page
    results = (event.tool_finished.result for event in events if event.HasField("tool_finished"))
    return tally(pb.ToolOutcome.Name(each.outcome).split("_")[-1].lower() for each in results)
