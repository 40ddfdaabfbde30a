"""Drives the core in rounds as the runtime does, with every way for a round to end."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from sojourn_server.core.advance import advance
from sojourn_server.core.outcomes import settle

from sojourn import v1 as pb
from sojourn_server.core import commands, lifecycle, snapshot
from sojourn_server.core.context import message_of, withdrawn
from sojourn_server.core.draft import Draft
from tests.simulation.checkers import Checkers
from tests.simulation.disk import Disk


class Fate(enum.Enum):
    COMMITTED = enum.auto()
    FAILED = enum.auto()
    FAILED_BUT_WRITTEN = enum.auto()
    CRASH_BEFORE = enum.auto()
    CRASH_AFTER = enum.auto()


@dataclass(eq=False)
class Work:
    """A step being run, with what it copied from the state when it began."""

    began: pb.Event
    messages: list  # (position in the context, message), for a model call or a summary
    positions: int
    tools: list
    guarded: bool
    configured: bool
    effect: Callable[[], object] | None  # where a workflow's providers are asked
    text: str = ""  # what clients have been shown
    reasoning: str = ""
    hidden: bool = False  # from the moment that it is cut, whatever becomes of the commit
    done: bool = False

    @property
    def kind(self):
        return self.began.WhichOneof("kind")


@dataclass
class Job:
    decide: Callable[[Draft], object]
    command: pb.Command | None = None
    ack: pb.Ack | None = None
    done: Callable[[], None] | None = None  # told once it is on disk


class Session:
    def __init__(self, world, session_id, history=()):
        self.world, self.id = world, session_id
        self.view = pb.Session()  # as a client last read it
        self.disk = Disk()
        self.checkers = Checkers(self)
        self.running = {}
        self.stopped = []  # their outcomes may yet come
        self.backlog = []
        self.forget()
        if history:
            self.checkers.read(self.disk.append(history))
            self.disk.commit_ends.clear()

    def forget(self):
        self.state, self._recovered = None, False
        self.running.clear()
        self.stopped.clear()
        self.backlog.clear()

    def hibernate(self):
        if self.state is not None:
            self.disk.snapshot = snapshot.encode(self.state)
        self.forget()

    def restart(self):
        self.forget()
        if self.disk.needs_server:
            self.post(advance)

    def draft(self, state):
        return Draft(state, self.world.policy, self.world.now_ms, self.running, self.id)

    def post(self, decide, done=None):
        self.backlog.append(Job(decide, done=done))

    def post_command(self, command):
        def decide(draft):
            earlier = self.disk.first_events.get(command.id) or next(
                (event for event in draft.events if command.id and event.command_id == command.id),
                None,
            )
            before = snapshot.encode(draft.state)
            job.ack = commands.decide(draft, command, "client", earlier)
            if job.ack.duplicate or job.ack.HasField("failure"):
                assert snapshot.encode(draft.state) == before, "a refusal or a repeat had an effect"
            advance(draft)

        self.backlog.append(job := Job(decide, command))

    def post_outcome(self, work, outcome):
        late, work.done = work.began.seq not in self.running, True

        def decide(draft):
            before = len(draft.events)
            settle(draft, work.began.seq, outcome)
            assert not late or len(draft.events) == before, "a late outcome had an effect"

        self.post(decide)

    def round(self, fate=Fate.COMMITTED):
        """Decides the backlog in one commit. Returns the acks that went out."""
        jobs, self.backlog = self.backlog, []
        state, self.state = self.state or self.disk.load(), None
        draft = self.draft(state)
        if not self._recovered:
            lifecycle.recover(draft)
            advance(draft)
        for job in jobs:
            job.decide(draft)
        advance(draft)
        for step, work in self.running.items():
            work.hidden = step not in state.steps
        if fate not in (Fate.FAILED, Fate.CRASH_BEFORE):
            self.commit(draft)
        if fate is not Fate.COMMITTED:
            own = [job for job in jobs if not (job.command or job.done)]
            self.backlog = own or [Job(advance)]
            return []
        self.state, self._recovered = state, True
        answered = [(job.command, job.ack) for job in jobs if job.command]
        for command, ack in answered:
            self.checkers.tell("acked", command, ack)
        self._follow(state)
        self.checkers.tell("rested", state)
        for job in jobs:
            if job.done:
                job.done()
        return answered

    def commit(self, draft):
        if draft.events:
            self.disk.needs_server, self.disk.due_ms = draft.state.needs_server, draft.state.due_ms
            self.disk.status = draft.state.status
            events = self.disk.append(draft.events)
            self.world.trace += [f"{self.id} commits", *events]
            self.checkers.read(events, fresh=True)

    def _follow(self, state):
        for step in [step for step in self.running if step not in state.steps]:
            work = self.running.pop(step)
            self.checkers.tell("stopped", work)
            if not work.done:
                self.stopped.append(work)
        for step, began in state.steps.items():
            if step not in self.running:
                self.running[step] = work = self._prepare(began, state)
                self.checkers.tell("started", work, state)

    def _prepare(self, began, state):
        policy, messages = self.world.policy, []
        if began.HasField("reply_started") or began.HasField("compaction_started"):
            for position, seq in enumerate(state.context.seqs):
                message = message_of(self.disk.events[seq - 1])
                if seq in state.context.shortened:
                    message = withdrawn(message)
                if message is not None:
                    messages.append((position, message))
        tools = policy.offered(state, state.turn.options) if began.HasField("reply_started") else []
        configured = policy.missing(state) is None
        guarded = configured and bool(policy.agent(state).output_guards)
        effect = self.world.providers.prepare(began, state)
        return Work(began, messages, len(state.context.seqs), tools, guarded, configured, effect)
