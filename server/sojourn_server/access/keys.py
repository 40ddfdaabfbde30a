"""An identity provider's public keys, read again as they age or rotate."""

import asyncio
import json
import logging
import math
import time
from pathlib import Path

import httpx
import jwt

from sojourn_server.config.access import Jwt
from sojourn_server.errors import Code, Fault, StartupError

# With a symmetric one, whoever can read the keys could sign.
ALGORITHMS = (
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
)
_TIMEOUT = 5
_MAX_BYTES = 1024 * 1024
log = logging.getLogger(__name__)

KeysById = dict[str | None, jwt.PyJWK]


class Unreadable(Exception):
    """The message holds neither the URL, which may have a password, nor any of the body."""


class Keys:
    def __init__(self, settings: Jwt, file: Path | None, earlier: "Keys | None" = None) -> None:
        """A file is read at once. A URL waits for the first token, so its outage stops no start."""
        self._settings = settings
        self._file = file
        self._keys: KeysById = {}
        self._read_at = self._tried_at = -math.inf
        self._failing = False
        self._refresh: asyncio.Task[None] | None = None
        if file:
            try:
                self._keys, self._read_at = self._read(), time.monotonic()
            except Unreadable as problem:
                raise StartupError(f"jwt.jwks: {file} cannot be used: {problem}") from None
        elif earlier:
            # The provider may be down just now.
            self._keys, self._read_at = earlier.last_read(settings.jwks)

    def last_read(self, url: str) -> tuple[KeysById, float]:
        """The keys and their time, if they have come from this URL."""
        return (self._keys, self._read_at) if url == self._settings.jwks else ({}, -math.inf)

    async def find(self, key_id: str | None) -> jwt.PyJWK | None:
        settings, now, known = self._settings, time.monotonic(), key_id in self._keys
        if not known or now - self._read_at >= settings.keys_max_age:
            if self._refresh is None and now - self._tried_at >= settings.keys_min_age:
                self._refresh = asyncio.create_task(self._read_again())
            # During an outage the old keys serve, and their tokens do not wait for each attempt.
            if self._refresh and not (known and self._failing):
                await asyncio.shield(self._refresh)
        if self._failing and key_id not in self._keys:
            message = "the identity provider's keys cannot be read: try again"
            raise Fault(Code.UNAVAILABLE, "KEYS_UNAVAILABLE", message, settings.keys_min_age)
        return self._keys.get(key_id)

    async def _read_again(self) -> None:
        try:
            self._keys = await asyncio.to_thread(self._read)
            self._read_at, self._failing = time.monotonic(), False
        except Unreadable as problem:
            log.warning("jwt.jwks cannot be used: %s", problem)
            self._failing = True
        finally:
            self._tried_at, self._refresh = time.monotonic(), None

    def _read(self) -> KeysById:
        try:
            return _parse(self._file.read_bytes() if self._file else _fetch(self._settings.jwks))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unreadable(f"the request failed with {type(error).__name__}") from None
        except OSError as error:
            raise Unreadable(error.strerror) from None


def _fetch(url: str) -> bytes:
    body, deadline = b"", time.monotonic() + _TIMEOUT
    with httpx.stream("GET", url, timeout=_TIMEOUT) as response:
        if response.status_code != httpx.codes.OK:
            raise Unreadable(f"the answer was HTTP {response.status_code}")
        for piece in response.iter_bytes():
            if len(body := body + piece) > _MAX_BYTES or time.monotonic() > deadline:
                raise Unreadable(f"the answer is over 1 MiB, or took over {_TIMEOUT} s")
    return body


def _parse(body: bytes) -> KeysById:
    try:
        public = [entry for entry in json.loads(body)["keys"] if "d" not in entry]
        keys: KeysById = {
            key.key_id: key
            for key in jwt.PyJWKSet(public).keys
            if key.algorithm_name in ALGORITHMS and key.public_key_use in (None, "sig")
        }
    except jwt.PyJWTError:
        keys = {}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Unreadable('it is not a JSON key set, as in {"keys": [...]}') from None
    if not keys:
        raise Unreadable("it holds no public RSA, EC or Ed25519 signing key")
    if len(keys) == 1:
        # A token need not name its key where there is only one.
        (keys[None],) = keys.values()
    return keys
