"""Each of these cores mishandles a tree's budget, and is caught."""

from sojourn_server.core.delegation import allowances, grants
from tests.simulation.breaking import each_case, expect, swap


def _refusing_at_once(funds, need):
    return [] if funds.covers(need) else list(need)


def _keeping_everything(state, policy, link, request=grants.request):
    return request(state, policy, link)[0], link.share.returned


def _forgetting_the_holders(children, left):
    return allowances.Limit(left, dict(left))


def _asking_for_one_part(state, policy, link, request=grants.request):
    """A subagent needs both parts, so the child gives back each as it asks for the other."""
    wanted, returned = request(state, policy, link)
    if len(wanted) > 1:
        free = allowances.funds_of(state, policy).share.free
        lacking = min(wanted, key=lambda part: free[part] - wanted[part])
        wanted = {lacking: wanted[lacking]}
    return wanted, returned


BROKEN = {
    "tight delegation": [
        (allowances.Funds, "spent", _refusing_at_once, "refused while there are"),
        (allowances.Limit, "shared_with", staticmethod(_forgetting_the_holders), "are given than"),
        (allowances, "lacks_tokens", lambda *_: False, "tokens that are another's"),
        (grants, "request", _keeping_everything, "askers wait for each other|is stuck"),
        (grants, "request", _asking_for_one_part, "the asking never ends"),
        (grants, "answer_requests", lambda _: None, "askers wait for each other|is stuck"),
    ],
}


@each_case(BROKEN)
def test_the_checkers_notice_a_broken_budget(monkeypatch, kind, owner, name, broken, complaint):
    swap(monkeypatch, owner, name, broken)
    expect(kind, complaint)
