"""What a replay found, as values and in words."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from sojourn import v1 as pb
from sojourn_server.core import costs
from sojourn_server.core.units import add_usage, tokens
from sojourn_server.text import exact, shorten

Status = Literal["same", "differs", "skipped", "error"]
_SHOWN_CHARS = 2000


@dataclass(frozen=True, slots=True)
class MadeCall:
    name: str
    arguments: Any
    """The parsed JSON, or the text where it is none."""
    result: str


@dataclass(frozen=True, slots=True)
class Side:
    """What one turn did, in the recording or in its replay."""

    outcome: str
    """Such as "completed", "cancelled", "unfinished" or "failed (MAX_STEPS)"."""
    text: str = ""
    output: Any = None
    """The typed answer, parsed."""
    calls: tuple[MadeCall, ...] = ()
    usage: pb.Usage = field(default_factory=pb.Usage)


@dataclass(frozen=True, slots=True)
class Difference:
    kind: Literal["calls", "outcome", "judge"]
    detail: str


@dataclass(slots=True)
class TurnReport:
    session_id: str
    number: int
    """The turn's number in the recording. It is 0 for a recording with no turn."""
    message: str = ""
    recorded: Side = Side("unfinished")
    replayed: Side = Side("not replayed")
    differences: list[Difference] = field(default_factory=list)
    """Other words or another cost alone make no difference."""
    skipped: str = ""
    """Why this turn of the recording cannot be replayed."""
    error: str = ""
    """Why the replay or its judge could not finish."""
    judged: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Status:
        if self.error or self.skipped:
            return "error" if self.error else "skipped"
        return "differs" if self.differences else "same"

    def __str__(self) -> str:
        turn = f" turn {self.number}" if self.number else ""
        said = shorten(" ".join(self.message[:1000].split()), 60)
        lines = [f"{self.status:<9}{self.session_id}{turn}{said and ': '}{said}"]
        for label, text in self._rows():
            first, *rest = shorten(text, _SHOWN_CHARS).split("\n")
            # The bar keeps a model's line from passing for one of the report's own.
            lines += [f"  {label:<9}{first}", *(f"  {'':<7}│ {line}" for line in rest)]
        return "\n".join(map(exact, lines))

    def _rows(self) -> Iterator[tuple[str, str]]:
        if self.error or self.skipped:
            yield "because", self.error or self.skipped
        yield from ((each.kind, each.detail) for each in self.differences)
        if self.replayed.outcome != "not replayed":
            if self.recorded.text != self.replayed.text:
                yield "was", self.recorded.text or "(no text)"
                yield "now", self.replayed.text or "(no text)"
            if self.judged and not any(each.kind == "judge" for each in self.differences):
                yield "judge", "passed"
            yield "cost", _change(self.recorded.usage, self.replayed.usage)
        yield from (("note", note) for note in self.notes)


@dataclass(slots=True)
class Report:
    """It is true if it has passed."""

    turns: list[TurnReport] = field(default_factory=list)
    allow_skips: bool = False
    judge_usage: pb.Usage = field(default_factory=pb.Usage)

    @property
    def failed(self) -> bool:
        """Whether a turn differs, or could not be finished."""
        return any(turn.status in ("differs", "error") for turn in self.turns)

    @property
    def passed(self) -> bool:
        """A replay that has compared nothing never passes."""
        statuses = {turn.status for turn in self.turns}
        return statuses == {"same"} or (self.allow_skips and statuses == {"same", "skipped"})

    def __bool__(self) -> bool:
        return self.passed

    @property
    def summary(self) -> str:
        counts = Counter(turn.status for turn in self.turns)
        words: dict[Status, str] = {
            "same": "the same",
            "differs": "different",
            "skipped": "skipped",
            "error": "with an error",
        }
        tally = ", ".join(f"{counts[each]} {word}" for each, word in words.items() if counts[each])
        before, after = pb.Usage(), pb.Usage()
        for turn in (turn for turn in self.turns if turn.status in ("same", "differs")):
            before = add_usage(before, turn.recorded.usage)
            after = add_usage(after, turn.replayed.usage)
        cost = f" Cost: {_change(before, after)}." if counts["same"] or counts["differs"] else ""
        judge = f" The judge: {_cost(self.judge_usage)}." if tokens(self.judge_usage) else ""
        return f"Turns: {tally}.{cost}{judge}"

    def __str__(self) -> str:
        return "\n".join([*map(str, self.turns), self.summary])

    __repr__ = __str__


def parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return text


def _change(before: pb.Usage, after: pb.Usage) -> str:
    return f"{_cost(before)} -> {_cost(after)}"


def _cost(usage: pb.Usage) -> str:
    count = f"{tokens(usage):,} tokens"
    is_priced = 0 < tokens(usage) <= usage.priced_tokens
    return f"{count} (${costs.dollars(usage):,.4f})" if is_priced else count
