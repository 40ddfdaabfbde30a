"""The listing of a tenant's sessions, or of the part that a token reaches."""

from collections.abc import Sequence

from sojourn import v1 as pb
from sojourn_server.api.filters import filters_of
from sojourn_server.api.paging import page_size, position
from sojourn_server.api.reads import Reads
from sojourn_server.core.authority import Actor
from sojourn_server.engine.host import Host
from sojourn_server.errors import invalid
from sojourn_server.store.journal import LAST, PAGE_BYTES
from sojourn_server.store.listings import Card, Listings, Place

# So many sessions are read at once, whatever the size of the page.
_BATCH = 100


class SessionLists:
    def __init__(self, host: Host, listings: Listings, reads: Reads) -> None:
        self._host = host
        self._listings = listings
        self._reads = reads

    async def list_sessions(
        self, actor: Actor, request: pb.ListSessionsRequest
    ) -> pb.ListSessionsResponse:
        filters = await filters_of(self._listings, actor, request)
        before, size = _start(request), page_size(request.page_size)
        places, resume = await self._listings.find(filters, before, size)
        response = pb.ListSessionsResponse()
        is_brief = bool(request.owner) and not request.full
        if (done := await self._fill(response, actor, places, brief=is_brief)) < len(places):
            resume = places[done - 1]
        response.next_page_token = ".".join(map(str, resume or ()))
        return response

    async def _fill(
        self,
        response: pb.ListSessionsResponse,
        actor: Actor,
        places: Sequence[Place],
        *,
        brief: bool,
    ) -> int:
        """Says how many of the places it got through before the response was full."""
        filled = 0
        for start in range(0, len(places), _BATCH):
            keys = [place[-1] for place in places[start : start + _BATCH]]
            cards = await self._listings.cards(actor.tenant, keys) if brief else {}
            stored = await self._listings.stored(actor.tenant, [k for k in keys if k not in cards])
            for done, key in enumerate(keys, start):
                if filled >= PAGE_BYTES:
                    return done
                if (card := cards.get(key)) and actor.reaches_listed(card.agent):
                    filled += self._add_card(response, card)
                elif key in stored and (
                    view := await self._reads.listed(actor, stored[key], brief=brief)
                ):
                    response.sessions.append(view)
                    filled += view.ByteSize()
        return len(places)

    def _add_card(self, response: pb.ListSessionsResponse, card: Card) -> int:
        (view := response.sessions.add()).ParseFromString(card.body)
        view.id, view.status, view.last_seq = card.ref.id, card.status, card.last_seq
        view.hibernated = not (card.leased or self._host.in_memory(card.ref))
        view.activity_time.seconds, milliseconds = divmod(card.activity_ms, 1000)
        view.activity_time.nanos = milliseconds * 1_000_000
        if not view.workflow:
            view.agent.name = card.agent
        return view.ByteSize()


def _start(request: pb.ListSessionsRequest) -> Place:
    """The place before which the page lies."""
    if request.order not in pb.SessionOrder.values():
        raise invalid("order", "is not one that this server knows")
    is_sidebar = bool(request.owner) and not request.parent_session_id
    if request.order == pb.SESSION_ORDER_ACTIVITY and not is_sidebar:
        raise invalid("order", "can be by activity only with an owner and no parent")
    length = 2 if is_sidebar and request.order != pb.SESSION_ORDER_CREATION else 1
    if not request.page_token:
        return (LAST,) * length
    parts = request.page_token.split(".", length)
    if len(parts) != length or not all(parts):
        raise invalid("page_token", "is not one that this server gave out for this order")
    return tuple(map(position, parts))
