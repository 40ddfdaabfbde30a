"""The [tools.NAME], [mcp.NAME] and [workers.NAME] sections."""

import ipaddress
import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, field

from sojourn_server.config.fields import (
    DURATION,
    MAX_SECRETS,
    SECRET_NAME,
    Function,
    Seconds,
    Section,
)
from sojourn_server.config.providers import is_http_url

OnCrash = Literal["report", "retry", "reconcile"]
SecretName = Annotated[str, Meta(pattern=SECRET_NAME)]
REVIEW_WORDS = ("always", "never", "writes")

_STDIO_KEYS = ("cwd", "env", "env_from")
_HTTP_KEYS = ("token_env", "headers", "headers_from", "oauth")


class ToolSection(Section, frozen=True, kw_only=True):
    """The keys that say how calls are run, for one Python tool or all of a server's or worker's."""

    # The value is "always", "never", or a predicate over the call's arguments.
    review: Function = "never"
    review_timeout: Seconds | None = None
    on_crash: OnCrash = "report"
    timeout: Seconds = 600
    alone: bool = False
    background: bool = False
    # A call waits for these, and is given no others. With no list it is given all of its turn's.
    secrets: Annotated[tuple[SecretName, ...], Meta(max_length=MAX_SECRETS)] | None = None


class PythonTool(ToolSection, frozen=True):
    python: Function

    def __post_init__(self) -> None:
        check_review(self.review, ("always", "never"))


class Worker(ToolSection, frozen=True):
    lease: Annotated[float, Meta(ge=0.5, le=3600), DURATION] = 30
    # These are names of [tokens.NAME] sections. With none, any token with the scope will do.
    tokens: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_review(self.review, ("always", "never"))


class OAuth(Section, frozen=True):
    """The client credentials with which Sojourn gets its own tokens for an MCP server."""

    issuer: str
    client_id: str
    client_secret_env: str
    scopes: tuple[str, ...] = ()
    # This is the audience to ask for, where it is not the server's URL.
    resource: str = ""

    def __post_init__(self) -> None:
        if not is_http_url(self.issuer) or "@" in urlsplit(self.issuer).netloc:
            raise ValueError("issuer must be https://HOST[:PORT][/PATH], with no password")
        if not self.client_id:
            raise ValueError("client_id is empty")


class McpServer(ToolSection, frozen=True):
    # These keys are for a server that is reached over stdio.
    command: tuple[str, ...] = ()
    cwd: str = ""
    env: dict[str, str] = field(default_factory=dict)
    # This maps each variable of the child to our own variable that holds its value.
    env_from: dict[str, str] = field(default_factory=dict)

    # These keys are for a server that is reached over Streamable HTTP.
    url: str = ""
    token_env: str = ""
    # The value is a table, or a function of the Context that gives one.
    headers: Function = field(default_factory=dict)
    # This maps each header to the environment variable that holds its value.
    headers_from: dict[str, str] = field(default_factory=dict)
    oauth: OAuth | None = None

    # The server is told these with each call.
    identity: tuple[Literal["tenant", "owner", "session"], ...] = ()
    protocol: Literal["auto", "legacy", "modern"] = "auto"
    connect_timeout: Seconds = 60
    # This goes before each tool's name. The default is the section's name and "_".
    prefix: str | None = None
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    # With "writes", every tool that the server does not mark as read-only needs a review.
    review: Function = "writes"
    # With "writes", those same tools run one at a time, in the model's order.
    alone: bool | Literal["writes"] = "writes"  # type: ignore[assignment]

    def __post_init__(self) -> None:
        check_review(self.review, REVIEW_WORDS)
        if not (self.has_header_function or _is_table_of_text(self.headers)):
            raise ValueError('headers must be a table of strings, or "module:function"')
        if self.secrets and not self.has_header_function:
            raise ValueError(
                "an MCP server is given no secrets of a turn, except through a `headers` function"
            )
        if bool(self.command) == bool(self.url):
            raise ValueError("give either command or url")
        for key in _HTTP_KEYS if self.command else _STDIO_KEYS:
            if getattr(self, key):
                raise ValueError(f"{key} goes with {'url' if self.command else 'command'}")
        # No message repeats the URL, because it may hold a key.
        if self.url and not is_http_url(self.url):
            raise ValueError("url must be http://HOST[:PORT]/PATH, or the same with https")
        if "@" in urlsplit(self.url).netloc:
            raise ValueError("url must hold no password: use token_env or headers_from")
        fixed = () if self.has_header_function else self.headers
        headers = {name.lower() for name in (*fixed, *self.headers_from)}
        if self.oauth and (self.token_env or "authorization" in headers):
            raise ValueError("oauth takes the place of token_env and of an Authorization header")
        if self.oauth and not (_is_private(self.url) and _is_private(self.oauth.issuer)):
            raise ValueError("with oauth, url and issuer must use https, except on loopback")
        if self.prefix and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,31}", self.prefix):
            raise ValueError("prefix is up to 32 of A-Z, a-z, 0-9, _ and -, from a letter or _")

    @property
    def has_header_function(self) -> bool:
        return _is_function(self.headers)


def _is_function(value: Function) -> bool:
    # A header line such as "Authorization: Bearer ..." must not be quoted as a missing module.
    return callable(value) or (isinstance(value, str) and bool(re.fullmatch(r"\S+:[\w.]+", value)))


def _is_table_of_text(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(s, str) for s in (*value, *value.values()))


def _is_private(url: str) -> bool:
    """Whether nobody on the network can read what is sent there."""
    parts = urlsplit(url)
    if parts.scheme == "https" or parts.hostname == "localhost":
        return True
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def check_review(review: Function, words: tuple[str, ...]) -> None:
    if not (review in words or callable(review) or (isinstance(review, str) and ":" in review)):
        choices = ", ".join(f'"{word}"' for word in words)
        raise ValueError(f'review must be {choices} or "module:function", not {review!r}')
