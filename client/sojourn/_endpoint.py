"""Where a server is, and how a channel to it is secured."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from sojourn._errors import invalid
from sojourn.hosts import is_loopback

MAX_REQUEST_BYTES = 32 * 1024 * 1024

_CHANNEL_OPTIONS = {
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    # Despite its name, this is how long one attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 5000,
    # A new client must not inherit the failed connection of an earlier one.
    "grpc.use_local_subchannel_pool": 1,
}


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files."""

    ca: str | os.PathLike[str] | None = None
    """The authorities to trust, in place of the public ones."""
    certificate: str | os.PathLike[str] | None = None
    """The client's certificate chain, for mutual TLS."""
    key: str | os.PathLike[str] | None = None
    """The private key of that certificate."""


class Endpoint:
    def __init__(self, address: str, tls: bool | Tls, *, guards_token: bool) -> None:
        if not re.fullmatch(r"unix:.+|(dns:///)?(\[[^\]]+\]|[^\s:/]+):\d{1,5}", address):
            raise invalid(f"the address must be HOST:PORT, not {address!r}")
        local = _is_local(address)
        if guards_token and not (tls or local):
            raise invalid(
                f"the token would travel to {address} in clear text: "
                "turn on TLS, or allow that with allow_cleartext_token"
            )
        self.address = address
        self._credentials = _credentials(Tls() if tls is True else tls) if tls else None
        # A proxy would take loopback traffic, and the token in it, off this machine.
        self._options = [*_CHANNEL_OPTIONS.items(), ("grpc.enable_http_proxy", int(not local))]

    def channel(self, api: Any) -> Any:
        """Opens a channel of `grpc` or of `grpc.aio`."""
        if self._credentials:
            return api.secure_channel(self.address, self._credentials, self._options)
        return api.insecure_channel(self.address, self._options)


def _is_local(address: str) -> bool:
    host = address.removeprefix("dns:///").rpartition(":")[0].strip("[]").lower()
    return address.startswith("unix:") or is_loopback(host)


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.certificate is None) != (tls.key is None):
        raise invalid("a client certificate and its key go together: give both or neither")
    return grpc.ssl_channel_credentials(_pem(tls.ca), _pem(tls.key), _pem(tls.certificate))


def _pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    data = Path(path).read_bytes()
    if b"-----BEGIN " not in data:
        raise invalid(f"{path} is not a PEM file")
    return data[data.index(b"-----BEGIN ") :]
