"""The Connect protocol, for each RPC in the schema whose client does not stream.

unary    POST a message                 -> a message, or an HTTP status and a JSON error
stream   POST a message in an envelope  -> messages in envelopes, and a last one of JSON
"""

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec
from aiohttp import web
from google.protobuf.message import Message

from sojourn_server.errors import Code, Fault
from sojourn_server.memory import SMALL, Budget, Claim
from sojourn_server.transports import wire
from sojourn_server.transports.http import bodies, refusals
from sojourn_server.transports.http.json_codec import MAX_JSON_BYTES, JsonCodec
from sojourn_server.transports.routes import Destination

_UNARY = "application/json", "application/proto"
_STREAMING = "application/connect+json", "application/connect+proto"
_ENVELOPE = struct.Struct(">BI")
_COMPRESSED, _END = 1, 2
_TIMEOUT_DIGITS = 10


class Connect:
    def __init__(self, routes: Mapping[str, Destination], budget: Budget, json: JsonCodec) -> None:
        self.budget, self.json = budget, json
        self._routes = {
            f"/{route.method.containing_service.full_name}/{name}": route
            for name, route in routes.items()
        }

    async def handle(self, request: web.BaseRequest, headers: dict[str, str]) -> web.StreamResponse:
        if not (route := self._routes.get(request.path)):
            raise refusals.no_such_path(request)
        if route.method.client_streaming:
            message = f"{route.method.name} streams its requests, which needs gRPC"
            raise Fault(Code.UNIMPLEMENTED, "UNIMPLEMENTED", message)
        streams = route.method.server_streaming
        headers["Content-Type"] = bodies.require_post(request, *(_STREAMING if streams else _UNARY))
        call = _Call(self, route, request, headers)
        return await (call.stream() if streams else call.unary())


class _Call:
    def __init__(
        self,
        connect: Connect,
        route: Destination,
        request: web.BaseRequest,
        headers: dict[str, str],
    ) -> None:
        self.headers = bodies.known_headers(request)
        self._connect, self._route, self._request = connect, route, request
        self._response_headers = headers
        self._is_json = headers["Content-Type"].endswith("json")
        self._done = contextlib.ExitStack()

    async def unary(self) -> web.StreamResponse:
        with self._done:
            response = web.Response(body=await self._serve(), headers=self._response_headers)
            await response.prepare(self._request)
            await response.write_eof()
        # aiohttp keeps the response until the connection's next request.
        response.body = None
        return response

    async def stream(self) -> web.StreamResponse:
        # A proxy such as nginx would otherwise hold updates back.
        unbuffered = self._response_headers | {"X-Accel-Buffering": "no"}
        self._stream, end = web.StreamResponse(headers=unbuffered), {}
        try:
            await self._serve()
        except Exception as error:
            end = {"error": refusals.as_json(refusals.fault_of(self._request, error))}
        await self.write(msgspec.json.encode(end), _END)
        return self._stream

    async def _serve(self) -> bytes | None:
        if not (millis := self._request.headers.get("Connect-Timeout-Ms")):
            return await self._route.handle(self)
        if not (millis.isascii() and millis.isdigit() and len(millis) <= _TIMEOUT_DIGITS):
            raise refusals.Misfit(400, "Connect-Timeout-Ms must be a number of up to ten digits")
        try:
            async with asyncio.timeout(int(millis) / 1000) as deadline:
                return await self._route.handle(self)
        except TimeoutError:
            if not deadline.expired():
                raise
        raise Fault(Code.DEADLINE_EXCEEDED, "DEADLINE_EXCEEDED", "the call's timeout has passed")

    async def first(self, kind: type[Message], claim: Claim) -> Message:
        most = MAX_JSON_BYTES if self._is_json else wire.MAX_REQUEST_BYTES
        data = await bodies.read(self._request, most, self._connect.budget.arrivals, claim)
        if self._route.method.server_streaming:
            data = _opened(data)
        if self._is_json:
            return await self._connect.json.decode(kind, data, claim.tenant)
        small = len(data) <= SMALL
        request: Message = wire.parsed(kind, data) if small else await wire.parsed_large(kind, data)
        return request

    def rest(self, kind: type[Message], claim: Claim) -> AsyncIterator[Message]:
        raise AssertionError("an RPC whose client streams is refused before this")

    async def encode(self, response: Message | bytes, tenant: str) -> bytes:
        if not self._is_json:
            return wire.as_bytes(response)
        response = wire.as_message(self._route.method, response)
        return await self._connect.json.encode(response, tenant)

    async def write(self, data: bytes, flags: int = 0) -> None:
        await self._stream.prepare(self._request)
        await self._stream.write(_ENVELOPE.pack(flags, len(data)) + data)

    def when_done(self, callback: Callable[[], None]) -> None:
        self._done.callback(callback)


def _opened(envelope: bytes) -> bytes:
    if len(envelope) >= _ENVELOPE.size:
        flags, size = _ENVELOPE.unpack_from(envelope)
        if flags == _COMPRESSED:
            raise bodies.compressed()
        if not flags and size == len(envelope) - _ENVELOPE.size:
            return envelope[_ENVELOPE.size :]
    message = "the body must be one message, after a zero byte and its length in four bytes"
    raise Fault(Code.INVALID_ARGUMENT, "BAD_REQUEST", message)
