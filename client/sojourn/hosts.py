"""A check on host names that the server's config shares with the SDK, so it imports no gRPC."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Says whether a lower-case host name or an IP address means this machine, without DNS."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
