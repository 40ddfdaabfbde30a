"""Who a request is from, and what their token allows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from sojourn import v1 as pb
from sojourn_server.config.access import Scope
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, not_found
from sojourn_server.text import quoted

EVERY_SCOPE: tuple[Scope, ...] = get_args(Scope)
# These choose among what the agent has. Every other option changes what it is or trusts.
_CHAT_OPTIONS = frozenset({"allow_tools", "deny_tools", "skills"})


@dataclass(frozen=True, slots=True)
class Actor:
    tenant: str
    name: str
    scopes: frozenset[str]
    agents: frozenset[str] | None = None
    """The agents that it may set to work. None allows all."""
    successors: frozenset[str] = frozenset()
    """Those agents and all that they can hand off to, since the session stays the actor's."""
    session_id: str = ""
    """Where set, the only session that it reaches."""
    traceparent: str = ""
    owner: str = ""
    """Where set, the end user whose sessions alone it reaches."""

    @property
    def is_end_user(self) -> bool:
        """An end user has no scope but `user`, and gets the conversation view."""
        return bool(self.owner or self.session_id)

    @property
    def user(self) -> str:
        """Whose share it uses, or "". A token that names only a session is a user of its own."""
        if not self.is_end_user:
            return ""
        return user_name(self.tenant, self.owner, self.session_id)

    def require(self, what: str, *any_of: str) -> None:
        if self.scopes.isdisjoint(any_of):
            message = f"{what} needs a token with the scope {' or '.join(any_of)}"
            if self.is_end_user:
                message += ", and an end user's has no scope but user"
            raise Fault(Code.PERMISSION_DENIED, "MISSING_SCOPE", message)

    def check_options(self, options: pb.TurnOptions) -> None:
        for field, _ in () if "configure" in self.scopes else options.ListFields():
            sets_nothing = field.name == "profile" and not options.profile.ByteSize()
            if field.name not in _CHAT_OPTIONS and not sets_nothing:
                self.require(f"setting a turn's {field.name}", "configure")

    def check_agents(self, names: Iterable[str]) -> None:
        for name in names:
            if self.agents is not None and name not in self.agents:
                raise beyond_token(f"this token is not for the agent {quoted(name)}")

    def reaches(self, state: State) -> bool:
        if self.is_shut_out(state.owner, is_child=state.born_under is not None):
            return False
        if self.agents is None:
            return True
        if state.workflow is None:
            return state.agent.name in self.successors
        names = [spec.name for spec in state.flow.definition.participants.values()]
        return bool(names) and self.agents.issuperset(names)

    def reaches_listed(self, agent: str) -> bool:
        """As `reaches`, from the `agent` of a session's listing."""
        if self.agents is None:
            return True
        own, *participants = agent.split("\n")
        return self.agents.issuperset(participants) if participants else own in self.successors

    def is_shut_out(self, owner: str, *, is_child: bool) -> bool:
        """Whether it is an end user, and a session with this origin is not their conversation."""
        return self.is_end_user and (is_child or self.owner not in ("", owner))

    def check_reach(self, session_id: str, state: State) -> None:
        """This is asked again for each command.

        A session's agent can change, and another may have taken its id since the gate looked.
        """
        if self.is_shut_out(state.owner, is_child=state.born_under is not None):
            raise not_found(session_id)
        if fault := self.has_lost(state):
            raise fault

    def has_lost(self, state: State) -> Fault | None:
        """Why it may no longer follow a session that it has reached."""
        if self.agents is None or self.reaches(state):
            return None
        return beyond_token("the session has passed to an agent that this token is not for")


def user_name(tenant: str, owner: str, session_id: str = "") -> str:
    return f"{tenant}\0{owner}" if owner or not session_id else f"{tenant}\0\0{session_id}"


def beyond_token(message: str) -> Fault:
    return Fault(Code.PERMISSION_DENIED, "TOKEN_RESTRICTED", message)
