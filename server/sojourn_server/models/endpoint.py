"""One provider's HTTP side: its connections, credentials and timeouts."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, cast

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from sojourn.text import spellings
from sojourn_server.config import vendors
from sojourn_server.config.providers import Provider
from sojourn_server.errors import Code, forget_frames
from sojourn_server.hooks import Context
from sojourn_server.models import vertex
from sojourn_server.models.dialect import Dialect
from sojourn_server.models.failures import ProviderError, garbled, misconfigured
from sojourn_server.models.http import NETWORK_ERRORS, basic_credentials, proxy_for
from sojourn_server.models.keys import Keys, Proof
from sojourn_server.models.prompt import ModelError, Transient
from sojourn_server.models.reader import Reader
from sojourn_server.models.records import Scribe
from sojourn_server.models.sse import MAX_EVENT_BYTES
from sojourn_server.models.writing import Body, views_of
from sojourn_server.shares import Slots
from sojourn_server.slices import PIECE_SIZE, in_pieces, sliced
from sojourn_server.text import without_secrets

CONNECT_SECONDS = 10
INQUIRY_SECONDS = 2
KEEP_ALIVE_SECONDS = 30
MAX_ERROR_BYTES = 256 * 1024
# Once a reply is complete, we wait this long for its usage, and then this long for the end of the
# response, which lets the connection be reused.
USAGE_SECONDS = 5
END_SECONDS = 0.25
_BACKLOG_BYTES = 8192


class Endpoint:
    def __init__(self, provider: Provider, dialect: type[Dialect]) -> None:
        self._provider = provider
        try:
            address = vendors.base_url(provider)
        except ValueError as error:
            raise misconfigured(str(error)) from None
        self.keys = Keys(provider, dialect.key_header)
        self.scribe = Scribe(provider)
        self.slots = Slots(provider.max_concurrent)
        self.reached = False
        """Whether the provider has ever answered. If not, its address is probably mistyped."""
        try:
            base = self._base = httpx.URL(address)
            self._url = self._below(dialect.path)
            self._proxy = proxy_for(base)
            # The transport is used without httpx's client, whose cookies, redirects and hooks are
            # not wanted here.
            self._transport = AiohttpTransport(
                proxy=self._proxy,
                limits=httpx.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
            )
        except (ValueError, httpx.InvalidURL):
            problem = "The base_url, or the proxy that the environment names, is not an HTTP URL."
            raise misconfigured(problem) from None
        except OSError as error:
            problem = f"Cannot load the certificates that SSL_CERT_FILE names: {error.strerror}."
            raise misconfigured(problem) from None
        self._headers = httpx.Headers({"content-type": "application/json", "user-agent": "sojourn"})
        self._headers.update({"accept": "text/event-stream", "accept-encoding": "identity"})
        self._headers.update(dialect.headers | provider.headers)
        if credentials := basic_credentials(base):
            self._headers["authorization"] = f"Basic {credentials}"
        self._proven: tuple[Proof | None, httpx.Headers] = None, self._headers

    async def close(self) -> None:
        await self.keys.close()
        await self._transport.aclose()

    def scrub(self, text: str, more: Iterable[str]) -> str:
        """Hides the provider's own secrets, and `more`, which belong to one request."""
        base, proxy = self._base, self._proxy
        secrets = [self.keys.from_environment(), base.password or base.username]
        secrets += basic_credentials(base), *more
        secrets += (proxy and proxy.auth) or ()
        # Short values are not hidden, because they are versions and switches, not secrets.
        settings = (*base.params.values(), *self._provider.headers.values())
        secrets += (value for value in settings if len(value) > 10)
        return without_secrets(text, spellings(secrets))

    async def exchange(
        self,
        body: Body,
        reader: Reader,
        accepted: Callable[[], None],
        *,
        context: Context | None = None,
        sending: Callable[[Body], Awaitable[None]] | None = None,
    ) -> None:
        """Feeds one response to the reader, until it has a whole reply."""
        url = self._url
        if self._provider.vendor == "vertex":
            path, body = await sliced(vertex.reshape, body)
            url = self._below(path)
        for may_renew in (True, False):
            proof = await self.keys.prove(context, url, body)
            reader.secrets += proof.secrets
            if sending:
                await sending(body)
            try:
                await self._send(self._request("POST", url, proof, body), reader, accepted)
                return
            except ProviderError as said:
                if not (may_renew and self.keys.discard(proof, said.status)):
                    raise

    async def inquire(self, path: str, context: Context | None) -> bytes:
        """Reads a page from beside the versioned API. It is empty if the server gives none."""
        root = self._base.path.rstrip("/").removesuffix("/v1")
        url = self._base.copy_with(path=root + path, userinfo=b"")
        with contextlib.suppress(*NETWORK_ERRORS):
            async with asyncio.timeout(INQUIRY_SECONDS):
                request = self._request("GET", url, await self.keys.prove(context, url, b""), b"")
                response = await self._transport.handle_async_request(request)
                async with contextlib.aclosing(response):
                    return await _start_of(response) if response.status_code == 200 else b""
        return b""

    def _below(self, path: str) -> httpx.URL:
        return self._base.copy_with(path=self._base.path.rstrip("/") + path, userinfo=b"")

    def _request(self, method: str, url: httpx.URL, proof: Proof, body: Body) -> httpx.Request:
        if self._proven[0] is not proof:
            (headers := self._headers.copy()).update(proof.headers)
            self._proven = proof, headers
        extensions = {"timeout": {"connect": CONNECT_SECONDS}}
        if len(body) > PIECE_SIZE:
            (headers := self._proven[1].copy())["content-length"] = str(len(body))
            stream = _InPieces(body)
            return httpx.Request(method, url, headers=headers, stream=stream, extensions=extensions)
        request = httpx.Request(
            method,
            url,
            headers=self._proven[1],
            # Passing a stream instead of `content` saves httpx from working out headers that
            # aiohttp adds anyway.
            stream=httpx.ByteStream(bytes(body)),
            extensions=extensions,
        )
        request.read()
        return request

    async def _send(
        self, request: httpx.Request, reader: Reader, accepted: Callable[[], None]
    ) -> None:
        watchdog = Watchdog(self._provider.idle_timeout)
        response = None
        try:
            async with watchdog.scope:
                response = await self._transport.handle_async_request(request)
                self.reached = True
                reader.headers = response.headers
                if response.status_code != 200:
                    raise await _error(response, watchdog)
                accepted()
                try:
                    await _read(response, reader, watchdog)
                except httpx.HTTPError:
                    reader.feed(_left_unread(response))
                    raise
        except NETWORK_ERRORS as error:
            # The response keeps this error, whose frames would keep the request.
            forget_frames(error)
            if reader.finish is None:
                stalled = watchdog.scope.expired()
                raise self._stall() if stalled else self._lost(error, response) from None
        finally:
            watchdog.stop()
            if response is not None:
                await _stream(response).aclose()

    def _stall(self) -> Transient:
        seconds = self._provider.idle_timeout
        problem = f"The provider sent nothing for {seconds:g} s: try again, or raise idle_timeout."
        return Transient(Code.DEADLINE_EXCEEDED, "PROVIDER_STALLED", problem)

    def _lost(self, error: Exception, response: httpx.Response | None) -> ModelError:
        cause = error.__cause__ if isinstance(error, httpx.HTTPError) else error
        place = self._url.netloc.decode() + (" through the proxy" if self._proxy else "")
        if isinstance(cause, aiohttp.ClientSSLError):
            problem = f"TLS with {place} failed: check the base_url, and SSL_CERT_FILE"
            detail = getattr(cause.__cause__, "verify_message", "")
            return misconfigured(f"{problem} ({detail})." if detail else f"{problem}.")
        if isinstance(cause, aiohttp.ClientHttpProxyError):
            why = f"HTTP {cause.status}"
        elif isinstance(cause, aiohttp.ClientConnectorError):
            refused = isinstance(cause.os_error, ConnectionRefusedError)
            why = "nothing is listening" if refused else cause.strerror or "no address answered"
        elif isinstance(cause, TimeoutError) and response is None:
            why = f"no answer in {CONNECT_SECONDS} s"
        else:
            return garbled() if isinstance(cause, aiohttp.ClientResponseError) else _dropped()
        problem = f"Cannot connect to {place} ({why}): check that it runs, and the base_url."
        return Transient(Code.UNAVAILABLE, "PROVIDER_UNREACHABLE", problem)


