"""Ends the calls that wait for a review of a tool which the session no longer has."""

from sojourn import v1 as pb
from sojourn_server.core.calls import dispatch, results
from sojourn_server.core.calls.state import OpenCall
from sojourn_server.core.draft import Draft
from sojourn_server.errors import Code, Fault
from sojourn_server.slices import paced


def end_their_reviews(draft: Draft) -> None:
    """Nobody should be asked to approve what cannot run, or be told that they have."""
    state, rules = draft.state, dispatch.Rules(draft)
    steps = [call for call in state.turn.calls.values() if call.step] if state.runs_workflow else []
    for call in paced([] if draft.facts.is_ahead else steps):
        wait = state.waits.get(call.wait_id)
        is_asked = wait is not None and wait.WhichOneof("kind") in ("review", "reconcile")
        if is_asked and draft.policy.has_other_callee(state, call.step):
            results.abandon(draft, call, "the config has changed what its step calls")
    for wait in paced([wait for wait in state.waits.values() if wait.review.call.id]):
        call = state.call(wait.review.call.id)
        if rules.of(call) or _may_come_back(draft, call):
            continue
        why = f"the tool {call.call.name} was removed or renamed while the call waited for review"
        ended = pb.WaitEnded(wait_id=wait.id, outcome=pb.WAIT_OUTCOME_WITHDRAWN, comment=why)
        draft.emit(ended, turn=wait.turn)
        results.abandon(draft, call, why)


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
