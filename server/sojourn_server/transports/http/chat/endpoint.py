"""The paths of one chat protocol.

POST /AGENT                    a message or answers -> a stream
GET  /AGENT/ID/stream          the newest reply from its start, for the AI SDK
GET  /AGENT/ID/messages        the conversation, a page at a time
GET  /AGENT/ID/files/BLOB      an attachment
POST /AGENT/ID/stop, /steer
"""

import asyncio
import contextlib
import urllib.parse
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
from aiohttp import web

from sojourn import v1 as pb
from sojourn_server.core import checks
from sojourn_server.errors import Code, Fault
from sojourn_server.memory import SMALL, Budget
from sojourn_server.slices import paced, sliced
from sojourn_server.transports.http import bodies, refusals
from sojourn_server.transports.http.chat import posts
from sojourn_server.transports.http.chat.caller import Caller
from sojourn_server.transports.http.chat.commands import despite
from sojourn_server.transports.http.chat.dialect import Dialect
from sojourn_server.transports.http.chat.exchange import Exchange
from sojourn_server.transports.http.chat.history import Span, history
from sojourn_server.transports.http.chat.transcript import Turn
from sojourn_server.transports.http.connections import note_read
from sojourn_server.transports.http.json_codec import MAX_JSON_BYTES, JsonCodec
from sojourn_server.transports.routes import Destination

KEEP_ALIVE = 15.0
"""A stream sends a comment after this many seconds, since proxies end a silent response."""
_WRITE_PATIENCE = 60.0
_JSON = "application/json"
_NO_SESSION = "SESSION_NOT_FOUND"
_T = TypeVar("_T")


class _Steer(msgspec.Struct, forbid_unknown_fields=True):
    text: str
    id: str = ""


class Chat:
    def __init__(
        self,
        dialect: type[Dialect],
        routes: Mapping[str, Destination],
        budget: Budget,
        json: JsonCodec,
    ) -> None:
        self.dialect, self.budget, self.json = dialect, budget, json
        self._routes = routes

    async def handle(self, request: web.BaseRequest, headers: dict[str, str]) -> web.StreamResponse:
        # A session's id may hold a slash.
        path = [urllib.parse.unquote(part) for part in request.rel_url.raw_path.split("/")[2:]]
        with Caller(self._routes, self.budget, bodies.known_headers(request)) as caller:
            try:
                return await _Request(self, caller, request, headers).serve(path)
            except Fault as fault:
                if self.dialect.restates:
                    raise
                # The AI SDK gives the page a refusal's body as the error's message.
                response = refusals.response(refusals.fault_of(request, fault), headers)
                response.content_type, response.charset = "text/plain", "utf-8"
                response.text = f"{fault.reason}: {refusals.as_json(fault)['message']}"
                return response
            finally:
                # A request with no body to read would otherwise count against its connection.
                if caller.tenant:
                    note_read(request, 0)


