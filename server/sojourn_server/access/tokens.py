"""What a bearer token grants, and the tokens that the config lists."""

import hashlib
import math
import os
from collections.abc import Collection
from typing import NamedTuple

from sojourn_server.config import Config, faults, files
from sojourn_server.config.access import Token
from sojourn_server.errors import Code, Fault, StartupError

_MAX_FILE_BYTES = 8192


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
    """Neither key's value is shown, since a token may have been put there by mistake."""
    if token.token_file:
        try:
            with files.noted(config.path(token.token_file)).open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", "it is no path")
            raise StartupError(f"{place}: its token_file cannot be read: {cause}") from None
        secret = data.decode("utf-8-sig", errors="replace").strip()
        if not secret or len(data) > _MAX_FILE_BYTES:
            raise StartupError(f"{place}: its token_file must hold 1 to {_MAX_FILE_BYTES} bytes")
    elif not (secret := os.environ.get(token.token_env, "").strip()):
        shown = f" {token.token_env}" if token.token_env.isupper() else " that token_env names"
        raise StartupError(f"{place}: the variable{shown} is not set")
    if not (secret.isascii() and secret.isprintable()):
        raise StartupError(f"{place}: a header can only carry printable ASCII")
    return secret
