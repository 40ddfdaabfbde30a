"""Decides what a reply with no calls means for its turn: the answer, another try or a failure."""

from sojourn import v1 as pb
from sojourn_server.core import schemas, whole
from sojourn_server.core.calls import written
from sojourn_server.core.draft import Draft
from sojourn_server.core.policy import output_schema
from sojourn_server.core.turn import turns
from sojourn_server.errors import Code, Fault


def conclude(draft: Draft) -> None:
    turn = draft.state.turn
    answer, schema = whole.answer(turn), output_schema(draft.state, turn.options)
    problem = ""
    if isinstance(answer, whole.Flaw):
        if answer is not whole.CUT:
            _ask_again(draft, answer)
            return
        problem = f"it {answer.problem}"
    elif schema:
        output_json = schemas.unfenced(answer)
        if not (problem := schemas.problem_with(output_json, schema, formats=True) or ""):
            turns.complete_turn(draft, output_json)
            return
    if _is_written_call(draft):
        _ask_again(draft, whole.CALL_AS_TEXT)
    elif not schema:
        # Plain text is of use even where it is cut, and the finish reason says that it is.
        turns.complete_turn(draft)
    elif turn.repairs < draft.policy.agent(draft.state).repairs:
        draft.emit(pb.AnswerRejected(reason=problem))
    else:
        message = f"the answer does not fit the output schema: {problem}"
        turns.fail_turn(draft, Fault(Code.FAILED_PRECONDITION, "INVALID_OUTPUT", message).failure)


def _is_written_call(draft: Draft) -> bool:
    turn = draft.state.turn
    if turn.may_show_call or not (named := written.tools_named(turn.text)):
        return False
    offered = draft.policy.offered(draft.state, turn.options)
    return any(written.plain_name(tool.name) in named for tool in offered)


def _ask_again(draft: Draft, flaw: whole.Flaw) -> None:
    # A try that spends the whole output limit is dear, so a parent decides whether to pay again.
    for_parent = flaw is whole.ONLY_REASONING and draft.state.link is not None
    if draft.state.turn.asked_again or flaw is whole.REFUSED or for_parent:
        turns.fail_turn(draft, flaw.failure)
    else:
        reason = f"Your reply {flaw.problem}. {flaw.advice}"
        draft.emit(pb.AnswerRejected(reason=reason, no_answer=True))
