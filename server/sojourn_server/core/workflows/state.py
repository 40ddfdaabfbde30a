"""A workflow step's life. Its phase follows from its fields, and these events change it:

| From     | Event                                            | To        |
|----------|--------------------------------------------------|-----------|
| BLOCKED  | step_finished                                    | READY     |
| READY    | attempt_entered                                  | ENTERING  |
| READY    | attempt_opened                                   | ASSIGNED  |
| READY    | attempt_opened                                   | CALLED    |
| READY    | map_opened                                       | MAPPING   |
| READY    | wait_started                                     | WAITING   |
| READY    | step_finished                                    | FAILED    |
| READY    | step_finished                                    | SKIPPED   |
| ENTERING | attempt_opened                                   | ASSIGNED  |
| ENTERING | attempt_opened                                   | CALLED    |
| ENTERING | wait_started                                     | WAITING   |
| ENTERING | attempt_closed, turn_recovered, turn_finished    | READY     |
| ENTERING | step_finished                                    | FAILED    |
| WAITING  | wait_ended                                       | READY     |
| READY    | answer_given                                     | ANSWERED  |
| ASSIGNED | answer_given                                     | ANSWERED  |
| ASSIGNED | attempt_closed, session_forked, session_imported | READY     |
| ASSIGNED | turn_queued                                      | READY     |
| ASSIGNED | step_finished                                    | FAILED    |
| CALLED   | tool_finished                                    | RETURNED  |
| RETURNED | answer_given                                     | ANSWERED  |
| RETURNED | attempt_closed, turn_queued                      | READY     |
| RETURNED | step_finished                                    | FAILED    |
| ANSWERED | check_started                                    | CHECKING  |
| ANSWERED | wait_started                                     | HELD      |
| ANSWERED | attempt_closed                                   | READY     |
| ANSWERED | step_finished                                    | COMPLETED |
| CHECKING | check_decided, turn_recovered, turn_finished     | ANSWERED  |
| CHECKING | wait_started                                     | HELD      |
| CHECKING | attempt_closed                                   | READY     |
| HELD     | wait_ended                                       | ANSWERED  |
| MAPPING  | step_finished                                    | COMPLETED |
| MAPPING  | step_finished                                    | FAILED    |
| FAILED   | turn_queued                                      | READY     |
| FAILED   | turn_queued                                      | MAPPING   |

`workflow_opened` begins every step. Those that are open when the workflow's turn ends stay so,
until the `turn_queued` of a retry. Each item of a MAPPING step is a step too, with this life.
"""

import copy
import enum
from dataclasses import dataclass, field

import msgspec

from sojourn import v1 as pb

MAX_ITEMS = 10_000
MAX_ITEMS_OF_INSTANCE = 50_000


class StepPhase(enum.Enum):
    BLOCKED = enum.auto()
    """It needs other steps to complete first."""
    READY = enum.auto()
    ENTERING = enum.auto()
    """Its evidence is being acquired, and its checks are asked to take it on."""
    WAITING = enum.auto()
    """It cannot be entered until a provider is back, or someone has reconciled it."""
    ASSIGNED = enum.auto()
    CALLED = enum.auto()
    """Its call is one of the turn's, and has a life of its own."""
    RETURNED = enum.auto()
    MAPPING = enum.auto()
    """It waits for its items."""
    ANSWERED = enum.auto()
    CHECKING = enum.auto()
    HELD = enum.auto()
    """Its answer is kept until a provider or a person can judge it."""
    COMPLETED = enum.auto()
    FAILED = enum.auto()
    SKIPPED = enum.auto()


@dataclass(slots=True)
class Items:
    """A step's list. Only a few items are open at a time, so a long list costs a round nothing."""

    count: int
    backlog: list[int]
    """The indexes whose turn has yet to come, with the next one last."""
    open: int = 0
    failed: list[int] = field(default_factory=list)
    output_size: int = 0
    starts: list[int] = field(default_factory=list)
    """Once the step has completed, only its output holds theirs, which begin at these places."""


@dataclass(slots=True)
class Unedited:
    """An answer as it stood before an approver's edit. It is back if the edit fails a check."""

    answer_json: str
    approved: list[str]
    """Only these passes come back. Any other check may have left the edit's files behind."""


