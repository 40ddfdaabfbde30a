"""The feed of a tenant's sessions that begin to wait or finish a turn."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, shutting_down
from sojourn_server.runtime import paging, reads
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.loading import is_notable
from sojourn_server.runtime.observers import Observer
from sojourn_server.store import SessionRef
from sojourn_server.store.journal import PAGE_BYTES

_PAGE = 100
# Other nodes' commits are only seen by looking. It also bounds how long a shutdown goes unseen.
_LOOK_EVERY = 0.25


class Bell(Observer):
    def __init__(self) -> None:
        self.listeners: dict[str, set[asyncio.Event]] = {}

    def committed(
        self, ref: SessionRef, events: Sequence[pb.Event], state: State, seconds: float
    ) -> None:
        if (listeners := self.listeners.get(ref.tenant)) and is_notable(events, state):
            for listener in listeners:
                listener.set()


async def follow(
    host: Host, bell: Bell, tenant: str, token: str
) -> AsyncGenerator[pb.WatchSessionsResponse, None]:
    position, _, key = token.partition(".")
    cursor = paging.position(position, -1, "cursor"), paging.position(key, 0, "cursor")
    if cursor[0] >= await host.store.notices.next_position(tenant):
        message = "the cursor is ahead of this store, as after a restore: start again without one"
        raise Fault(Code.OUT_OF_RANGE, "CURSOR_PAST_END", message)
    rung = asyncio.Event()
    listeners = bell.listeners.setdefault(tenant, set())
    listeners.add(rung)
    try:
        yield pb.WatchSessionsResponse(cursor=token)
        while not host.draining:
            rung.clear()
            response, size = pb.WatchSessionsResponse(), 0
            for cursor, stored in await host.store.notices.after(tenant, cursor, _PAGE):  # noqa: B020
                response.cursor = f"{cursor[0]}.{cursor[1]}"
                if view := await reads.view_unless_deleted(host, stored):
                    response.sessions.append(view)
                    if (size := size + view.ByteSize()) >= PAGE_BYTES:
                        break
            if response.cursor:
                yield response
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY):
                    await rung.wait()
    finally:
        listeners.discard(rung)
    raise shutting_down()
