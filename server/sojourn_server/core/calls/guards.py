"""The effect that puts a user's message or a call before the guards."""

from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core import checks, waits
from sojourn_server.core.calls import background
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS, Effect, EffectKind
from sojourn_server.core.turn import turns
from sojourn_server.errors import Code
from sojourn_server.hooks import Context


@dataclass(slots=True)
class JudgeMessage(Effect):
    seq: int
    context: Context
    agents: list[str]
    """Whose input guards judge it."""


@dataclass(slots=True)
class JudgeCall(Effect):
    call: pb.ToolCall
    context: Context


@dataclass(frozen=True, slots=True)
class Judgement:
    verdict: pb.Verdict.ValueType = pb.VERDICT_ALLOW
    reason: str = ""


def blocked(what: str, reason: str) -> pb.Failure:
    message = f"{what} was blocked: {reason}"
    return pb.Failure(code=Code.PERMISSION_DENIED, reason="GUARD_BLOCKED", message=message)


def inbox_cleared(draft: Draft) -> bool:
    """Whether the model may see the new messages. If not, this asks for what the first lacks."""
    for incoming in draft.state.inbox:
        if incoming.guard_effect or incoming.wait_id:
            return False
        if not (incoming.verdict or incoming.outcome) and _judges(draft, incoming.seq):
            if turns.may_start(draft):
                draft.emit(pb.GuardStarted(subject_seq=incoming.seq))
            return False
        if incoming.verdict == pb.VERDICT_REVIEW and not incoming.approved:
            review = pb.ReviewWait(stage=pb.GUARD_STAGE_INPUT, subject_seq=incoming.seq)
            waits.start(draft, pb.Wait(reason=incoming.reason, review=review))
            return False
    return True


def _judges(draft: Draft, seq: int) -> list[str]:
    """A child's task is its parent's own words, so the guards above it have no say in that."""
    state = draft.state
    if state.born_under is None or (state.binding_link and seq == state.turn.seq):
        return [state.agent.name] if draft.policy.agent(state).input_guards else []
    return draft.policy.guarding_agents(state)


def _plan(draft: Draft, began: pb.Event) -> Effect:
    subject, state = began.guard_started, draft.state
    call = state.call(subject.call_id) if subject.call_id else None
    # After a doubtful commit this is planned again, and a lost agent must not mean no guards.
    if not (call and call.step):
        checks.configured_agent(draft.policy, (state.seen_by(call) if call else state).agent.name)
    if call:
        return JudgeCall(call.call, draft.call_context(call))
    context = draft.user_context(began.turn, state.turn.options)
    return JudgeMessage(subject.subject_seq, context, _judges(draft, subject.subject_seq))


def _settle(draft: Draft, began: pb.Event, judgement: Judgement) -> None:
    subject = began.guard_started
    decided = pb.GuardDecided(
        stage=pb.GUARD_STAGE_TOOL if subject.call_id else pb.GUARD_STAGE_INPUT,
        subject_seq=subject.subject_seq,
        call_id=subject.call_id,
        verdict=judgement.verdict,
        reason=judgement.reason,
    )
    draft.emit(decided, turn=began.turn)
    # A blocked steer is only left out. The turn's own message takes the turn with it.
    own = not subject.call_id and subject.subject_seq == draft.state.turn.seq
    if own and judgement.verdict == pb.VERDICT_BLOCK:
        turns.fail_turn(draft, blocked("the message", judgement.reason))


EFFECTS["guard_started"] = EffectKind(_plan, _settle, background.effect_failed, background.cut)
