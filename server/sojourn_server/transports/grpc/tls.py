"""Credentials for the public port, and the same again for calls to other nodes."""

import codecs
import ssl

import grpc

from sojourn_server.config import Config
from sojourn_server.errors import StartupError


def credentials(config: Config) -> tuple[grpc.ServerCredentials, grpc.ChannelCredentials] | None:
    if (tls := config.tls) is None:
        return None
    node_ca = tls.node_ca or tls.client_ca or tls.certificate
    # gRPC would only say that it cannot bind the port.
    checker, place = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "tls.certificate or tls.key"
    try:
        checker.load_cert_chain(config.path(tls.certificate), config.path(tls.key), lambda: b"")
        for key, path in (("client_ca", tls.client_ca), ("node_ca", node_ca)):
            place = f"tls.{key}"
            if path:
                checker.load_verify_locations(config.path(path))
    except ssl.SSLError as error:
        mismatch = error.reason == "KEY_VALUES_MISMATCH"
        cause = "they do not match" if mismatch else "it is not in PEM format, or has a passphrase"
        raise StartupError(f"{place} cannot be used: {cause}") from None
    except OSError as error:
        raise StartupError(f"{place} cannot be used: {error.strerror or error}") from None

    def read(path: str) -> bytes:
        return config.path(path).read_bytes().removeprefix(codecs.BOM_UTF8)

    chain, private_key, nodes = read(tls.certificate), read(tls.key), read(node_ca)
    clients = read(tls.client_ca) if tls.client_ca else None
    server = grpc.ssl_server_credentials([(private_key, chain)], clients, bool(clients))
    return server, grpc.ssl_channel_credentials(nodes, private_key, chain)
