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

A copy has no claim on the original's relatives. So a fork ends both views, and an import ends those
whose other side did not come with it.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.delegation.amounts import Amounts, cost_of, minus, plus


class ChildPhase(enum.Enum):
    WORKING = enum.auto()
    WAITING = enum.auto()
    """It can do nothing until one of its waits ends, or it is granted more."""
    STOPPING = enum.auto()
    """It has been told to stop, and only its cost is still wanted."""


class LinkPhase(enum.Enum):
    OWING = enum.auto()
    """The parent does not have the result of its latest order yet."""
    REPORTING = enum.auto()
    RELEASED = enum.auto()


@dataclass(slots=True)
class Share:
    """An assignment's part of the budget.

    Both sums only grow, and each has one writer, so a grant and a report may cross on their way.
    """

    granted: Amounts = field(default_factory=dict)
    returned: Amounts = field(default_factory=dict)

    def left_after(self, spent: Amounts) -> Amounts:
        """It is negative where a model call cost more than there was."""
        return minus(self.granted, plus(self.returned, spent))


@dataclass(slots=True)
class Child:
    """A child with an assignment whose end it has not reported."""

    call_id: str
    step: str
    first_order: int
    payer: int
    """The turn whose budget it spends."""
    share: Share
    is_workflow: bool = False
    last_order: int = 0
    last_report: int = 0
    cancelled: bool = False
    paused: bool = False
    """Whether it has been told to pause with its parent."""
    waiting: bool = False
    waits: dict[str, pb.Wait] = field(default_factory=dict)
    usage: pb.Usage = field(default_factory=pb.Usage)
    subagents: int = 0
    wanted: Amounts = field(default_factory=dict)
    """What it has asked for, until it is given any order."""
    abandoned_as: str = ""
    """The mark under which its call is in doubt, if that call ended before the child did."""

    @property
    def is_iteration(self) -> bool:
        """Whether it is the workflow that a loop's iteration runs."""
        return self.is_workflow and not self.call_id

    def starts_again_after(self, refusal: pb.Failure) -> bool:
        """An iteration waits for a provider that is missing. A model is told, and can decide."""
        return self.is_iteration and not self.cancelled and refusal.reason == "PROVIDER_MISSING"

    @property
    def left(self) -> Amounts:
        return self.share.left_after(cost_of(self.usage, self.subagents))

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
    tools_in_doubt: list[str] = field(default_factory=list)
    """The tools of which that turn, or a session under it, has left a call in doubt."""
    usage_before: pb.Usage = field(default_factory=pb.Usage)
    share: Share = field(default_factory=Share)
    refused: list[str] = field(default_factory=list)
    """The parts of the budget of which its parent has said that the tree has none left."""
    subagents: int = 0
    """How many subagents the assignment has had under it."""
    in_doubt: list[str] = field(default_factory=list)
    """The calls in doubt of an assignment that did not complete, which the next may not repeat."""
    reported: pb.Report = field(default_factory=pb.Report)
    report_effect: int = 0
    ended_waits: dict[str, pb.WaitOutcome.ValueType] = field(default_factory=dict)
    answer: pb.AnswerDecided = field(default_factory=pb.AnswerDecided)
    """What became of the latest answer that the parent passed on."""

    def add_doubts(self, tools: Iterable[str]) -> None:
        self.tools_in_doubt = sorted({*self.tools_in_doubt, *tools})

    @property
    def phase(self) -> LinkPhase:
        if self.report_effect:
            return LinkPhase.REPORTING
        told = self.reported.HasField("result") and self.reported.order == self.order
        return LinkPhase.RELEASED if told else LinkPhase.OWING
