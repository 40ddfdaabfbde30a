"""A tool call's life. Its phase follows from its fields, and these events change it:

| From    | Event                                            | To      |
|---------|--------------------------------------------------|---------|
| PENDING | guard_started                                    | JUDGING |
| PENDING | wait_started                                     | WAITING |
| PENDING | tool_started                                     | RUNNING |
| JUDGING | guard_decided, turn_recovered                    | PENDING |
| JUDGING | guard_decided, turn_recovered                    | CUT     |
| WAITING | wait_ended                                       | PENDING |
| WAITING | wait_ended                                       | CUT     |
| RUNNING | turn_recovered, session_forked, session_imported | CUT     |
| CUT     | guard_started                                    | JUDGING |
| CUT     | wait_started                                     | WAITING |
| CUT     | tool_started                                     | RUNNING |

`assistant_message` begins a call, and `tool_finished` ends it with its one result. Once a call has
started it is never PENDING again, so only its tool's `on_crash` can make it run a second time.
"""

import enum
from dataclasses import dataclass

from sojourn import v1 as pb


class CallPhase(enum.Enum):
    PENDING = enum.auto()
    """It has not started, and is checked next."""
    JUDGING = enum.auto()
    WAITING = enum.auto()
    """It needs a reviewer, or a client to claim or finish it, or someone to reconcile it."""
    RUNNING = enum.auto()
    """The server or a subagent runs it."""
    CUT = enum.auto()
    """It has started, and nothing will bring its result."""


@dataclass(slots=True, kw_only=True)
class Vetted:
    """A call or a message, which guards and reviewers may have to pass."""

    guard_effect: int = 0
    wait_id: str = ""
    verdict: int = pb.VERDICT_UNSPECIFIED
    reason: str = ""
    approved: bool = False


@dataclass(slots=True)
class OpenCall(Vetted):
    """A tool call that has no result yet."""

    call: pb.ToolCall
    ordinal: int
    """Its number within the turn, from 1."""
    note: str = ""
    """What the model is told of a reviewer's comment or edit."""
    started: bool = False
    retry_ordered: bool = False
    tool_effect: int = 0
    child: str = ""
    """The subagent's session that runs it."""

    @property
    def phase(self) -> CallPhase:
        if self.guard_effect:
            return CallPhase.JUDGING
        if self.wait_id:
            return CallPhase.WAITING
        if self.tool_effect or self.child:
            return CallPhase.RUNNING
        return CallPhase.CUT if self.started else CallPhase.PENDING
