"""What a bearer token grants, and the tokens that the config lists."""

import hashlib
import math
import os
from collections.abc import Collection
from typing import NamedTuple

from sojourn_server.config import Config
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


def configured_grants(config: Config) -> dict[bytes, Grant]:
    grants: dict[bytes, Grant] = {}
    for name, token in config.tokens.items():
        if not (secret := os.environ.get(token.token_env, "").strip()):
            # The value of token_env is not shown: a token may have been put there by mistake.
            shown = f" {token.token_env}" if token.token_env.isupper() else " that token_env names"
            raise StartupError(f"tokens.{name}: the variable{shown} is not set")
        if not (secret.isascii() and secret.isprintable()):
            raise StartupError(f"tokens.{name}: a header can only carry printable ASCII")
        for agent in token.agents or ():
            # A server that is only for reading has no agents at all.
            if config.agents and agent not in config.agents:
                raise StartupError(f"tokens.{name}: there is no [agents.{agent}] section")
        grant = Grant(token.tenant, name, token.scopes, token.agents)
        if (first := grants.setdefault(digest(secret), grant)) is not grant:
            raise StartupError(f"tokens.{name} and tokens.{first.name} have the same value")
    return grants
