"""What a step comes back with, and the events that follow."""

from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core import delegation, loops, turns, workflows
from sojourn_server.core.draft import Draft
from sojourn_server.core.state import Context
from sojourn_server.errors import Code

MAX_CALLS_PER_REPLY = 1000
MAX_OVERFLOWS = 2


@dataclass(frozen=True, slots=True)
class Judgement:
    verdict: pb.Verdict.ValueType = pb.VERDICT_ALLOW
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Reply:
    message: pb.AssistantMessage
    judgement: Judgement = Judgement()  # of the output guards


@dataclass(frozen=True, slots=True)
class Summary:
    text: str
    replaced: int
    context_tokens: int
    usage: pb.Usage


@dataclass(frozen=True, slots=True)
class Failed:
    failure: pb.Failure
    content_at_fault: bool = False  # the same context would fail again
    overflow: bool = False
    window: int = 0
    usage: pb.Usage = field(default_factory=pb.Usage)


@dataclass(frozen=True, slots=True)
class Delivered:
    """An order or a report is in the other session's journal."""


@dataclass(frozen=True, slots=True)
class Opening:
    inputs_json: str
    citations: list[pb.Citation]


@dataclass(frozen=True, slots=True)
class Checked:
    verdict: pb.Verdict.ValueType
    reason: str = ""
    usage: pb.Usage = field(default_factory=pb.Usage)


@dataclass(frozen=True, slots=True)
class Delayed:
    provider: str
    reason: str
    usage: pb.Usage | None = None


Outcome = (
    Reply
    | pb.ToolResult
    | Judgement
    | Summary
    | pb.Plan
    | Delivered
    | Opening
    | Checked
    | Delayed
    | Failed
)


def settle(draft: Draft, step: int, outcome: Outcome) -> None:
    """Ends a step. If a steer or a cancel has ended it already, does nothing."""
    if (began := draft.state.steps.get(step)) is None:
        return
    if began.HasField("attempt_entered") or began.HasField("check_started"):
        _provider_answered(draft, began, outcome)
        return
    if began.HasField("order_given") or began.HasField("report_made"):
        _delivered(draft, began, outcome.failure if isinstance(outcome, Failed) else None)
        return
    match outcome:
        case Reply():
            _replied(draft, outcome)
        case pb.ToolResult():
            turns.finish_call(draft, draft.state.turn.calls[began.tool_started.call.id], outcome)
        case Judgement():
            _judged(draft, began.guard_started, outcome)
        case Summary():
            _summarised(draft, began.compaction_started, outcome)
        case pb.Plan():
            loops.adopt_plan(draft, draft.state.loops[began.loop_plan_started.loop], outcome)
        case Failed():
            _failed(draft, began, outcome)


def _delivered(draft: Draft, began: pb.Event, failure: pb.Failure | None) -> None:
    if began.HasField("report_made"):
        draft.emit(pb.ReportDelivered(), turn=0)  # or the parent is gone, and needs none
    else:
        delegation.order_delivered(draft, began.order_given.order.child_session_id, failure)


def _provider_answered(draft: Draft, began: pb.Event, outcome: Outcome) -> None:
    check = began.check_started.check
    run = draft.state.flow.runs[began.check_started.step or began.attempt_entered.step]
    match outcome:
        case Opening():
            workflows.open_attempt(draft, run, outcome.inputs_json, outcome.citations)
        case Checked(verdict=pb.VERDICT_REVIEW):
            workflows.ask_person(draft, run, check, outcome.reason)
        case Checked():
            passed = outcome.verdict == pb.VERDICT_ALLOW
            verdict = pb.CheckVerdict(check=check, passed=passed, feedback=outcome.reason)
            workflows.decided(draft, run, verdict, outcome.usage)
        case Delayed():
            workflows.delay(draft, run, outcome.provider, outcome.reason, outcome.usage)
        case Failed() if check:  # whatever went wrong, the answer is kept
            workflows.delay(draft, run, check, outcome.failure.message)
        case Failed():
            workflows.fail_step(draft, run, outcome.failure)


def blocked(what: str, reason: str) -> pb.Failure:
    message = f"{what} was blocked: {reason}"
    return pb.Failure(code=Code.PERMISSION_DENIED, reason="GUARD_BLOCKED", message=message)


