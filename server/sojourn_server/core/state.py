"""What a session's events add up to. Only `fold` changes it.

The messages in here are parts of events and are shared: replace them, never edit them. Large
content stays in the journal and is named by position, which keeps a snapshot small.
"""

from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.units import millis


@dataclass(slots=True, kw_only=True)
class Vetted:
    """Something that guards and reviewers may have to pass."""

    step: int = 0
    wait_id: str = ""
    verdict: int = pb.VERDICT_UNSPECIFIED
    reason: str = ""
    approved: bool = False


@dataclass(slots=True)
class Incoming(Vetted):
    """A user's message that the model has not seen."""

    seq: int
    tokens: int


@dataclass(slots=True)
class Call(Vetted):
    """A tool call that has no result yet."""

    call: pb.ToolCall
    ordinal: int  # within the turn, from 1
    note: str = ""  # what the model is told of a reviewer's comment or edit
    started: bool = False
    retry_ordered: bool = False
    child: str = ""  # the subagent that runs it


@dataclass(slots=True)
class Turn:
    number: int
    seq: int  # of its TurnQueued event
    input_tokens: int
    options: pb.TurnOptions
    loop: int
    newest_message: int = 0  # the last of the user's that the model was given
    reply_step: int = 0
    held: pb.AssistantMessage | None = None
    calls: dict[str, Call] = field(default_factory=dict)
    answered: bool = False
    text: str = ""
    finish_reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED
    passed_checkpoint: str | None = None  # a call's id, or "" for the model's
    in_doubt: list[str] = field(default_factory=list)  # calls whose outcome is unknown
    suspended: bool = False

    # What it has spent, and how it has fared.
    usage: pb.Usage = field(default_factory=pb.Usage)
    active_ms: int = 0
    model_calls: int = 0
    replies: int = 0
    tool_calls: int = 0
    children: int = 0
    repairs: int = 0
    overflows: int = 0
    crashes: int = 0
    last_calls: int = 0  # a checksum
    repeats: int = 0
    failing_replies: int = 0


@dataclass(slots=True)
class Context:
    """What the model sees, as positions in the journal."""

    seqs: list[int] = field(default_factory=list)
    proven: int = 0  # those after this many are withdrawn if a provider refuses the request
    shortened: list[int] = field(default_factory=list)
    tokens: int = 0
    unproven_tokens: int = 0
    fresh_tokens: int = 0  # added since the last attempt to compact
    has_large_result: bool = False
    # By model: the reply before which it is sent no files, since it has refused them.
    files_from: dict[str, int] = field(default_factory=dict)
    last_reply: int = 0


@dataclass(slots=True)
class Loop:
    number: int
    spec: pb.LoopSpec
    input: pb.Input
    revision: int = 1
    iterations: int = 0
    turn: int = 0
    wake: pb.Wake = field(default_factory=pb.Wake)
    result: pb.TurnResult | None = None  # of the iteration that awaits its plan
    plan: pb.Plan | None = None
    plan_step: int = 0
    replan_ms: int = 0
    stop_request: pb.Plan | None = None
    signals: list[pb.Signal] = field(default_factory=list)
    paused: bool = False
    interrupted: bool = False
    failure: pb.Failure | None = None
    failed_iterations: int = 0
    failed_plans: int = 0
    usage: pb.Usage = field(default_factory=pb.Usage)
    active_ms: int = 0

    @property
    def asleep(self) -> bool:
        return not (self.turn or self.result or self.paused or self.interrupted)

    @property
    def due_ms(self) -> int | None:
        if self.replan_ms and not (self.paused or self.interrupted):
            return self.replan_ms
        if not self.asleep or self.plan is None:
            return None
        times = (millis(self.plan.due_time), millis(self.spec.limits.end_time))
        return min(filter(None, times), default=None)


@dataclass(slots=True)
class Child:
    """A child with an assignment whose end it has not reported."""

    call_id: str
    step_name: str  # in a workflow
    first_order: int
    last_order: int = 0
    last_report: int = 0
    outbox: list[pb.Event] = field(default_factory=list)
    cancelled: bool = False
    waiting: bool = False
    waits: dict[str, pb.Wait] = field(default_factory=dict)
    usage: pb.Usage = field(default_factory=pb.Usage)


@dataclass(slots=True)
class Link:
    """A child's side of its tie to its parent."""

    parent: pb.Parent
    order: int = 0
    turn: int = 0  # whose result the parent awaits
    options: pb.TurnOptions = field(default_factory=pb.TurnOptions)
    result: pb.TurnResult | None = None
    usage_before: pb.Usage = field(default_factory=pb.Usage)
    reported: pb.Report = field(default_factory=pb.Report)
    report_step: int = 0
    ended_waits: dict[str, pb.WaitOutcome.ValueType] = field(default_factory=dict)


