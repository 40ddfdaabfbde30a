"""Budgets that several sessions spend from: a session, its children and its forks.

No one journal holds all that such a family has spent, so the store keeps a sum for each budget.
Each round is told the sums, and its commit adds to them. A session with no budget has no sum.
"""

import hashlib
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import Policy
from sojourn_server.core.restrictions import BUDGETS, limits_of, set_limits
from sojourn_server.core.state import State
from sojourn_server.core.units import add_usage, subtract_usage, total_usage
from sojourn_server.errors import Code


class Charge(NamedTuple):
    """What a round adds to the sum of one budget."""

    budget_id: str
    cost: pb.Usage
    opening: pb.Usage | None
    """For a budget with no sum yet, what was spent before it applied. Only the first counts."""


def own_id(session_id: str, state: State) -> str:
    identity = f"{session_id}\0{state.created_ms}"
    return state.budget_id or hashlib.sha256(identity.encode()).hexdigest()[:24]


def own_ceilings(state: State, policy: Policy) -> pb.AgentSpec:
    """The pinned budgets and the live ones both bind."""
    sources = state.agent, policy.config.agents.get(state.agent.name)
    found = {name: [getattr(source, name, 0) for source in sources] for name in BUDGETS}
    ceilings = pb.AgentSpec()
    set_limits(ceilings, {name: min(filter(None, each), default=0) for name, each in found.items()})
    return ceilings


def drawn_on(session_id: str, state: State, policy: Policy) -> list[str]:
    """The budgets that the session's model calls count against, now or after a handoff."""
    ids = list(state.restrictions.budgets)
    has_own = state.agent.name in policy.budgeted_agents
    if state.last_seq and (has_own or any(getattr(state.agent, name) for name in BUDGETS)):
        ids.append(own_id(session_id, state))
    return ids


def spent(state: State, stored: pb.Usage | None) -> pb.Usage:
    """What is gone of the session's own budget. The sum lacks what was spent with no budget."""
    known = add_usage(state.usage, state.spent_elsewhere)
    return add_usage(known, subtract_usage(stored or pb.Usage(), known))


def exhausted(draft: Draft) -> pb.Failure | None:
    """Why the session may ask no model any more."""
    if not (sums := draft.facts.budgets):
        return None
    state, fresh = draft.state, _round_cost(draft)
    own = own_id(draft.session_id, state)
    ceilings = {**state.restrictions.budgets, own: own_ceilings(state, draft.policy)}
    for budget_id, ceiling in ceilings.items():
        usage = add_usage(sums.get(budget_id) or pb.Usage(), fresh)
        usage = spent(state, usage) if budget_id == own else usage
        for name, most in limits_of(ceiling).items():
            if name in BUDGETS and BUDGETS[name](usage) >= most:
                whose = "the session" if budget_id == own else "a session above this one"
                message = f"{whose} reached {name}, {most}, with its children and forks"
                return pb.Failure(
                    code=Code.RESOURCE_EXHAUSTED, reason="SESSION_BUDGET", message=message
                )
    return None


def charges(draft: Draft) -> list[Charge]:
    if not draft.facts.budgets:
        return []
    cost, own = _round_cost(draft), own_id(draft.session_id, draft.state)
    before = subtract_usage(spent(draft.state, None), cost)
    # A fork's first round was told of the budgets of the journal that it copied.
    ids = {own, *draft.state.restrictions.budgets}
    return [
        Charge(budget_id, cost, before if stored is None and budget_id == own else None)
        for budget_id, stored in draft.facts.budgets.items()
        if budget_id in ids
    ]


def _round_cost(draft: Draft) -> pb.Usage:
    return total_usage(cost for _, cost in draft.costs)
