"""Takes a call through its checks: its name, its arguments, the guards and a review."""

from sojourn import v1 as pb
from sojourn_server.core import restrictions, schemas, waits
from sojourn_server.core.calls import arguments, doubt, results
from sojourn_server.core.calls.state import CallPhase, OpenCall
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import ToolRule, permits
from sojourn_server.core.turn import limits, turns
from sojourn_server.core.workflows import placeholders, programs
from sojourn_server.text import quoted, shorten

# A worker's call must fit into a response of gRPC's default size, with its context.
_MAX_WORKER_ARGUMENTS_BYTES = 3 * 1024 * 1024
_MAX_LOST_WORKERS = 3


def rule_for(draft: Draft, call: OpenCall) -> ToolRule | None:
    if call.step:
        return draft.policy.call_rule(draft.state, call.step)
    state = draft.state.seen_by(call)
    configured = state.agent.name in draft.policy.config.agents
    return draft.policy.tools_of(state).get(call.call.name) if configured else None


def is_valid(draft: Draft, call: OpenCall, rule: ToolRule | None) -> bool:
    """Whether the call is one that could run. If not, this ends it or applies its `on_crash`."""
    if call.phase is CallPhase.CUT and not _may_run_again(draft, call, rule):
        return False
    if rule is None and call.step:
        results.abandon(draft, call, "its tool is not on offer")
    elif rule is None:
        offered = draft.policy.offered(draft.state.seen_by(call), draft.state.options_of(call))
        known = ", ".join(tool.name for tool in offered) or "none"
        content = f"There is no tool {quoted(call.call.name)}. The tools are: {known}."
        results.close(draft, call, pb.TOOL_OUTCOME_FAILED, content)
    elif refusal := _refusal(draft, call, rule):
        results.finish(draft, call, refusal)
    else:
        return True
    return False


def still_passes(draft: Draft, call: OpenCall, rule: ToolRule) -> bool:
    """Whether a call that has passed every check would do so under the present config too."""
    allowed = not call.started or _may_repeat(call, rule)
    return allowed and not (_refusal(draft, call, rule) or lacks_consent(draft, call, rule))


def lacks_consent(draft: Draft, call: OpenCall, rule: ToolRule) -> bool:
    """Whether the guards or a reviewer have yet to pass it."""
    return _lacks_verdict(draft, call, rule) or _review_reason(draft, call, rule) is not None


def awaits_doubts(draft: Draft, call: OpenCall, rule: ToolRule) -> bool:
    """Whether a cancelled child has yet to say which of its calls this one might repeat."""
    state = draft.state
    in_doubt = call.origin.in_doubt if call.origin else state.turn.in_doubt
    if not in_doubt or rule.on_crash == "retry":
        return False
    return any(child.abandoned_as in in_doubt for child in state.children.values())


def seek_consent(draft: Draft, call: OpenCall, rule: ToolRule) -> None:
    if _lacks_verdict(draft, call, rule):
        if turns.may_start(draft, call):
            draft.emit_for(call, pb.GuardStarted(call_id=call.call.id))
        return
    review = pb.ReviewWait(call=call.call, stage=pb.GUARD_STAGE_TOOL)
    try:
        review.command = command_of(draft, call)
    except placeholders.Unfit as error:
        if call.started:
            results.abandon(draft, call, call.cut_by)
        else:
            results.close(draft, call, pb.TOOL_OUTCOME_FAILED, f"Not run: {error}.")
        return
    reason = _review_reason(draft, call, rule) or ""
    expire_time = waits.expiry(draft, rule.review_timeout)
    waits.start(draft, pb.Wait(reason=reason, review=review, expire_time=expire_time))


def command_of(draft: Draft, call: OpenCall) -> str:
    section = draft.policy.step_section(draft.state, call.step) if call.step else None
    return programs.line(section, call.call.arguments_json, draft.tenant, draft.session_id)


def _lacks_verdict(draft: Draft, call: OpenCall, rule: ToolRule) -> bool:
    guards = draft.policy.agent(draft.state.seen_by(call)).tool_guards
    return not call.verdict and bool(rule.has_predicate or guards)


def _review_reason(draft: Draft, call: OpenCall, rule: ToolRule) -> str | None:
    if call.approved:
        return None
    in_doubt = call.origin.in_doubt if call.origin else draft.state.turn.in_doubt
    if in_doubt and rule.on_crash != "retry" and (why := doubt.reason(call.call, in_doubt)):
        return why
    if call.verdict == pb.VERDICT_REVIEW:
        return call.reason
    return f"{call.call.name} needs approval" if rule.review else None


