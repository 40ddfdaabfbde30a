"""A tree of sessions has one budget of tokens and one of subagents.

Each session is a machine of its own, so nothing can count for the whole tree. A parent instead
sets aside an allowance for each child, out of what it has left itself. What the child does not
use flows back when it ends, and `grants.py` brings more to one that runs out.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.config import Agent
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.delegation.amounts import (
    SUBAGENTS,
    TOKENS,
    Amounts,
    allowance_of,
    cost_of,
    minus,
)
from sojourn_server.core.delegation.state import Child, Link
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.turn import limits
from sojourn_server.core.units import subtract_usage

BACKGROUND_PARTS = 5
"""The conversation goes on beside a background call and may make more, so it keeps most."""


@dataclass(slots=True)
class Limit:
    left: Amounts
    """What is not known to be spent."""
    free: Amounts
    """What of that no child holds."""

    @classmethod
    def shared_with(cls, children: Iterable[Child], left: Amounts) -> "Limit":
        free = dict(left)
        for child in children:
            # Each start of a child visits all the others, and most have reported nothing yet.
            for part, held in (child.left if child.last_report else child.share.granted).items():
                if held > 0 and part in free:
                    free[part] -= held
        return cls(left, free)

    def covers(self, need: Amounts) -> bool:
        """Less than the need will do where it is the last of all, since no more can flow back."""
        return all(
            free >= need[part] or 0 < free == self.left[part]
            for part, free in self.free.items()
            if part in need
        )


@dataclass(slots=True)
class Funds:
    """All that binds one turn and the children that it pays for."""

    own: list[Limit]
    share: Limit
    refused: list[str]

    def covers(self, need: Amounts) -> bool:
        return all(limit.covers(need) for limit in (*self.own, self.share))

    def spent(self, need: Amounts) -> list[str]:
        """The parts of a need that can never be met."""
        return [
            part
            for part in need
            if part in self.refused or any(limit.left.get(part, 1) < 1 for limit in self.own)
        ]

    def free(self, part: str) -> int:
        return min(limit.free[part] for limit in (*self.own, self.share) if part in limit.free)

    def portion(self, part: str, among: int, least: int) -> int:
        free = max(0, self.free(part))
        return min(free, max(free // among, least))


def funds_of(state: State, policy: Policy, call_id: str = "") -> Funds:
    """Those of the active turn, or of the turn that sent this call to the background."""
    payer, turn, children = state.payer_of(call_id), state.active, state.children.values()
    is_active = turn is not None and turn.number == payer
    spent = state.spent_by(state.turn) if is_active else state.accounts[payer]
    if is_active and state.runs_workflow:
        most, budget = state.flow.definition.max_tokens, 0
        ceiling = {TOKENS: most} if most else {}
    else:
        pinned = (state.seen_by(call) if (call := state.background.get(call_id)) else state).agent
        live = policy.config.agents.get(pinned.name) or Agent()
        most, budget = limits.token_limits(pinned, live)
        ceiling = {TOKENS: most, SUBAGENTS: live.max_subagents}
    own = [Limit.shared_with([c for c in children if c.payer == payer], minus(ceiling, spent))]
    if budget:
        own.append(Limit.shared_with(children, minus({TOKENS: budget}, cost_of(state.usage))))
    if link := state.binding_link:
        return Funds(own, Limit.shared_with(children, _left_of_share(state, link)), link.refused)
    return Funds(own, Limit({}, {}), [])


def _left_of_share(state: State, link: Link) -> Amounts:
    usage = subtract_usage(state.usage, link.usage_before)
    return link.share.left_after(cost_of(usage, link.subagents))


def need_of_a_reply(state: State) -> Amounts:
    """Any share pays for one model call, so one that is below the cost of a call bounds nothing.

    The session's own last call is the best guess at that cost.
    """
    return {TOKENS: max(1, state.context.tokens)}


def need_of_a_child(state: State) -> Amounts:
    return need_of_a_reply(state) | {SUBAGENTS: 1}


def lacks_tokens(state: State, policy: Policy) -> bool:
    """Whether the active turn has to wait, since its parent or its children hold what is left."""
    if not state.children:
        link = state.binding_link
        return link is not None and _left_of_share(state, link).get(TOKENS, 1) < 1
    # Its children may hold everything, and that must not keep their sibling calls from running.
    return not state.turn.calls and not funds_of(state, policy).covers({TOKENS: 1})


def depth_of(state: State) -> int:
    """A fork or an import of a child lies as deep as that child did."""
    above = state.born_under
    return above.inherited_depth + len(above.ancestors) if above else 0


def max_depth(state: State, policy: Policy) -> int:
    most = policy.agent(state).max_depth
    return min(most, state.born_under.max_depth or most) if state.born_under else most


def is_too_deep(state: State, policy: Policy, *, for_workflow: bool) -> bool:
    """An instance of a workflow is one level, and its participants are the next."""
    return depth_of(state) + (2 if for_workflow else 1) > max_depth(state, policy)


def limit_reached(state: State, policy: Policy, call: OpenCall) -> str | None:
    """Why the call of a subagent or a workflow can never run."""
    seen = state.seen_by(call)
    if is_too_deep(seen, policy, for_workflow=call.call.name in policy.agent(seen).workflows):
        return "max_depth"
    if not call.origin and state.turn.children >= policy.agent(state).max_children:
        return "max_children"
    spent = funds_of(state, policy, call.call.id).spent(need_of_a_child(state))
    if SUBAGENTS in spent:
        return "max_subagents"
    return "its budget of tokens" if spent else None


def must_wait(state: State, policy: Policy, call: OpenCall) -> bool:
    """Whether a subagent's call has to wait for a grant, or for what flows back from others."""
    covered = funds_of(state, policy, call.call.id).covers(need_of_a_child(state))
    return not covered and not limit_reached(state, policy, call)


