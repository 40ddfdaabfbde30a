"""Takes the active turn from one phase to the next."""

from sojourn import v1 as pb
from sojourn_server.core import waits
from sojourn_server.core.calls import dispatch, guards
from sojourn_server.core.context import compaction, summaries
from sojourn_server.core.delegation import allowances
from sojourn_server.core.draft import Draft
from sojourn_server.core.session import budgets, following
from sojourn_server.core.turn import conclusion, failures, limits, turns
from sojourn_server.core.turn.state import TurnPhase


def advance_turn(draft: Draft) -> None:
    state, phase = draft.state, draft.state.turn.phase
    if phase in (TurnPhase.REPLYING, TurnPhase.HELD) or state.compaction_effect:
        return
    if phase is TurnPhase.PARKED and failures.is_parked(draft):
        return
    # The outcome of a call that was cancelled asks for no reply, and stays for the next message.
    done = phase is TurnPhase.ANSWERED and all(incoming.outcome for incoming in state.inbox)
    if waits_for_config(draft, needs_tools=not done):
        return
    if done:
        conclusion.conclude(draft)
    elif not state.turn_is_working and (
        failure := limits.exhausted(state, draft.policy) or budgets.exhausted(draft)
    ):
        turns.fail_turn(draft, failure)
    elif allowances.lacks_tokens(state, draft.policy):
        return
    elif phase is TurnPhase.CALLING:
        dispatch.advance_calls(draft, state.turn.calls)
    elif not guards.inbox_cleared(draft) or not turns.may_start(draft):
        return
    elif redacted := summaries.to_undo(state.context):
        draft.emit(pb.SummariesUndone(seqs=redacted))
    elif compaction.nearly_full(draft):
        draft.emit(pb.CompactionStarted(cause=pb.COMPACTION_CAUSE_NEARLY_FULL))
    elif turns.passes_checkpoint(draft):
        model = draft.policy.model(state)
        draft.emit(pb.ReplyStarted(stand_in="" if model == state.chosen_model else model))


def waits_for_config(draft: Draft, *, needs_tools: bool) -> bool:
    """Keeps one provider wait open for as long as the turn lacks its agent, model or tools."""
    state, turn = draft.state, draft.state.turn
    reason = "is not in the server's config: put it back, or update the session"
    missing = draft.policy.missing(state)
    # A turn that the model has begun with an MCP server's tools waits for them after a restart.
    if not missing and needs_tools and turn.newest_message and draft.policy.unlisted:
        unlisted = draft.policy.unlisted_for(state)
        dispatch.ask_about_cut_calls(draft, unlisted)
        if unlisted and not (turn.calls and all(call.wait_id for call in turn.calls.values())):
            missing, reason = f"mcp.{unlisted[0]}", "has not listed its tools yet"
    if not missing and needs_tools and (unoffered := draft.policy.unoffered_for(state)):
        missing, reason = f"workers.{unoffered[0]}", "has never had a worker: start one"
    if not (missing or state.server_waits):
        return False
    waiting = False
    for wait in [state.waits[wait_id] for wait_id in state.server_waits]:
        if not wait.HasField("provider"):
            continue
        if not (waiting := wait.provider.name == missing):
            waits.end(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)
            if not turn.model_calls:
                # The turn was held at its start, and may have found no agent to follow there.
                following.catch_up(draft)
                return True
    if missing and not waiting:
        provider = pb.ProviderWait(name=missing)
        waits.start(draft, pb.Wait(reason=f"{missing} {reason}", provider=provider))
    return missing is not None


def check_deadline(draft: Draft) -> None:
    left_ms = limits.time_left_ms(draft.state, draft.policy, draft.now_ms)
    if left_ms is not None and left_ms <= 0:
        turns.fail_turn(draft, limits.OUT_OF_TIME)
