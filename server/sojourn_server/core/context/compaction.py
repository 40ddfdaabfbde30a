"""Keeps the context usable: summaries, resets, and withdrawing what a provider refuses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sojourn import v1 as pb
from sojourn_server.core import billing, checks
from sojourn_server.core.commands import Starts, check_storage, command
from sojourn_server.core.context import summaries, verbatim
from sojourn_server.core.context.messages import Message, cut_point, estimate
from sojourn_server.core.context.prompt import Selection
from sojourn_server.core.draft import Draft
from sojourn_server.core.effects import EFFECTS, Effect, EffectKind, Failed
from sojourn_server.core.session import budgets, following
from sojourn_server.core.state import State
from sojourn_server.core.turn import failures
from sojourn_server.errors import Code, Fault
from sojourn_server.hooks import Context

COMPACT_AT = 0.8
"""The share of the model's window at which its context is summarised."""
HOPELESS = 1.5
"""An estimate errs high, but not by this much, so this many windows cannot fit in one."""


@dataclass(frozen=True, slots=True)
class Cut:
    """The older part of a context, which a summary is to replace."""

    messages: list[Message]
    positions: int
    """How many of the context's positions it spans. A withdrawn one may hold no message."""
    kept_tokens: int
    carried: Sequence[int] = ()
    """The positions within it that also stay word for word."""


@dataclass(frozen=True, slots=True)
class Summary:
    text: str
    cut: Cut


@dataclass(slots=True)
class Summarise(Effect):
    selection: Selection
    profile: pb.Profile
    """The model, and the agent's output limit, to fall back on if it refuses a summary's own."""
    fallback_models: Sequence[str]
    window: int
    stated_window: int
    keep_tokens: int | None
    """About how much of the newest part stays as it is. A reset keeps nothing, and has None."""
    overflowed: bool
    """Whether the session cannot go on without a summary, however poor."""
    context: Context | None = None
    said: Sequence[int] = ()
    """The positions of the active turn's task and steers, and of a rewind's notice."""
    carried: frozenset[int] = frozenset()
    """What the last compaction carried over."""
    carry_tokens: int = 0

    def cut(self, shown: Mapping[int, Message]) -> Cut | Failed:
        """Chooses what to summarise, from what `Selection.shown` gave."""
        seqs, messages = self.selection.seqs, list(shown.values())
        if self.keep_tokens is None:
            return Cut(messages, len(seqs), 0)
        # What was carried over is chosen afresh, with the summary after it, so it cannot pile up.
        afresh = [min(at + 2, len(shown)) for at, seq in enumerate(shown) if seq in self.carried]
        count = max([cut_point(messages, self.keep_tokens), *afresh])
        kept_tokens = sum(map(estimate, messages[count:]))
        if count and kept_tokens <= self.stated_window * HOPELESS:
            positions = seqs.index(list(shown)[count]) if count < len(messages) else len(seqs)
            intact = (seq for seq in list(shown)[:count] if seq not in self.selection.shortened)
            older = {seq: shown[seq] for seq in intact}
            carried = verbatim.choose(older, self.said, self.carried, self.carry_tokens)
            kept_tokens += sum(estimate(older[seq]) for seq in carried)
            return Cut(messages[:count], positions, kept_tokens, carried)
        if self.overflowed:
            why = "the message does not fit the model's window: send less, or use a larger model"
            fault = Fault(Code.OUT_OF_RANGE, "CONTEXT_OVERFLOW", why)
        else:
            why = "the context holds nothing that a summary could replace"
            fault = Fault(Code.FAILED_PRECONDITION, "NOTHING_TO_COMPACT", why)
        return Failed(fault.failure, content_at_fault=True)


@command("chat", starts=lambda body: Starts.AGENT if body.summarize else Starts.NOTHING)
def reset(draft: Draft, body: pb.ResetCommand) -> None:
    checks.check_name("reset.label", body.label, required=False)
    checks.check_idle(draft.state, "reset")
    check_storage(draft, draft.actor)
    if body.summarize and draft.state.context.seqs:
        _begin(draft, pb.CompactionStarted(cause=pb.COMPACTION_CAUSE_RESET, label=body.label))
    else:
        draft.emit(pb.ContextReset(label=body.label))


