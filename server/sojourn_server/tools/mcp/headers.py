"""The HTTP headers that a section's function gives, and what in them must be hidden."""

import base64
import contextlib
import re
from collections.abc import Iterator, Mapping

from sojourn.text import MIN_SECRET_LENGTH, spellings
from sojourn_server.config.providers import HEADER_VALUE
from sojourn_server.hooks import Context
from sojourn_server.tools.secrets import HEADER_NAME

Headers = tuple[tuple[str, str], ...]
"""Lower-case names with their values, in order of name."""

MAX_HEADERS = 64
MAX_HEADERS_BYTES = 64 * 1024
# These frame a request or name its MCP session, which must stay the connection's own.
_RESERVED = re.compile(
    "mcp-.*|last-event-id|host|accept|connection|content-(length|type)|transfer-encoding"
)
_AFTER_EQUALS = re.compile(r'=\s*"?([^\s";,=][^\s";,]*)')


def checked(given: object, *, has_oauth: bool) -> Headers:
    """Raises a ValueError that says what was given, and quotes no value."""
    if not isinstance(given, Mapping):
        raise ValueError(f"a {type(given).__name__}, where headers must be a dict")
    if len(given) > MAX_HEADERS:
        raise ValueError(f"more than {MAX_HEADERS} headers")
    headers: dict[str, str] = {}
    for name, value in given.items():
        if not (isinstance(name, str) and HEADER_NAME.fullmatch(name)):
            raise ValueError("a header whose name HTTP does not allow")
        if not (isinstance(value, str) and HEADER_VALUE.fullmatch(value)):
            raise ValueError(f"a value for {name!r} that is not one line of ASCII")
        if _RESERVED.fullmatch(lower := name.lower()) or (has_oauth and lower == "authorization"):
            raise ValueError(f"the header {name!r}, which Sojourn sets itself")
        if lower in headers:
            raise ValueError(f"the header {name!r} twice")
        headers[lower] = value.strip()
    if sum(len(name) + len(value) for name, value in headers.items()) > MAX_HEADERS_BYTES:
        raise ValueError("more than 64 KiB of headers")
    return tuple(sorted(headers.items()))


def secrets_in(headers: Headers, context: Context) -> list[str]:
    """Each way in which a server may quote them. The session's own names are no secrets."""
    public = {context.tenant, context.agent, context.owner, context.session_id}
    pieces = {piece for _, value in headers for piece in _pieces(value)} - public
    return spellings(piece for piece in pieces if len(piece) >= MIN_SECRET_LENGTH)


def _pieces(value: str) -> Iterator[str]:
    """A server may quote a token without its scheme, one cookie of several, or a password."""
    scheme, _, rest = value.partition(" ")
    yield from (value, rest.strip(), *_AFTER_EQUALS.findall(value))
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(rest).decode().partition(":")
            yield password or user
