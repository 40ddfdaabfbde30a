"""The life of a child's assignment, which each side keeps in its own journal.

The parent's view is a `Child`. An `order_given` with an assignment begins it. It ends with the
`child_reported` that is done, or with an `order_delivered` that failed.

| From    | Event                       | To       |
|---------|-----------------------------|----------|
| WORKING | child_reported              | WAITING  |
| WAITING | child_reported, order_given | WORKING  |
| WORKING | order_given                 | STOPPING |
| WAITING | order_given                 | STOPPING |

The child's view is its `Link`. It lasts from `session_created` for as long as the child does.

| From      | Event            | To        |
|-----------|------------------|-----------|
| OWING     | report_made      | REPORTING |
| REPORTING | report_delivered | OWING     |
| REPORTING | report_delivered | RELEASED  |
| RELEASED  | order_taken      | OWING     |

A fork or an import ends both views, since a copy has no claim on the original's relatives.
"""

import enum
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.units import tokens


class ChildPhase(enum.Enum):
    WORKING = enum.auto()
    WAITING = enum.auto()
    """It can do nothing until one of its waits ends."""
    STOPPING = enum.auto()
    """It has been told to stop, and only its cost is still wanted."""


class LinkPhase(enum.Enum):
    OWING = enum.auto()
    """The parent does not have the result of its latest order yet."""
    REPORTING = enum.auto()
    RELEASED = enum.auto()


@dataclass(slots=True)
class Child:
    """A child with an assignment whose end it has not reported."""

    call_id: str
    step: str
    first_order: int
    last_order: int = 0
    last_report: int = 0
    cancelled: bool = False
    waiting: bool = False
    waits: dict[str, pb.Wait] = field(default_factory=dict)
    usage: pb.Usage = field(default_factory=pb.Usage)
    allowance: pb.Allowance = field(default_factory=pb.Allowance)

    @property
    def tokens_left(self) -> int:
        return max(0, self.allowance.tokens - tokens(self.usage))

    @property
    def phase(self) -> ChildPhase:
        if self.cancelled:
            return ChildPhase.STOPPING
        return ChildPhase.WAITING if self.waiting else ChildPhase.WORKING


@dataclass(slots=True)
class Link:
    """A child's side of its tie to its parent."""

    parent: pb.Parent
    order: int = 0
    turn: int = 0
    """The turn whose result the parent awaits."""
    options: pb.TurnOptions = field(default_factory=pb.TurnOptions)
    result: pb.TurnResult | None = None
    usage_before: pb.Usage = field(default_factory=pb.Usage)
    allowance: pb.Allowance | None = None
    subagents: int = 0
    """How many subagents the turn with that result had under it."""
    reported: pb.Report = field(default_factory=pb.Report)
    report_effect: int = 0
    ended_waits: dict[str, pb.WaitOutcome.ValueType] = field(default_factory=dict)
    answer: pb.AnswerDecided = field(default_factory=pb.AnswerDecided)
    """What became of the latest answer that the parent passed on."""

    @property
    def phase(self) -> LinkPhase:
        if self.report_effect:
            return LinkPhase.REPORTING
        told = self.reported.HasField("result") and self.reported.order == self.order
        return LinkPhase.RELEASED if told else LinkPhase.OWING
