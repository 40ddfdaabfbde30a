"""The waits that a client answers, and the commands that answer them."""

from sojourn import v1 as pb
from sojourn_server.core import checks, waits
from sojourn_server.core.calls import arguments, clearance, fold, lost_tools, results
from sojourn_server.core.calls.guards import blocked
from sojourn_server.core.calls.state import Claim, OpenCall, call_of
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.draft import Draft
from sojourn_server.core.tool_rule import client_rule
from sojourn_server.core.turn import turns
from sojourn_server.core.waits import WAITS, WaitKind
from sojourn_server.core.workflows import programs, reconciling, steps
from sojourn_server.errors import Code, Fault, invalid

CLIENT_TOOL_TIMEOUT = 10 * 60
MAX_RELEASES = 16


def _review_expired(draft: Draft, wait: pb.Wait) -> None:
    _deny(draft, wait, "nobody reviewed it in time.")


def _claim_expired(draft: Draft, wait: pb.Wait) -> None:
    call = draft.state.call(wait.client_tool.call.id)
    results.abandon(draft, call, "the client's time ran out")


WAITS["review"] = WaitKind("review", fold.review_started, fold.review_ended, _review_expired)
WAITS["client_tool"] = WaitKind("chat", fold.hold_call, fold.free_call, _claim_expired)
WAITS["reconcile"] = WaitKind("review", fold.reconcile_started, fold.reconcile_ended)


@command("review", starts=Starts.NOTHING, answers=("review",))
def review(draft: Draft, body: pb.ReviewCommand) -> None:
    if body.decision not in (pb.DECISION_APPROVE, pb.DECISION_DENY):
        raise invalid("review.decision", "must be DECISION_APPROVE or DECISION_DENY")
    checks.check_reason("review.comment", body.comment)
    checks.check_name("review.reviewer", body.reviewer, required=False)
    wait, approved = draft.state.waits[body.wait_id], body.decision == pb.DECISION_APPROVE
    if approved:
        lost_tools.check_approvable(draft, wait)
    if body.answer_json and not (approved and wait.review.check):
        raise invalid("review.answer_json", "only goes with the approval of a step's answer")
    edit = arguments.Reading("")
    if body.arguments_json:
        edit = _read_edit(draft, wait, body.arguments_json, approved)
    ended = pb.WaitEnded(
        wait_id=wait.id,
        outcome=pb.WAIT_OUTCOME_APPROVED if approved else pb.WAIT_OUTCOME_DENIED,
        comment=body.comment,
        reviewer=body.reviewer,
        arguments_json=edit.arguments_json,
        left_out_json=edit.left_out_json,
    )
    draft.emit(ended, turn=wait.turn)
    if wait.step and not wait.review.call.id:
        if body.answer_json:
            steps.edit_answer(draft, draft.state.flow.steps[wait.step], body.answer_json)
        feedback = body.comment or ("" if approved else "a reviewer denied it")
        verdict = pb.CheckVerdict(check=wait.review.check, passed=approved, feedback=feedback)
        steps.record_verdict(draft, draft.state.flow.steps[wait.step], verdict)
    elif not approved:
        _deny(draft, wait, f"a reviewer denied it. {body.comment}".strip())
    elif wait.review.stage == pb.GUARD_STAGE_OUTPUT and draft.state.turn.held is not None:
        turns.record_reply(draft, draft.state.turn.held)


def _read_edit(
    draft: Draft, wait: pb.Wait, arguments_json: str, approved: bool
) -> arguments.Reading:
    if not wait.step:
        checks.configured_agent(draft.policy, draft.state.agent.name)
    call_id = wait.review.call.id
    rule = clearance.rule_for(draft, draft.state.call(call_id)) if call_id else None
    if not approved or rule is None:
        raise invalid("review.arguments_json", "only goes with the approval of a known tool's call")
    edit = arguments.read_edit(arguments_json, wait.review.call, rule.definition.parameters_json)
    section = draft.policy.step_section(draft.state, wait.step) if wait.step else None
    problem = clearance.argument_problem(edit.arguments_json, rule)
    if problem := problem or programs.problem_with_edit(
        section, wait.review.call, edit.arguments_json
    ):
        raise invalid("review.arguments_json", f"is invalid: {problem}")
    return edit