@dataclass(slots=True)
class Step:
    name: str
    own_definition: pb.StepDefinition | None
    """An item has its step's. It lets go of that as it ends, which keeps a snapshot small."""
    unmet: list[str]
    """The steps that it still needs."""
    index: int | None = None
    """Set where it is an item."""
    items: Items | None = None
    skip_reason: str = ""
    call_id: str = ""
    callee: str = ""
    """What the config said that it calls, when its last call was made."""
    result: pb.ToolResult | None = None
    in_doubt: bool = False
    """Whether its last call may have taken effect, though it has no result that says so."""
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
    lost_participant: bool = False
    """Whether a copy lacks its participant, whose work another attempt would do again."""
    assigned: bool = False
    inputs_json: str = ""
    requirements: list[str] = field(default_factory=list)
    answer_json: str = ""
    passed: list[str] = field(default_factory=list)
    approved: list[str] = field(default_factory=list)
    """Those of them that a person has passed."""
    unedited: Unedited | None = None

    @property
    def definition(self) -> pb.StepDefinition:
        assert self.own_definition is not None, "the item has ended"
        return self.own_definition

    @property
    def phase(self) -> StepPhase:
        if self.finished and self.skip_reason:
            return StepPhase.SKIPPED
        if self.finished:
            return StepPhase.FAILED if self.failure else StepPhase.COMPLETED
        if self.unmet or self.assigned:
            return StepPhase.BLOCKED if self.unmet else StepPhase.ASSIGNED
        if self.call_id or self.result is not None:
            return StepPhase.CALLED if self.call_id else StepPhase.RETURNED
        if self.provider_effect:
            return StepPhase.CHECKING if self.answer_json else StepPhase.ENTERING
        if self.wait_id:
            return StepPhase.HELD if self.answer_json else StepPhase.WAITING
        if self.items:
            return StepPhase.MAPPING
        return StepPhase.ANSWERED if self.answer_json else StepPhase.READY

    @property
    def output_json(self) -> str:
        """What later steps see of it once it has ended."""
        return "null" if self.failure or self.skip_reason else self.answer_json


@dataclass(slots=True)
class Workflow:
    turn: int
    """The turn that runs it, which a retry replaces."""
    first_turn: int
    definition: pb.WorkflowDefinition
    input_json: str
    pins: dict[str, pb.Pin]
    steps: dict[str, Step]
    """The definition's steps, and after them the items whose turn has come."""
    open: dict[str, None]
    """Those of them that have not ended."""
    agents: str
    """What `agents_of` gives for the definition."""
    item_count: int = 0
    input_size: int = 0
    """The bytes of the tasks and the arguments that its present turn has made."""
    output_size: int = 0
    """The bytes of the answers that its ended steps and items hold."""
    failure: pb.Failure | None = None
    """Set once a step has failed that must not. The turn ends when no call is running."""
    result: pb.TurnResult | None = None
    is_output_left_out: bool = False
    """Whether the state keeps that result without its output, which the steps hold already."""
    no_retry: str = ""
    """Why it must not be retried."""

    @property
    def may_go_on(self) -> bool:
        return self.result is None or self.result.status == pb.TURN_STATUS_FAILED

    @property
    def output_json(self) -> str:
        if self.definition.output:
            return self.steps[self.definition.output].output_json
        names = (step.name for step in self.definition.steps)
        outputs = {name: msgspec.Raw(self.steps[name].output_json) for name in names}
        return msgspec.json.encode(outputs).decode()

    def whole(self, result: pb.TurnResult | None, turn: int) -> pb.TurnResult | None:
        """A turn's result as its event has it."""
        if result is not None and self.is_output_left_out and turn == self.turn:
            (result := copy.deepcopy(result)).output_json = self.output_json
        return result

    def answer_of(self, step: Step) -> str:
        owner = self.step_of(step)
        if step.index is None or not (starts := owner.items.starts if owner.items else None):
            return step.answer_json
        return owner.answer_json[starts[step.index] : starts[step.index + 1] - 1]

    def pin(self, participant: str, provider: str) -> pb.Pin:
        return self.pins[f"{participant}/{provider}"]

    def step_of(self, item: Step) -> Step:
        """The step that an item belongs to. Any other step is its own."""
        return self.steps[item.name.partition(".")[0]]

    def item(self, step: Step, index: int) -> Step:
        return self.steps[item_name(step, index)]


def item_name(step: Step, index: int) -> str:
    return f"{step.name}.{index}"


def agents_of(definition: pb.WorkflowDefinition) -> str:
    """The participants' agents, each after a line break, so that it is no agent's own name."""
    names = sorted({spec.name for spec in definition.participants.values()})
    agents = "".join(f"\n{name}" for name in names)
    # An index cannot take more. No token is for the empty name, so none is shown too much.
    return agents if 0 < len(agents.encode()) <= 1500 else "\n"
