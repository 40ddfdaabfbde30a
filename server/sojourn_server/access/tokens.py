"""What a bearer token grants, and the tokens that the config lists."""

import hashlib
import math
import os
from collections.abc import Collection
from typing import NamedTuple

from sojourn_server.config import Config, faults
from sojourn_server.config.access import Token
from sojourn_server.config.credentials import read_secret
from sojourn_server.errors import Code, Fault, StartupError


class Grant(NamedTuple):
    tenant: str
    name: str
    scopes: Collection[str]
    agents: Collection[str] | None = None
    """None allows all."""
    session_id: str = ""
    """Where set, the only session that the token reaches."""
    expiry: float = math.inf
    """In seconds since the epoch."""
    owner: str = ""
    """Where set, the end user whose sessions alone it reaches."""


def unauthenticated(message: str = 'send a valid token as "authorization: Bearer TOKEN"') -> Fault:
    return Fault(Code.UNAUTHENTICATED, "UNAUTHENTICATED", message)


def expired() -> Fault:
    return Fault(Code.UNAUTHENTICATED, "TOKEN_EXPIRED", "the token has expired: get a new one")


def digest(secret: str) -> bytes:
    """Tokens are looked up by this, so that the time it takes says nothing of them."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def revoked() -> Fault:
    return Fault(Code.UNAUTHENTICATED, "TOKEN_REVOKED", "the server no longer accepts the token")


def narrowed() -> Fault:
    message = "what the token allows has changed: connect again"
    return Fault(Code.UNAVAILABLE, "TOKEN_CHANGED", message)


def configured_grants(config: Config) -> dict[bytes, Grant]:
    grants: dict[bytes, Grant] = {}
    for name, token in config.tokens.items():
        for agent in token.agents or ():
            with faults.apart():
                # A server that is only for reading has no agents at all.
                if config.agents and agent not in config.agents:
                    raise StartupError(f"tokens.{name}: there is no [agents.{agent}] section")
        with faults.apart():
            secret = _secret(config, f"tokens.{name}", token)
            grant = Grant(token.tenant, name, token.scopes, token.agents)
            if (first := grants.setdefault(digest(secret), grant)) is not grant:
                raise StartupError(f"tokens.{name} and tokens.{first.name} have the same value")
    return grants


def has_secret(config: Config, token: Token) -> bool:
    if token.token_file:
        return os.access(config.path(token.token_file), os.R_OK)
    return bool(os.environ.get(token.token_env))


def _secret(config: Config, place: str, token: Token) -> str:
    path = config.path(token.token_file) if token.token_file else None
    try:
        secret = read_secret("token", token.token_env, path)
    except StartupError as error:
        raise StartupError(f"{place}: {error}") from None
    if not (secret.isascii() and secret.isprintable()):
        raise StartupError(f"{place}: a header can only carry printable ASCII")
    return secret
