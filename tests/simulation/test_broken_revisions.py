"""Cores that follow the config too little, too soon or too far are caught."""

from sojourn_server.core import overrides
from sojourn_server.core.calls import lost_tools
from sojourn_server.core.policy import Policy
from sojourn_server.core.session import following, spec
from sojourn_server.core.turn import progress
from tests.simulation.breaking import each_case, expect, swap


def _at_every_move(draft, advance=progress.advance_turn):
    following.catch_up(draft)
    advance(draft)


def _unrestricted(policy, agent, restrictions):
    overrides.carry(agent, present := spec.present(policy, agent.name))
    return present


BROKEN = {
    "plain": [
        (following, "catch_up", lambda draft: None, "starts with an old revision"),
        (progress, "advance_turn", _at_every_move, "a turn under way was altered"),
        (Policy, "follows", lambda *_: True, "a pinned session followed"),
        (overrides, "carry", overrides.carry_additions, "an override was lost"),
        (following, "revised", _unrestricted, "a limit is neither|a tool was"),
        (lost_tools, "end_their_reviews", lambda draft: None, "a tool that has gone"),
    ],
    "delegation": [(overrides, "carry_pin", lambda *_: None, "undid a pin|child is not pinned")],
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_revision(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)
