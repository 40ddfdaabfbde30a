"""Events that change what the model sees."""

from sojourn import v1 as pb
from sojourn_server.core.calls.state import Outcome
from sojourn_server.core.context import past_calls, summaries
from sojourn_server.core.context.messages import estimate
from sojourn_server.core.context.state import ModelContext, is_rewound
from sojourn_server.core.fold import (
    begin_effect,
    begin_lasting_effect,
    end_effect,
    end_in_outage,
    transition,
)
from sojourn_server.core.state import State
from sojourn_server.core.turn.state import Incoming
from sojourn_server.core.units import tokens
from sojourn_server.errors import Code


def append(state: State, seq: int, size: int) -> None:
    context, state.before_iteration = state.context, None
    context.seqs.append(seq)
    context.tokens += size
    context.fresh_tokens += size
    context.unproven_tokens += size


def append_reply(state: State, seq: int, reply: pb.AssistantMessage) -> None:
    context = state.context
    append(state, seq, estimate(reply))
    if reply.files_left_out:
        context.files_from[state.model] = context.last_reply
    context.last_reply, context.last_model = seq, reply.model
    context.proven, context.unproven_tokens = len(context.seqs), 0
    if reply.usage.input_tokens and not reply.usage.estimated_tokens:
        context.tokens = min(tokens(reply.usage), 2**62)


@transition
def content_withdrawn(state: State, event: pb.Event, body: pb.ContentWithdrawn) -> None:
    context = state.context
    state.turn.reply_effect = end_effect(state, state.turn.reply_effect)
    state.turn.overflows = 0
    context.shortened += body.seqs
    if context.notice in body.seqs:
        context.past_calls = past_calls.bare(context.past_calls)
    if body.extent == pb.WITHDRAWAL_WHOLE:
        context.erased += body.seqs
    if body.extent:
        # The next reply brings the provider's own count, so the estimate need not be exact.
        context.tokens -= min(context.tokens, context.unproven_tokens)
        context.unproven_tokens = 0
        return
    # The first release withdrew the last reply, or the oldest of what no provider had accepted.
    if list(body.seqs) == [context.last_reply]:
        return
    end = context.proven + len(body.seqs)
    assert context.seqs[context.proven : end] == list(body.seqs), "not the oldest unproven content"
    context.tokens = max(0, context.tokens - context.unproven_tokens)
    context.proven, context.unproven_tokens = end, 0


@transition
def compaction_started(state: State, event: pb.Event, body: pb.CompactionStarted) -> None:
    assert not (state.active and state.active.calls), "a summary before every result is in"
    state.compaction_effect = (begin_effect if state.active else begin_lasting_effect)(state, event)
    if body.cause == pb.COMPACTION_CAUSE_OVERFLOW:
        state.turn.reply_effect = end_effect(state, state.turn.reply_effect)
        state.turn.overflows += 1
        if body.context_window:
            state.windows[state.model] = body.context_window, body.configured_window


@transition
def context_compacted(state: State, event: pb.Event, body: pb.ContextCompacted) -> None:
    state.keep_earlier(event.seq)
    state.compaction_effect = end_effect(state, state.compaction_effect)
    context, state.before_iteration = state.context, None
    state.has_sealed_iteration |= body.sealed and state.set_aside is not None
    assert not (state.active and state.active.calls), "a summary before every result is in"
    assert set(body.carried) <= set(context.seqs[: body.replaced]), "carried from elsewhere"
    if body.redacted:
        summaries.keep_replaced(context, event.seq, body.replaced, body.context_tokens)
    left = set(context.seqs[body.replaced :])
    context.carried = [*body.carried, *(seq for seq in context.carried if seq in left)]
    # A task that followed the summary would read as a new request, and be done twice.
    context.seqs[: body.replaced] = [*body.carried, event.seq]
    context.proven = max(0, context.proven - body.replaced) + 1 + len(body.carried)
    context.shortened = [seq for seq in context.shortened if seq in context.seqs]
    context.erased = [seq for seq in context.erased if seq in context.shortened]
    context.tokens, context.fresh_tokens = min(body.context_tokens, 2**62), 0


@transition
def compaction_failed(state: State, event: pb.Event, body: pb.CompactionFailed) -> None:
    if body.failure.code != Code.CANCELLED and not body.outage:
        state.context.fresh_tokens = 0
    end = end_in_outage if body.outage else end_effect
    state.compaction_effect = end(state, state.compaction_effect)


