"""The checkers notice a move that repeats something."""

from sojourn_server.core.calls.idempotency import keys_in_use
from sojourn_server.core.delegation import pauses, ties
from sojourn_server.core.workflows import reconciling, steps
from tests.simulation.breaking import each_case, expect, swap
from tests.simulation.travels import KIND, Travels

BROKEN = {
    "delegation and workflows": [
        (reconciling, "ask", steps._enter, "a lost participant's work begins again unasked"),
    ],
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_move(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)


def _only_open_calls(tenant, session_id, state):
    """It drops the key of a step that is between two attempts, or awaits a retry."""
    running = {f"step {call.step}" for call in state.open_calls}
    keys = keys_in_use(tenant, session_id, state)
    return {name: key for name, key in keys.items() if name in running or " " not in name}


BROKEN_ON_THE_WAY = {
    KIND: [
        (ties, "keys_in_use", lambda *_: {}, "a call runs again under a new key"),
        (ties, "keys_in_use", _only_open_calls, "a step runs again under a new key"),
        (pauses, "pass_on", lambda _: None, "work begins that the export of a paused session"),
    ],
}


@each_case(BROKEN_ON_THE_WAY)
def test_a_few_travels_notice_a_broken_move(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint, Travels, seeds=40)
