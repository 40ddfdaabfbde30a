"""Tries the addresses that a config names, where there is nothing more to ask of them."""

import socket
from urllib.parse import urlsplit

from sojourn_server.errors import StartupError

_TIMEOUT = 10


def check_own(host: str) -> None:
    """Checks that this machine has the address. A running server may have the port itself."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)
        for family, *_, address in found:
            try:
                with socket.socket(family) as trial:
                    return trial.bind(address)
            except OSError:
                if address == found[-1][4]:
                    raise
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {host}: {cause}") from None


async def reach(url: str) -> str:
    """Asks the URL's server for its root, with no credentials. Any status will do."""
    # This is imported late because httpx is slow to load.
    import httpx

    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    try:
        async with httpx.AsyncClient(timeout=_TIMEOUT) as client:
            await client.head(origin)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartupError(f"cannot reach {origin}: {str(error) or type(error).__name__}") from None
    return f"{origin} answers"
