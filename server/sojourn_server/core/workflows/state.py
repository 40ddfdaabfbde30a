"""A workflow step's life. Its phase follows from its fields, and these events change it:

| From     | Event                                            | To        |
|----------|--------------------------------------------------|-----------|
| BLOCKED  | step_finished                                    | READY     |
| READY    | attempt_entered                                  | ENTERING  |
| READY    | attempt_opened                                   | ASSIGNED  |
| READY    | wait_started                                     | WAITING   |
| READY    | step_finished                                    | FAILED    |
| ENTERING | attempt_opened                                   | ASSIGNED  |
| ENTERING | wait_started                                     | WAITING   |
| ENTERING | attempt_closed, turn_recovered, turn_finished    | READY     |
| ENTERING | step_finished                                    | FAILED    |
| WAITING  | wait_ended                                       | READY     |
| ASSIGNED | answer_given                                     | ANSWERED  |
| ASSIGNED | attempt_closed, session_forked, session_imported | READY     |
| ASSIGNED | step_finished                                    | FAILED    |
| ANSWERED | check_started                                    | CHECKING  |
| ANSWERED | wait_started                                     | HELD      |
| ANSWERED | attempt_closed                                   | READY     |
| ANSWERED | step_finished                                    | COMPLETED |
| CHECKING | check_decided, turn_recovered, turn_finished     | ANSWERED  |
| CHECKING | wait_started                                     | HELD      |
| CHECKING | attempt_closed                                   | READY     |
| HELD     | wait_ended                                       | ANSWERED  |

`workflow_opened` begins every step. Those that are open when the workflow's turn ends stay so.
"""

import enum
from dataclasses import dataclass, field

from sojourn import v1 as pb


class StepPhase(enum.Enum):
    BLOCKED = enum.auto()
    """It needs other steps to complete first."""
    READY = enum.auto()
    ENTERING = enum.auto()
    """Its evidence is being acquired, and its checks are asked to take it on."""
    WAITING = enum.auto()
    """It cannot be entered until a provider is back."""
    ASSIGNED = enum.auto()
    ANSWERED = enum.auto()
    CHECKING = enum.auto()
    HELD = enum.auto()
    """Its answer is kept until a provider or a person can judge it."""
    COMPLETED = enum.auto()
    FAILED = enum.auto()


@dataclass(slots=True)
class Step:
    definition: pb.StepDefinition
    unmet: list[str]
    """The steps that it still needs."""
    begun: bool = False
    finished: bool = False
    failure: pb.Failure | None = None
    attempts: list[pb.Attempt] = field(default_factory=list)
    failures: int = 0
    feedback: str = ""
    """What the next attempt is told of the last."""
    steers: list[str] = field(default_factory=list)
    """Every steer so far, since each attempt repeats them."""
    provider_effect: int = 0
    wait_id: str = ""
    delays: int = 0
    """How many times in a row a provider could not answer."""
    child: str = ""
    assigned: bool = False
    inputs_json: str = ""
    requirements: list[str] = field(default_factory=list)
    answer_json: str = ""
    passed: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def phase(self) -> StepPhase:
        if self.finished:
            return StepPhase.FAILED if self.failure else StepPhase.COMPLETED
        if self.unmet or self.assigned:
            return StepPhase.BLOCKED if self.unmet else StepPhase.ASSIGNED
        if self.provider_effect:
            return StepPhase.CHECKING if self.answer_json else StepPhase.ENTERING
        if self.wait_id:
            return StepPhase.HELD if self.answer_json else StepPhase.WAITING
        return StepPhase.ANSWERED if self.answer_json else StepPhase.READY


@dataclass(slots=True)
class Workflow:
    turn: int
    definition: pb.WorkflowDefinition
    input_json: str
    pins: dict[str, pb.Pin]
    steps: dict[str, Step]
    agents: str
    """What `agents_of` gives for the definition."""
    result: pb.TurnResult | None = None

    def pin(self, participant: str, provider: str) -> pb.Pin:
        return self.pins[f"{participant}/{provider}"]


def agents_of(definition: pb.WorkflowDefinition) -> str:
    """The participants' agents, each after a line break, so that it is no agent's own name."""
    names = sorted({spec.name for spec in definition.participants.values()})
    agents = "".join(f"\n{name}" for name in names)
    # An index cannot take more. No token is for the empty name, so none is shown too much.
    return agents if len(agents.encode()) <= 1500 else "\n"
