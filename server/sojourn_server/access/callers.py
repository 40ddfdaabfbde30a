"""Who a token stands for, by one generation of the config."""

from typing import TYPE_CHECKING, NamedTuple

from sojourn_server.access import reach, tokens
from sojourn_server.access.tokens import Grant
from sojourn_server.config import Config, faults
from sojourn_server.core.authority import EVERY_SCOPE, Actor
from sojourn_server.errors import Code, Fault, StartupError

if TYPE_CHECKING:
    from sojourn_server.access.jwts import Jwts


class Caller(NamedTuple):
    actor: Actor
    grant: Grant
    verifier: "Jwts | None" = None


class Callers:
    def __init__(self, config: Config, earlier: "Callers | None" = None) -> None:
        """Raises StartupError."""
        self.config = config
        grants = tokens.configured_grants(config)
        self._configured = {digest: self._caller(grant) for digest, grant in grants.items()}
        is_open = not (config.tokens or config.jwt)
        self._anyone = self._caller(Grant("default", "", EVERY_SCOPE)) if is_open else None
        self.jwts: Jwts | None = None
        if config.jwt:
            # The cryptography library is slow to import, so only those who use it wait.
            from sojourn_server.access import jwts

            for agent in config.jwt.user_agents or ():
                with faults.apart():
                    if config.agents and agent not in config.agents:
                        raise StartupError(f"jwt.user_agents: there is no [agents.{agent}] section")
            before = earlier.jwts if earlier else None
            with faults.apart():
                now = jwts.Jwts(config, config.jwt, before)
                self.jwts = before if before and before.basis == now.basis else now

    async def identify(self, authorization: str) -> Caller:
        if self._anyone:
            return self._anyone
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() == "bearer":
            if caller := self._configured.get(tokens.digest(secret := secret.strip())):
                return caller
            if self.jwts:
                return self._caller(await self.jwts.verify(secret), self.jwts)
        raise tokens.unauthenticated()

    async def confirm(self, authorization: str, before: Caller) -> Caller:
        """Raises unless a caller whom an earlier generation let in may still do all the same."""
        try:
            if before.verifier and before.verifier is self.jwts:
                now = self._caller(before.grant, before.verifier)
            else:
                now = await self.identify(authorization)
        except Fault as fault:
            if fault.code == Code.UNAVAILABLE or fault.reason == "TOKEN_EXPIRED":
                raise
            raise tokens.revoked() from None
        if not _covers(now.actor, before.actor):
            raise tokens.narrowed()
        return now._replace(actor=before.actor)

    def _caller(self, grant: Grant, verifier: "Jwts | None" = None) -> Caller:
        scopes = frozenset(grant.scopes)
        if "admin" in scopes and not self.config.has_many_tenants:
            # The only tenant's admin is the admin of the whole server.
            scopes |= {"operate"}
        agents = None if grant.agents is None else frozenset(grant.agents)
        successors = reach.successors(self.config, agents or frozenset())
        actor = Actor(
            grant.tenant,
            grant.name,
            scopes,
            agents,
            successors,
            grant.session_id,
            owner=grant.owner,
        )
        return Caller(actor, grant, verifier)


def _covers(now: Actor, before: Actor) -> bool:
    def who(actor: Actor) -> tuple[str, ...]:
        return actor.tenant, actor.name, actor.owner, actor.session_id

    if who(now) != who(before) or not now.scopes >= before.scopes:
        return False
    if now.agents is None or before.agents is None:
        return now.agents is None
    return now.agents >= before.agents and now.successors >= before.successors
