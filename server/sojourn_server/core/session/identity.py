"""Keeps a client from joining a session that is not the one that it described."""

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.text import quoted


def check(session_id: str, state: State, expected: pb.SessionIdentity) -> None:
    """The refusal repeats only what the client sent, so that it tells nothing of the session."""
    if difference := _difference(state, expected):
        message = (
            f"the session {quoted(session_id)} exists, and {difference}: "
            "use another id, or give the id alone to join it as it is"
        )
        raise Fault(Code.FAILED_PRECONDITION, "SESSION_MISMATCH", message)


def _difference(state: State, expected: pb.SessionIdentity) -> str | None:
    if expected.owner not in ("", state.owner):
        return f"its owner is not {quoted(expected.owner)}"
    for key, value in expected.metadata.items():
        if state.metadata.get(key) != value:
            return f"its label {quoted(key)} is not {quoted(value)}"
    if expected.agent not in ("", state.agent.name, *state.earlier_agents):
        return f"its agent has never been {quoted(expected.agent)}"
    return None