class _InPieces(httpx.AsyncByteStream):
    """A large body, which would otherwise be copied and encrypted in one step."""

    def __init__(self, body: Body) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in views_of(self._body):
            yield bytes(piece)
            await asyncio.sleep(0)


class Watchdog:
    """Ends its scope after a silence, or at a limit that is set later.

    A read only updates `last_heard`, which is much cheaper than resetting a timer.
    """

    def __init__(self, idle_seconds: float) -> None:
        self.scope = asyncio.timeout(None)
        self._loop = asyncio.get_running_loop()
        self.clock = self._loop.time
        self.last_heard = self.clock()
        self._idle_seconds = idle_seconds
        self._deadline = math.inf
        self._timer = self._loop.call_at(self._due(), self._check)

    def limit(self, seconds: float) -> None:
        self._deadline = min(self._deadline, self.clock() + seconds)
        self._timer.cancel()
        self._timer = self._loop.call_at(self._due(), self._check)

    def stop(self) -> None:
        self._timer.cancel()

    def _due(self) -> float:
        return min(self.last_heard + self._idle_seconds, self._deadline)

    def _check(self) -> None:
        if self._due() > self.clock():
            self._timer = self._loop.call_at(self._due(), self._check)
        elif not self.scope.expired():
            self.scope.reschedule(0)