@transition
def context_reset(state: State, event: pb.Event, body: pb.ContextReset) -> None:
    assert state.active is None, "a reset during a turn"
    state.keep_earlier(event.seq)
    state.compaction_effect = end_effect(state, state.compaction_effect)
    if body.for_iteration:
        _set_aside(state)
        return
    state.inbox, state.retryable = [], None
    state.set_aside = state.before_iteration = None
    before, seqs, size = state.context, [event.seq] if body.summary else [], len(body.summary) // 3
    if body.redacted:
        summaries.keep_replaced(before, event.seq, len(before.seqs), size)
    state.context = ModelContext(
        seqs, proven=len(seqs), tokens=size, redacted_summaries=before.redacted_summaries
    )


def _set_aside(state: State) -> None:
    """An iteration that nothing has followed leaves the conversation, which so does not grow."""
    bring_back(state, may_pass=False)
    present = state.context
    state.set_aside, state.before_iteration = state.before_iteration or present, None
    # The iteration's own files were noted when it was queued, and no client has lifted a doubt.
    state.context = ModelContext(
        has_large_result=present.has_large_result,
        in_doubt=present.in_doubt,
        redacted_summaries=present.redacted_summaries,
    )
    state.set_aside.in_doubt, state.set_aside.redacted_summaries = [], {}


def bring_back(state: State, *, may_pass: bool) -> None:
    """Ends a fresh context. With `may_pass`, the next takes its messages out again."""
    if (conversation := state.set_aside) is not None:
        state.context, state.set_aside = conversation.followed_by(state.context), None
        state.before_iteration = conversation if may_pass else None


@transition
def summaries_undone(state: State, event: pb.Event, body: pb.SummariesUndone) -> None:
    is_asked = state.compaction_effect or (state.active and state.turn.reply_effect)
    assert not is_asked, "the context changes in use"
    summaries.undo(state.context, body.seqs)
    state.before_iteration = None


@transition
def turns_rewound(state: State, event: pb.Event, body: pb.TurnsRewound) -> None:
    first, spans = event.turn, state.rewound
    assert 0 < first <= body.last_turn == state.turn_count, "no such turns"
    assert not is_rewound(spans, first), "a turn is rewound twice"
    assert all(turn.number < first for turn in state.open_turns), "a rewound turn goes on"
    origins = (call.origin for call in state.background.values())
    assert all(origin and origin.turn < first for origin in origins), "a rewound call goes on"
    while spans and spans[-1][1] >= first - 1:
        first = min(first, spans.pop()[0])
    spans.append((first, body.last_turn))
    state.retryable = None
    if body.HasField("context"):
        assert not (state.open_turns or state.compaction_effect), "the context changes in use"
        _restore(state, body.context)
    if body.HasField("past_calls"):
        assert body.HasField("context"), "a notice in the midst of a turn"
        state.context.notice, state.context.past_calls = event.seq, body.past_calls
        append(state, event.seq, estimate(pb.Input(text=past_calls.notice(body.past_calls))))
    if body.HasField("context"):
        state.context.in_doubt = [*state.context.past_calls.in_doubt, *_unknown_outcomes(state)]


def _unknown_outcomes(state: State) -> list[str]:
    """The turn that dealt with such an outcome may be among those that are rewound."""
    if not state.unknown_outcomes:
        return []
    told = {*state.context.seqs, *(incoming.seq for incoming in state.inbox)}
    return [mark for seq, marks in state.unknown_outcomes.items() if seq in told for mark in marks]


def _restore(state: State, restored: pb.RestoredContext) -> None:
    present, through = state.context, restored.kept_through
    seqs = [*present.seqs[: present.seqs.index(through) + 1 if through else 0], *restored.seqs]
    named = [*seqs, *(unseen.seq for unseen in restored.unseen)]
    assert len(set(named)) == len(named), "a message twice"
    assert all(0 < seq < state.last_seq for seq in named), "a message from elsewhere"
    assert {*restored.shortened, *restored.carried} <= set(seqs), "marks on what is not there"
    size, state.set_aside, state.before_iteration = min(restored.tokens, 2**62), None, None
    state.context = ModelContext(
        seqs,
        proven=min(restored.proven, len(seqs)),
        shortened=list(restored.shortened),
        erased=list(restored.erased),
        carried=list(restored.carried),
        tokens=size,
        fresh_tokens=size,
        has_large_result=restored.has_large_result,
        files_from=present.files_from,
        last_reply=present.last_reply if present.last_reply in seqs else 0,
        last_model=present.last_model,
        notice=restored.notice,
        past_calls=restored.past_calls,
        redacted_summaries=present.redacted_summaries,
    )
    # A message that returns to the inbox meets the guards again.
    waiting = {incoming.seq: incoming for incoming in state.inbox}
    state.inbox = [waiting.get(unseen.seq) or _incoming(unseen) for unseen in restored.unseen]


def _incoming(unseen: pb.UnseenMessage) -> Incoming:
    outcome = Outcome(unseen.call_id, "", []) if unseen.call_id else None
    return Incoming(unseen.seq, min(unseen.tokens, 2**32), outcome)