def _may_run_again(draft: Draft, call: OpenCall, rule: ToolRule | None) -> bool:
    """Applies the crash policy to a call that was running when its process stopped."""
    if rule and _may_repeat(call, rule):
        return True
    if rule and (rule.on_crash == "reconcile" or call.inherits_doubt):
        ask_to_reconcile(draft, call)
    else:
        results.abandon(draft, call, call.cut_by)
    return False


def _may_repeat(call: OpenCall, rule: ToolRule) -> bool:
    # A call that brings down every process that runs it must not be retried for ever.
    harmless = not call.fatal and call.lost_workers < _MAX_LOST_WORKERS
    return call.retry_ordered or (rule.on_crash == "retry" and harmless)


def ask_to_reconcile(draft: Draft, call: OpenCall) -> None:
    reason = f"{call.cut_by} while {call.call.name} ran: give its result, or retry it"
    waits.start(draft, pb.Wait(reason=reason, reconcile=pb.ReconcileWait(call=call.call)))


def _refusal(draft: Draft, call: OpenCall, rule: ToolRule) -> pb.ToolResult | None:
    outcome: pb.ToolOutcome.ValueType
    if call.call.incomplete:
        outcome, why = pb.TOOL_OUTCOME_FAILED, "the output limit cut its arguments short"
    elif not permits(draft.state.options_of(call), rule):
        outcome, why = pb.TOOL_OUTCOME_DENIED, "this tool is not allowed in this turn"
    elif call.origin and rule.runner not in ("server", "worker", "subagent"):
        outcome, why = pb.TOOL_OUTCOME_DENIED, "this tool cannot run in the background"
    elif call.step and not _session_keeps(draft, rule):
        outcome, why = pb.TOOL_OUTCOME_DENIED, "this tool has been taken from the session"
    elif not (call.origin or call.step) and _is_one_too_many(draft, call):
        outcome, why = pb.TOOL_OUTCOME_SKIPPED, "the turn reached max_tool_calls"
    elif rule.on_crash == "retry" and _has_been_fatal(draft, call):
        outcome, why = pb.TOOL_OUTCOME_FAILED, "an identical call has crashed the server"
    elif problem := argument_problem(call.call.arguments_json, rule):
        outcome, why = pb.TOOL_OUTCOME_FAILED, f"the arguments are invalid: {problem}"
    elif arguments.has_stale_defaults(call.call, rule.definition.parameters_json):
        outcome, why = pb.TOOL_OUTCOME_FAILED, "the tool's defaults have changed since the call"
    elif call.verdict == pb.VERDICT_BLOCK:
        outcome, why = pb.TOOL_OUTCOME_DENIED, f"a guard blocked it: {call.reason}"
    else:
        return None
    if call.started:
        content = f"Outcome unknown: {call.cut_by} while it ran. Not retried: {why}."
        return pb.ToolResult(outcome=pb.TOOL_OUTCOME_UNKNOWN, content=content)
    return pb.ToolResult(outcome=outcome, content=f"Not run: {why}.")


def _session_keeps(draft: Draft, rule: ToolRule) -> bool:
    return restrictions.tool_test(draft.state.restrictions)(rule.definition.name, rule.source)


def _is_one_too_many(draft: Draft, call: OpenCall) -> bool:
    return call.ordinal > limits.max_tool_calls(draft.state, draft.policy)


def _has_been_fatal(draft: Draft, call: OpenCall) -> bool:
    """The repeat of any other tool's call needs a review, as its outcome is in doubt."""
    fatal = () if call.origin else draft.state.turn.fatal_calls
    return bool(fatal) and schemas.fingerprint(call.call) in fatal


def argument_problem(arguments_json: str, rule: ToolRule) -> str | None:
    most = _MAX_WORKER_ARGUMENTS_BYTES if rule.runner == "worker" else arguments.MAX_ARGUMENTS_BYTES
    if len(arguments_json.encode()) > most:
        return f"they are larger than {most // 2**20} MiB"
    if not arguments_json.lstrip().startswith("{"):
        return f"they must be a JSON object, not {shorten(arguments_json, 100)}"
    schema = rule.definition.parameters_json
    problem = schemas.problem_with(arguments_json, schema)
    return problem or arguments.unfilled(arguments_json, schema)
