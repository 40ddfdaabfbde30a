"""What a session's events add up to. Only the fold changes it.

The messages in here are parts of events and are shared: replace them, never edit them. Large
content stays in the journal and is named by position, which keeps a snapshot small. A field whose
name ends in `_effect` holds the position of the event that began that effect, or 0.
"""

from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.context.state import ModelContext
from sojourn_server.core.delegation.state import Child, ChildPhase, Link
from sojourn_server.core.loops.state import Loop
from sojourn_server.core.turn.state import Incoming, Turn
from sojourn_server.core.units import millis
from sojourn_server.core.workflows.state import Workflow


@dataclass(slots=True)
class State:
    last_seq: int = 0
    created_ms: int = 0
    updated_ms: int = 0
    latest_ms: int = 0
    origin: bytes = b""
    """A digest of the request that created it, by which a repeat of that request is known."""
    agent: pb.AgentSpec = field(default_factory=pb.AgentSpec)
    restrictions: pb.Restrictions = field(default_factory=pb.Restrictions)
    """What the client had taken away before the last handoff."""
    metadata: dict[str, str] = field(default_factory=dict)
    forked_from: pb.Lineage | None = None
    unsound: int = 0
    """An event that could not be folded, until a fault has been recorded for it."""
    strays: dict[str, pb.Order] = field(default_factory=dict)
    """By child, the cancels that are owed to those that were forgotten with that event."""

    effects: dict[int, pb.Event] = field(default_factory=dict)
    waits: dict[str, pb.Wait] = field(default_factory=dict)
    pause: pb.SessionPaused | None = None

    turn_count: int = 0
    active: Turn | None = None
    queue: list[Turn] = field(default_factory=list)
    inbox: list[Incoming] = field(default_factory=list)
    last_result: pb.TurnResult | None = None
    retryable: Turn | None = None
    """The last turn to end, if it failed and a retry command may go on from it."""
    usage: pb.Usage = field(default_factory=pb.Usage)

    context: ModelContext = field(default_factory=ModelContext)
    compaction_effect: int = 0
    windows: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By model: the window that an overflow showed, and what the config said at the time."""

    loop_count: int = 0
    loops: dict[int, Loop] = field(default_factory=dict)

    link: Link | None = None
    children: dict[str, Child] = field(default_factory=dict)
    outboxes: dict[str, list[pb.Event]] = field(default_factory=dict)
    """By child, the orders that it has yet to take. Only the first of each is on its way."""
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

    @property
    def runs_workflow(self) -> bool:
        return bool(self.workflow and self.active and self.active.number == self.workflow.turn)

    @property
    def open_turns(self) -> list[Turn]:
        return [self.active, *self.queue] if self.active else list(self.queue)

    @property
    def turn_is_working(self) -> bool:
        return any(began.turn for began in self.effects.values())

    @property
    def is_unattended(self) -> bool:
        """Whether the active turn is work of a loop or a workflow, for which no client waits."""
        for_parent = (
            self.link and self.link.parent.unattended and self.link.turn == self.turn.number
        )
        return bool(self.turn.loop or self.runs_workflow or for_parent)

    @property
    def parent_id(self) -> str | None:
        return self.link.parent.ancestors[-1] if self.link else None

    @property
    def all_waits(self) -> list[pb.Wait]:
        """Its own waits, and those that it shows for its children."""
        shown = (wait for child in self.children.values() for wait in child.waits.values())
        return [*self.waits.values(), *shown]

    def shown_wait(self, wait_id: str) -> pb.Wait | None:
        child = self.children.get(wait_id.partition("/")[0])
        return self.waits.get(wait_id) or (child.waits.get(wait_id) if child else None)

    def child_showing(self, wait_id: str) -> Child | None:
        """The child whose wait this is. Such a wait's id is the child's, a slash, and its own."""
        child_id, slash, _ = wait_id.partition("/")
        return self.children[child_id] if slash else None

    @property
    def status(self) -> pb.SessionStatus.ValueType:
        if self.effects or any(c.phase is not ChildPhase.WAITING for c in self.children.values()):
            return pb.SESSION_STATUS_RUNNING
        if self.pause is not None:
            return pb.SESSION_STATUS_PAUSED
        # Nobody need answer a turn that waits out an outage, so to clients it is still running.
        if (self.waits or self.children) and not (self.active and self.active.outage_wait):
            return pb.SESSION_STATUS_WAITING
        if self.active or self.queue:
            return pb.SESSION_STATUS_RUNNING
        if self.last_result is None:
            return pb.SESSION_STATUS_NEW
        failed = self.last_result.status == pb.TURN_STATUS_FAILED
        return pb.SESSION_STATUS_ERROR if failed else pb.SESSION_STATUS_FINISHED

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
