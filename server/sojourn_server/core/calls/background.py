"""Background calls. The model is told at once that one is pending, and its turn goes on.

Such a call belongs to no turn from then on, so no steer and no cancel reaches it. In all else it
is a call like any other. `results.finish` gives the model its outcome, in a turn of its own.
"""

from sojourn import v1 as pb
from sojourn_server.core import schemas, waits
from sojourn_server.core.calls import results
from sojourn_server.core.calls.state import OpenCall, call_id_of
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.delegation import allowances, orders, subagents
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import Failed
from sojourn_server.core.policy import ToolRule
from sojourn_server.core.state import State
from sojourn_server.core.subjects import subject_of
from sojourn_server.core.turn import turns
from sojourn_server.errors import Code, Fault
from sojourn_server.text import quoted


def applies(state: State, call: OpenCall, rule: ToolRule) -> bool:
    """A parent or a planner would take "pending" for the result, so their turns wait as usual."""
    if not rule.background or call.origin or call.started or call.step:
        return False
    return state.link is None and not state.turn.loop


def defer(draft: Draft, call: OpenCall, rule: ToolRule) -> None:
    state, name, is_subagent = draft.state, call.call.name, rule.runner == "subagent"
    most = draft.policy.agent(state).max_background_calls
    if twin := _pending_twin(state, call):
        content = f"Not run: the same call is pending already, as {twin}. Its outcome will follow."
        results.close(draft, call, pb.TOOL_OUTCOME_SKIPPED, content)
    elif max(len(state.background), state.unprompted_calls) >= most:
        content = f"Not run: the session reached max_background_calls, {most}. Tell the user."
        results.close(draft, call, pb.TOOL_OUTCOME_SKIPPED, content)
    elif is_subagent and (limit := allowances.limit_reached(state, draft.policy, call)):
        subagents.skip(draft, call, limit)
    else:
        content = (
            f"Pending: this call of {name} goes on in the background as {call.call.id}, and may "
            "yet be refused or fail. Its outcome will come unasked, as a tool's result and never "
            "as a user's message. Until then, do not say that it is done, and do not repeat it."
        )
        note = pb.ToolResult(call_id=call.call.id, outcome=pb.TOOL_OUTCOME_PENDING, content=content)
        draft.emit(pb.CallDeferred(result=note))


def _pending_twin(state: State, call: OpenCall) -> str | None:
    """A user who asks how a refund is going must not get a second one.

    To the model a call is pending until it has been told the outcome, which may be in the queue.
    """
    untold = [*(turn.outcome for turn in state.queue), *(each.outcome for each in state.inbox)]
    marks = {outcome.fingerprint: outcome.call_id for outcome in untold if outcome}
    marks |= {c.origin.fingerprint: c.call.id for c in state.background.values() if c.origin}
    return marks.get(schemas.fingerprint(call.call))


@command("chat", "review", "configure", "user", starts=Starts.NOTHING)
def cancel_call(draft: Draft, body: pb.CancelCallCommand) -> None:
    if (call := draft.state.background.get(body.call_id)) is None:
        message = (
            f"{quoted(body.call_id)} is no pending background call: it has ended, or never was"
        )
        raise Fault(Code.FAILED_PRECONDITION, "CALL_NOT_PENDING", message)
    abandon(draft, call, "it was cancelled")


def abandon(draft: Draft, call: OpenCall, why: str) -> None:
    """Ends a call with no reply of its own. The model hears of it with the next message."""
    if call.child:
        orders.cancel(draft, call.child)
    results.abandon(draft, call, why)
    turns.cancel_turn(draft, draft.state.queue[-1])


def abandon_all(draft: Draft, why: str) -> None:
    for call in list(draft.state.background.values()):
        abandon(draft, call, why)


def effect_failed(draft: Draft, began: pb.Event, failed: Failed) -> None:
    """A failed guard or run takes its turn with it. A background call has none, and ends alone."""
    if began.turn:
        turns.fail_turn(draft, failed.failure)
    else:
        results.abandon(draft, draft.state.background[call_id_of(began)], failed.failure.message)


def cut(draft: Draft, began: pb.Event, *, planned: bool = False) -> None:
    """Notes that nothing will bring the verdict on a background call, or the result of its run.

    The call then meets its checks again, under the config and the pause of that time.
    """
    call = draft.state.background[call_id_of(began)]
    if call.question_id:
        waits.withdraw(draft, call.question_id)
    guilty = not planned and subject_of(began) in draft.facts.culprits
    fatal = guilty and began.HasField("tool_started")
    draft.emit(pb.CallCut(call_id=call.call.id, planned=planned, fatal=fatal), turn=0)
    if guilty and not fatal:
        results.abandon(draft, call, "its guards crashed the server")


def suspend(draft: Draft) -> None:
    for call in draft.state.background.values():
        if began := call.guard_effect or call.tool_effect:
            cut(draft, draft.state.effects[began], planned=True)


def check_imported(draft: Draft) -> None:
    """The agent that made the newest call is the one whose limit they all had to fit."""
    if calls := list(draft.state.background.values()):
        most = draft.policy.agent(draft.state.seen_by(calls[-1])).max_background_calls
        if len(calls) > most:
            message = f"{len(calls)} calls are pending, and max_background_calls is {most}"
            raise Fault(Code.RESOURCE_EXHAUSTED, "TOO_MANY_BACKGROUND_CALLS", message)
