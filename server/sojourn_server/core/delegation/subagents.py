"""The two tools that involve other agents: a subagent's, and `handoff`."""

from sojourn import v1 as pb
from sojourn_server.core import overrides, schemas, whole
from sojourn_server.core.calls import doubt, results
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.delegation import allowances, orders
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import permits
from sojourn_server.core.restrictions import narrow
from sojourn_server.core.session import budgets, spec


def delegate(draft: Draft, call: OpenCall) -> None:
    state, policy = draft.state.seen_by(call), draft.policy
    given = state.options_of(call)
    above = state.born_under or pb.Parent()
    restrictions = spec.for_child(policy, draft.session_id, state, given)
    limit = allowances.limit_reached(draft.state, policy, call)
    if not limit and spec.is_too_large(restrictions):
        limit = "the most restrictions that a child can be given"
    if limit:
        skip(draft, call, limit)
        return
    allowance = allowances.for_subagent(draft.state, policy, call)
    left = allowances.most_tokens(draft.state, policy, call)
    # As a restriction, the limit outlasts the child's present revision.
    ceiling = pb.AgentSpec(limits=pb.TurnLimits(max_tokens=left))
    restrictions = narrow(restrictions, pb.Restrictions(overrides=ceiling))
    overrides.carry_pin(state.agent, pinned := spec.present(policy, call.call.name))
    rules = policy.tools_of(state)
    tools = state.agent.client_tools
    pinned.client_tools.extend(tool for tool in tools if permits(given, rules[tool.name]))
    options = pb.TurnOptions(deny_tools=given.deny_tools, context_json=given.context_json)
    task = schemas.parse(call.call.arguments_json)["task"]
    child_id = orders.new_child_id(draft)
    draft.emit_for(call, pb.ToolStarted(call=call.call, child_session_id=child_id))
    bound = spec.within(policy, pinned, restrictions)
    assignment = orders.assignment(draft, task, bound, options, allowance)
    assignment.by_user = state.origin_of(call.call.id) in state.user_turns
    assignment.in_doubt.extend(_tools_in_doubt(draft))
    assignment.parent.max_depth = allowances.max_depth(state, policy)
    assignment.parent.agents.extend([*above.agents, state.agent.name])
    assignment.parent.unattended |= call.origin is not None
    orders.give(
        draft, pb.Order(child_session_id=child_id, call_id=call.call.id, assignment=assignment)
    )


def _tools_in_doubt(draft: Draft) -> list[str]:
    """A child gets no fingerprint of a call's arguments, since no redaction would find it there."""
    context = draft.state.context
    # A child cannot be rewound, so all that it has is from its parent.
    if draft.state.link or not context.in_doubt:
        return context.in_doubt
    cut = (call for call in context.past_calls.calls if call.outcome == pb.TOOL_OUTCOME_UNKNOWN)
    # A subagent's own calls are listed too.
    names = {call.name for call in cut} - draft.policy.config.agents.keys()
    return [doubt.any_call_of(name) for name in sorted(names)]


def skip(draft: Draft, call: OpenCall, limit: str) -> None:
    content = f"Not run: this turn reached {limit}. Do the work yourself."
    results.close(draft, call, pb.TOOL_OUTCOME_SKIPPED, content)


def returned(draft: Draft, call: OpenCall, result: pb.TurnResult) -> None:
    if result.status == pb.TURN_STATUS_COMPLETED:
        if isinstance(answer := whole.answer(result), whole.Flaw):
            results.close(draft, call, pb.TOOL_OUTCOME_FAILED, whole.marked(result))
        else:
            results.close(draft, call, pb.TOOL_OUTCOME_SUCCEEDED, result.output_json or answer)
    elif result.status == pb.TURN_STATUS_FAILED:
        content = f"The subagent failed, perhaps part of the way: {result.failure.message}"
        results.close(draft, call, pb.TOOL_OUTCOME_FAILED, content)
    else:
        results.abandon(draft, call, "the subagent was cancelled")


def hand_off(draft: Draft, call: OpenCall) -> None:
    """What the client added to the session, or took from it, holds for the next agent too."""
    arguments, before = schemas.parse(call.call.arguments_json), draft.state.agent
    name = arguments["agent"]
    overrides.carry_additions(before, pinned := spec.present(draft.policy, name))
    # A user can talk the model into a handoff, so it must be no way out of the first budget.
    budget = pb.Restrictions(overrides=budgets.own_ceilings(draft.state, draft.policy))
    held = narrow(spec.restrictions_of(draft.state, draft.policy), budget)
    pinned, carried = spec.within(draft.policy, pinned, held)
    content = f"Handed off. You are now {name}: go on with the user's request."
    results.close(draft, call, pb.TOOL_OUTCOME_SUCCEEDED, content)
    results.abandon_all(draft, "the session was handed off already")
    reason = arguments.get("reason", "")
    draft.emit(
        pb.HandedOff(agent=pinned, from_agent=before.name, reason=reason, restrictions=carried)
    )
