"""A webhook's HTTP side, in the format of Standard Webhooks: https://www.standardwebhooks.com."""

import asyncio
import base64
import contextlib
import hmac
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from sojourn_server.clock import real_ms
from sojourn_server.config import Config, faults
from sojourn_server.config.credentials import read_secret
from sojourn_server.errors import StartupError
from sojourn_server.models.failures import asked_delay
from sojourn_server.models.http import NETWORK_ERRORS, basic_credentials, proxy_for

_PREFIX = "whsec_"
_KEY_BYTES = range(24, 65)
# Many servers close an idle connection after five seconds, and a try that meets that fails.
_KEEP_ALIVE_SECONDS = 4


class Refusal(NamedTuple):
    cause: str
    """It quotes neither the URL nor the receiver, since either may hold a secret."""
    status: int = 0
    retry_after: float = 0


def signatures(keys: Sequence[bytes], message_id: str, timestamp: int, body: str) -> str:
    signed = f"{message_id}.{timestamp}.{body}".encode()
    digests = (hmac.digest(key, signed, "sha256") for key in keys)
    return " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)


class Receiver:
    """Make it where faults are collected. It opens nothing before its first request."""

    def __init__(self, config: Config, name: str) -> None:
        self.webhook, place = config.webhooks[name], f"webhooks.{name}"
        webhook = self.webhook
        self._keys: list[bytes] = []
        with faults.apart():
            file = config.path(webhook.secret_file) if webhook.secret_file else None
            secrets = _read(place, "secret", webhook.secret_env, file)
            self._keys = [_key(place, secret) for secret in secrets.split()]
        self._url = _url(place, webhook.url or _read(place, "url", webhook.url_env))
        try:
            limits = httpx.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS)
            # Without httpx's client, no redirect is followed and no URL is logged.
            self._transport = AiohttpTransport(proxy=proxy_for(self._url), limits=limits)
        except (ValueError, httpx.InvalidURL):
            raise StartupError(f"{place}: the environment's proxy is not an HTTP URL") from None
        except OSError as error:
            problem = f"cannot load the certificates that SSL_CERT_FILE names: {error.strerror}"
            raise StartupError(f"{place}: {problem}") from None

    @property
    def settings(self) -> object:
        """Only for comparing, since it holds the secrets."""
        return self.webhook, self._url, self._keys

    async def close(self) -> None:
        await self._transport.aclose()

    async def post(self, message_id: str, body: str) -> Refusal | None:
        """The response's body is never read."""
        timestamp = real_ms() // 1000
        headers = {
            "content-type": "application/json",
            "user-agent": "sojourn",
            "webhook-id": message_id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": signatures(self._keys, message_id, timestamp, body),
        }
        if credentials := basic_credentials(self._url):
            headers["authorization"] = f"Basic {credentials}"
        url = self._url.copy_with(userinfo=b"")
        request = httpx.Request("POST", url, headers=headers, content=body)
        try:
            async with asyncio.timeout(self.webhook.timeout):
                response = await self._transport.handle_async_request(request)
                await response.aclose()
        except TimeoutError:
            return Refusal(f"no answer in {self.webhook.timeout:g} s")
        except (*NETWORK_ERRORS, ValueError) as error:
            return Refusal(_cause(error.__cause__ if isinstance(error, httpx.HTTPError) else error))
        if response.is_success:
            return None
        status = response.status_code
        remark = ", and redirects are not followed" if response.is_redirect else ""
        return Refusal(f"HTTP {status}{remark}", status, asked_delay(response.headers) or 0)


def _cause(error: BaseException | None) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed: check the URL, and SSL_CERT_FILE"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"HTTP {error.status} from the proxy"
    if isinstance(error, aiohttp.ClientConnectorError):
        number = error.os_error.errno or 0
        return f"cannot connect: {os.strerror(number) if number > 0 else 'no address answered'}"
    return "the connection ended without an HTTP response"


def _read(place: str, kind: str, variable: str, file: Path | None = None) -> str:
    try:
        return read_secret(kind, variable, file)
    except StartupError as error:
        raise StartupError(f"{place}: {error}") from None


def _key(place: str, secret: str) -> bytes:
    with contextlib.suppress(ValueError):
        # Receivers' libraries take a secret without its padding, too.
        encoded = secret.removeprefix(_PREFIX).rstrip("=")
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if secret.startswith(_PREFIX) and len(key) in _KEY_BYTES:
            return key
    raise StartupError(
        f"{place}: a secret must be {_PREFIX} and then 24 to 64 bytes in base64. "
        f'Make one with: echo "{_PREFIX}$(openssl rand -base64 32)"'
    )


def _url(place: str, address: str) -> httpx.URL:
    with contextlib.suppress(ValueError, httpx.InvalidURL):
        url = httpx.URL(address)
        is_whole = url.host and 0 < (80 if url.port is None else url.port) < 65536
        if url.scheme in ("http", "https") and is_whole and address.split() == [address]:
            return url
    raise StartupError(f"{place}: its URL must be http(s)://HOST[:PORT]/PATH, with no white space")
