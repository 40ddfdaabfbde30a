"""A tree of sessions has one budget of tokens and one of subagents.

Each session is a machine of its own, so nothing can count for the whole tree. A parent instead
sets aside an allowance for each child, out of what it has left itself. What the child does not
use flows back when it ends.
"""

from sojourn import v1 as pb
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.turn import limits
from sojourn_server.core.units import tokens

# The conversation goes on beside a background call and may make more, so it keeps most.
_BACKGROUND_PARTS = 5


def _at_work(state: State) -> list[int]:
    """For each child that the active turn waits for, the tokens that it may still spend."""
    calls = state.turn.calls
    children = (child for child in state.children.values() if child.step or child.call_id in calls)
    return [child.tokens_left for child in children]


def _free(state: State, policy: Policy) -> tuple[int, int]:
    """The tokens and the subagents that the active turn has not used or set aside."""
    most = policy.agent(state).max_subagents
    if (given := state.allowance) and given.HasField("subagents"):
        most = min(most, given.subagents)
    return limits.tokens_left(state, policy) - sum(_at_work(state)), most - state.turn.subagents


def _least_tokens(state: State) -> int:
    """A child always gets to make one model call, so a share below the cost of one bounds nothing.

    The parent's own last call is the best guess at that cost.
    """
    return max(1, state.context.tokens)


def must_wait(state: State, policy: Policy) -> bool:
    """Whether the next child has to wait for what flows back from those at work."""
    free_tokens, free_subagents = _free(state, policy)
    return (free_tokens < _least_tokens(state) or free_subagents < 1) and bool(_at_work(state))


def limit_reached(state: State, policy: Policy) -> str | None:
    free_tokens, free_subagents = _free(state, policy)
    if free_subagents < 1:
        return "max_subagents"
    return "its budget of tokens" if free_tokens < 1 else None


def for_subagent(state: State, policy: Policy, name: str, *, background: bool) -> pb.Allowance:
    """Splits what is free evenly between the reply's subagents that have yet to start."""
    agent, turn = policy.agent(state), state.turn
    free_tokens, free_subagents = _free(state, policy)
    calls = (call for call in turn.calls.values() if not call.started)
    unstarted = sum(call.call.name in agent.subagents for call in calls)
    if background:
        parts = at_once = max(unstarted + 1, _BACKGROUND_PARTS)
    else:
        parts = max(1, min(unstarted, agent.max_children - turn.children))
        at_once = max(1, min(parts, agent.max_parallel_calls - len(_at_work(state))))
    child = policy.config.agents[name]
    return pb.Allowance(
        tokens=min(free_tokens, max(free_tokens // at_once, _least_tokens(state))),
        subagents=max(0, free_subagents // parts - 1) if child.subagents or child.handoffs else 0,
    )


def workflow_is_spent(state: State) -> bool:
    return 0 < state.flow.definition.max_tokens <= tokens(state.turn.usage)


def for_step(state: State) -> pb.Allowance | None:
    """Splits what is free between the steps that may come to be at work beside this one."""
    if not state.flow.definition.max_tokens:
        return None
    flow, at_work = state.flow, _at_work(state)
    open_steps = sum(not step.finished for step in flow.steps.values())
    parts = max(1, min(open_steps, flow.definition.max_parallel) - len(at_work))
    free = flow.definition.max_tokens - tokens(state.turn.usage) - sum(at_work)
    return pb.Allowance(tokens=max(1, free // parts))
