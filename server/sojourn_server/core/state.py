"""What a session's events add up to. Only the fold changes it.

The messages in here are parts of events and are shared: replace them, never edit them. Large
content stays in the journal and is named by position, which keeps a snapshot small. A field whose
name ends in `_effect` holds the position of the event that began that effect, or 0.
"""

from dataclasses import dataclass, field, replace

from sojourn import v1 as pb
from sojourn_server.core.calls.state import CallPhase, OpenCall, Vetted, WorkerCall, call_id_of
from sojourn_server.core.context.state import Earlier, ModelContext
from sojourn_server.core.delegation.amounts import Amounts, cost_of, plus
from sojourn_server.core.delegation.state import Child, ChildPhase, Link
from sojourn_server.core.loops.state import Loop
from sojourn_server.core.turn.state import Incoming, Turn
from sojourn_server.core.workflows.state import Workflow

_NO_AGENT = pb.AgentSpec()
"""A step's call is no agent's, whichever its session has."""


@dataclass(slots=True)
class State:
    last_seq: int = 0
    created_ms: int = 0
    updated_ms: int = 0
    latest_ms: int = 0
    activity_ms: int = 0
    """When it was created, or last took a message or ended a turn. It never goes back."""
    origin: bytes = b""
    """A digest of the request that created it, by which a repeat of that request is known."""
    agent: pb.AgentSpec = field(default_factory=pb.AgentSpec)
    restrictions: pb.Restrictions = field(default_factory=pb.Restrictions)
    restrictions_stored: bool = False
    """False for a session of release 0.1.0, which recorded only some of them."""
    earlier_agents: dict[str, None] = field(default_factory=dict)
    budget_id: str = ""
    """Set in a fork that spends from its parent's budget."""
    spent_elsewhere: pb.Usage = field(default_factory=pb.Usage)
    """In a fork, what had gone of the budget besides the usage that it copied."""
    metadata: dict[str, str] = field(default_factory=dict)
    owner: str = ""
    for_message: bool = False
    """Whether it was created for a first message, which may have been refused."""
    annotations: dict[str, str] = field(default_factory=dict)
    forked_from: pb.Lineage | None = None
    unsound: int = 0
    """An event that could not be folded, until a fault has been recorded for it."""
    strays: dict[str, pb.Order] = field(default_factory=dict)
    """By child, the cancels that are owed to those that were forgotten with that event."""

    effects: dict[int, pb.Event] = field(default_factory=dict)
    waits: dict[str, pb.Wait] = field(default_factory=dict)
    pause: pb.SessionPaused | None = None
    background: dict[str, OpenCall] = field(default_factory=dict)
    unprompted_calls: int = 0
    """How many calls have gone to the background since a client last began a turn."""
    ended_call: tuple[OpenCall, pb.ToolResult] | None = None
    """A background call and its result, until the turn that brings its outcome is queued."""
    imported_keys: dict[str, str] = field(default_factory=dict)
    """The idempotency keys that work had in the original, if it was begun before an import."""
    unknown_outcomes: dict[int, list[str]] = field(default_factory=dict)
    """By the message that tells a background call's outcome, what that call left in doubt."""
    asking: dict[int, str] = field(default_factory=dict)
    """By the effect of each running tool that waits for the user, its question."""

    # These are indexes of the calls and the waits, so that no round has to visit them all.
    ready_calls: dict[str, int] = field(default_factory=dict)
    """The calls that are PENDING or CUT, each with its place in line."""
    working_calls: dict[str, None] = field(default_factory=dict)
    """The calls that count towards `max_parallel_calls`."""
    worker_calls: dict[str, WorkerCall] = field(default_factory=dict)
    """By the id of its wait."""
    expiries: dict[str, int] = field(default_factory=dict)
    server_waits: list[str] = field(default_factory=list)
    """The waits that no client can answer."""

    turn_count: int = 0
    active: Turn | None = None
    queue: list[Turn] = field(default_factory=list)
    inbox: list[Incoming] = field(default_factory=list)
    last_result: pb.TurnResult | None = None
    last_ended: int = 0
    """The turn of that result."""
    retryable: Turn | None = None
    """The last turn to end, if it failed and a retry command may go on from it."""
    last_started: tuple[int, pb.TurnOptions] | None = None
    """The number and the options of the newest turn to start, at which a late steer was aimed."""
    user_turns: dict[int, list[str]] = field(default_factory=dict)
    """By each recent turn that an end user began, the secrets that others have given to it."""
    usage: pb.Usage = field(default_factory=pb.Usage)
    inherited_usage: pb.Usage | None = None
    """In a fork, the part of `usage` that came with the journal."""
    counted: list[int] = field(default_factory=list)
    """The effects whose model calls were counted at a shutdown, or are another session's."""

    context: ModelContext = field(default_factory=ModelContext)
    set_aside: ModelContext | None = None
    """The conversation, while an iteration runs in a fresh context."""
    before_iteration: ModelContext | None = None
    """The conversation without the iteration that ends it, until anything follows that."""
    has_sealed_iteration: bool = False
    """Whether such an iteration has had a summary that no output guard has passed."""
    rewound: list[tuple[int, int]] = field(default_factory=list)
    """The first and the last turn of each run of rewound turns, in order."""
    earlier: Earlier | None = None
    """It spares a rewind of the last turn from folding the journal again."""
    is_earlier_kept: bool = False
    """Whether `earlier` is from after the start of the last turn."""
    compaction_effect: int = 0
    windows: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By model: the window that an overflow showed, and what the config said at the time."""
    request_setup: pb.RequestSetup | None = None
    """That of the latest request to a model, which the next records only if its own differs."""
    outset: pb.Outset | None = None
    """That of the latest turn, which the next records only if its own differs."""

    loop_count: int = 0
    loops: dict[int, Loop] = field(default_factory=dict)

    born_under: pb.Parent | None = None
    """Set in a child. A fork or an import of one keeps it, though it loses the link."""
    link: Link | None = None
    children: dict[str, Child] = field(default_factory=dict)
    outboxes: dict[str, list[pb.Event]] = field(default_factory=dict)
    """By child, the orders that it has yet to take. Only the first of each is on its way."""
    accounts: dict[int, Amounts] = field(default_factory=dict)
    """By turn, what is gone of its budget and is not in the active turn's usage."""
    workflow: Workflow | None = None

    @property
    def turn(self) -> Turn:
        """The active turn, for code that only runs when there is one."""
        assert self.active is not None, "no turn is active"
        return self.active

    @property
    def flow(self) -> Workflow:
        """The workflow, for code that only runs when there is one."""
        assert self.workflow is not None, "the session is not a workflow"
        return self.workflow

    def whole(self, result: pb.TurnResult | None, turn: int) -> pb.TurnResult | None:
        return self.workflow.whole(result, turn) if self.workflow else result

    @property
    def runs_workflow(self) -> bool:
        return bool(self.workflow and self.active and self.active.number == self.workflow.turn)

    @property
    def workflow_loop(self) -> Loop | None:
        """The loop of the active turn, where that turn runs a workflow in a child."""
        loop = self.loops.get(self.active.loop) if self.active else None
        return loop if loop and loop.spec.workflow else None

    @property
    def open_turns(self) -> list[Turn]:
        return [self.active, *self.queue] if self.active else list(self.queue)

    @property
    def newest_options(self) -> tuple[int, pb.TurnOptions]:
        """The newest turn and its options. A fork has none until it has a turn of its own."""
        if self.queue:
            return self.queue[-1].number, self.queue[-1].options
        return self.last_started or (0, pb.TurnOptions())

    @property
    def last_standing_turn(self) -> int:
        """The newest turn that is not rewound, or 0."""
        first, last = self.rewound[-1] if self.rewound else (0, -1)
        return first - 1 if last == self.turn_count else self.turn_count

    def as_earlier(self, seq: int) -> Earlier:
        unseen = [
            pb.UnseenMessage(
                seq=m.seq, tokens=m.tokens, call_id=m.outcome.call_id if m.outcome else ""
            )
            for m in self.inbox
        ]
        whole = self.set_aside.followed_by(self.context) if self.set_aside else self.context.copy()
        return Earlier(seq, whole, unseen, self.agent)

    def keep_earlier(self, seq: int) -> None:
        """The fold calls it before an event that leaving messages out would not undo."""
        if not self.is_earlier_kept:
            self.earlier, self.is_earlier_kept = self.as_earlier(seq), True

    @property
    def turn_is_working(self) -> bool:
        return bool(self.effects) and any(began.turn for began in self.effects.values())

    @property
    def turn_is_timed(self) -> bool:
        """Whether time counts as the active turn's work. Waiting for the user does not."""
        # Every event asks this, and a generator would take three times as long.
        for seq, began in self.effects.items():  # noqa: SIM110
            if began.turn and seq not in self.asking:
                return True
        return False

    @property
    def own_effects(self) -> list[int]:
        """Its effects, besides its messages to relatives."""
        messages = "order_given", "report_made"
        return [seq for seq, e in self.effects.items() if e.WhichOneof("kind") not in messages]

    @property
    def has_own_work(self) -> bool:
        """Whether anything runs for it, besides its children and its messages to relatives."""
        return not self.asking.keys() >= set(self.own_effects)

    @property
    def is_unattended(self) -> bool:
        """Whether no client waits for the work at hand, as with a loop or a workflow."""
        if (turn := self.active) is None:
            return True
        for_parent = self.link and self.link.parent.unattended and self.link.turn == turn.number
        return bool(turn.loop or turn.outcome or self.runs_workflow or for_parent)

    def call(self, call_id: str) -> OpenCall:
        return self.background.get(call_id) or self.turn.calls[call_id]

    def has_call(self, call_id: str) -> bool:
        return call_id in self.background or bool(self.active and call_id in self.active.calls)

    @property
    def open_calls(self) -> list[OpenCall]:
        return [*(self.active.calls.values() if self.active else ()), *self.background.values()]

    def turn_of(self, call_id: str) -> int:
        """The turn that a call's events and waits belong to, which is 0 in the background."""
        return 0 if call_id in self.background else self.turn.number

    def options_of(self, call: OpenCall) -> pb.TurnOptions:
        return call.origin.options if call.origin else self.turn.options

    def seen_by(self, call: OpenCall) -> "State":
        """The state with the agent that made the call. It is for reading only."""
        agent = call.origin.agent if call.origin else _NO_AGENT if call.step else None
        return self if agent is None else replace(self, agent=agent)

    def track(self, call: Vetted) -> None:
        """Brings the indexes up to date, after the fold has changed a call's phase."""
        if not isinstance(call, OpenCall):
            return
        call_id, phase = call.call.id, call.phase
        if phase in (CallPhase.PENDING, CallPhase.CUT):
            self.ready_calls[call_id] = call.origin.seq if call.origin else call.ordinal
        else:
            self.ready_calls.pop(call_id, None)
        if phase is CallPhase.RUNNING or call.wait_id in self.worker_calls:
            self.working_calls[call_id] = None
        else:
            self.working_calls.pop(call_id, None)

    @property
    def parent_id(self) -> str | None:
        return self.link.parent.ancestors[-1] if self.link else None

    @property
    def binding_link(self) -> Link | None:
        """Its link, where the active turn is the one that works for its parent."""
        link, turn = self.link, self.active
        return link if link and turn and link.turn == turn.number else None

    def spent_by(self, turn: Turn) -> Amounts:
        """What a turn and all the sessions under it are known to have spent."""
        return plus(cost_of(turn.usage), self.accounts.get(turn.number, {}))

    def payer_of(self, call_id: str) -> int:
        """The turn whose budget pays for a call's child, or for a step's."""
        call = self.background.get(call_id)
        return call.origin.turn if call and call.origin else self.turn.number

    @property
    def all_waits(self) -> list[pb.Wait]:
        """Its own waits, and those that it shows for its children."""
        shown = (wait for child in self.children.values() for wait in child.waits.values())
        return [*self.waits.values(), *shown]

    @property
    def turns_at_work(self) -> set[int]:
        """The turns that can still use their secrets."""
        origins = (call.origin.turn for call in self.background.values() if call.origin)
        return {*(turn.number for turn in self.open_turns), *origins}

    def origin_of(self, call_id: str) -> int:
        """The turn whose secrets a call uses. A background call keeps to the turn that made it."""
        if (call := self.background.get(call_id)) and call.origin:
            return call.origin.turn
        return self.active.number if self.active else 0

    def shown_wait(self, wait_id: str) -> pb.Wait | None:
        child = self.children.get(wait_id.partition("/")[0])
        return self.waits.get(wait_id) or (child.waits.get(wait_id) if child else None)

    def child_showing(self, wait_id: str) -> Child | None:
        """The child whose wait this is. Such a wait's id is the child's, a slash, and its own."""
        child_id, slash, _ = wait_id.partition("/")
        return self.children[child_id] if slash else None

    @property
    def status(self) -> pb.SessionStatus.ValueType:
        if self.is_at_work:
            return pb.SESSION_STATUS_RUNNING
        if self.pause is not None:
            return pb.SESSION_STATUS_PAUSED
        # Nobody need answer a turn that waits out an outage, so to clients it is still running.
        held_up = self.waits or self.background or (self.children and self.all_waits)
        if held_up and not (self.active and self.active.outage_wait):
            return pb.SESSION_STATUS_WAITING
        if self.active or self.queue:
            return pb.SESSION_STATUS_RUNNING
        if self.last_result is None:
            return pb.SESSION_STATUS_NEW
        failed = self.last_result.status == pb.TURN_STATUS_FAILED
        return pb.SESSION_STATUS_ERROR if failed else pb.SESSION_STATUS_FINISHED

    @property
    def is_at_work(self) -> bool:
        """A turn that needs a person must not seem busy because of a call in the background."""
        aside = self.background if self.active else {}
        if aside and self.pause is None and not any(wait.turn for wait in self.all_waits):
            aside = {}
        for seq, began in self.effects.items():
            if seq not in self.asking and not (aside and call_id_of(began) in aside):
                return True
        for child in self.children.values():
            if child.phase is not ChildPhase.WAITING and child.call_id not in aside:
                return True
        return bool(self.worker_calls) and any(
            (call.worker_id or self.pause is None) and (self.waits[wait_id].turn or not aside)
            for wait_id, call in self.worker_calls.items()
        )

    @property
    def due_ms(self) -> int | None:
        """When a wait next expires or a loop is next due."""
        if not self.expiries and not self.loops:
            return None
        times = [*self.expiries.values(), *(loop.due_ms for loop in self.loops.values())]
        return min(filter(None, times), default=None)

    @property
    def model(self) -> str:
        """The model that the latest call went to. `Policy.model` says where the next one goes."""
        return (self.active and self.active.stand_in) or self.chosen_model

    @property
    def chosen_model(self) -> str:
        return (self.active and self.active.options.profile.model) or self.agent.profile.model