def _replied(draft: Draft, reply: Reply) -> None:
    message, judgement = reply.message, reply.judgement
    del message.tool_calls[MAX_CALLS_PER_REPLY:]
    if judgement.verdict == pb.VERDICT_ALLOW:
        turns.record_reply(draft, message)
    elif judgement.verdict == pb.VERDICT_REVIEW:
        review = pb.ReviewWait(stage=pb.GUARD_STAGE_OUTPUT, subject_seq=draft.next_seq)
        draft.emit(pb.ReplyHeld(reply=message))
        turns.start_wait(draft, pb.Wait(reason=judgement.reason, review=review))
    else:
        decided = pb.GuardDecided(
            stage=pb.GUARD_STAGE_OUTPUT,
            verdict=judgement.verdict,
            reason=judgement.reason,
            usage=message.usage,
        )
        draft.emit(decided)
        turns.fail_turn(draft, blocked("the reply", judgement.reason))


def _judged(draft: Draft, subject: pb.GuardStarted, judgement: Judgement) -> None:
    decided = pb.GuardDecided(
        stage=pb.GUARD_STAGE_TOOL if subject.call_id else pb.GUARD_STAGE_INPUT,
        subject_seq=subject.subject_seq,
        call_id=subject.call_id,
        verdict=judgement.verdict,
        reason=judgement.reason,
    )
    draft.emit(decided)
    # A blocked steer is only left out. The turn's own message takes the turn with it.
    if judgement.verdict == pb.VERDICT_BLOCK and subject.subject_seq == draft.state.turn.seq:
        turns.fail_turn(draft, blocked("the message", judgement.reason))


def _summarised(draft: Draft, started: pb.CompactionStarted, summary: Summary) -> None:
    sealed = bool(draft.policy.agent(draft.state).output_guards)
    if started.cause == pb.COMPACTION_CAUSE_RESET:
        label, text, usage = started.label, summary.text, summary.usage
        draft.emit(pb.ContextReset(label=label, summary=text, usage=usage, sealed=sealed))
        return
    compacted = pb.ContextCompacted(
        summary=summary.text,
        replaced=summary.replaced,
        usage=summary.usage,
        sealed=sealed,
        context_tokens=summary.context_tokens,
    )
    draft.emit(compacted)


def _blames_last_reply(context: Context, failed: Failed) -> bool:
    """No provider has yet taken it as input, and withdrawing what followed it has not helped."""
    return (
        failed.content_at_fault
        and not failed.overflow
        and context.last_reply in context.seqs
        and context.last_reply not in context.shortened
        and context.seqs[context.proven - 1] in context.shortened
    )


def _failed(draft: Draft, began: pb.Event, failed: Failed) -> None:
    state = draft.state
    match began.WhichOneof("kind"):
        case "loop_plan_started":
            loop = state.loops[began.loop_plan_started.loop]
            loops.plan_failed(draft, loop, failed.failure, failed.usage)
            return
        case "compaction_started":
            draft.emit(pb.CompactionFailed(failure=failed.failure, usage=failed.usage))
            if began.compaction_started.cause != pb.COMPACTION_CAUSE_OVERFLOW:
                return
        case "reply_started" if failed.overflow and state.turn.overflows < MAX_OVERFLOWS:
            started = pb.CompactionStarted(
                cause=pb.COMPACTION_CAUSE_OVERFLOW,
                context_window=failed.window,
                configured_window=0
                if draft.policy.missing(state)
                else draft.policy.configured_window(state),
            )
            draft.emit(started)
            return
        case "reply_started" if _blames_last_reply(state.context, failed):
            draft.emit(pb.ContentWithdrawn(seqs=[state.context.last_reply]))
            return
    if failed.content_at_fault and (unproven := state.context.seqs[state.context.proven :]):
        # What earlier turns left unanswered goes first, and this one then gets another try.
        earlier = unproven[: unproven.index(state.turn.seq)] if state.turn.seq in unproven else []
        draft.emit(pb.ContentWithdrawn(seqs=earlier or unproven))
        if earlier:
            return
    turns.fail_turn(draft, failed.failure)
