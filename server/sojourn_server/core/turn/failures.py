"""What follows when the model gives no reply: a wait, a smaller context, or the turn's end."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import billing, checks, waits
from sojourn_server.core.commands import Starts, command
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import Failed
from sojourn_server.core.fold import end_in_outage
from sojourn_server.core.state import State
from sojourn_server.core.turn import turns
from sojourn_server.core.turn.state import POLICY_REASON
from sojourn_server.core.units import millis, timestamp
from sojourn_server.core.waits import WAITS, WaitKind
from sojourn_server.errors import Code, Fault, Outage

MAX_OVERFLOWS = 2
"""How many times one model call may overflow, and be tried again after a summary."""
_LONGEST_PAUSE_MS = 30_000
# A quota may be raised long before it would have refilled.
_LONGEST_QUOTA_PAUSE_MS = 300_000


@dataclass(frozen=True, slots=True)
class Refused:
    """The outcome of a model call that is refused for some of its messages."""

    failure: pb.Failure
    seqs: Sequence[int]
    extent: pb.Withdrawal.ValueType
    reply: pb.AssistantMessage | None = None
    """What the model wrote before it stopped or refused, which clients have seen."""
    goes_on: bool = False
    """Whether a safety stop was for what an earlier turn left, and this turn's input has passed."""


def reply_refused(draft: Draft, refused: Refused) -> None:
    """The turn goes on without the refused messages, unless it would no longer be the same turn."""
    turn, seqs = draft.state.turn, list(refused.seqs)
    if refused.reply is None:
        billing.note(draft, turn.reply_effect)
    else:
        turns.count_reply(draft, refused.reply)
        seqs.append(draft.next_seq)
        draft.emit(refused.reply)
    if seqs:
        draft.emit(pb.ContentWithdrawn(seqs=seqs, extent=refused.extent))
    own = turn.seq in seqs or turn.newest_message in seqs
    if own or (refused.failure.reason == POLICY_REASON and not refused.goes_on):
        turns.fail_turn(draft, refused.failure)


def reply_failed(draft: Draft, began: pb.Event, failed: Failed) -> None:
    state = draft.state
    billing.note(draft, began.seq)
    if not failed.overflow or state.turn.overflows >= MAX_OVERFLOWS:
        wait_or_fail(draft, failed)
        return
    configured = 0 if draft.policy.missing(state) else draft.policy.configured_window(state)
    started = pb.CompactionStarted(
        cause=pb.COMPACTION_CAUSE_OVERFLOW,
        context_window=failed.window,
        configured_window=configured,
    )
    draft.emit(started)


def wait_or_fail(draft: Draft, failed: Failed) -> None:
    """Parks the turn until its provider or its quota may be back, unless patience ends first."""
    state, turn, now_ms = draft.state, draft.state.turn, draft.now_ms
    if failed.outage is None or draft.policy.missing(state):
        turns.fail_turn(draft, failed.failure)
        return
    due_ms, give_up_ms = now_ms + outage_pause_ms(draft, turn.outages, failed.failure), None
    if not state.is_unattended:
        # A provider that serves others is only busy, and this turn's place in line will come.
        since_ms = now_ms if failed.outage is Outage.BUSY else turn.outage_since_ms or now_ms
        give_up_ms = since_ms + round(draft.policy.agent(state).patience * 1000)
        # An address that has never answered this server or this session is probably mistyped.
        mistyped = failed.outage is Outage.NEVER_REACHED and not _has_been_answered(draft)
        if mistyped or now_ms + millis(failed.failure.retry_delay) >= give_up_ms:
            turns.fail_turn(draft, failed.failure)
            return
        due_ms = min(due_ms, give_up_ms)
    outage = pb.OutageWait(model=draft.policy.model(state), failure=failed.failure)
    if give_up_ms is not None:
        outage.give_up_time.CopyFrom(timestamp(give_up_ms))
    wait = pb.Wait(reason=failed.failure.message, expire_time=timestamp(due_ms), outage=outage)
    waits.start(draft, wait)


def _has_been_answered(draft: Draft) -> bool:
    state = draft.state
    return bool(state.turn.outages) or state.context.last_model == draft.policy.model(state)


def outage_pause_ms(draft: Draft, earlier_pauses: int, failure: pb.Failure) -> int:
    """It doubles each time, and differs between sessions so that they do not come back as one."""
    pause_ms = min(1000 << min(earlier_pauses, 10), _LONGEST_PAUSE_MS)
    spread = zlib.crc32(f"{draft.session_id} {draft.next_seq}".encode()) % (pause_ms // 2)
    asked_ms = millis(failure.retry_delay)
    if failure.reason in ("TOKEN_QUOTA", "COST_QUOTA"):
        asked_ms = min(asked_ms, _LONGEST_QUOTA_PAUSE_MS)
    return max(pause_ms // 2, asked_ms) + spread


def is_parked(draft: Draft) -> bool:
    """Whether the turn waits out an outage. A change of its model ends that wait."""
    state, model = draft.state, draft.policy.model(draft.state)
    if (wait := state.waits.get(state.turn.outage_wait)) and wait.outage.model != model:
        waits.end(draft, wait.id, pb.WAIT_OUTCOME_SATISFIED)
    return bool(state.turn.outage_wait)


@command("chat", "user", starts=Starts.AGENT)
def retry(draft: Draft, body: pb.RetryCommand) -> None:
    state, failed = draft.state, draft.state.retryable
    if state.active and state.turn.outages and body.turn in (0, state.turn.number):
        # With no wait, a try is under way already.
        if state.turn.outage_wait:
            waits.end(draft, state.turn.outage_wait, pb.WAIT_OUTCOME_SATISFIED)
        return
    if state.open_turns or failed is None or body.turn not in (0, failed.number):
        message = (
            "nothing to retry: it must be the last turn, have failed, and be no loop's or "
            "workflow's. After a refusal or a withdrawn message, send another message"
        )
        raise Fault(Code.FAILED_PRECONDITION, "TURN_NOT_RETRYABLE", message)
    # An import, or another agent, may have left options that this agent does not allow.
    checks.check_options("the turn's options", failed.options, draft.policy, state.agent.name)
    queued = pb.TurnQueued(options=failed.options, retry_of=failed.number)
    queued.by_user = draft.actor.is_end_user
    turns.queue_turn(draft, queued)


def _parked(state: State, wait: pb.Wait) -> None:
    turn = state.turn
    turn.outage_wait, turn.outage_since_ms = wait.id, turn.outage_since_ms or state.updated_ms
    turn.outages += 1
    # The failed call counts towards no limit.
    turn.model_calls -= turn.model_calls > turn.replies
    turn.overflows = 0
    turn.reply_effect = end_in_outage(state, turn.reply_effect)


def _unparked(state: State, wait: pb.Wait, ended: pb.WaitEnded) -> None:
    state.turn.outage_wait = ""


WAITS["outage"] = WaitKind(None, _parked, _unparked)