@command("chat", starts=Starts.AGENT)
def compact(draft: Draft, body: pb.CompactCommand) -> None:
    checks.check_idle(draft.state, "compact")
    _begin(draft, pb.CompactionStarted(cause=pb.COMPACTION_CAUSE_COMMAND))


def _begin(draft: Draft, started: pb.CompactionStarted) -> None:
    following.catch_up_between_turns(draft)
    checks.check_configured(draft.policy, draft.state)
    if failure := budgets.exhausted(draft):
        raise Fault.of(failure)
    if redacted := summaries.to_undo(draft.state.context):
        draft.emit(pb.SummariesUndone(seqs=redacted))
    draft.emit(started)


def nearly_full(draft: Draft) -> bool:
    context, window = draft.state.context, draft.policy.window(draft.state)
    new = sum(incoming.tokens for incoming in draft.state.inbox)
    if new > window * HOPELESS:
        # No summary could make room for these messages, so the history is left alone.
        return False
    # Unless enough is new since the last attempt, another would gain nothing and never end.
    return context.tokens + new > window * COMPACT_AT and context.fresh_tokens > window // 10


def _plan(draft: Draft, began: pb.Event) -> Summarise:
    state, policy = draft.state, draft.policy
    checks.check_configured(policy, state)
    if not state.active and (failure := budgets.exhausted(draft)):
        raise Fault.of(failure)
    summarise = as_planned(state, began, policy.window(state))
    models = checks.usable_models(policy, state, state.chosen_model)
    summarise.profile.model, summarise.fallback_models = models
    summarise.context = draft.key_context()
    return summarise


def as_planned(state: State, began: pb.Event, stated: int) -> Summarise:
    """All of it that follows from the journal and the model's window."""
    window = stated
    if overflows := state.active.overflows if state.active else 0:
        # The provider's window is smaller than the context, whatever was assumed.
        window = min(window, max(1000, state.context.tokens))
    keep_tokens = {
        pb.COMPACTION_CAUSE_NEARLY_FULL: window // 5,
        pb.COMPACTION_CAUSE_OVERFLOW: window // 5 if overflows == 1 else 0,
        pb.COMPACTION_CAUSE_COMMAND: min(window, state.context.tokens) // 5,
    }.get(began.compaction_started.cause)
    most = state.agent.profile.max_output_tokens or None
    profile, selection = pb.Profile(max_output_tokens=most), Selection.of(state)
    said = state.active.messages if state.active else ()
    return Summarise(
        # A skill must stay a result here, to be told from a message of an earlier turn.
        replace(selection, carried=frozenset()),
        profile,
        (),
        window,
        stated,
        keep_tokens,
        bool(overflows),
        said=(*said, state.context.notice) if said else (state.context.notice,),
        carried=selection.carried,
        carry_tokens=int(window * verbatim.SHARE / max(1, overflows)),
    )


def _settle(draft: Draft, began: pb.Event, summary: Summary) -> None:
    started, text, usage = began.compaction_started, summary.text, billing.take(draft, began.seq)
    # A reload can remove the agent meanwhile, which may have had guards.
    agent = draft.policy.config.agents.get(draft.state.agent.name)
    sealed = agent is None or bool(agent.output_guards)
    if started.cause == pb.COMPACTION_CAUSE_RESET:
        draft.emit(pb.ContextReset(label=started.label, summary=text, usage=usage, sealed=sealed))
        return
    compacted = pb.ContextCompacted(
        summary=text,
        replaced=summary.cut.positions,
        carried=summary.cut.carried,
        usage=usage,
        sealed=sealed,
        context_tokens=len(text.encode()) // 3 + summary.cut.kept_tokens,
    )
    draft.emit(compacted)


def _fail(draft: Draft, began: pb.Event, failed: Failed) -> None:
    outage, usage = failed.outage is not None, billing.take(draft, began.seq)
    draft.emit(pb.CompactionFailed(failure=failed.failure, usage=usage, outage=outage))
    # After a summary that the content prevents, the model call finds out what to withdraw.
    needed = began.compaction_started.cause == pb.COMPACTION_CAUSE_OVERFLOW
    if draft.state.active and (outage or (needed and not failed.content_at_fault)):
        failures.wait_or_fail(draft, failed)


EFFECTS["compaction_started"] = EffectKind(_plan, _settle, _fail)