async def _read(response: httpx.Response, reader: Reader, watchdog: Watchdog) -> None:
    opening = bytearray()
    # Going through httpx's decoders makes each read dearer, even with nothing to decode.
    encoded = "content-encoding" in response.headers
    async for chunk in response.aiter_bytes() if encoded else _stream(response):
        watchdog.last_heard = watchdog.clock()
        if len(chunk) < _BACKLOG_BYTES:
            reader.feed(chunk)
        else:
            # More is probably buffered, and reading that would not give way to other tasks.
            for piece in in_pieces(chunk, 4 * _BACKLOG_BYTES):
                reader.feed(piece)
                await asyncio.sleep(0)
        if reader.ended:
            watchdog.limit(END_SECONDS)
        elif reader.finish is not None:
            watchdog.limit(USAGE_SECONDS)
        elif not reader.began and len(opening) < MAX_EVENT_BYTES:
            opening += chunk
        elif len(chunk) < _BACKLOG_BYTES and (rest := reader.output.sink.rest()):
            await rest
    if not reader.began:
        reader.whole(bytes(opening))  # Some servers ignore the request to stream.
    if not reader.ended:
        try:
            reader.feed(b"\n\n")  # The last event may lack its closing blank line.
        except Transient:
            if reader.finish is None:
                raise _dropped() from None
    if reader.finish is None:
        if reader.began or not opening or opening.startswith(b":"):
            raise _dropped()
        said = ProviderError(bytes(opening[:MAX_ERROR_BYTES]))
        raise said if said.message and opening.lstrip().startswith((b"{", b"[")) else garbled()


async def _error(response: httpx.Response, watchdog: Watchdog) -> ProviderError:
    watchdog.limit(CONNECT_SECONDS)
    try:
        body = await _start_of(response)
    except NETWORK_ERRORS:
        body = b""  # The status alone is enough to classify the failure.
    return ProviderError(body, response.status_code, response.headers)


async def _start_of(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_ERROR_BYTES:
            break
    return bytes(body)


def _stream(response: httpx.Response) -> httpx.AsyncByteStream:
    return cast(httpx.AsyncByteStream, response.stream)


def _left_unread(response: httpx.Response) -> bytes:
    """What came before a bad end. aiohttp would report the end first, and lose a whole reply."""
    if "content-encoding" in response.headers:
        return b""
    content = cast(Any, response.stream)._aiohttp_response.content  # noqa: SLF001
    content.set_exception(None)
    return bytes(content.read_nowait())


def _dropped() -> Transient:
    problem = "The connection closed before the reply was complete: try again."
    return Transient(Code.UNAVAILABLE, "PROVIDER_DROPPED", problem)
