"""SessionService: one method for each RPC, named after it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sojourn import v1 as pb
from sojourn_server.core.units import timestamp
from sojourn_server.errors import invalid
from sojourn_server.rpc import streams
from sojourn_server.rpc.access import Caller
from sojourn_server.rpc.status import RpcContext, read
from sojourn_server.runtime import (
    deletion,
    inspection,
    instances,
    notices,
    reads,
    requests,
    search,
    transfer,
)
from sojourn_server.runtime.host import Host

_PIECE_BYTES = 1024 * 1024
_DEFAULT_DELIVERIES = 1000


class SessionService:
    """Each method takes the caller and the (first) request, and if it streams, the call."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._bell = notices.Bell()
        host.services.observers.append(self._bell)

    async def Converse(
        self, caller: Caller, first: pb.ConverseRequest, context: RpcContext
    ) -> None:
        await streams.converse(self._host, caller, first, context)

    async def WatchSessions(
        self, caller: Caller, request: pb.WatchSessionsRequest, context: RpcContext
    ) -> None:
        feed = notices.follow(self._host, self._bell, caller.tenant, request.cursor)
        async with contextlib.aclosing(feed):
            async for response in feed:
                await context.write(response)

    async def WatchSession(
        self, caller: Caller, request: pb.WatchSessionRequest, context: RpcContext
    ) -> None:
        await streams.watch(self._host, caller, request, context)

    async def Submit(self, caller: Caller, request: pb.SubmitRequest) -> pb.SubmitResponse:
        return pb.SubmitResponse(ack=await requests.submit(self._host, caller, request))

    async def RunTurn(self, caller: Caller, request: pb.RunTurnRequest) -> pb.RunTurnResponse:
        return await requests.run_turn(self._host, caller, request)

    async def CreateSession(
        self, caller: Caller, request: pb.CreateSessionRequest
    ) -> pb.CreateSessionResponse:
        return pb.CreateSessionResponse(session=await requests.create(self._host, caller, request))

    async def GetSession(
        self, caller: Caller, request: pb.GetSessionRequest
    ) -> pb.GetSessionResponse:
        stored = await self._host.find(caller.tenant, request.session_id)
        return pb.GetSessionResponse(session=await reads.view_of(self._host, stored))

    async def ListSessions(
        self, caller: Caller, request: pb.ListSessionsRequest
    ) -> pb.ListSessionsResponse:
        return await reads.list_sessions(self._host, caller.tenant, request)

    async def DeleteSession(
        self, caller: Caller, request: pb.DeleteSessionRequest
    ) -> pb.DeleteSessionResponse:
        # A client that hangs up must not leave a session half erased.
        await asyncio.shield(deletion.delete(self._host, caller.tenant, request.session_id))
        return pb.DeleteSessionResponse()

    async def ListTurns(self, caller: Caller, request: pb.ListTurnsRequest) -> pb.ListTurnsResponse:
        return await reads.list_turns(self._host, caller.tenant, request)

    async def ListEvents(
        self, caller: Caller, request: pb.ListEventsRequest
    ) -> pb.ListEventsResponse:
        return await reads.list_events(self._host, caller.tenant, request)

    async def ReadBlob(
        self, caller: Caller, request: pb.ReadBlobRequest, context: RpcContext
    ) -> None:
        for piece in _pieces(await reads.read_blob(self._host, caller.tenant, request)):
            await context.write(pb.ReadBlobResponse(data=piece))

    async def ListTools(self, caller: Caller, request: pb.ListToolsRequest) -> pb.ListToolsResponse:
        tools = await inspection.list_tools(self._host, caller.tenant, request.session_id)
        return pb.ListToolsResponse(tools=tools)

    async def GetHeldReply(
        self, caller: Caller, request: pb.GetHeldReplyRequest
    ) -> pb.GetHeldReplyResponse:
        return pb.GetHeldReplyResponse(
            reply=await reads.held_reply(self._host, caller.tenant, request)
        )

    async def PreviewRequest(
        self, caller: Caller, request: pb.PreviewRequestRequest
    ) -> pb.PreviewRequestResponse:
        return await inspection.preview_request(self._host, caller.tenant, request)

    async def SearchSession(
        self, caller: Caller, request: pb.SearchSessionRequest
    ) -> pb.SearchSessionResponse:
        return await search.search(self._host, caller.tenant, request)

    async def ListAnchors(
        self, caller: Caller, request: pb.ListAnchorsRequest
    ) -> pb.ListAnchorsResponse:
        return await reads.list_anchors(self._host, caller.tenant, request)

    async def ForkSession(
        self, caller: Caller, request: pb.ForkSessionRequest
    ) -> pb.ForkSessionResponse:
        return pb.ForkSessionResponse(
            session=await transfer.fork(
                self._host, caller.tenant, request, rewind_spec="configure" in caller.scopes
            )
        )

    async def ExportSession(
        self, caller: Caller, request: pb.ExportSessionRequest, context: RpcContext
    ) -> None:
        def require_reviewer() -> None:
            caller.require("exporting text that no output guard has passed", "review")

        async for data in transfer.export(
            self._host, caller.tenant, request.session_id, require_reviewer
        ):
            for piece in _pieces(data):
                await context.write(pb.ExportSessionResponse(data=piece))

    async def ImportSession(
        self, caller: Caller, first: pb.ImportSessionRequest, context: RpcContext
    ) -> pb.ImportSessionResponse:
        async def pieces() -> AsyncIterator[bytes]:
            yield first.data
            while request := await read(context):
                yield request.data

        session = await transfer.import_(self._host, caller.tenant, first.session_id, pieces())
        return pb.ImportSessionResponse(session=session)

    async def ListMemories(
        self, caller: Caller, request: pb.ListMemoriesRequest
    ) -> pb.ListMemoriesResponse:
        return await reads.list_memories(self._host, caller.tenant, request)

    async def DeleteMemories(
        self, caller: Caller, request: pb.DeleteMemoriesRequest
    ) -> pb.DeleteMemoriesResponse:
        if not request.id and not request.scope:
            raise invalid("id or scope", "is required")
        deleted = await self._host.store.memories.erase(caller.tenant, request.scope, request.id)
        return pb.DeleteMemoriesResponse(deleted=deleted)

    async def ListLoops(self, caller: Caller, request: pb.ListLoopsRequest) -> pb.ListLoopsResponse:
        return await reads.list_loops(self._host, caller.tenant, request)

    async def DeliverDue(
        self, caller: Caller, request: pb.DeliverDueRequest
    ) -> pb.DeliverDueResponse:
        most = request.max_sessions or _DEFAULT_DELIVERIES
        delivered, next_ms = await self._host.scheduler.deliver(most)
        next_due_time = None if next_ms is None else timestamp(next_ms)
        return pb.DeliverDueResponse(delivered=delivered, next_due_time=next_due_time)

    async def StartWorkflow(
        self, caller: Caller, request: pb.StartWorkflowRequest
    ) -> pb.StartWorkflowResponse:
        return pb.StartWorkflowResponse(workflow=await instances.start(self._host, caller, request))

    async def GetWorkflow(
        self, caller: Caller, request: pb.GetWorkflowRequest
    ) -> pb.GetWorkflowResponse:
        return pb.GetWorkflowResponse(
            workflow=await instances.get(self._host, caller.tenant, request.session_id)
        )


def _pieces(data: bytes) -> list[bytes]:
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
