"""Says why a server cannot, or must not, listen where its config asks."""

import errno
import ipaddress
import socket

from sojourn_server.config import Config, faults
from sojourn_server.errors import StartupError


def check_addresses(config: Config, *, bind: bool = True) -> None:
    """Call it where faults are collected."""
    for address in filter(None, (config.listen, config.http)):
        with faults.apart():
            check_address(config, address, bind=bind)


def check_address(config: Config, address: str, *, bind: bool = True) -> None:
    """Tries all that the name stands for, since gRPC says neither why one fails nor that it has."""
    name, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(name.strip("[]"), int(port), type=socket.SOCK_STREAM)
        public = any(not ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
        authenticates = config.tokens or config.jwt or (config.tls and config.tls.client_ca)
        if public and not authenticates and not config.allow_unauthenticated:
            raise StartupError(
                f"{address} is reachable from other machines, and no tokens are configured: "
                "add a [tokens.NAME] section, or set allow_unauthenticated = true"
            )
        for family, *_, place in found if bind else ():
            try:
                both = takes_both_families(str(place[0]))
                socket.create_server(place, family=family, dualstack_ipv6=both).close()
            except OSError as error:
                if len(found) == 1 or error.errno == errno.EADDRINUSE:
                    raise
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from None


def takes_both_families(host: str) -> bool:
    """As in gRPC, `[::]` stands for every address, also those of IPv4."""
    return set(host) <= {":", "0"} and ":" in host and socket.has_dualstack_ipv6()


def cannot_listen(address: str, error: Exception) -> StartupError:
    cause = getattr(error, "strerror", None) or str(error)
    return StartupError(f"cannot listen on {address}: {cause.partition(' (')[0]}")
