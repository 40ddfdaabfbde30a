"""How an MCP server is reached: a child process or a URL."""

import asyncio
import contextlib
import copy
import functools
import logging
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TextIO

import httpx2
from mcp.client.oauth import ClientCredentialsAuth, OAuthError
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from sojourn_server.config import Config
from sojourn_server.config.tools import OAuth
from sojourn_server.errors import StartupError
from sojourn_server.text import shorten, ungroup
from sojourn_server.tools.results import MAX_RESULT_BYTES
from sojourn_server.tools.secrets import Secrets

MAX_HTTP_CONNECTIONS = 1000
_MAX_LINE_BYTES = 2**16
_MAX_LINES_AT_ONCE = 200

log = logging.getLogger(__name__)


def _without_traceback(record: logging.LogRecord) -> bool:
    record.exc_info = None
    return True


# These loggers could reveal a secret, in a URL, a header, a message or output that is not JSON.
logging.getLogger("httpx2").setLevel(logging.WARNING)
logging.getLogger("httpcore2").setLevel(logging.WARNING)
logging.getLogger("mcp.client.streamable_http").setLevel(logging.WARNING)
logging.getLogger("mcp.client.oauth").setLevel(logging.WARNING)
logging.getLogger("mcp.client.stdio").addFilter(_without_traceback)
logging.getLogger("mcp.client.streamable_http").addFilter(_without_traceback)


class HttpStatusError(httpx2.RequestError):
    """An HTTP status that the SDK would report without its number."""

    def __init__(self, response: httpx2.Response) -> None:
        status = response.status_code
        super().__init__(f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}")
        self.status = status


def is_unauthorized(error: BaseException) -> bool:
    """Whether the server refused a request's credentials."""
    error = ungroup(error)
    cause = error.__cause__ or error
    return isinstance(cause, HttpStatusError) and cause.status == 401


class NoTokenError(httpx2.ConnectError):
    """OAuth gave no token that the server accepts, so the request had no effect."""


