"""The keys by which a tool's service can tell a repeat. An import keeps those of begun work."""

import hashlib

from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.state import State


def name_of(call: OpenCall) -> str:
    """Every attempt and retry of a step stands for the same effect."""
    return f"step {call.step}" if call.step else call.call.id


def key_of(tenant: str, session_id: str, state: State, name: str) -> str:
    # The time of creation tells apart sessions that had one id in different stores.
    identity = f"{tenant}\0{session_id}\0{state.created_ms}\0{name}"
    return state.imported_keys.get(name) or hashlib.sha256(identity.encode()).hexdigest()[:32]


def keys_in_use(tenant: str, session_id: str, state: State) -> dict[str, str]:
    """By name, the keys of the calls and the steps that have begun, and may run again."""
    names = [name_of(call) for call in state.open_calls]
    for step in state.workflow.steps.values() if state.workflow else ():
        is_call = step.attempts and not step.attempts[-1].child_session_id
        names += [f"step {step.name}"] if is_call and (step.failure or not step.finished) else []
    return {name: key_of(tenant, session_id, state, name) for name in names}
