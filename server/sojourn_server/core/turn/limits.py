"""What a turn may spend. The pinned limit and the live one both bind."""

from sojourn import v1 as pb
from sojourn_server.config import Agent
from sojourn_server.core.delegation.amounts import TOKENS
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


def token_limits(pinned: pb.AgentSpec, live: Agent) -> tuple[int, int]:
    """The most tokens for one turn, and for the session. The second is 0 where there is none."""
    return (
        _lower(pinned.limits.max_tokens, live.max_tokens),
        _lower(pinned.max_session_tokens, live.max_session_tokens),
    )


def _out_of_tokens(state: State, policy: Policy) -> pb.Failure | None:
    turn = state.turn
    spent = state.spent_by(turn)[TOKENS] if state.accounts else tokens(turn.usage)
    most = _lower(state.agent.limits.max_tokens, policy.agent(state).max_tokens)
    # A child with no reply yet would wait for ever, since no grant helps past its own limit.
    if (turn.replies or state.binding_link) and spent >= most:
        return _failure("MAX_TOKENS", f"the turn reached max_tokens, {most}")
    return refused_tokens(state)


def refused_tokens(state: State) -> pb.Failure | None:
    if (link := state.binding_link) and TOKENS in link.refused:
        return _failure("MAX_TOKENS", "the work that it is part of has spent all of its tokens")
    return None


def exhausted(state: State, policy: Policy) -> pb.Failure | None:
    """Why the active turn may go no further."""
    turn, pinned, live = state.turn, state.agent.limits, policy.agent(state)
    if turn.model_calls >= (most := _lower(pinned.max_steps, live.max_steps)):
        return _failure("MAX_STEPS", f"the turn reached max_steps, {most} model calls")
    if failure := _out_of_tokens(state, policy):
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
