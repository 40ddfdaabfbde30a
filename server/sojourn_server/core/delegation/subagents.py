"""The tools that involve other agents: a subagent's, a workflow's and `handoff`."""

from sojourn import v1 as pb
from sojourn_server.core import overrides, schemas, whole
from sojourn_server.core.calls import doubt, results
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.delegation import allowances, orders, workflow_tools
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import permits
from sojourn_server.core.restrictions import narrow
from sojourn_server.core.session import budgets, spec
from sojourn_server.core.workflows import definitions
from sojourn_server.errors import Code, Fault


def delegate(draft: Draft, call: OpenCall) -> None:
    state, policy, name = draft.state.seen_by(call), draft.policy, call.call.name
    if limit := allowances.limit_reached(draft.state, policy, call):
        skip(draft, call, limit)
        return
    allowance = allowances.for_subagent(draft.state, policy, call)
    try:
        if name in policy.agent(state).workflows:
            given = workflow_tools.input_of(call.call.arguments_json, policy.config.workflows[name])
            assignment = for_workflow(draft, call, name, given, allowance)
        else:
            task = schemas.parse(call.call.arguments_json)["task"]
            assignment = _assignment(draft, call, name, task, allowance)
    except Fault as fault:
        is_limit = fault.code == Code.RESOURCE_EXHAUSTED
        outcome = pb.TOOL_OUTCOME_SKIPPED if is_limit else pb.TOOL_OUTCOME_FAILED
        results.close(draft, call, outcome, f"Not run: {fault.failure.message}.")
        return
    child_id = orders.new_child_id(draft)
    draft.emit_for(call, pb.ToolStarted(call=call.call, child_session_id=child_id))
    orders.give(
        draft, pb.Order(child_session_id=child_id, call_id=call.call.id, assignment=assignment)
    )


def for_workflow(
    draft: Draft, call: OpenCall | None, name: str, input_json: str, allowance: pb.Allowance
) -> pb.Assignment:
    """With no call, it is for the active turn as a whole. It raises a Fault to refuse."""
    config, state = draft.policy.config, draft.state.seen_by(call) if call else draft.state
    definition = definitions.configured(config, name)
    definitions.check_input("the input", config.workflows[name], input_json)
    # A message to the instance goes to its agent, which must be none that its parent lacks.
    assignment = _assignment(draft, call, state.agent.name, input_json, allowance)
    assignment.agent.ClearField("client_tools")
    assignment.agent.pin = True
    # Judges spend no allowance, so the instance's own limit must bound them.
    left = max(1, allowances.most_tokens(draft.state, draft.policy, call.call.id if call else ""))
    definition.max_tokens = min(definition.max_tokens or left, left)
    assignment.workflow.CopyFrom(definition)
    return assignment


def _assignment(
    draft: Draft, call: OpenCall | None, agent: str, text: str, allowance: pb.Allowance
) -> pb.Assignment:
    state, policy = draft.state.seen_by(call) if call else draft.state, draft.policy
    given, call_id = (state.options_of(call), call.call.id) if call else (state.turn.options, "")
    restrictions = spec.for_child(policy, draft.session_id, state, given)
    if spec.is_too_large(restrictions):
        problem = "this turn reached the most restrictions that a child can be given"
        raise Fault(Code.RESOURCE_EXHAUSTED, "TOO_MANY_RESTRICTIONS", problem)
    left = allowances.most_tokens(draft.state, policy, call_id)
    # As a restriction, the limit outlasts the child's present revision.
    ceiling = pb.AgentSpec(limits=pb.TurnLimits(max_tokens=left))
    restrictions = narrow(restrictions, pb.Restrictions(overrides=ceiling))
    overrides.carry_pin(state.agent, pinned := spec.present(policy, agent))
    rules = policy.tools_of(state)
    tools = state.agent.client_tools
    pinned.client_tools.extend(tool for tool in tools if permits(given, rules[tool.name]))
    options = pb.TurnOptions(deny_tools=given.deny_tools, context_json=given.context_json)
    bound = spec.within(policy, pinned, restrictions)
    assignment = orders.assignment(draft, text, bound, options, allowance)
    assignment.by_user = state.origin_of(call_id) in state.user_turns
    in_doubt = call.origin.in_doubt if call and call.origin else state.turn.in_doubt
    # Where a subagent's call is in doubt, it is the calls under it that must not be repeated.
    helpers = [name for name, rule in rules.items() if rule.runner == "subagent"]
    assignment.in_doubt.extend(doubt.tools_of(in_doubt, but=helpers))
    above = state.born_under or pb.Parent()
    assignment.parent.max_depth = allowances.max_depth(state, policy)
    assignment.parent.agents.extend([*above.agents, state.agent.name])
    assignment.parent.unattended |= bool(call and call.origin)
    return assignment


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


def workflow_returned(draft: Draft, call: OpenCall, result: pb.TurnResult) -> None:
    if result.status == pb.TURN_STATUS_COMPLETED:
        results.close(draft, call, pb.TOOL_OUTCOME_SUCCEEDED, result.output_json)
    elif result.failure.reason == "OUTCOME_UNKNOWN":
        # To call the workflow again could repeat that step's effect, so it needs a review.
        results.abandon(draft, call, "a step of the workflow was cut short")
    elif result.status == pb.TURN_STATUS_FAILED:
        content = f"The workflow failed, perhaps part of the way: {result.failure.message}"
        results.close(draft, call, pb.TOOL_OUTCOME_FAILED, content)
    else:
        results.abandon(draft, call, "the workflow was cancelled")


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