def for_subagent(state: State, policy: Policy, call: OpenCall) -> pb.Allowance:
    """Splits what is free evenly between the subagents that have yet to start with this one."""
    agent, funds = policy.agent(state.seen_by(call)), funds_of(state, policy, call.call.id)
    calls = state.background if call.origin else state.turn.calls
    parts = sum(not each.started and each.call.name in agent.delegates for each in calls.values())
    if call.origin:
        parts = at_once = max(parts + 1, BACKGROUND_PARTS)
    else:
        parts = max(1, min(parts, agent.max_children - state.turn.children))
        at_work = sum(child.call_id in calls for child in state.children.values())
        at_once = max(1, min(parts, agent.max_parallel_calls - at_work))
    # A workflow asks for subagents once a participant wants any.
    child = Agent() if call.call.name in agent.workflows else policy.config.agents[call.call.name]
    delegates = child.delegates or child.handoffs
    return pb.Allowance(
        tokens=funds.portion(TOKENS, at_once, need_of_a_reply(state)[TOKENS]),
        subagents=funds.portion(SUBAGENTS, parts, 1) - 1 if delegates else 0,
    )


def for_iteration(state: State, policy: Policy) -> pb.Allowance:
    """The workflow is all that its turn does, so it gets all that is free."""
    funds = funds_of(state, policy)
    return pb.Allowance(
        tokens=funds.portion(TOKENS, 1, 1), subagents=funds.portion(SUBAGENTS, 1, 1) - 1
    )


def most_tokens(state: State, policy: Policy, call_id: str) -> int:
    """The most that a child could ever be granted. It also binds that child's later turns."""
    own = funds_of(state, policy, call_id).own
    return min(limit.left[TOKENS] for limit in own)


def workflow_is_spent(state: State) -> bool:
    return 0 < state.flow.definition.max_tokens <= state.spent_by(state.turn)[TOKENS]


def for_step(state: State, policy: Policy) -> pb.Allowance | None:
    """Splits what is free between the steps that may come to be at work beside this one."""
    flow = state.flow
    open_steps = len(flow.open)
    at_work = len([child for child in state.children.values() if child.step])
    among = max(1, min(open_steps, flow.definition.max_parallel) - at_work)
    funds = funds_of(state, policy)
    parts = funds.own[0].left | funds.share.left
    return allowance_of({part: funds.portion(part, among, int(part == TOKENS)) for part in parts})
