"""A model that says what a test tells it to, behind a real and strict HTTP server."""

import asyncio
import collections
import dataclasses
import inspect
import json
import ssl
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from aiohttp import web

from sojourn_server.models.evidence import PROBE
from sojourn_server.models.token_counts import PROBE_MARK
from sojourn_server.testing import anthropic, flavours, openai_chat, openai_responses
from sojourn_server.testing.http import HttpServer
from sojourn_server.testing.pending import Pending
from sojourn_server.testing.request import Json, Request, tokens
from sojourn_server.testing.script import Cue, Gate, Reply, Script, as_reply, whole
from sojourn_server.testing.wire import Answer, Invalid, Refusal, Wire, check_request

_WIRES: dict[str, Wire] = {
    "completions": openai_chat,
    "messages": anthropic,
    "responses": openai_responses,
}
_FOR_GOOD = {"x-should-retry": "false"}


class ScriptedModel:
    """Listens on loopback from its own thread, and speaks all three dialects at `url`.

    With no script it answers "You said: ...". A list that runs out fails the turn. A request of
    more than `window` tokens gets an overflow error or, with `truncate`, silently loses its start.
    The server's probes for such a loss go to `probes`, and not to `requests` or the script.

    A request that a real provider would refuse gets a 400 and uses up no reply. Leaving the `with`
    block then raises AssertionError, as it does if the script itself raised.
    """

    def __init__(
        self,
        script: Script | None = None,
        *,
        window: int | None = None,
        truncate: bool = False,
        flavour: flavours.Flavour = "",
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.requests: list[Request] = []
        self.probes: list[Request] = []
        self.probe_script: Callable[[Request], Cue] = lambda _: "Yes."
        self.faults: list[str] = []
        self.window = window
        self.truncate = truncate
        self.flavour = flavour
        self._cues = collections.deque(() if script is None or callable(script) else script)
        self._function = script if callable(script) else _echo if script is None else _spent
        self._refusal: Reply | None = None
        self._arrivals: dict[int, Pending[Request]] = {}
        self._http = HttpServer(self._answer, tls)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.port}/v1"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.stop()
        if self.faults:
            raise AssertionError(f"the scripted model found faults: {self.faults}")

    def add(self, *cues: Cue) -> None:
        """Queues more replies. They come before those of a function."""
        self._cues.extend(cues)

    def request(self, index: int = 0) -> Pending[Request]:
        """Returns the pending arrival of `requests[index]`."""
        return self._arrivals.setdefault(index, Pending())

    def provider(self, api: str = "openai-chat", **settings: Any) -> Json:
        """Returns a [providers.NAME] table that points here, and retries without delay."""
        return {"api": api, "base_url": self.url, "retry_delay": 0} | settings

    @property
    def connections(self) -> int:
        """The number of connections that it has accepted."""
        return self._http.connections

    async def _answer(self, received: web.BaseRequest) -> web.StreamResponse:
        body = await received.content.read()
        wire = _WIRES.get(received.path.rpartition("/")[2])
        if wire is None:
            return _failure(Reply(status=404, error="no such path"))
        headers = {name.lower(): value for name, value in received.headers.items()}
        request = Request(wire.API, body, headers, received.raw_path, self.flavour)
        request.refusal = self._check(request, wire)
        index = len(self.requests)
        if is_probe := PROBE_MARK.encode() in body:
            self.probes.append(request)
        else:
            self.requests.append(request)
            self.request(index).set(request)
        try:
            reply = await self._reply(request, is_probe)
            if reply.hold:
                await reply.hold.hold(request)
            if reply.status != 200 and reply.raw is None:
                return _failure(reply)
            answer = Answer(reply, request, _usage(reply, request), f"{self._http.port}x{index}")
            return await _stream(received, answer, wire)
        except asyncio.CancelledError:
            request.aborted.set(None)
            raise
        except Exception as error:
            self.faults.append(f"the script raised {error!r}")
            return _failure(Reply(status=500, error=self.faults[-1], headers=_FOR_GOOD))

    def _check(self, request: Request, wire: Wire) -> str:
        try:
            request.body = json.loads(request.raw.decode())
            request.model = request.body["model"]
            wire.read(request)
            check_request(request)
            flavours.check(request)
        except Refusal as refusal:
            return str(refusal)
        except (Invalid, LookupError, TypeError, ValueError, AttributeError) as error:
            self.faults.append(
                str(error) if isinstance(error, Invalid) else f"malformed: {error!r}"
            )
            return self.faults[-1]
        if self.window is not None and request.tokens > self.window:
            if not self.truncate:
                return wire.OVERFLOW.format(tokens=request.tokens, window=self.window)
            _truncate(request, request.tokens - self.window)
        return ""

    async def _reply(self, request: Request, is_probe: bool) -> Reply:
        if request.refusal:
            return Reply(status=400, error=request.refusal)
        if is_probe:
            return as_reply(self.probe_script(request))
        if self._refusal and request.text.endswith(PROBE):
            # A listed failure stands for the whole provider, so a probe uses up no reply.
            return self._refusal
        listed = bool(self._cues)
        cue = self._cues.popleft() if listed else self._function(request)
        reply = as_reply(await cue if inspect.isawaitable(cue) else cue)
        fails = reply.status != 200 or reply.drop or reply.stall or reply.raw is not None
        self._refusal = reply if listed and fails else None
        if listed and not fails and reply.finish == "refused":
            # A listed refusal stands for a filter of that one reply.
            self._refusal = Reply("OK")
        return reply


