"""Drives a session's machine as the engine does, with every way for a round to end."""

import copy
import enum
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.effects import Effect
from sojourn_server.core.facts import Facts, Record
from sojourn_server.core.inputs import Fork, Settle, Wake
from sojourn_server.core.machine import Machine
from sojourn_server.core.session import budgets
from sojourn_server.core.session.lifecycle import Original
from sojourn_server.core.shapes import Outset
from sojourn_server.core.subjects import subject_of
from sojourn_server.core.units import add_usage
from sojourn_server.errors import Code, Fault, internal_fault
from tests.simulation.checkers import Checkers
from tests.simulation.disk import Disk
from tests.simulation.injection import Injected

TENANT = "tenant"
_BILLED = ("reply_started", "compaction_started", "loop_plan_started", "check_started")


class Fate(enum.Enum):
    COMMITTED = enum.auto()
    FAILED = enum.auto()
    FAILED_BUT_WRITTEN = enum.auto()
    CRASH_BEFORE = enum.auto()
    CRASH_AFTER = enum.auto()


@dataclass(eq=False)
class Work:
    """An effect that is running."""

    began: pb.Event
    effect: Effect
    disk: Disk
    text: str = ""  # what clients have been shown
    reasoning: str = ""
    hidden: bool = False  # from the moment that it is cut, whatever becomes of the commit
    done: bool = False
    calls: list = field(default_factory=list)  # those of models that have ended
    under_way: Record | None = None  # what a call would count as, if it were cut now
    question: object = None  # the last that its tool asked

    @property
    def kind(self):
        return self.began.WhichOneof("kind")

    def records(self):
        return [*self.calls, *filter(None, [self.under_way])]

    def requests(self):
        return ()


class Session:
    def __init__(self, world, session_id, history=(), checkers=None):
        self.world, self.id = world, session_id
        self.origin = session_id  # the session that it was before any move
        self.view = pb.Session()  # as a client last read it
        self.disk = Disk()
        self.copied = len(history)
        self.culprits = frozenset()  # the work that the last crash is blamed on
        self.checkers = Checkers(self, checkers or world.checkers)
        self.forget()
        self.checkers.read(self.disk.append(history))

    @property
    def state(self):
        return self.machine.state

    def forget(self):
        self.machine = Machine(TENANT, self.id)
        self.secrets, self.relayed_secrets = {}, {}
        self.running = {}
        self.stopped = []  # their outcomes may yet come
        self.backlog = []
        self.callers = {}  # by the input that each waits for

    def hibernate(self):
        self.disk.snapshot = self.machine.parting_snapshot() or self.disk.snapshot
        self.forget()

    def restart(self):
        # The position decides which crashes have a culprit, so that a seed still gives one run.
        cut = [work.began for work in self.running.values() if work.began.seq % 7 == 0]
        self.culprits = frozenset(map(subject_of, cut[:1]))
        self.forget()
        if self.disk.listing.needs_server:
            self.post(Wake())

    def fork(self, *, may_configure):
        """The input that makes a copy of its journal a fork."""
        present = self.disk.load()
        stored_sum = self.world.sums.get(budgets.own_id(self.id, present))
        original = Original(present, stored_sum, may_configure)
        return Fork(pb.ForkSessionRequest(session_id=self.id), original)

    def post(self, item, caller=None):
        """An input with no caller is tried again after a round that fails."""
        self.backlog.append(item)
        if caller:
            self.callers[item] = caller

    def post_outcome(self, work, outcome):
        work.done = True
        self.post(item := Settle(work.began.seq, outcome))
        if work.began.seq not in self.running:
            self.checkers.tell("stale", item)

    def facts(self, lookup):
        world = self.world
        facts = Facts(world.now_ms, world.policy, draining=world.draining)
        facts.culprits = self.culprits
        if (state := lookup.state).active and state.outset and state.outset.agent:
            pieces = (self.disk.blobs.get(piece.blob_id, b"") for piece in state.outset.settings)
            facts.outset = Outset.read(b"".join(pieces))
        facts.partial_replies = self.running
        facts.tabs = {began: work for began, work in self.running.items() if work.kind in _BILLED}
        facts.secrets, facts.relayed_secrets = self.secrets, self.relayed_secrets
        drawn_on = budgets.to_look_up(self.id, lookup, world.policy)
        facts.budgets = {budget_id: world.sums.get(budget_id) for budget_id in drawn_on}
        self.disk.answer(lookup, facts, self._disk_below)
        if lookup.rewound_turns:
            disks = {name: session.disk for name, session in world.sessions.items()}
            self.disk.find_tails(lookup, facts, self.id, self.state, disks)
        facts.admitting_all = {"judge"} if world.seed % 3 == 0 else set()
        for pin in lookup.pins:
            if problem := world.providers.problem(pin):
                facts.provider_problems[pin.participant, pin.provider] = problem
        return facts

    def _disk_below(self, path):
        session = self
        for child_id in path:
            child = self.world.sessions.get(child_id)
            if child is None or child.disk.listing.parent_id != session.id:
                return None
            session = child
        return session.disk

    def round(self, fate=Fate.COMMITTED):
        """Decides the backlog in one commit."""
        machine, inputs, self.backlog = self.machine, self.backlog, []
        if machine.state is None:
            machine.load(self.disk.load())
        facts, before = self.facts(machine.lookup(inputs)), copy.copy(machine)
        try:
            with self.world.injection.armed(self.world.actions_taken):
                decided = machine.decide(inputs, facts)
        except (Fault, Injected) as error:
            self.checkers.tell("raised", inputs, error)
            self._fail(inputs, error if isinstance(error, Fault) else internal_fault())
            return
        self.checkers.tell("decided", before, inputs, facts, decided)
        for began, work in self.running.items():
            work.hidden = began in decided.stop
        if decided.events and fate not in (Fate.FAILED, Fate.CRASH_BEFORE):
            events = self.disk.commit(decided)
            self._charge(decided.charges)
            self.world.trace += [f"{self.id} commits", *events]
            self.checkers.read(events, fresh=True)
            self.checkers.tell("committed", decided)
        if fate is Fate.COMMITTED:
            machine.confirm(decided)
            self._carry_out(decided)
        else:
            self._fail(inputs, Fault(Code.UNAVAILABLE, "STORE_UNAVAILABLE", "the commit failed"))

    def _charge(self, charges):
        sums = self.world.sums
        for budget_id, _, cost, opening in charges:
            if (total := add_usage(sums.get(budget_id) or opening or pb.Usage(), cost)).ByteSize():
                sums[budget_id] = total

    def _fail(self, inputs, fault):
        self.machine.unload()
        callers, self.callers = self.callers, {}
        self.backlog = [item for item in inputs if item not in callers] or [Wake()]
        for caller in callers.values():
            caller(fault)

    def _carry_out(self, decided):
        self.secrets, self.relayed_secrets = decided.secrets, decided.relayed_secrets
        for item, answer in decided.answers:
            if caller := self.callers.pop(item, None):
                caller(answer)
        for began in decided.stop:
            self.checkers.tell("stopped", work := self.running.pop(began))
            if not work.done:
                self.stopped.append(work)
        for began, effect in decided.start.items():
            assert began not in self.running, "an effect was started twice"
            work = self.running[began] = Work(self.disk.events[began - 1], effect, self.disk)
            self.checkers.tell("started", work, decided.state)
        assert self.running.keys() == decided.state.effects.keys(), "an effect was never started"
        self.checkers.tell("rested", decided.state)
