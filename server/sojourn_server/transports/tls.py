"""Credentials for the public ports, and the same again for calls to other nodes."""

import codecs
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from sojourn_server.config import Config, files
from sojourn_server.errors import StartupError


@dataclass(frozen=True, repr=False)
class Credentials:
    """What the PEM files hold."""

    chain: bytes
    private_key: bytes
    clients: bytes | None
    nodes: bytes
    http: ssl.SSLContext = field(compare=False)


class Certificates:
    """New connections get the latest credentials. Those that are open go on as they are."""

    def __init__(
        self, first: Credentials, for_peers: Callable[[grpc.ChannelCredentials], None]
    ) -> None:
        self._for_peers = for_peers
        self._take(first)
        self._given = self._wanted
        self.for_grpc = grpc.dynamic_ssl_server_credentials(
            self._given, self._fetch, bool(first.clients)
        )

    def for_http(self) -> ssl.SSLContext:
        """Each handshake is wholly the latest context's, so none resumes an older one's session."""

        def wrap_bio(*args: Any, **keywords: Any) -> ssl.SSLObject:
            return self._latest.http.wrap_bio(*args, **keywords)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.wrap_bio = wrap_bio  # type: ignore[method-assign]
        return context

    def follow(self, new: Credentials) -> None:
        if new != self._latest:
            self._take(new)

    def _take(self, new: Credentials) -> None:
        self._latest = new
        pair = new.private_key, new.chain
        self._wanted = grpc.ssl_server_certificate_configuration([pair], new.clients)
        self._for_peers(grpc.ssl_channel_credentials(new.nodes, *pair))

    def _fetch(self) -> Any:
        """gRPC calls this before each handshake, on a thread of its own. None means no change."""
        given, self._given = self._given, (wanted := self._wanted)
        return None if wanted is given else wanted


def credentials(config: Config) -> Credentials | None:
    if (tls := config.tls) is None:
        return None
    node_ca = tls.node_ca or tls.client_ca or tls.certificate
    for path in filter(None, (tls.certificate, tls.key, tls.client_ca, node_ca)):
        files.noted(config.path(path))
    # gRPC would only say that it cannot bind the port.
    http, place = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "tls.certificate or tls.key"
    http.verify_mode = ssl.CERT_REQUIRED if tls.client_ca else ssl.CERT_NONE
    try:
        http.load_cert_chain(config.path(tls.certificate), config.path(tls.key), lambda: b"")
        place = "tls.client_ca"
        if tls.client_ca:
            http.load_verify_locations(config.path(tls.client_ca))
        place = "tls.node_ca"
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(config.path(node_ca))
    except ssl.SSLError as error:
        mismatch = error.reason == "KEY_VALUES_MISMATCH"
        cause = "they do not match" if mismatch else "it is not in PEM format, or has a passphrase"
        raise StartupError(f"{place} cannot be used: {cause}") from None
    except OSError as error:
        raise StartupError(f"{place} cannot be used: {error.strerror or error}") from None

    def read(path: str) -> bytes:
        return config.path(path).read_bytes().removeprefix(codecs.BOM_UTF8)

    clients = read(tls.client_ca) if tls.client_ca else None
    return Credentials(read(tls.certificate), read(tls.key), clients, read(node_ca), http)