def _echo(request: Request) -> Cue:
    return f"You said: {request.text}"


def _spent(request: Request) -> Cue:
    return Reply(status=500, error="the script has no reply left", headers=_FOR_GOOD)


def _truncate(request: Request, excess: int) -> None:
    request.truncated = True
    kept = request.instructions[4 * excess :]
    excess -= tokens(request.instructions) - tokens(kept)
    request.instructions = kept
    while excess > 0 and request.messages:
        first = request.messages.pop(0)
        if excess < tokens(first.text):
            request.messages.insert(0, dataclasses.replace(first, text=first.text[4 * excess :]))
        excess -= first.tokens


def _usage(reply: Reply, request: Request) -> tuple[int, int] | None:
    if reply.usage != "estimate":
        return reply.usage
    calls = "".join(call.name + call.arguments_json for call in reply.calls)
    return request.tokens, tokens(whole(reply.reasoning) + whole(reply.text) + calls)


def _failure(reply: Reply) -> web.Response:
    body = {"error": {"message": reply.error}} if isinstance(reply.error, str) else reply.error
    headers = {"content-type": "application/json", **reply.headers}
    return web.Response(body=json.dumps(body).encode(), status=reply.status, headers=headers)


async def _stream(received: web.BaseRequest, answer: Answer, wire: Wire) -> web.StreamResponse:
    reply = answer.reply
    pieces = list(_framed(wire.stream(answer)) if reply.raw is None else reply.raw)
    if reply.stall:
        pieces.append(Gate())
    elif reply.garbage:
        pieces.append(b"data: <<garbage>>\n\n")
    elif reply.raw is None and not reply.drop:
        pieces += _framed(wire.ending(answer))
    headers = {"content-type": "text/event-stream", **reply.headers}
    response = web.StreamResponse(status=reply.status, headers=headers)
    # A write can notice that the caller has hung up just before this task is cancelled for it.
    try:
        await response.prepare(received)
        # All that lies between two gates goes out in one write.
        unsent = bytearray()
        for piece in pieces:
            if isinstance(piece, Gate):
                await response.write(bytes(unsent))
                unsent.clear()
                await piece.hold(answer.request)
            else:
                unsent += piece
        if reply.drop and received.transport:
            await response.write(bytes(unsent))
            received.transport.close()
        else:
            await response.write_eof(bytes(unsent))
    except ConnectionError:
        answer.request.aborted.set(None)
    return response


def _framed(events: Iterable[Json | str | Gate]) -> Iterator[bytes | Gate]:
    for event in events:
        if isinstance(event, dict):
            name = f"event: {event['type']}\n" if "type" in event else ""
            yield f"{name}data: {json.dumps(event)}\n\n".encode()
        else:
            yield event if isinstance(event, Gate) else f"data: {event}\n\n".encode()
