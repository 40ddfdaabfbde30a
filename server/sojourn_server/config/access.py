"""The [tls], [tokens.NAME], [jwt], [tenant_defaults] and [tenants.NAME] sections."""

import math
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

from sojourn.hosts import is_loopback
from sojourn_server.config.agents import Tokens
from sojourn_server.config.fields import Count, CountOrZero, Seconds, Section
from sojourn_server.config.prices import Dollars

DEFAULT_STORED_BYTES = 10_000_000_000
"""What each tenant may store, where a server has several."""
USER_PART = 0.25
# An end user has these where the tenant has no limit to take a part of.
_USER_RATE, _USER_BURST, _USER_PLACES = 100, 1000, 100
USER_STORED_BYTES = 1_000_000_000
Scope = Literal["chat", "review", "configure", "admin", "operate", "work", "user"]
JwtScope = Literal["user", "chat", "review", "configure", "admin"]
"""Power over other tenants is for the server's own config to give."""
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Tls(Section, frozen=True):
    """Paths of PEM files."""

    certificate: str
    key: str
    # If this is set, clients must show a certificate that this authority has signed.
    client_ca: str = ""
    # Other nodes' certificates are checked against this. The default is `client_ca`, or else
    # `certificate` itself, which suits nodes that share one certificate.
    node_ca: str = ""


class Token(Section, frozen=True):
    token_env: str = ""
    tenant: Name = "default"
    scopes: tuple[Scope, ...] = ("chat",)
    agents: tuple[str, ...] | None = None  # None allows every agent.
    # Unlike a variable, a file can be changed while the server runs.
    token_file: str = ""

    def __post_init__(self) -> None:
        if bool(self.token_env) == bool(self.token_file):
            raise ValueError("give either token_env or token_file")
        if "user" in self.scopes:
            raise ValueError('the scope "user" is for JWTs, which say who the user is')


class Jwt(Section, frozen=True):
    issuer: Name
    audience: Name
    # The issuer's public keys are read from this URL or file.
    jwks: Annotated[str, msgspec.Meta(min_length=1)]
    keys_max_age: Seconds = 300
    # However many tokens name unknown keys, the keys are read no more often than this.
    keys_min_age: Seconds = 10
    tenant_claim: Name = "tenant"
    audience_claim: Name = "aud"
    owner_claim: Name = "sub"
    scopes_claim: Name | tuple[Name, ...] = ("scope", "scp")
    agents_claim: Name = "agents"
    session_claim: Name = "session"
    # Tokens without the tenant claim get this tenant. If it is unset, they are refused.
    default_tenant: Name | None = None
    # This says what each of the provider's own scopes, roles or groups stands for.
    scopes: dict[Name, tuple[JwtScope, ...]] = {}  # noqa: RUF012
    # A token gets these if none of its names stands for a scope.
    default_scopes: tuple[JwtScope, ...] = ()
    # End users can create sessions of these agents only. None allows every agent.
    user_agents: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.jwks_is_url:
            url = urlsplit(self.jwks)
            local = url.scheme == "http" and is_loopback(url.hostname or "")
            if not (url.hostname and (url.scheme == "https" or local)):
                raise ValueError("jwks must be a file, an https URL, or an http URL on loopback")

    @property
    def jwks_is_url(self) -> bool:
        return "://" in self.jwks


class Limits(Section, frozen=True):
    """What one tenant may use of one node, or of the store.

    0 is no limit, and None takes the default.
    """

    requests_per_second: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    request_burst: Count | None = None
    max_streams: CountOrZero | None = None
    max_running_turns: CountOrZero | None = None
    user_requests_per_second: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    user_request_burst: Count | None = None
    user_max_streams: CountOrZero | None = None
    user_max_running_turns: CountOrZero | None = None
    user_max_memory_mib: CountOrZero | None = None
    user_max_stored_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None
    max_memory_mib: CountOrZero | None = None
    tokens_per_period: Tokens | None = None
    token_period: Seconds | None = None
    cost_per_period: Dollars | None = None
    owner_cost_per_period: Dollars | None = None
    cost_period: Literal["day", "month"] | None = None
    max_stored_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**62)] | None = None

    def over(self, defaults: "Limits") -> "Limits":
        given = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        return msgspec.structs.replace(defaults, **given)

    @property
    def burst(self) -> float:
        return self.request_burst or max(self.requests_per_second or 0, 1)

    def of_one_user(self) -> "Limits":
        """What each of the tenant's end users may use: by default, a part of the tenant's own."""
        rate, burst = self.user_requests_per_second, self.user_request_burst
        if rate is None and self.requests_per_second:
            rate = self.requests_per_second * USER_PART
            burst = burst or math.ceil(self.burst * USER_PART)
        elif rate is None:
            rate, burst = _USER_RATE, burst or _USER_BURST
        return Limits(
            requests_per_second=rate,
            request_burst=burst,
            max_streams=_part(self.user_max_streams, self.max_streams),
            max_running_turns=_part(self.user_max_running_turns, self.max_running_turns),
        )


def _part(given: int | None, of_tenant: int | None) -> int:
    if given is not None:
        return given
    return math.ceil(of_tenant * USER_PART) if of_tenant else _USER_PLACES
