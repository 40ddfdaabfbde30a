"""What a turn may spend. The pinned limit and the live one both bind."""

from sojourn import v1 as pb
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.units import millis, tokens
from sojourn_server.errors import Code


def _lower(pinned: int, live: int) -> int:
    return min(pinned, live) if pinned and live else pinned or live


def _failure(reason: str, message: str, code: Code = Code.RESOURCE_EXHAUSTED) -> pb.Failure:
    return pb.Failure(code=code, reason=reason, message=message)


def max_tool_calls(state: State, policy: Policy) -> int:
    return _lower(state.agent.limits.max_tool_calls, policy.agent(state).max_tool_calls)


def _budget(state: State, policy: Policy) -> int:
    return _lower(state.agent.max_session_tokens, policy.agent(state).max_session_tokens)


def _session_tokens(state: State) -> int:
    """What the session has spent, and what its subagents in the background may yet spend."""
    count = tokens(state.usage)
    for call in state.background.values():
        if child := state.children.get(call.child):
            count += child.tokens_left
        elif call.origin and call.origin.allowance:
            count += call.origin.allowance.tokens
    return count


def over_budget(state: State, policy: Policy) -> pb.Failure | None:
    if (budget := _budget(state, policy)) and _session_tokens(state) >= budget:
        message = f"the session reached max_session_tokens, {budget}"
        if tokens(state.usage) < budget:
            message += ", with what is set aside for its subagents in the background"
        return _failure("SESSION_BUDGET", message)
    return None


def _max_tokens(state: State, policy: Policy) -> int:
    return _lower(state.agent.limits.max_tokens, policy.agent(state).max_tokens)


def tokens_left(state: State, policy: Policy) -> int:
    """The most that the active turn and the children that it waits for may still spend."""
    turn, given = state.turn, state.allowance
    most = _lower(_max_tokens(state, policy), given.tokens if given else 0)
    left = most - tokens(turn.usage) - turn.tokens_given
    if budget := _budget(state, policy):
        left = min(left, budget - _session_tokens(state))
    return left


def _out_of_tokens(state: State, policy: Policy) -> pb.Failure | None:
    spent = tokens(state.turn.usage) + state.turn.tokens_given
    if spent >= (most := _max_tokens(state, policy)):
        return _failure("MAX_TOKENS", f"the turn reached max_tokens, {most}")
    if (given := state.allowance) and spent >= given.tokens:
        message = f"the turn reached its share of its parent's max_tokens, {given.tokens}"
        return _failure("MAX_TOKENS", message)
    return None


def exhausted(state: State, policy: Policy) -> pb.Failure | None:
    """Why the active turn may go no further."""
    turn, pinned, live = state.turn, state.agent.limits, policy.agent(state)
    if turn.model_calls >= (most := _lower(pinned.max_steps, live.max_steps)):
        return _failure("MAX_STEPS", f"the turn reached max_steps, {most} model calls")
    if turn.replies and (failure := _out_of_tokens(state, policy)):
        return failure
    if failure := over_budget(state, policy):
        return failure
    if turn.repeats > live.max_repeated_calls:
        message = f"the model made the same call more than {live.max_repeated_calls} times in a row"
        message += ", and its result did not change"
        return _failure("REPEATED_CALL", message, Code.ABORTED)
    if turn.calls or not turn.tool_calls:
        return None
    if turn.tool_calls > (most := max_tool_calls(state, policy)):
        return _failure("MAX_TOOL_CALLS", f"the turn reached max_tool_calls, {most}")
    if turn.failing_replies >= live.max_failed_calls:
        message = f"every tool call failed in {turn.failing_replies} replies in a row"
        return _failure("REPEATED_FAILURE", message, Code.ABORTED)
    return None


def time_left_ms(state: State, policy: Policy, now_ms: int) -> int | None:
    """How much longer the active turn may work, or None while it does not."""
    if not state.turn_is_timed or state.runs_workflow:
        return None
    live = policy.config.agents.get(state.agent.name)
    live_ms = round(live.max_active_time * 1000) if live else 0
    most_ms = _lower(millis(state.agent.limits.max_active_time), live_ms)
    return most_ms - state.turn.active_ms - max(0, now_ms - state.latest_ms)


OUT_OF_TIME = _failure(
    "MAX_ACTIVE_TIME", "the turn reached max_active_time", Code.DEADLINE_EXCEEDED
)
CRASH_LOOP = _failure("CRASH_LOOP", "this work crashed the server", Code.ABORTED)
