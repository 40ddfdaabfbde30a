"""One provider's HTTP side: its connections, credentials and timeouts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping

import aiohttp
import httpx

from sojourn.text import spellings
from sojourn_server.config import vendors
from sojourn_server.config.providers import Provider
from sojourn_server.errors import Code, forget_frames
from sojourn_server.hooks import Context
from sojourn_server.models import vertex
from sojourn_server.models.connection import Connection, Silence
from sojourn_server.models.connections import CONNECT_SECONDS, Connections
from sojourn_server.models.dialect import Dialect
from sojourn_server.models.failures import ProviderError, garbled, misconfigured
from sojourn_server.models.http import NETWORK_ERRORS, basic_credentials
from sojourn_server.models.keys import Keys, Proof
from sojourn_server.models.prompt import ModelError, Transient
from sojourn_server.models.reader import Reader
from sojourn_server.models.records import Scribe
from sojourn_server.models.response import NotHttp, Response
from sojourn_server.models.sse import MAX_EVENT_BYTES
from sojourn_server.models.writing import Body
from sojourn_server.shares import Slots
from sojourn_server.slices import in_pieces, sliced
from sojourn_server.text import without_secrets

INQUIRY_SECONDS = 2
MAX_ERROR_BYTES = 256 * 1024
# Once a reply is complete, we wait this long for its usage, and then this long for the end of the
# response, which lets the connection be reused.
USAGE_SECONDS = 5
END_SECONDS = 0.25
# This much is read into a reply in one step. Compressed bytes can grow a thousandfold.
_STEP_BYTES, _COMPRESSED_STEP_BYTES = 32 * 1024, 1024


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
            self._connections = Connections(base)
        except (ValueError, httpx.InvalidURL):
            problem = "The base_url, or the proxy that the environment names, is not an HTTP URL."
            raise misconfigured(problem) from None
        except OSError as error:
            problem = f"Cannot load the certificates that SSL_CERT_FILE names: {error.strerror}."
            raise misconfigured(problem) from None
        self._headers = {"content-type": "application/json", "user-agent": "sojourn"}
        self._headers |= {"accept": "text/event-stream", "accept-encoding": "identity"}
        self._headers |= _in_lower_case(dialect.headers) | _in_lower_case(provider.headers)
        if credentials := basic_credentials(base):
            self._headers["authorization"] = f"Basic {credentials}"
        self._last_head: tuple[httpx.URL, Proof | None, bytes] = self._url, None, b""

    async def close(self) -> None:
        await self.keys.close()
        await self._connections.close()

    def scrub(self, text: str, more: Iterable[str]) -> str:
        """Hides the provider's own secrets, and `more`, which belong to one request."""
        base, proxy = self._base, self._connections.proxy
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
                await self._send(self._head(url, proof, body), body, reader, accepted)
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
                head = self._head(url, await self.keys.prove(context, url, Body()), Body(), "GET")
                connections = self._connections
                connection = connections.idle() or await connections.connect(INQUIRY_SECONDS)
                try:
                    response = await connection.ask(head, Body(), INQUIRY_SECONDS)
                    return await _start_of(connection, response) if response.status == 200 else b""
                finally:
                    connections.give_back(connection)
        return b""

    def _below(self, path: str) -> httpx.URL:
        return self._base.copy_with(path=self._base.path.rstrip("/") + path, userinfo=b"")

    def _head(self, url: httpx.URL, proof: Proof, body: Body, method: str = "POST") -> bytes:
        last_url, last_proof, head = self._last_head
        if last_url is not url or last_proof is not proof:
            headers = self._headers | _in_lower_case(proof.headers)
            head = self._connections.head(method, url, headers)
            self._last_head = url, proof, head
        return b"%b%d\r\n\r\n" % (head, len(body))

    async def _send(
        self, head: bytes, body: Body, reader: Reader, accepted: Callable[[], None]
    ) -> None:
        connections, seconds = self._connections, self._provider.idle_timeout
        connection = connections.idle()
        try:
            connection = connection or await connections.connect(seconds)
            response = await connection.ask(head, body, seconds)
            self.reached = True
            reader.headers = response.headers
            if response.status != 200:
                raise await _error(connection, response)
            accepted()
            await _read(connection, response, reader)
        except NETWORK_ERRORS as error:
            # An error of aiohttp's can outlive the call, and its frames would keep the request.
            forget_frames(error)
            if reader.finish is None:
                raise self._stall() if isinstance(error, Silence) else self._lost(error) from None
        finally:
            if connection:
                connections.give_back(connection)

    def _stall(self) -> Transient:
        seconds = self._provider.idle_timeout
        problem = f"The provider sent nothing for {seconds:g} s: try again, or raise idle_timeout."
        return Transient(Code.DEADLINE_EXCEEDED, "PROVIDER_STALLED", problem)

    def _lost(self, cause: Exception) -> ModelError:
        proxy = self._connections.proxy
        place = self._url.netloc.decode() + (" through the proxy" if proxy else "")
        if isinstance(cause, aiohttp.ClientSSLError):
            problem = f"TLS with {place} failed: check the base_url, and SSL_CERT_FILE"
            detail = getattr(cause.__cause__, "verify_message", "")
            return misconfigured(f"{problem} ({detail})." if detail else f"{problem}.")
        if isinstance(cause, aiohttp.ClientHttpProxyError):
            why = f"HTTP {cause.status}"
        elif isinstance(cause, aiohttp.ClientConnectorError):
            refused = isinstance(cause.os_error, ConnectionRefusedError)
            why = "nothing is listening" if refused else cause.strerror or "no address answered"
        elif isinstance(cause, TimeoutError):
            why = f"no answer in {CONNECT_SECONDS} s"
        else:
            is_garbled = isinstance(cause, (NotHttp, aiohttp.ClientResponseError))
            return garbled() if is_garbled else _dropped()
        problem = f"Cannot connect to {place} ({why}): check that it runs, and the base_url."
        return Transient(Code.UNAVAILABLE, "PROVIDER_UNREACHABLE", problem)


