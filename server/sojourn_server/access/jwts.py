"""Turns a JWT from the identity provider into a grant."""

import time
from typing import Any, get_args

import jwt

from sojourn_server.access.keys import ALGORITHMS, Keys
from sojourn_server.access.tokens import Grant, expired, unauthenticated
from sojourn_server.config import Config, files
from sojourn_server.config.access import Jwt, JwtScope
from sojourn_server.core.checks import MAX_NAME_CHARS
from sojourn_server.errors import Code, Fault
from sojourn_server.text import valid

# The issuer's clock may be this many seconds ahead.
_CLOCK_SKEW = 60
# A timer cannot hold every number that JSON can.
_LATEST_EXPIRY = 2**40
_BARE = {scope: (scope,) for scope in get_args(JwtScope)}
_MEANINGS = {"user": ("user",)} | {f"sojourn:{scope}": (scope,) for scope in get_args(JwtScope)}
_ABSENT = object()


class Jwts:
    def __init__(self, config: Config, settings: Jwt, earlier: "Jwts | None" = None) -> None:
        self._settings = settings
        file = None if settings.jwks_is_url else files.noted(config.path(settings.jwks))
        self.basis = settings, file and files.stamp(file)
        """Two with the same basis make the same of every token."""
        self._usual_audience = settings.audience_claim == "aud"
        claims = settings.scopes_claim
        self._scopes_claims = (claims,) if isinstance(claims, str) else claims
        # Settings for a provider's own names show that its "admin" need not be this server's.
        has_own_names = settings.scopes or settings.default_scopes
        self._meanings = _MEANINGS | (settings.scopes if has_own_names else _BARE)
        self.keys: Keys = Keys(settings, file, earlier.keys if earlier else None)

    async def verify(self, token: str) -> Grant:
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, UnicodeError):
            raise unauthenticated() from None
        if header.get("alg") not in ALGORITHMS:
            raise _refused(f"its algorithm is not one of {', '.join(ALGORITHMS)}")
        if (key := await self.keys.find(header.get("kid"))) is None:
            raise _refused("the identity provider does not list its key")
        try:
            claims = jwt.decode(
                token,
                key,
                algorithms=[key.algorithm_name],
                issuer=self._settings.issuer,
                audience=self._settings.audience,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp", "iss"], "verify_aud": self._usual_audience},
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
        if not self._usual_audience and settings.audience not in (
            _names(claims, settings.audience_claim) or ()
        ):
            raise _refused(f'its "{settings.audience_claim}" claim does not name this audience')
        if not (tenant := _name(claims, settings.tenant_claim) or settings.default_tenant):
            raise _refused(f'it lacks the "{settings.tenant_claim}" claim')
        session_id = _name(claims, settings.session_claim)
        scopes = self._scopes(claims, one_session=bool(session_id))
        owner = self._owner(claims) if "user" in scopes else ""
        if owner or session_id:
            # An end user is nothing else, whatever more the token says.
            scopes = {"user"} if scopes & {"user", "chat"} else set()
        return Grant(
            tenant,
            _name(claims, "sub") or owner or "jwt",
            scopes,
            _names(claims, settings.agents_claim),
            session_id,
            min(int(claims["exp"]), _LATEST_EXPIRY),
            owner,
        )

    def _scopes(self, claims: dict[str, Any], *, one_session: bool) -> set[str]:
        given = [names for c in self._scopes_claims if (names := _names(claims, c)) is not None]
        names = set[str]().union(*given)
        if scopes := {scope for name in names for scope in self._meanings.get(name, ())}:
            return set(scopes)
        if one_session and (not given or "chat" in names):
            # The claim itself says what the token is for, and it opens no more than that session.
            return {"chat"}
        if not self._settings.default_scopes:
            message = (
                "none of the token's scopes or roles stands for a scope of this server: "
                "its config needs them in [jwt.scopes], or needs default_scopes"
            )
            raise Fault(Code.PERMISSION_DENIED, "MISSING_SCOPE", message)
        return set(self._settings.default_scopes)

    def _owner(self, claims: dict[str, Any]) -> str:
        claim = self._settings.owner_claim
        if not (owner := _name(claims, claim)):
            raise _refused(f'it lacks the "{claim}" claim, which says who the user is')
        # Anyone can sign up with the address or the number of another.
        if claims.get(f"{claim}_verified", True) not in (True, "true"):
            raise _refused(f'its "{claim}" is not verified')
        return owner


def _find(claims: dict[str, Any], claim: str) -> object:
    """Dots lead into objects. A name such as a URL holds dots too, so the longest goes first."""
    name = claim
    while name and name not in claims:
        name = name.rpartition(".")[0]
    if not name:
        return _ABSENT
    if name == claim:
        return claims[name]
    if not isinstance(claims[name], dict):
        raise _refused(f'its "{name}" claim must be an object')
    return _find(claims[name], claim[len(name) + 1 :])


def _name(claims: dict[str, Any], claim: str) -> str:
    if (name := _find(claims, claim)) is _ABSENT:
        return ""
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS and name.isprintable()):
        raise _refused(f'its "{claim}" claim must be 1 to {MAX_NAME_CHARS} printable characters')
    return name


def _names(claims: dict[str, Any], claim: str) -> set[str] | None:
    if (value := _find(claims, claim)) is _ABSENT:
        return None
    names = value.split() if isinstance(value, str) else value
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise _refused(f'its "{claim}" claim must be a list of names, or names between spaces')
    return set(names)


def _refused(problem: str) -> Fault:
    return unauthenticated(f"the token is refused: {problem}")
