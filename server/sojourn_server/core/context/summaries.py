"""Gives the model back the messages that a redacted summary had replaced.

The summary's own event still folds as it did, since later events count on the context that it
left. It is undone before the model is next asked, and a compaction follows if one is needed.
"""

from collections.abc import Sequence

from sojourn_server.core.context.state import ModelContext, Replaced

MAX_TOKENS = 12_000_000
"""What comes back is summarised in memory, so it is bounded as a history that is brought in is."""


def keep_replaced(context: ModelContext, summary_seq: int, count: int, tokens_after: int) -> None:
    """The fold calls it before a redacted summary takes the place of the first `count` messages."""
    seqs = context.seqs[:count]
    among = set(seqs)
    context.redacted_summaries[summary_seq] = Replaced(
        seqs,
        shortened=[seq for seq in context.shortened if seq in among],
        erased=[seq for seq in context.erased if seq in among],
        carried=[seq for seq in context.carried if seq in among],
        has_large_result=context.has_large_result,
        saved_tokens=max(0, context.tokens - tokens_after),
    )


def to_undo(context: ModelContext) -> list[int]:
    """The redacted summaries in a context, and those that they were made from, while they fit."""
    if not (redacted := context.redacted_summaries):
        return []
    found, waiting, room = set[int](), list(context.seqs), MAX_TOKENS - context.tokens
    while waiting:
        replaced = redacted.get(seq := waiting.pop())
        if replaced and seq not in found and replaced.saved_tokens <= room:
            found.add(seq)
            waiting += replaced.seqs
            room -= replaced.saved_tokens
    return sorted(found)


def undo(context: ModelContext, summary_seqs: Sequence[int]) -> None:
    summaries, left = set(summary_seqs), context.redacted_summaries
    assert summaries <= left.keys(), "no redacted summary to undo"
    shortened, erased = set(context.shortened), set(context.erased)
    # It goes from the end, so that a message which was carried over returns to its first place.
    is_carried: dict[int, bool] = {}
    waiting = _marked(context)
    while waiting:
        seq, mark = waiting.pop()
        if seq not in summaries:
            is_carried.setdefault(seq, mark)
        elif replaced := left.pop(seq, None):
            waiting += _marked(replaced)
            shortened.update(replaced.shortened)
            erased.update(replaced.erased)
            context.has_large_result |= replaced.has_large_result
            context.tokens = min(context.tokens + replaced.saved_tokens, 2**62)
            context.fresh_tokens = context.tokens
    seqs = list(reversed(is_carried))
    context.proven = max(0, context.proven + len(seqs) - len(context.seqs))
    context.seqs, context.carried = seqs, [seq for seq in seqs if is_carried[seq]]
    context.shortened = sorted(shortened.intersection(seqs))
    context.erased = sorted(erased.intersection(seqs))


def _marked(part: ModelContext | Replaced) -> list[tuple[int, bool]]:
    carried = set(part.carried)
    return [(seq, seq in carried) for seq in part.seqs]