def _deny(draft: Draft, wait: pb.Wait, why: str) -> None:
    subject = wait.review
    call = draft.state.call(subject.call.id) if subject.call.id else None
    if call and call.started:
        results.abandon(draft, call, call.cut_by)
    elif call:
        results.close(draft, call, pb.TOOL_OUTCOME_DENIED, f"Not run: {why}")
    elif subject.stage == pb.GUARD_STAGE_OUTPUT:
        turns.fail_turn(draft, blocked("the reply", why))
    elif subject.subject_seq == draft.state.turn.seq:
        turns.fail_turn(draft, blocked("the message", why))


@command("chat", "user", starts=Starts.NOTHING, answers=("client_tool",))
def claim_tool(draft: Draft, body: pb.ClaimToolCommand) -> None:
    offer, agent = draft.state.waits[body.wait_id].client_tool, draft.state.agent
    call = draft.state.call(offer.call.id)
    if body.release_of:
        _release(draft, call, body.release_of)
        return
    if offer.claimed:
        raise Fault(Code.FAILED_PRECONDITION, "ALREADY_CLAIMED", "a client has taken this call")
    rules = *map(client_rule, agent.client_tools), *draft.policy.extras_of(agent.name).tools
    timeouts = (rule.timeout for rule in rules if rule.definition.name == offer.call.name)
    timeout = next(timeouts, None) or CLIENT_TOOL_TIMEOUT
    draft.emit(pb.ToolStarted(call=call.call, expire_time=waits.expiry(draft, timeout)))


def _release(draft: Draft, call: OpenCall, claim_id: str) -> None:
    """Only the claim's holder knows that the call has not run, and so may be offered again."""
    if call.claim != Claim(draft.actor.name, claim_id):
        message = "this token has no such claim on the call"
        raise Fault(Code.FAILED_PRECONDITION, "NOT_CLAIMED", message)
    # No quota holds up an answer, so only this keeps a client from filling the store.
    if call.releases >= MAX_RELEASES:
        message = f"this call has been given back {MAX_RELEASES} times: give it a result"
        raise Fault(Code.FAILED_PRECONDITION, "TOO_MANY_RELEASES", message)
    waits.end(draft, call.wait_id, pb.WAIT_OUTCOME_RELEASED)


@command("chat", "review", "user", starts=Starts.NOTHING, answers=("client_tool", "reconcile"))
def tool_result(draft: Draft, body: pb.ToolResultCommand) -> None:
    wait = draft.state.waits[body.wait_id]
    if wait.HasField("client_tool") and not wait.client_tool.claimed:
        raise Fault(Code.FAILED_PRECONDITION, "NOT_CLAIMED", "claim the call before running it")
    checks.check_attachments("tool_result.attachments", body.attachments)
    waits.end(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)
    if not call_of(wait).id:
        step = draft.state.flow.steps[wait.step]
        if failure := reconciling.take_result(draft, step, body):
            steps.fail_step(draft, step, failure)
        return
    outcome = pb.TOOL_OUTCOME_FAILED if body.is_error else pb.TOOL_OUTCOME_SUCCEEDED
    result = pb.ToolResult(outcome=outcome, content=body.content, attachments=body.attachments)
    result.inexact = body.inexact
    results.finish(draft, draft.state.call(call_of(wait).id), result)


@command("review", starts=Starts.NOTHING, answers=("reconcile",))
def retry_tool(draft: Draft, body: pb.RetryToolCommand) -> None:
    wait = draft.state.waits[body.wait_id]
    waits.end(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)
    if not call_of(wait).id:
        draft.emit(pb.AttemptClosed(step=wait.step, replaced=True))
