"""What the model sees, as positions in the journal. It grows only at its end."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sojourn import v1 as pb


@dataclass(frozen=True, slots=True)
class Replaced:
    """The part of a context whose place a summary took. The fields are as in `ModelContext`."""

    seqs: list[int]
    shortened: list[int]
    erased: list[int]
    carried: list[int]
    has_large_result: bool
    saved_tokens: int


@dataclass(slots=True)
class ModelContext:
    seqs: list[int] = field(default_factory=list)
    proven: int = 0
    """How many of them a provider has accepted. The rest are suspected first if one refuses."""
    shortened: list[int] = field(default_factory=list)
    """Those that were withdrawn, and are sent in part or not at all."""
    erased: list[int] = field(default_factory=list)
    """Those of them that were withdrawn whole."""
    carried: list[int] = field(default_factory=list)
    """Those that the latest compaction kept word for word. They precede its summary."""
    tokens: int = 0
    unproven_tokens: int = 0
    fresh_tokens: int = 0
    """The tokens that were added since the last attempt to compact."""
    has_large_result: bool = False
    files_from: dict[str, int] = field(default_factory=dict)
    """By model: the reply before which it is sent no files, since it has refused them."""
    last_reply: int = 0
    last_model: str = ""
    notice: int = 0
    """The latest rewind that told the model of past calls. Compactions carry it over."""
    past_calls: pb.PastCalls = field(default_factory=pb.PastCalls)
    in_doubt: list[str] = field(default_factory=list)
    """The fingerprints of those whose outcome is unknown, until a turn has completed."""
    redacted_summaries: dict[int, Replaced] = field(default_factory=dict)
    """By position, those that have yet to be undone."""

    def copy(self) -> "ModelContext":
        lists = ("seqs", "shortened", "erased", "carried", "in_doubt")
        tables = ("files_from", "redacted_summaries")
        return replace(self, **{name: getattr(self, name).copy() for name in (*lists, *tables)})

    def followed_by(self, later: "ModelContext") -> "ModelContext":
        """This conversation, and after it what was said in a context that began empty."""
        is_proven = self.proven >= len(self.seqs)
        unproven_tokens = later.unproven_tokens if is_proven else later.tokens
        return replace(
            later.copy(),
            seqs=self.seqs + later.seqs,
            proven=len(self.seqs) + later.proven if is_proven else self.proven,
            shortened=self.shortened + later.shortened,
            erased=self.erased + later.erased,
            carried=self.carried + later.carried,
            tokens=min(self.tokens + later.tokens, 2**62),
            unproven_tokens=min(self.unproven_tokens + unproven_tokens, 2**62),
            fresh_tokens=min(self.fresh_tokens + later.fresh_tokens, 2**62),
            files_from=self.files_from | later.files_from,
            last_reply=later.last_reply or self.last_reply,
            last_model=later.last_model or self.last_model,
            notice=self.notice,
            past_calls=self.past_calls,
        )


@dataclass(slots=True)
class Earlier:
    """How things stood before a compaction, a reset or a handoff, for a rewind to go back to."""

    seq: int
    """The position of that event."""
    context: ModelContext
    unseen: list[pb.UnseenMessage]
    agent: pb.AgentSpec


def is_rewound(spans: Sequence[tuple[int, int]], turn: int) -> bool:
    """`spans` has the first and the last turn of each, in order."""
    after = bisect.bisect_right(spans, turn, key=lambda span: span[0])
    return after > 0 and turn <= spans[after - 1][1]
