"""The RPCs that act on many sessions at once."""

from sojourn import v1 as pb
from sojourn_server.core.authority import Actor
from sojourn_server.core.units import timestamp
from sojourn_server.engine.scheduler import Scheduler
from sojourn_server.errors import invalid
from sojourn_server.store.memories import Memories

_DEFAULT_DELIVERIES = 1000


class Operations:
    def __init__(self, scheduler: Scheduler, memories: Memories) -> None:
        self._scheduler = scheduler
        self._memories = memories

    async def deliver_due(
        self, actor: Actor, request: pb.DeliverDueRequest
    ) -> pb.DeliverDueResponse:
        most = request.max_sessions or _DEFAULT_DELIVERIES
        delivered, next_ms = await self._scheduler.deliver_due(most)
        next_due_time = None if next_ms is None else timestamp(next_ms)
        return pb.DeliverDueResponse(delivered=delivered, next_due_time=next_due_time)

    async def delete_memories(
        self, actor: Actor, request: pb.DeleteMemoriesRequest
    ) -> pb.DeleteMemoriesResponse:
        if not request.id and not request.scope:
            raise invalid("id or scope", "is required")
        deleted = await self._memories.erase(actor.tenant, request.scope, request.id)
        return pb.DeleteMemoriesResponse(deleted=deleted)