class _Request:
    def __init__(
        self, chat: Chat, caller: Caller, request: web.BaseRequest, headers: dict[str, str]
    ) -> None:
        self._chat, self._caller, self._request, self._headers = chat, caller, request, headers
        self._dialect = chat.dialect(request.query)
        self._response: web.StreamResponse | None = None
        self._writing = asyncio.Lock()

    async def serve(self, path: list[str]) -> web.StreamResponse:
        match path:
            case [agent] if agent:
                bodies.require_post(self._request, _JSON)
                return await self._stream(agent, None)
            case [_, session_id, "stream"] if not self._dialect.restates:
                self._require_get()
                return await self._stream("", posts.Post(session_id))
            case [_, session_id, "messages"]:
                self._require_get()
                return await self._messages(session_id)
            case [_, session_id, "files", blob_id]:
                self._require_get()
                return await self._file(session_id, blob_id)
            case [_, session_id, "stop" | "steer" as action]:
                bodies.require_post(self._request, _JSON)
                await (self._stop if action == "stop" else self._steer)(session_id)
                return web.Response(status=204, headers=self._headers)
        protocol = self._request.path.split("/")[1]
        raise refusals.no_such_path(self._request, f": a page's address is /{protocol}/AGENT")

    def _require_get(self) -> None:
        if self._request.method != "GET":
            raise refusals.Misfit(405, "use GET", Allow="GET")
        given = self._request.headers
        # An image or a link on another site sends no Origin, and a stream can claim a call.
        if given.get("Sec-Fetch-Site", "").endswith("-site") and "Origin" not in given:
            message = "another site may only fetch this, from an origin in http_origins"
            raise Fault(Code.PERMISSION_DENIED, "FOREIGN_ORIGIN", message)

    async def _body(self, read: Callable[[bytes], _T]) -> _T:
        caller, arrivals = self._caller, self._chat.budget.arrivals
        data = await bodies.read(self._request, MAX_JSON_BYTES, arrivals, caller.posted)
        if len(data) <= SMALL:
            return read(data)
        return await self._chat.json.on_thread(caller.tenant, read, data)

    async def _stream(self, agent: str, post: posts.Post | None) -> web.StreamResponse:
        dialect, exchange = self._dialect, None

        async def attach() -> pb.ConverseRequest:
            nonlocal post, exchange
            post = post or await self._body(dialect.read)
            checks.check_name("the conversation's id", post.session_id)
            exchange = Exchange(self._caller, dialect, post, self._write_events, self._is_gone)
            wanted = pb.Attach(session_id=post.session_id)
            if post.message:
                wanted.agent.name, wanted.for_message = agent, True
            return pb.ConverseRequest(attach=wanted)

        async def take(response: pb.ConverseResponse) -> None:
            assert exchange
            await exchange.take(response)

        try:
            try:
                await self._caller.stream("Converse", attach, take)
            finally:
                if exchange:
                    await exchange.give_calls_back()
        except Exception as error:
            is_missing = isinstance(error, Fault) and error.reason == _NO_SESSION
            if self._response:
                fault = refusals.fault_of(self._request, error)
                dialect.fail(fault.reason, fault.message)
                await self._write_events(dialect.take_output())
            elif is_missing and post and exchange and not (post.message or post.held.turn):
                # A page asks for a new conversation's past before it has sent anything.
                dialect.begin(post)
                await exchange.end_without_turn()
            else:
                raise
        if not self._response:
            return web.Response(status=204, headers=self._headers)
        await self._write(dialect.last_words)
        return self._response

    async def _write_events(self, data: bytes) -> None:
        if not self._response:
            # A proxy such as nginx would otherwise hold events back, or compress them.
            plain = {"X-Accel-Buffering": "no", "Cache-Control": "no-store, no-transform"}
            await self._begin("text/event-stream", plain | self._dialect.headers)
            self._caller.callback(asyncio.create_task(self._keep_alive()).cancel)
        await self._write(data)

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            await self._write(b": keep-alive\n\n")

    async def _begin(self, media_type: str, headers: dict[str, str]) -> None:
        headers = self._headers | headers | {"Content-Type": media_type}
        self._response = web.StreamResponse(headers=headers)
        with contextlib.suppress(ConnectionError):
            await self._response.prepare(self._request)

    async def _write(self, data: bytes) -> None:
        """A client that has gone or does not read loses its connection, which ends the handler."""
        assert self._response
        async with self._writing:
            try:
                for start in range(0, len(data), SMALL):
                    async with asyncio.timeout(_WRITE_PATIENCE):
                        await self._response.write(data[start : start + SMALL])
            except (TimeoutError, ConnectionError, asyncio.CancelledError) as error:
                # Nothing may follow a part of an event.
                self._hang_up()
                if isinstance(error, asyncio.CancelledError):
                    raise

    def _is_gone(self) -> bool:
        return (transport := self._request.transport) is None or transport.is_closing()

    def _hang_up(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    async def _messages(self, session_id: str) -> web.StreamResponse:
        turns: dict[int, Turn] = {}
        caller, paging = self._caller, {"complete": True}
        with despite(_NO_SESSION):
            span = Span.asked(self._request.query, (await caller.session(session_id)).last_seq)
            may_review = "review" in await caller.scopes()
            turns, paging = await history(caller, session_id, span, may_review=may_review)

        def encoded() -> bytes:
            messages = [
                msgspec.Raw(msgspec.json.encode(message))
                for turn in paced(turns.values())
                for message in self._dialect.messages(turn)
            ]
            return msgspec.json.encode({"messages": messages, **paging})

        body = await sliced(encoded)
        await self._begin(_JSON, {})
        await self._write(body)
        assert self._response
        return self._response

    async def _file(self, session_id: str, blob_id: str) -> web.StreamResponse:
        async def take(response: pb.ReadBlobResponse) -> None:
            if not self._response:
                await self._begin("application/octet-stream", {"Content-Disposition": "attachment"})
            await self._write(response.data)

        request = pb.ReadBlobRequest(session_id=session_id, blob_id=blob_id)
        try:
            await self._caller.stream("ReadBlob", request, take)
        except Fault:
            if not self._response:
                raise
            self._hang_up()
        return self._response or web.Response(headers=self._headers)

    async def _stop(self, session_id: str) -> None:
        command = pb.Command(cancel=pb.CancelCommand(clear_queue=True))
        await self._caller.submit(session_id, command)

    async def _steer(self, session_id: str) -> None:
        """A steer that came too late would begin a turn that no stream follows."""
        turn = (await self._caller.session(session_id)).active_turn
        steer = await self._body(lambda data: posts.parsed_body(data, _Steer))
        command = pb.Command(steer=pb.SteerCommand(input=pb.Input(text=steer.text)))
        if steer.id:
            command.id = f"steer:{posts.checked_id('id', steer.id)}"
        # No turn has this number, so only a repeat of an earlier steer gets past the check.
        command.steer.turn = turn or 2**32 - 1
        try:
            with despite("COMMAND_ID_REUSED"):
                await self._caller.submit(session_id, command)
        except Fault as fault:
            if fault.reason == "TURN_NOT_ACTIVE":
                message = "no turn is active: send this as a message"
                raise Fault(fault.code, fault.reason, message) from None
            raise
