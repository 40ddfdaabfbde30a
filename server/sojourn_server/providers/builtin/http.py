"""Evidence from an HTTP GET, which stays on one host and under one path."""

import logging
import re
from typing import Any
from urllib.parse import quote, unquote

import httpx

from sojourn_server.config import Config
from sojourn_server.hooks import Assignment
from sojourn_server.providers.base import EvidenceProvider
from sojourn_server.providers.builtin import documents
from sojourn_server.providers.builtin.configured import Configured
from sojourn_server.providers.readings import MAX_VALUE_BYTES, too_large
from sojourn_server.providers.results import Absent, Finding, ProviderRefused, Unavailable
from sojourn_server.tools.secrets import Secrets

MAX_REDIRECTS = 5

# At a lower level httpx logs each URL, which may hold a key.
logging.getLogger("httpx").setLevel(logging.WARNING)


class Http(Configured, EvidenceProvider):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(config, name)
        self._section = section = config.evidence[name]
        self._secrets = Secrets()
        # Compression is refused, so that the limit on size can be enforced while reading.
        self._headers = {"user-agent": "sojourn", "accept-encoding": "identity"}
        self._headers |= self._secrets.headers(section)
        try:
            self._base = httpx.URL(section.url.partition("{")[0])
            self._tls = httpx.create_ssl_context()
        except httpx.InvalidURL:
            raise ValueError("url is not valid") from None
        except OSError as error:
            raise ValueError(f"cannot load the certificate authorities: {error}") from None

    async def acquire(self, pin: Any, assignment: Assignment) -> Finding:
        filled = documents.fill(self._section.url, assignment, lambda text: quote(text, safe=""))
        # The path is tested before it is parsed, because parsing a URL removes each "..".
        if _climbs(filled.partition("?")[0]) or not self._allows(url := httpx.URL(filled)):
            raise ProviderRefused("an input leads out of the configured URL's path")
        try:
            async with httpx.AsyncClient(
                headers=self._headers, verify=self._tls, timeout=None
            ) as client:
                return await self._get(client, url)
        # Only the error's type is shown, because its text may quote the URL.
        except httpx.HTTPError as error:
            return Unavailable(f"cannot get {_shown(url)}: {type(error).__name__}")

    async def _get(self, client: httpx.AsyncClient, url: httpx.URL) -> Finding:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if response.next_request is None:
                    return await self._read(response, self._secrets.hide(_shown(url)))
            if not self._allows(response.next_request.url):
                return Unavailable("it was redirected away from the configured host and path")
            url = response.next_request.url
        return Unavailable(f"it was redirected more than {MAX_REDIRECTS} times")

    def _allows(self, url: httpx.URL) -> bool:
        base = self._base
        return (
            (url.scheme, url.netloc, url.userinfo) == (base.scheme, base.netloc, b"")
            and url.path.startswith(base.path.rpartition("/")[0] + "/")
            and not _climbs(url.path)
        )

    async def _read(self, response: httpx.Response, source: str) -> Finding:
        if response.status_code != 200:
            said = f"{source} answered HTTP {response.status_code}"
            return Absent(said) if response.status_code in (404, 410) else Unavailable(said)
        if response.headers.get("content-encoding", "identity") != "identity":
            return Unavailable(f"{source} sent a compressed body, which was not asked for")
        body = bytearray()
        async for piece in response.aiter_raw():
            body += piece
            if len(body) > MAX_VALUE_BYTES:
                raise too_large("response")
        text = documents.decode(data := bytes(body), source, response.charset_encoding)
        return documents.cited(self._section, self._secrets.hide(text), source, data)


def _climbs(path: str) -> bool:
    """Says whether any server could read a ".." in the path.

    Some servers decode a path twice, or split it at backslashes and semicolons.
    """
    return ".." in re.split(r"[/\\;]", unquote(unquote(path)))


def _shown(url: httpx.URL) -> str:
    """Returns the URL without its query, which may hold a key."""
    return str(url.copy_with(query=None, fragment=None))
