"""The feed of a tenant's sessions that begin to wait or finish a turn."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from sojourn import v1 as pb
from sojourn_server.api.paging import position
from sojourn_server.api.reads import Reads
from sojourn_server.core import views
from sojourn_server.core.authority import Actor
from sojourn_server.core.machine import Round
from sojourn_server.engine.host import Host
from sojourn_server.engine.observers import Observer
from sojourn_server.errors import Code, Fault, shutting_down
from sojourn_server.memory import Pool
from sojourn_server.store import SessionRef, Store
from sojourn_server.store.journal import PAGE_BYTES
from sojourn_server.store.notices import Cursor, Notice

_PAGE = 100
# Other nodes' commits are only seen by looking. This also bounds how long a shutdown goes unseen.
_LOOK_EVERY = 0.25
_WITHOUT_WAITS = pb.SESSION_STATUS_NEW, pb.SESSION_STATUS_FINISHED, pb.SESSION_STATUS_ERROR


class Bell(Observer):
    """Tells a tenant's feeds at once of this node's own commits."""

    def __init__(self) -> None:
        self.listeners: dict[str, set[asyncio.Event]] = {}

    def committed(self, ref: SessionRef, decided: Round, seconds: float) -> None:
        listeners = self.listeners.get(ref.tenant)
        if listeners and views.is_notable(decided.events, decided.listing):
            for listener in listeners:
                listener.set()


class TenantFeed:
    def __init__(self, host: Host, store: Store, reads: Reads, bell: Bell, pool: Pool) -> None:
        self._pool = pool
        self._host = host
        self._notices = store.notices
        self._listings = store.listings
        self._reads = reads
        self._bell = bell

    async def watch_sessions(
        self, actor: Actor, request: pb.WatchSessionsRequest
    ) -> AsyncIterator[pb.WatchSessionsResponse]:
        place, _, rest = request.cursor.partition(".")
        key, _, origin = rest.partition(".")
        cursor = position(place, -1, "cursor"), position(key, 0, "cursor")
        lineage = await self._notices.lineage()
        # A cursor of release 0.1.0 names no lineage.
        is_foreign = position(origin, lineage, "cursor") != lineage
        present = await self._notices.next_position(actor.tenant)
        if is_foreign or cursor[0] >= present:
            why = "the cursor is not of this store, as after a restore: start again without one"
            raise Fault(Code.OUT_OF_RANGE, "CURSOR_PAST_END", why)
        listeners = self._bell.listeners.setdefault(actor.tenant, set())
        listeners.add(rung := asyncio.Event())
        sent_cursor, owes_caught_up = request.cursor, request.with_waits
        try:
            yield pb.WatchSessionsResponse(cursor=sent_cursor)
            while not self._host.draining:
                rung.clear()
                if page := await self._notices.after(actor.tenant, cursor, _PAGE):
                    response, cursor = await self._response(actor, page, lineage, request)
                    if response.sessions:
                        sent_cursor = response.cursor
                        yield response
                    del response, page
                    continue
                if owes_caught_up and not await self._notices.has_any(
                    actor.tenant, cursor, before=present
                ):
                    owes_caught_up = False
                    yield pb.WatchSessionsResponse(cursor=sent_cursor, caught_up=True)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LOOK_EVERY):
                        await rung.wait()
        finally:
            listeners.discard(rung)
            if not listeners:
                del self._bell.listeners[actor.tenant]
        raise shutting_down()

    async def _response(
        self, actor: Actor, page: Sequence[Notice], lineage: int, request: pb.WatchSessionsRequest
    ) -> tuple[pb.WatchSessionsResponse, Cursor]:
        response, size = pb.WatchSessionsResponse(), 0
        reached = [notice for notice in page if actor.reaches_listed(notice.agent or "")]
        if request.with_waits:
            reached = [notice for notice in reached if notice.status not in _WITHOUT_WAITS]
        with self._pool.claim(actor.tenant) as claim:
            await claim.need(PAGE_BYTES, "more readers")
            found = await self._listings.stored(actor.tenant, [notice.key for notice in reached])
            for place, key, *_ in reached:
                view = await self._reads.listed(actor, found[key]) if key in found else None
                if view and (view.waits or not request.with_waits):
                    response.sessions.append(view)
                    response.cursor = f"{place}.{key}.{lineage}"
                    if (size := size + view.ByteSize()) >= PAGE_BYTES:
                        return response, (place, key)
        return response, page[-1][:2]
