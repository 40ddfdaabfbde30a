"""A loop's life. Its phase follows from its fields, and these events change it:

| From        | Event             | To          |
|-------------|-------------------|-------------|
| ASLEEP      | turn_queued       | ITERATING   |
| ASLEEP      | loop_interrupted  | INTERRUPTED |
| ITERATING   | turn_finished     | UNPLANNED   |
| UNPLANNED   | loop_planned      | ASLEEP      |
| UNPLANNED   | loop_plan_started | PLANNING    |
| PLANNING    | loop_planned      | ASLEEP      |
| PLANNING    | loop_plan_failed  | BACKING_OFF |
| BACKING_OFF | loop_plan_started | PLANNING    |
| BACKING_OFF | loop_interrupted  | INTERRUPTED |
| INTERRUPTED | loop_resumed      | ASLEEP      |
| INTERRUPTED | loop_resumed      | UNPLANNED   |

`loop_started` begins a loop as ASLEEP, and `loop_finished` ends it. A pause is no phase: it lets
the present iteration finish and be planned, and only keeps the loop from waking.
"""

import enum
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.units import millis


class LoopPhase(enum.Enum):
    ASLEEP = enum.auto()
    ITERATING = enum.auto()
    """Its turn is queued or active."""
    UNPLANNED = enum.auto()
    PLANNING = enum.auto()
    BACKING_OFF = enum.auto()
    """Its planner has failed, and is asked again later."""
    INTERRUPTED = enum.auto()
    """It has failed too often in a row, and needs a retry command."""


@dataclass(slots=True)
class Loop:
    number: int
    spec: pb.LoopSpec
    input: pb.Input
    token_agents: list[str]
    """Where any are named, the only agents that its workflow may set to work."""
    revision: int = 1
    iterations: int = 0
    turn: int = 0
    wake: pb.Wake = field(default_factory=pb.Wake)
    result: pb.TurnResult | None = None
    """How the iteration that awaits its plan ended."""
    plan: pb.Plan | None = None
    plan_effect: int = 0
    replan_ms: int = 0
    stop_request: pb.Plan | None = None
    signals: list[pb.Signal] = field(default_factory=list)
    paused: bool = False
    interrupted: bool = False
    failure: pb.Failure | None = None
    failed_iterations: int = 0
    failed_plans: int = 0
    outages: int = 0
    """How many times in a row its planner's model was down."""
    usage: pb.Usage = field(default_factory=pb.Usage)
    active_ms: int = 0

    @property
    def phase(self) -> LoopPhase:
        if self.interrupted:
            return LoopPhase.INTERRUPTED
        if self.turn:
            return LoopPhase.ITERATING
        if self.plan_effect:
            return LoopPhase.PLANNING
        if self.replan_ms:
            return LoopPhase.BACKING_OFF
        return LoopPhase.ASLEEP if self.result is None else LoopPhase.UNPLANNED

    @property
    def can_wake(self) -> bool:
        return self.phase is LoopPhase.ASLEEP and not self.paused

    @property
    def due_ms(self) -> int | None:
        if self.phase is LoopPhase.BACKING_OFF and not self.paused:
            return self.replan_ms
        if not self.can_wake or self.plan is None:
            return None
        times = (millis(self.plan.due_time), millis(self.spec.limits.end_time))
        return min(filter(None, times), default=None)
