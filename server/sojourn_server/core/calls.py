"""Takes each tool call through its checks: name, arguments, guards, review, a free slot."""

from sojourn import v1 as pb
from sojourn_server.core import limits, loops, schemas, subagents, turns
from sojourn_server.core.checks import quoted
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import ToolRule, permits
from sojourn_server.core.state import Call
from sojourn_server.text import shorten

MAX_ARGUMENTS_BYTES = 8 * 1024 * 1024


def advance_calls(draft: Draft) -> None:
    state, turn = draft.state, draft.state.turn
    rules = draft.policy.tools_of(state)
    running = [rules.get(call.call.name) for call in turn.calls.values() if _is_running(call)]
    if any(rule and rule.alone for rule in running):
        return
    slots = draft.policy.agent(state).max_parallel_calls - len(running)
    others_run, earlier_alone, earlier_judged = bool(running), False, False
    for call in list(turn.calls.values()):
        rule = rules.get(call.call.name)
        if call.step or call.wait_id or call.child or not _cleared(draft, call, rule):
            earlier_alone |= bool(rule and rule.alone and call.call.id in turn.calls)
            earlier_judged |= bool(call.step and not call.started)
            continue
        assert rule is not None
        if rule.runner == "handoff" and any(c.call.name != "handoff" for c in turn.calls.values()):
            continue  # last, so that the other calls are handled as this agent's
        if rule.alone and (earlier_alone or earlier_judged):
            earlier_alone = True
            continue  # such calls keep the model's order
        if slots <= 0 or (rule.alone and others_run):
            return
        if not turns.may_start(draft):
            return
        if not call.started and not turns.passes_checkpoint(draft, call.call.id):
            return
        _start(draft, call, rule)
        if rule.runner == "handoff":
            return
        if _is_running(call):
            slots, others_run = slots - 1, True
            if rule.alone:
                return


def _is_running(call: Call) -> bool:
    return call.started and bool(call.step or call.child)


def _cleared(draft: Draft, call: Call, rule: ToolRule | None) -> bool:
    """Whether the call may run. If not, ends it or asks for what it lacks."""
    if call.started and not _may_run_again(draft, call, rule):
        return False
    if rule is None:
        known = ", ".join(
            d.name for d in draft.policy.offered(draft.state, draft.state.turn.options)
        )
        content = f"There is no tool {quoted(call.call.name)}. The tools are: {known or 'none'}."
        turns.close_call(draft, call, pb.TOOL_OUTCOME_FAILED, content)
    elif refusal := _refusal(draft, call, rule):
        turns.finish_call(draft, call, refusal)
    elif not call.verdict and (rule.has_predicate or draft.policy.agent(draft.state).tool_guards):
        if turns.may_start(draft):
            draft.emit(pb.GuardStarted(call_id=call.call.id))
    elif not call.approved and (reason := _review_reason(draft, call, rule)):
        review = pb.ReviewWait(call=call.call, stage=pb.GUARD_STAGE_TOOL)
        expire_time = turns.expiry(draft, rule.review_timeout)
        turns.start_wait(draft, pb.Wait(reason=reason, review=review, expire_time=expire_time))
    else:
        return True
    return False


def _may_run_again(draft: Draft, call: Call, rule: ToolRule | None) -> bool:
    """Applies the crash policy to a call that was running when the server stopped."""
    if rule and (call.retry_ordered or rule.on_crash == "retry"):
        return True
    if rule and rule.on_crash == "reconcile":
        reason = f"the server stopped while {call.call.name} ran: give its result, or retry it"
        turns.start_wait(draft, pb.Wait(reason=reason, reconcile=pb.ReconcileWait(call=call.call)))
    else:
        turns.abandon_call(draft, call, "the server stopped")
    return False


def _refusal(draft: Draft, call: Call, rule: ToolRule) -> pb.ToolResult | None:
    outcome: pb.ToolOutcome.ValueType
    if call.call.incomplete:
        outcome, why = pb.TOOL_OUTCOME_FAILED, "the output limit cut its arguments short"
    elif not permits(draft.state.turn.options, rule):
        outcome, why = pb.TOOL_OUTCOME_DENIED, "this tool is not allowed in this turn"
    elif call.ordinal > limits.max_tool_calls(draft.state, draft.policy):
        outcome, why = pb.TOOL_OUTCOME_SKIPPED, "the turn reached max_tool_calls"
    elif problem := argument_problem(call.call.arguments_json, rule):
        outcome, why = pb.TOOL_OUTCOME_FAILED, f"the arguments are invalid: {problem}"
    elif call.verdict == pb.VERDICT_BLOCK:
        outcome, why = pb.TOOL_OUTCOME_DENIED, f"a guard blocked it: {call.reason}"
    else:
        return None
    if call.started:
        content = f"Outcome unknown: the server stopped while it ran. Not retried: {why}."
        return pb.ToolResult(outcome=pb.TOOL_OUTCOME_UNKNOWN, content=content)
    return pb.ToolResult(outcome=outcome, content=f"Not run: {why}.")


def argument_problem(arguments_json: str, rule: ToolRule) -> str | None:
    if len(arguments_json) > MAX_ARGUMENTS_BYTES:
        return "they are larger than 8 MiB"
    if not arguments_json.lstrip().startswith("{"):
        return f"they must be a JSON object, not {shorten(arguments_json, 100)}"
    return schemas.problem_with(arguments_json, rule.definition.parameters_json)


def _review_reason(draft: Draft, call: Call, rule: ToolRule) -> str | None:
    in_doubt = draft.state.turn.in_doubt
    if in_doubt and rule.on_crash != "retry" and schemas.fingerprint(call.call) in in_doubt:
        return f"an identical call of {call.call.name} may already have taken effect"
    if call.verdict == pb.VERDICT_REVIEW:
        return call.reason
    return f"{call.call.name} needs approval" if rule.review else None


def _start(draft: Draft, call: Call, rule: ToolRule) -> None:
    match rule.runner:
        case "server":
            draft.emit(pb.ToolStarted(call=call.call))
        case "client":
            reason = f"a client must run {call.call.name}"
            wait = pb.Wait(reason=reason, client_tool=pb.ClientToolWait(call=call.call))
            turns.start_wait(draft, wait)
        case "subagent":
            subagents.delegate(draft, call)
        case "handoff":
            subagents.hand_off(draft, call)
        case "stop_loop":
            loops.request_stop(draft, call)
