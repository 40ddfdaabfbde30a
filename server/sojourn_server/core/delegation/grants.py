"""Moves the budget to where it is needed, so that only a budget that is spent refuses work.

A child that runs out says in a report what it wants, and gives back all that it does not use. Its
parent grants the whole want, or says that the budget is spent, or waits for what others hold. If
its own share is too small, it asks its parent in turn.

Whoever asks holds nothing, so askers never wait for each other. Every grant lets a model call or a
subagent begin, so the asking ends.
"""

from sojourn import v1 as pb
from sojourn_server.core.delegation import allowances, orders
from sojourn_server.core.delegation.amounts import TOKENS, Amounts, allowance_of, plus
from sojourn_server.core.delegation.state import Link
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.turn.state import TurnPhase
from sojourn_server.slices import paced


def answer_requests(draft: Draft) -> None:
    """It comes before new work, so that children which have begun are the first to go on."""
    state = draft.state
    asking = {child_id: child for child_id, child in state.children.items() if child.wanted}
    known: dict[int, allowances.Funds] = {}
    for place, (child_id, child) in enumerate(paced(asking.items())):
        if (funds := known.get(child.payer)) is None:
            funds = known[child.payer] = allowances.funds_of(state, draft.policy, child.call_id)
        more: Amounts = {}
        if not (spent := funds.spent(child.wanted)):
            if not funds.covers(child.wanted):
                continue
            # One part is kept for those that have yet to run out.
            among = len(asking) - place + 1
            if child.call_id in state.background:
                among = max(among, allowances.BACKGROUND_PARTS)
            for part, least in child.wanted.items():
                more[part] = max(0, -child.left[part]) + funds.portion(part, among, least)
        grant = pb.Grant(total=allowance_of(plus(child.share.granted, more)), spent=spent)
        orders.give(draft, pb.Order(child_session_id=child_id, grant=grant))
        known.clear()


def request(state: State, policy: Policy, link: Link) -> tuple[Amounts, Amounts]:
    """What the session wants of its parent now, and all that it has returned once it says so."""
    needs = _needs(state, policy) if state.binding_link else ()
    if needs:
        funds = allowances.funds_of(state, policy)
        # No grant helps where the session's own limits are in the way.
        for need in sorted(needs, key=lambda each: (len(each), each.get(TOKENS, 0))):
            futile = funds.spent(need) or not all(limit.covers(need) for limit in funds.own)
            if not futile and not funds.share.covers(need):
                unused = {part: free for part, free in funds.share.free.items() if free > 0}
                wanted = {part: least for part, least in need.items() if part in funds.share.left}
                return wanted, plus(link.share.returned, unused)
    return {}, link.share.returned


def _needs(state: State, policy: Policy) -> list[Amounts]:
    """Those of its children that ask, or else its own. A grant for any of them would be used."""
    if asked := [child.wanted for child in state.children.values() if child.wanted]:
        return asked
    turn, agent = state.turn, policy.config.agents.get(state.agent.name)
    if agent is None or state.runs_workflow or turn.phase in (TurnPhase.REPLYING, TurnPhase.HELD):
        return []
    ready = (turn.calls[call_id] for call_id in state.ready_calls)
    call = next((call for call in ready if call.call.name in agent.delegates), None)
    if call and not allowances.limit_reached(state, policy, call):
        return [allowances.need_of_a_child(state)]
    if (state.ready_calls or not turn.calls) and allowances.lacks_tokens(state, policy):
        return [allowances.need_of_a_reply(state)]
    return []
