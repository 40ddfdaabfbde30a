"""Makes a page's calls, each through its route and with the page's own headers."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.memory import Budget, Claim, no_room
from sojourn_server.transports.routes import Destination
from sojourn_server.transports.wire import as_message

MAX_HISTORY_EVENTS = 20_000
MAX_HISTORY_BYTES = 8 * 1024 * 1024
_FIRST_PAGE, _LARGEST_PAGE = 64, 1000
_PAGE_BYTES = 1024 * 1024
NO_ROOM = "USER_MEMORY_LIMIT", "OVERLOADED"
# An event is held as it is, in the transcript, and as JSON.
COPIES = 3

Request = Message | Callable[[], Awaitable[Message]]
"""A function is called only once the call has been admitted."""


class Enough(Exception):
    """Ends a stream from the function that takes its responses."""


class Caller(contextlib.ExitStack[None]):
    """It lasts for one HTTP request, and has its claims once a call has been admitted."""

    posted: Claim
    """What the page has posted, until that is stored."""
    read: Claim
    """What has been read for the page."""

    def __init__(
        self, routes: Mapping[str, Destination], budget: Budget, headers: dict[str, Any]
    ) -> None:
        super().__init__()
        self.headers, self.tenant = headers, ""
        self._routes, self._budget = routes, budget

    def admitted(self, tenant: str) -> None:
        if not hasattr(self, "read"):
            self.tenant = tenant
            self.posted = self.enter_context(self._budget.requests.claim(tenant))
            self.read = self.enter_context(self._budget.responses.claim(tenant))

    async def scopes(self) -> frozenset[str]:
        """They only decide what a page is offered. Each call is checked on its own."""
        return await self._routes["GetSession"].scopes(self.headers)

    async def call(self, rpc: str, request: Request) -> Any:
        call = _Call(self, self._routes[rpc], request, None)
        await call.run()
        return call.response

    async def stream(
        self, rpc: str, request: Request, take: Callable[[Any], Awaitable[None]]
    ) -> None:
        """`take` runs within the call, so it meets the call's limits and ends with its token."""
        with contextlib.suppress(Enough):
            await _Call(self, self._routes[rpc], request, take).run()

    async def submit(self, session_id: str, command: pb.Command) -> pb.Ack:
        request = pb.SubmitRequest(session_id=session_id)
        request.command.CopyFrom(command)
        ack: pb.Ack = (await self.call("Submit", request)).ack
        return ack

    async def session(self, session_id: str) -> pb.Session:
        response = await self.call("GetSession", pb.GetSessionRequest(session_id=session_id))
        session: pb.Session = response.session
        return session

    async def whole(self, session_id: str, event: pb.Event) -> pb.Event:
        if not event.whole_blob_id:
            return event
        pieces = []

        async def take(response: pb.ReadBlobResponse) -> None:
            self._hold(len(response.data))
            pieces.append(response.data)

        request = pb.ReadBlobRequest(session_id=session_id, blob_id=event.whole_blob_id)
        await self.stream("ReadBlob", request, take)
        return pb.Event.FromString(b"".join(pieces))

    async def events_since(
        self, session_id: str, through: int, is_wanted: Callable[[pb.Event], bool]
    ) -> tuple[list[pb.Event], pb.Event | None]:
        """Reads back to the newest wanted TurnQueued that is not rewound, and gives that too."""
        events: list[pb.Event] = []
        async with contextlib.aclosing(self.turns_before(session_id, through, events)) as turns:
            async for queued in turns:
                if is_wanted(queued):
                    return events[::-1], queued
        return events[::-1], None

    async def turns_before(
        self, session_id: str, through: int, read: list[pb.Event], before: int = 2**32
    ) -> AsyncGenerator[pb.Event, None]:
        """Yields the TurnQueued of each turn that is not rewound, newest first, up to the limits.

        It adds every event that it reads to `read`.
        """
        size, has_turn = 0, False
        async with contextlib.aclosing(self.backwards(session_id, through)) as earlier:
            async for event in earlier:
                read.append(event)
                size += event.ByteSize()
                if event.HasField("turns_rewound"):
                    before = min(before, event.turn)
                elif event.HasField("turn_queued") and event.turn < before:
                    has_turn = True
                    yield event
                if has_turn and (len(read) >= MAX_HISTORY_EVENTS or size >= MAX_HISTORY_BYTES):
                    return

    async def backwards(self, session_id: str, through: int) -> AsyncGenerator[pb.Event, None]:
        count = _FIRST_PAGE
        while through:
            page = await self._events(session_id, after := max(0, through - count), through)
            for event in reversed(page):
                yield await self.whole(session_id, event)
            # Large events are read a few at a time.
            fitting = _PAGE_BYTES * len(page) // sum(event.ByteSize() for event in page)
            through, count = after, max(1, min(count * 4, _LARGEST_PAGE, fitting))

    async def _events(self, session_id: str, after: int, through: int) -> list[pb.Event]:
        events: list[pb.Event] = []
        while (cursor := after + len(events)) < through:
            request = pb.ListEventsRequest(
                session_id=session_id, after_seq=cursor, page_size=through - cursor
            )
            page = await self.call("ListEvents", request)
            assert page.events, "a journal never gets shorter"
            self._hold(page.ByteSize())
            events += page.events
        return events

    def _hold(self, size: int) -> None:
        if not self.read.grow(self.read.size + size * COPIES):
            raise no_room("so long a conversation")


class _Call:
    def __init__(
        self,
        caller: Caller,
        route: Destination,
        request: Request,
        take: Callable[[Any], Awaitable[None]] | None,
    ) -> None:
        self.headers = caller.headers
        self.response: Any = None
        self._caller, self._route, self._request, self._take = caller, route, request, take

    async def run(self) -> None:
        # A call within another must not change that one's context.
        await asyncio.create_task(self._route.handle(self))

    async def first(self, kind: type[Message], claim: Claim) -> Message:
        self._caller.admitted(claim.tenant)
        return self._request if isinstance(self._request, Message) else await self._request()

    async def rest(self, kind: type[Message], claim: Claim) -> AsyncIterator[Message]:
        """Commands are calls of their own. The stream stays open, or it would end at a rest."""
        yield await asyncio.Future[Message]()

    async def encode(self, response: Message | bytes, tenant: str) -> bytes:
        self.response = as_message(self._route.method, response)
        return b""

    async def write(self, data: bytes) -> None:
        assert self._take
        response, self.response = self.response, None
        await self._take(response)

    def when_done(self, callback: Callable[[], None]) -> None:
        self._caller.callback(callback)