@dataclass(slots=True)
class Run:
    """Where one step of a workflow stands."""

    definition: pb.StepDefinition
    unmet: list[str]  # the steps that it still needs
    begun: bool = False
    finished: bool = False
    failure: pb.Failure | None = None
    attempts: list[pb.Attempt] = field(default_factory=list)
    failures: int = 0
    feedback: str = ""  # for the next attempt
    steers: list[str] = field(default_factory=list)  # all so far: every attempt repeats them
    provider_step: int = 0
    wait_id: str = ""
    delays: int = 0  # waits in a row for a provider that could not answer
    child: str = ""
    assigned: bool = False
    inputs_json: str = ""
    requirements: list[str] = field(default_factory=list)
    answer_json: str = ""
    passed: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Workflow:
    turn: int
    definition: pb.WorkflowDefinition
    input_json: str
    pins: dict[str, pb.Pin]
    runs: dict[str, Run]
    result: pb.TurnResult | None = None

    def pin(self, participant: str, provider: str) -> pb.Pin:
        return self.pins[f"{participant}/{provider}"]


@dataclass(slots=True)
class State:
    last_seq: int = 0
    created_ms: int = 0
    updated_ms: int = 0
    latest_ms: int = 0
    origin: bytes = b""  # a digest of the request that created it
    agent: pb.AgentSpec = field(default_factory=pb.AgentSpec)
    restrictions: pb.Restrictions = field(default_factory=pb.Restrictions)  # from before handoffs
    metadata: dict[str, str] = field(default_factory=dict)
    forked_from: pb.Lineage | None = None

    steps: dict[int, pb.Event] = field(default_factory=dict)
    waits: dict[str, pb.Wait] = field(default_factory=dict)
    pause: pb.SessionPaused | None = None

    turn_count: int = 0
    active: Turn | None = None
    queue: list[Turn] = field(default_factory=list)
    last_result: pb.TurnResult | None = None
    usage: pb.Usage = field(default_factory=pb.Usage)

    inbox: list[Incoming] = field(default_factory=list)
    context: Context = field(default_factory=Context)
    compaction_step: int = 0
    # By model: the window that an overflow showed, and what the config said at the time.
    windows: dict[str, tuple[int, int]] = field(default_factory=dict)

    loop_count: int = 0
    loops: dict[int, Loop] = field(default_factory=dict)

    link: Link | None = None
    children: dict[str, Child] = field(default_factory=dict)
    workflow: Workflow | None = None

    @property
    def flow(self) -> Workflow:
        """The workflow, for code that only runs when there is one."""
        assert self.workflow is not None, "the session is not a workflow"
        return self.workflow

    @property
    def runs_workflow(self) -> bool:
        return bool(self.workflow and self.active and self.active.number == self.workflow.turn)

    @property
    def all_waits(self) -> list[pb.Wait]:
        """Its own, and those that it shows for its children."""
        shown = (wait for child in self.children.values() for wait in child.waits.values())
        return [*self.waits.values(), *shown]

    @property
    def open_turns(self) -> list[Turn]:
        return [self.active, *self.queue] if self.active else list(self.queue)

    @property
    def turn(self) -> Turn:
        """The active turn, for code that only runs when there is one."""
        assert self.active is not None, "no turn is active"
        return self.active

    @property
    def status(self) -> pb.SessionStatus.ValueType:
        if self.steps or (self.children and not all(c.waiting for c in self.children.values())):
            return pb.SESSION_STATUS_RUNNING
        if self.pause is not None:
            return pb.SESSION_STATUS_PAUSED
        if self.waits or self.children:
            return pb.SESSION_STATUS_WAITING
        if self.active or self.queue:
            return pb.SESSION_STATUS_RUNNING
        if self.last_result is None:
            return pb.SESSION_STATUS_NEW
        failed = self.last_result.status == pb.TURN_STATUS_FAILED
        return pb.SESSION_STATUS_ERROR if failed else pb.SESSION_STATUS_FINISHED

    @property
    def turn_is_working(self) -> bool:
        return any(step.turn for step in self.steps.values())

    @property
    def needs_server(self) -> bool:
        """Whether a server that starts should wake it: it has work, or waits for a config."""
        return (
            self.status == pb.SESSION_STATUS_RUNNING
            or (self.active is not None and self.active.suspended)
            or any(wait.HasField("provider") for wait in self.waits.values())
        )

    @property
    def due_ms(self) -> int | None:
        """When a wait next expires or a loop is next due."""
        if not self.waits and not self.loops:
            return None
        times = [millis(wait.expire_time) for wait in self.waits.values()]
        return min(filter(None, times + [lp.due_ms for lp in self.loops.values()]), default=None)

    @property
    def model(self) -> str:
        return (self.active and self.active.options.profile.model) or self.agent.profile.model