class _HttpClient(httpx2.AsyncClient):
    """It looks at an answer only after OAuth has had its chance to renew a refused token."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
        except OAuthError as error:
            raise NoTokenError(f"OAuth failed: {error}", request=request) from None
        if _is_telling(response):
            await response.aclose()
            raise HttpStatusError(response)
        return response


class Transport:
    def __init__(self, name: str, config: Config) -> None:
        self._place = f"mcp.{name}"
        self._section = section = config.mcp[name]
        self._cwd = config.path(section.cwd)
        self.secrets = Secrets()
        try:
            self._env, self.headers = self.secrets.env(section), self.secrets.headers(section)
            # It outlives each connection, so that connecting afresh needs no new token.
            self._auth = self._oauth(section.oauth) if section.oauth else None
        except ValueError as error:
            raise StartupError(f"{self._place}: {error}") from None
        if section.command and not self._cwd.is_dir():
            raise StartupError(f"{self._place}.cwd: there is no folder {self._cwd}")
        # Loading the authorities is slow, so all of a server's connections share them.
        self._tls = functools.cache(httpx2.create_ssl_context)
        self.last_words = ""
        """The last line that the latest child wrote to stderr."""
        self.is_two_way = not section.url
        """Whether the server can send requests of its own, on a connection with a handshake."""

    def with_headers(self, headers: Iterable[tuple[str, str]], hidden: Iterable[str]) -> Self:
        """A transport for another connection, whose headers win over the section's own."""
        other = copy.copy(self)
        other.headers, other.secrets = self.headers | dict(headers), self.secrets.and_also(hidden)
        return other

    def _oauth(self, settings: OAuth) -> ClientCredentialsAuth:
        return ClientCredentialsAuth(
            self._section.url,
            issuer=settings.issuer,
            client_id=settings.client_id,
            client_secret=self.secrets.read(settings.client_secret_env),
            scopes=settings.scopes,
            resource=settings.resource or None,
        )

    async def _hide_token(self, request: httpx2.Request) -> None:
        if self._auth and (header := request.headers.get("authorization")):
            self.secrets.add_token(header.removeprefix("Bearer "))

    async def _note_stream(self, response: httpx2.Response) -> None:
        """Its request needs a stream to go out on, and our answer needs a session to go back to."""
        streams = response.headers.get("content-type", "").startswith("text/event-stream")
        self.is_two_way |= streams and "mcp-session-id" in response.headers

    def log(self, words: str) -> str:
        """Logs what the server wrote for its operator, and returns it as it was logged."""
        if text := shorten(self.secrets.hide(words.strip()), 500):
            log.info("%s wrote %r", self._place, text)
        return text

    @contextlib.asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[tuple[Any, Any]]:
        """Opens the streams for one SDK client. `on_end` is called when reading has ended."""
        async with self._http() if self._section.url else self._stdio() as (read, write):
            yield _Watched(read, on_end), write

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[tuple[Any, Any]]:
        self.is_two_way = False
        http = _HttpClient(
            headers=self.headers,
            auth=self._auth,
            verify=self._tls(),
            timeout=httpx2.Timeout(10, read=None, write=None),  # Each call has its own deadline.
            limits=httpx2.Limits(max_connections=MAX_HTTP_CONNECTIONS),
            event_hooks={"request": [self._hide_token], "response": [self._note_stream]},
        )
        transport = streamable_http_client(
            self._section.url,
            http_client=http,
            max_sse_event_size=2 * MAX_RESULT_BYTES,
            keep_open_on_network_error=True,
        )
        async with http, transport as streams:
            yield streams

    @contextlib.asynccontextmanager
    async def _stdio(self) -> AsyncIterator[tuple[Any, Any]]:
        program, *args = self._section.command
        wanted = self._cwd / Path(program).expanduser() if "/" in program else program
        # The program is looked up here, because the event loop's error does not say what is
        # missing.
        if not (command := shutil.which(wanted, path=self._env.get("PATH"))):
            raise FileNotFoundError(f"there is no program {program!r}")
        child = StdioServerParameters(command=str(command), args=args, env=self._env, cwd=self._cwd)
        with self._stderr() as stderr:
            async with stdio_client(child, stderr) as streams:
                yield streams

    @contextlib.contextmanager
    def _stderr(self) -> Iterator[TextIO]:
        """Opens a pipe whose lines go to the log, with secrets and control characters hidden."""
        self.last_words = ""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        pending = b""

        def drain() -> None:
            nonlocal pending
            with contextlib.suppress(BlockingIOError):
                *lines, pending = (pending + os.read(reader, _MAX_LINE_BYTES)).split(b"\n")
                pending = pending[:_MAX_LINE_BYTES]
                lines = [line for line in lines if line.strip()]
                if len(lines) > _MAX_LINES_AT_ONCE:
                    left_out, half = len(lines) - _MAX_LINES_AT_ONCE, _MAX_LINES_AT_ONCE // 2
                    lines[half:-half] = [b"[%d lines are left out]" % left_out]
                for line in lines:
                    self._log_line(line)

        loop = asyncio.get_running_loop()
        loop.add_reader(reader, drain)
        with os.fdopen(writer, "w") as stream:
            try:
                yield stream
            finally:
                loop.remove_reader(reader)
                drain()
                self._log_line(pending)
                os.close(reader)

    def _log_line(self, line: bytes) -> None:
        self.last_words = self.log(line.decode(errors="replace")) or self.last_words


def _is_telling(response: httpx2.Response) -> bool:
    """Whether the status tells a refusal from a failure after which a tool may have run."""
    request, status = response.request, response.status_code
    # An older server may answer discovery with any error, and the SDK then tries the handshake.
    failed = status >= 500 and request.headers.get("mcp-method") != "server/discover"
    # Some servers answer 400 for a session that they have lost, though the protocol says 404.
    lost_session = status == 400 and "mcp-session-id" in request.headers
    return request.method == "POST" and (status in (401, 403, 429) or failed or lost_session)


class _Watched:
    """A read stream that reports its end, since the SDK does not say when a server has died."""

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    @property
    def last_context(self) -> Any:
        """Over HTTP, the context of the call on whose stream the last message came."""
        return getattr(self._stream, "last_context", None)

    def __aiter__(self) -> Any:
        return aiter(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._on_end()
        await self._stream.aclose()
