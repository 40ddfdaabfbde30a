"""The checkers notice a move that repeats something."""

from sojourn_server.core.workflows import reconciling, steps
from tests.simulation.breaking import each_case, expect, swap

BROKEN = {
    "delegation and workflows": [
        (reconciling, "ask", steps._enter, "a lost participant's work begins again unasked"),
    ],
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_move(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)
