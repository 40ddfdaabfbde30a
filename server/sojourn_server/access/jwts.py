"""Turns a JWT from the identity provider into a grant."""

import time
from typing import Any

import jwt

from sojourn_server.access.keys import ALGORITHMS, Keys
from sojourn_server.access.tokens import Grant, expired, unauthenticated
from sojourn_server.config import Config
from sojourn_server.config.access import Jwt
from sojourn_server.core.checks import MAX_NAME_CHARS
from sojourn_server.errors import Fault
from sojourn_server.text import valid

# The issuer's clock may be this many seconds ahead.
_CLOCK_SKEW = 60
# A timer cannot hold every number that JSON can.
_LATEST_EXPIRY = 2**40


class Jwts:
    def __init__(self, config: Config, settings: Jwt) -> None:
        self._settings = settings
        self._keys = Keys(settings, None if settings.jwks_is_url else config.path(settings.jwks))

    async def verify(self, token: str) -> Grant:
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, UnicodeError):
            raise unauthenticated() from None
        if header.get("alg") not in ALGORITHMS:
            raise _refused(f"its algorithm is not one of {', '.join(ALGORITHMS)}")
        if (key := await self._keys.find(header.get("kid"))) is None:
            raise _refused("the identity provider does not list its key")
        try:
            claims = jwt.decode(
                token,
                key,
                algorithms=[key.algorithm_name],
                issuer=self._settings.issuer,
                audience=self._settings.audience,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp", "iss", "aud"]},
            )
        except jwt.ExpiredSignatureError:
            raise expired() from None
        except jwt.PyJWTError as error:
            raise _refused(valid(str(error))) from None
        if (grant := self._grant(claims)).expiry <= time.time():
            raise expired()
        return grant

    def _grant(self, claims: dict[str, Any]) -> Grant:
        """A claim that is there but malformed refuses the token: it must never widen it."""
        settings = self._settings
        if not (tenant := _name(claims, settings.tenant_claim) or settings.default_tenant):
            raise _refused(f'it lacks the "{settings.tenant_claim}" claim')
        scopes = _names(claims, settings.scopes_claim)
        return Grant(
            tenant,
            _name(claims, "sub"),
            # Power over other tenants is for the server's own config to give.
            {"chat"} if scopes is None else scopes - {"operate", "work"},
            _names(claims, settings.agents_claim),
            _name(claims, settings.session_claim),
            min(int(claims["exp"]), _LATEST_EXPIRY),
        )


def _name(claims: dict[str, Any], claim: str) -> str:
    if claim not in claims:
        return ""
    name = claims[claim]
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
        raise _refused(f'its "{claim}" claim must be 1 to {MAX_NAME_CHARS} printable characters')
    return name


def _names(claims: dict[str, Any], claim: str) -> set[str] | None:
    if claim not in claims:
        return None
    names = claims[claim].split() if isinstance(claims[claim], str) else claims[claim]
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise _refused(f'its "{claim}" claim must be a list of names, or names between spaces')
    return set(names)


def _refused(problem: str) -> Fault:
    return unauthenticated(f"the token is refused: {problem}")
