"""How waits end: by a review, a client's result, an order to retry, or the time."""

from sojourn import v1 as pb
from sojourn_server.core import checks, turns, workflows
from sojourn_server.core.calls import argument_problem
from sojourn_server.core.draft import Draft
from sojourn_server.core.fold.calls import call_of
from sojourn_server.core.outcomes import blocked
from sojourn_server.core.units import millis
from sojourn_server.errors import Code, Fault, invalid

CLIENT_TOOL_TIMEOUT_MS = 10 * 60 * 1000


def _expired(draft: Draft, wait: pb.Wait) -> bool:
    return wait.HasField("expire_time") and millis(wait.expire_time) <= draft.now_ms


def not_pending(wait_id: str) -> Fault:
    message = f"no wait {checks.quoted(wait_id)} is pending: it has ended, or never was"
    return Fault(Code.FAILED_PRECONDITION, "WAIT_NOT_PENDING", message)


def _pending(draft: Draft, wait_id: str, *kinds: str) -> pb.Wait:
    wait = draft.state.waits.get(wait_id)
    if wait is None or _expired(draft, wait):
        raise not_pending(wait_id)
    if (kind := wait.WhichOneof("kind")) not in kinds:
        message = f"{wait_id} is a {kind} wait, which this command does not answer"
        raise Fault(Code.FAILED_PRECONDITION, "WRONG_WAIT_KIND", message)
    return wait


def review(draft: Draft, command: pb.ReviewCommand) -> None:
    if command.decision not in (pb.DECISION_APPROVE, pb.DECISION_DENY):
        raise invalid("review.decision", "must be DECISION_APPROVE or DECISION_DENY")
    checks.check_reason("review.comment", command.comment)
    checks.check_name("review.reviewer", command.reviewer, required=False)
    wait = _pending(draft, command.wait_id, "review")
    approved = command.decision == pb.DECISION_APPROVE
    if command.arguments_json:
        _check_edit(draft, wait, command.arguments_json, approved)
    ended = pb.WaitEnded(
        wait_id=wait.id,
        outcome=pb.WAIT_OUTCOME_APPROVED if approved else pb.WAIT_OUTCOME_DENIED,
        comment=command.comment,
        reviewer=command.reviewer,
        arguments_json=command.arguments_json,
    )
    draft.emit(ended)
    if wait.step:
        feedback = command.comment or ("" if approved else "a reviewer denied it")
        verdict = pb.CheckVerdict(check=wait.review.check, passed=approved, feedback=feedback)
        workflows.decided(draft, draft.state.flow.runs[wait.step], verdict)
    elif not approved:
        _deny(draft, wait, f"a reviewer denied it. {command.comment}".strip())
    elif wait.review.stage == pb.GUARD_STAGE_OUTPUT and draft.state.turn.held is not None:
        turns.record_reply(draft, draft.state.turn.held)


def _check_edit(draft: Draft, wait: pb.Wait, arguments_json: str, approved: bool) -> None:
    checks.configured_agent(draft.policy, draft.state.agent.name)
    rule = draft.policy.tools_of(draft.state).get(wait.review.call.name)
    if not approved or rule is None:
        raise invalid("review.arguments_json", "only goes with the approval of a known tool's call")
    if problem := argument_problem(arguments_json, rule):
        raise invalid("review.arguments_json", f"is invalid: {problem}")


def _deny(draft: Draft, wait: pb.Wait, why: str) -> None:
    turn, subject = draft.state.turn, wait.review
    if call := turn.calls.get(subject.call.id):
        if call.started:
            turns.abandon_call(draft, call, "the server stopped")
        else:
            turns.close_call(draft, call, pb.TOOL_OUTCOME_DENIED, f"Not run: {why}")
    elif subject.stage == pb.GUARD_STAGE_OUTPUT:
        turns.fail_turn(draft, blocked("the reply", why))
    elif subject.subject_seq == turn.seq:
        turns.fail_turn(draft, blocked("the message", why))


def claim_tool(draft: Draft, command: pb.ClaimToolCommand) -> None:
    wait = _pending(draft, command.wait_id, "client_tool")
    if wait.client_tool.claimed:
        raise Fault(Code.FAILED_PRECONDITION, "ALREADY_CLAIMED", "a client has taken this call")
    call = wait.client_tool.call
    timeouts = (millis(t.timeout) for t in draft.state.agent.client_tools if t.name == call.name)
    timeout_ms = next(timeouts, 0) or CLIENT_TOOL_TIMEOUT_MS
    draft.emit(pb.ToolStarted(call=call, expire_time=turns.expiry(draft, timeout_ms / 1000)))


def tool_result(draft: Draft, command: pb.ToolResultCommand) -> None:
    wait = _pending(draft, command.wait_id, "client_tool", "reconcile")
    if wait.HasField("client_tool") and not wait.client_tool.claimed:
        raise Fault(Code.FAILED_PRECONDITION, "NOT_CLAIMED", "claim the call before running it")
    checks.check_attachments("tool_result.attachments", command.attachments)
    turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)
    result = pb.ToolResult(
        outcome=pb.TOOL_OUTCOME_FAILED if command.is_error else pb.TOOL_OUTCOME_SUCCEEDED,
        content=command.content,
        attachments=command.attachments,
    )
    turns.finish_call(draft, draft.state.turn.calls[call_of(wait).id], result)


def retry_tool(draft: Draft, command: pb.RetryToolCommand) -> None:
    wait = _pending(draft, command.wait_id, "reconcile")
    turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)


def expire_waits(draft: Draft) -> None:
    for wait in list(draft.state.waits.values()):
        if wait.id in draft.state.waits and _expired(draft, wait):
            turns.end_wait(draft, wait.id, pb.WAIT_OUTCOME_EXPIRED)
            if wait.HasField("review"):
                _deny(draft, wait, "nobody reviewed it in time.")
            elif wait.HasField("client_tool"):
                call = draft.state.turn.calls[call_of(wait).id]
                turns.abandon_call(draft, call, "the client's time ran out")
