"""Budgets that several sessions spend from: a session, its children and its forks.

No one journal holds all that such a family has spent, so the store keeps a sum for each budget.
Each round is told the sums, and its commit adds to them. A session with no budget has no sum.
"""

import hashlib
import operator
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.core.facts import Lookup
from sojourn_server.core.policy import Policy
from sojourn_server.core.restrictions import BUDGETS, limits_of, set_limits
from sojourn_server.core.state import State
from sojourn_server.core.units import add_usage, subtract_usage, total_usage
from sojourn_server.errors import Code

_budgets_of = operator.attrgetter(*BUDGETS)


class Charge(NamedTuple):
    """What a round adds to the sum of one budget."""

    budget_id: str
    ceilings: pb.AgentSpec
    cost: pb.Usage
    opening: pb.Usage | None
    """For a budget with no sum yet, what was spent before it applied. Only the first counts."""


def own_id(session_id: str, state: State) -> str:
    identity = f"{session_id}\0{state.created_ms}"
    return state.budget_id or hashlib.sha256(identity.encode()).hexdigest()[:24]


def _setters(state: State, policy: Policy) -> tuple[object, ...]:
    """The pinned budgets and the live ones both bind."""
    if state.runs_workflow:
        # A workflow does not work as its session's agent, so only a client can give it a budget.
        return (state.restrictions.overrides,)
    return state.agent, policy.config.agents.get(state.agent.name)


def own_ceilings(state: State, policy: Policy) -> pb.AgentSpec:
    setters = _setters(state, policy)
    found = {name: [n for each in setters if (n := getattr(each, name, 0)) > 0] for name in BUDGETS}
    ceilings = pb.AgentSpec()
    set_limits(ceilings, {name: min(each, default=0) for name, each in found.items()})
    return ceilings


def limit_money(state: State, policy: Policy) -> bool:
    """Whether a budget in money binds the session, so that each of its calls needs a price."""
    setters = *_setters(state, policy), *state.restrictions.budgets.values()
    return any(getattr(each, "max_session_cost", 0) for each in setters)


def drawn_on(session_id: str, state: State, policy: Policy) -> list[str]:
    """The budgets that the session's model calls count against, now or after a handoff."""
    ids, agent = list(state.restrictions.budgets), state.agent
    if state.last_seq and (agent.name in policy.budgeted_agents or any(_budgets_of(agent))):
        ids.append(own_id(session_id, state))
    return ids


def to_look_up(session_id: str, lookup: Lookup, policy: Policy) -> set[str]:
    return {*drawn_on(session_id, lookup.state, policy), *lookup.budget_ids}


def spent(state: State, stored: pb.Usage | None) -> pb.Usage:
    """What is gone of the session's own budget. The sum lacks what was spent with no budget."""
    known = add_usage(state.usage, state.spent_elsewhere)
    return add_usage(known, subtract_usage(stored or pb.Usage(), known))


def exhausted(draft: Draft) -> pb.Failure | None:
    """Why the session may ask no model any more."""
    state, policy = draft.state, draft.policy
    for budget_id in drawn_on(draft.session_id, state, policy):
        usage = add_usage(draft.facts.budgets.get(budget_id) or pb.Usage(), _cost(draft))
        if budget_id in state.restrictions.budgets:
            failure = reached(state.restrictions.budgets[budget_id], usage)
        else:
            failure = reached(own_ceilings(state, policy), spent(state, usage))
        if failure:
            return failure
    return None


def reached(ceilings: pb.AgentSpec, usage: pb.Usage) -> pb.Failure | None:
    for name, most in limits_of(ceilings).items():
        if name in BUDGETS and BUDGETS[name](usage) >= most:
            message = f"the session and those that share its budget reached {name}, {most}"
            code = Code.RESOURCE_EXHAUSTED
            return pb.Failure(code=code, reason="SESSION_BUDGET", message=message)
    return None


def _cost(draft: Draft) -> pb.Usage:
    return total_usage(cost for _, cost in draft.costs)


def charges(draft: Draft) -> list[Charge]:
    """One for each budget that the round was told of, and that the session still draws on."""
    if not (sums := draft.facts.budgets):
        return []
    state, cost = draft.state, _cost(draft)
    above = state.restrictions.budgets
    found = [Charge(each, above[each], cost, None) for each in sorted(sums) if each in above]
    if (own := own_id(draft.session_id, state)) in sums:
        opening = None if sums[own] else subtract_usage(spent(state, None), cost)
        found.append(Charge(own, own_ceilings(state, draft.policy), cost, opening))
    return found
