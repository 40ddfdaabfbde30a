"""Takes each tool call through its checks (name, arguments, guards, review) and starts it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import schemas, waits
from sojourn_server.core.calls import arguments, results
from sojourn_server.core.calls.state import CallPhase, OpenCall
from sojourn_server.core.delegation import subagents
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS, Effect, EffectKind
from sojourn_server.core.loops import iterations
from sojourn_server.core.policy import ToolRule, permits
from sojourn_server.core.turn import limits, turns
from sojourn_server.hooks import Context
from sojourn_server.text import quoted, shorten

_STARTABLE = (CallPhase.PENDING, CallPhase.CUT)


@dataclass(slots=True)
class RunTool(Effect):
    call: pb.ToolCall
    context: Context


def advance_calls(draft: Draft) -> None:
    state, calls = draft.state, draft.state.turn.calls
    rules = draft.policy.tools_of(state)
    running = [rules.get(c.call.name) for c in calls.values() if c.phase is CallPhase.RUNNING]
    if any(rule and rule.alone for rule in running):
        return
    slots = draft.policy.agent(state).max_parallel_calls - len(running)
    others_run, keep_order = bool(running), False
    for call in list(calls.values()):
        rule = rules.get(call.call.name)
        if call.phase not in _STARTABLE or not _cleared(draft, call, rule):
            keep_order |= bool(rule and rule.alone and call.call.id in calls)
            keep_order |= call.phase is CallPhase.JUDGING
            continue
        assert rule is not None
        if rule.runner == "handoff" and any(c.call.name != "handoff" for c in calls.values()):
            # A handoff goes last, so that the other calls are handled as this agent's.
            continue
        if rule.alone and keep_order:
            # Calls that must run alone keep the model's order, so this one overtakes none.
            continue
        if slots <= 0 or (rule.alone and others_run) or not turns.may_start(draft):
            return
        if not call.started and not turns.passes_checkpoint(draft, call.call.id):
            return
        _start(draft, call, rule)
        if rule.runner == "handoff" or (rule.alone and call.phase is CallPhase.RUNNING):
            return
        if call.phase is CallPhase.RUNNING:
            slots, others_run = slots - 1, True


def _cleared(draft: Draft, call: OpenCall, rule: ToolRule | None) -> bool:
    """Whether the call may run. If not, this ends it or asks for what it lacks."""
    state = draft.state
    if call.phase is CallPhase.CUT and not _may_run_again(draft, call, rule):
        return False
    if rule is None:
        known = ", ".join(tool.name for tool in draft.policy.offered(state, state.turn.options))
        content = f"There is no tool {quoted(call.call.name)}. The tools are: {known or 'none'}."
        results.close(draft, call, pb.TOOL_OUTCOME_FAILED, content)
    elif refusal := _refusal(draft, call, rule):
        results.finish(draft, call, refusal)
    elif not call.verdict and (rule.has_predicate or draft.policy.agent(state).tool_guards):
        if turns.may_start(draft):
            draft.emit(pb.GuardStarted(call_id=call.call.id))
    elif not call.approved and (reason := _review_reason(draft, call, rule)):
        review = pb.ReviewWait(call=call.call, stage=pb.GUARD_STAGE_TOOL)
        expire_time = waits.expiry(draft, rule.review_timeout)
        waits.start(draft, pb.Wait(reason=reason, review=review, expire_time=expire_time))
    else:
        return True
    return False


def _may_run_again(draft: Draft, call: OpenCall, rule: ToolRule | None) -> bool:
    """Applies the crash policy to a call that was running when the server stopped."""
    if rule and (call.retry_ordered or rule.on_crash == "retry"):
        return True
    if rule and rule.on_crash == "reconcile":
        _ask_to_reconcile(draft, call)
    else:
        results.abandon(draft, call, "the server stopped")
    return False


def _ask_to_reconcile(draft: Draft, call: OpenCall) -> None:
    reason = f"the server stopped while {call.call.name} ran: give its result, or retry it"
    waits.start(draft, pb.Wait(reason=reason, reconcile=pb.ReconcileWait(call=call.call)))


def ask_about_cut_calls(draft: Draft, unlisted: Sequence[str]) -> None:
    """A person can reconcile a call without its MCP server, and so is asked before it is back."""
    if any(draft.policy.config.mcp[name].on_crash == "reconcile" for name in unlisted):
        known = draft.policy.tools_of(draft.state)
        for call in draft.state.turn.calls.values():
            if call.phase is CallPhase.CUT and not (call.retry_ordered or call.call.name in known):
                _ask_to_reconcile(draft, call)


def _refusal(draft: Draft, call: OpenCall, rule: ToolRule) -> pb.ToolResult | None:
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
    if len(arguments_json) > arguments.MAX_ARGUMENTS_BYTES:
        return "they are larger than 8 MiB"
    if not arguments_json.lstrip().startswith("{"):
        return f"they must be a JSON object, not {shorten(arguments_json, 100)}"
    schema = rule.definition.parameters_json
    return schemas.problem_with(arguments_json, schema) or arguments.unfilled(
        arguments_json, schema
    )


def _review_reason(draft: Draft, call: OpenCall, rule: ToolRule) -> str | None:
    in_doubt = draft.state.turn.in_doubt
    if in_doubt and rule.on_crash != "retry" and schemas.fingerprint(call.call) in in_doubt:
        return f"an identical call of {call.call.name} may already have taken effect"
    if call.verdict == pb.VERDICT_REVIEW:
        return call.reason
    return f"{call.call.name} needs approval" if rule.review else None


def _start(draft: Draft, call: OpenCall, rule: ToolRule) -> None:
    match rule.runner:
        case "server":
            draft.emit(pb.ToolStarted(call=call.call))
        case "client":
            offer = pb.ClientToolWait(call=call.call)
            reason = f"a client must run {call.call.name}"
            waits.start(draft, pb.Wait(reason=reason, client_tool=offer))
        case "subagent":
            subagents.delegate(draft, call)
        case "handoff":
            subagents.hand_off(draft, call)
        case "stop_loop":
            iterations.request_stop(draft, call)


def _plan(draft: Draft, began: pb.Event) -> RunTool:
    call, turn = began.tool_started.call, draft.state.turn
    return RunTool(call, draft.user_context(turn.number, turn.options, call.id))


def _settle(draft: Draft, began: pb.Event, result: pb.ToolResult) -> None:
    results.finish(draft, draft.state.turn.calls[began.tool_started.call.id], result)


EFFECTS["tool_started"] = EffectKind(_plan, _settle, turns.fail_with_effect)