def _in_lower_case(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}


def _body(connection: Connection, response: Response) -> Callable[[], Awaitable[bytes]]:
    """Gives what reads the next part of the body, which is empty at its end."""
    if "content-encoding" not in response.headers:
        return connection.read

    async def compressed() -> AsyncIterator[bytes]:
        while chunk := await connection.read():
            for piece in in_pieces(chunk, _COMPRESSED_STEP_BYTES):
                yield piece
                await asyncio.sleep(0)

    encoding = [(b"content-encoding", response.headers["content-encoding"].encode())]
    chunks = httpx.Response(200, headers=encoding, content=compressed()).aiter_bytes()
    return lambda: anext(chunks, b"")


async def _read(connection: Connection, response: Response, reader: Reader) -> None:
    opening, unbroken, read = bytearray(), 0, _body(connection, response)
    rest, listen = reader.output.sink.rest, connection.listen

    def rests_after(chunk: bytes) -> bool:
        reader.feed(chunk)
        return not reader.ended and reader.finish is None and rest(listen)

    while chunk := await read():
        if (unbroken := unbroken + len(chunk)) <= _STEP_BYTES:
            reader.feed(chunk)
        else:
            # More may be buffered, and reading that would not give way to other tasks.
            for piece in in_pieces(chunk, _STEP_BYTES):
                await asyncio.sleep(0)
                reader.feed(piece)
            unbroken = 0
        if not reader.began:
            opening += chunk if len(opening) < MAX_EVENT_BYTES else b""
        elif not reader.ended and reader.finish is None and rest(listen):
            if "content-encoding" in response.headers:
                connection.rest()
            else:
                await connection.relay(rests_after)
        if reader.ended:
            connection.limit(END_SECONDS)
        elif reader.finish is not None:
            connection.limit(USAGE_SECONDS)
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


async def _error(connection: Connection, response: Response) -> ProviderError:
    connection.limit(CONNECT_SECONDS)
    try:
        body = await _start_of(connection, response)
    except NETWORK_ERRORS:
        body = b""  # The status alone is enough to classify the failure.
    return ProviderError(body, response.status, response.headers)


async def _start_of(connection: Connection, response: Response) -> bytes:
    body, read = bytearray(), _body(connection, response)
    while len(body) <= MAX_ERROR_BYTES and (chunk := await read()):
        body += chunk
    return bytes(body)


def _dropped() -> Transient:
    problem = "The connection closed before the reply was complete: try again."
    return Transient(Code.UNAVAILABLE, "PROVIDER_DROPPED", problem)
