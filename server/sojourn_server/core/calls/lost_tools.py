"""Ends the calls that wait for a review of a tool which the session no longer has."""

from sojourn import v1 as pb
from sojourn_server.core import late_answers
from sojourn_server.core.calls import dispatch, results
from sojourn_server.core.calls.state import OpenCall, call_of
from sojourn_server.core.draft import Draft
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import paced


def end_their_reviews(draft: Draft) -> None:
    """Nobody should be asked to approve what cannot run, or be told that they have."""
    state, rules = draft.state, dispatch.Rules(draft)
    for wait in paced([wait for wait in state.waits.values() if _is_for_a_person(wait)]):
        call = state.call(call_of(wait).id)
        is_replaced = call.step and draft.policy.has_other_callee(state, call.step)
        if is_replaced and not draft.facts.is_ahead:
            why = late_answers.OTHER_CALLEE
        elif wait.HasField("reconcile") or rules.of(call) or _may_come_back(draft, call):
            continue
        else:
            name = call.call.name
            why = f"the tool {name} was removed or renamed while the call waited for review"
        ended = pb.WaitEnded(wait_id=wait.id, outcome=pb.WAIT_OUTCOME_WITHDRAWN, comment=why)
        draft.emit(ended, turn=wait.turn)
        results.abandon(draft, call, why)


def _is_for_a_person(wait: pb.Wait) -> bool:
    return bool(wait.review.call.id or wait.reconcile.call.id)


def check_approvable(draft: Draft, wait: pb.Wait) -> None:
    """A node that has yet to get a new tool would take the approval and then fail the call."""
    call_id = wait.review.call.id
    if draft.facts.is_ahead and call_id and not dispatch.Rules(draft).of(draft.state.call(call_id)):
        message = "this node has yet to load the config with that tool: try again"
        raise Fault(Code.UNAVAILABLE, "CONFIG_BEHIND", message)


def _may_come_back(draft: Draft, call: OpenCall) -> bool:
    """A session waits for a newer config, an agent that has gone, and a section's list of tools."""
    if draft.facts.is_ahead:
        return True
    policy = draft.policy
    agent = policy.config.agents.get(draft.state.seen_by(call).agent.name)
    return agent is None or not {*agent.tools}.isdisjoint((*policy.unlisted, *policy.unoffered))
