"""One seed's run: a storm of actions and faults, then calm, in which the session must work."""

import itertools
import random

from google.protobuf import text_format
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core import lifecycle, views
from sojourn_server.core.draft import Draft
from sojourn_server.errors import Fault
from tests.simulation import configs
from tests.simulation.clients import Clients
from tests.simulation.session import Fate, Session
from tests.simulation.workers import Workers

ACTIONS = 120
_CALM_ROUNDS = 200


class World:
    def __init__(self, seed):
        self.seed = seed
        self.chance = random.Random(seed)
        self.now_ms = 1_800_000_000_000
        self.trace = []  # notes, commands, acks and events
        self._words = itertools.count(1)
        self.policy = configs.any_policy(self.chance, complete=True)
        self.clients, self.workers = Clients(self), Workers(self)
        self.session = Session(self)
        self._actions = self.vary(
            {
                self.pass_time: 8,
                self.step_clock_back: 1,
                self.stream: 6,
                self.finish_late: 2,
                self.hibernate: 3,
                self.crash: 1,
                self.shut_down: 1,
                self.fork: 0.3,
                self.move: 0.5,
            }
        ) | {self.command: 25, self.finish_step: 40}
        faults = self.vary({fate: 1 for fate in Fate if fate is not Fate.COMMITTED})
        self._fates = faults | {Fate.COMMITTED: 50}

    def word(self):
        """Text that appears nowhere else."""
        return f"<{next(self._words)}>"

    def vary(self, weights):
        """Each run leaves some things out and overdoes others, which reaches rarer states."""
        return {key: each * self.chance.choice([0.01, 1, 1, 3]) for key, each in weights.items()}

    def pick(self, weights):
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def run(self):
        try:
            self._create()
            for _ in range(ACTIONS):
                self.pick(self._actions)()
                if self.session.backlog and self.chance.random() < 0.75:
                    self.round(self.pick(self._fates))
            self._heal()
        except Exception as error:
            error.add_note("\n".join(map(_line, self.trace)))
            error.add_note(f"{error!r}: replay it with SIMULATION_SEED={self.seed}")
            raise

    def _create(self):
        draft = self._draft(self.session)
        lifecycle.create(draft, pb.AgentSpec(client_tools=self.clients.client_tools()), {}, b"new")
        self.session.commit(draft)

    def _draft(self, session):
        return Draft(session.disk.load(), self.policy, self.now_ms)

    def round(self, fate=Fate.COMMITTED):
        if fate is not Fate.COMMITTED:
            self.trace.append(fate.name)
        self.trace += [ack for _, ack in self.session.round(fate)]
        if fate in (Fate.CRASH_BEFORE, Fate.CRASH_AFTER):
            self.crash()
        elif self.session.state and self.chance.random() < 0.9:
            self.clients.view = views.session_view("id", self.session.state, hibernated=False)
            self.session.checkers.tell("viewed", self.clients.view)

    # What may happen in the storm.

    def command(self):
        self._submit(self.clients.command())

    def _submit(self, command):
        self.trace.append(command)
        self.session.post_command(command)

    def _unfinished(self):
        return [work for work in self.session.running.values() if not work.done]

    def stream(self):
        for work in self._unfinished():
            self.workers.stream(work)

    def finish_step(self):
        if unfinished := self._unfinished():
            work = self.chance.choice(unfinished)
            self.session.post_outcome(work, self.workers.outcome(work))
        elif self.chance.random() < 0.3:
            self.pass_time()

    def finish_late(self):
        if self.session.stopped:
            self.trace.append("a late outcome")
            work = self.session.stopped.pop()
            self.session.post_outcome(work, self.workers.outcome(work))

    def pass_time(self):
        self.now_ms += self.chance.choice([1, 1000, 1000, 15_000, 60_000, 600_000])
        self.trace.append(f"the time is {self.now_ms}")
        if self.session.running:
            self.session.post(lifecycle.check_deadline)
        if (self.session.disk.due_ms or self.now_ms + 1) <= self.now_ms:
            self.session.post(lifecycle.tick)
        elif not self.session.backlog:
            self.session.checkers.tell("nothing_due", self.now_ms)

    def step_clock_back(self):
        self.now_ms -= self.chance.choice([1, 5000, 100_000])
        self.trace.append("the clock steps back")

    def hibernate(self):
        if not self.session.running and not self.session.backlog:
            self.trace.append("hibernation")
            self.session.hibernate()

    def crash(self):
        self.trace.append("a crash")
        self._start(configs.any_policy(self.chance) if self.chance.random() < 0.3 else self.policy)

    def shut_down(self):
        self.trace.append("a shutdown")
        self.round()
        self.policy.draining = True
        for _ in range(self.chance.randint(0, 3)):
            self.finish_step()
            self.round()
        self.session.post(lifecycle.suspend)
        self.round()
        self.session.hibernate()
        self.policy.draining = False
        self._start(configs.any_policy(self.chance))

    def _start(self, policy):
        self.session.forget()
        self.policy = policy
        self.now_ms += self.chance.choice([0, 1000, 3_600_000])
        if self.session.disk.needs_server:
            self.session.post(lambda draft: None)

    def fork(self):
        """Goes on in a fork from any event, also one in the middle of a commit."""
        through = self.chance.randint(1, len(self.session.disk.events))
        self._branch(through, lambda draft: lifecycle.fork(draft, "parent", {}, b"fork"))

    def move(self):
        """Goes on in an import of an export, on a server that may have another config."""
        self.crash()
        self._branch(self.chance.choice(self.session.disk.commit_ends[-5:]), lifecycle.adopt)

    def _branch(self, through, decide):
        self.trace.append(f"a copy through {through}")
        branch = Session(self, self.session.disk.events[:through])
        draft = self._draft(branch)
        try:
            decide(draft)
        except Fault as refusal:
            self.trace.append(refusal.failure)
            return
        branch.commit(draft)
        self.session = branch
        self.session.post(lambda draft: None)

    # The calm.

    def _heal(self):
        self.trace.append("calm")
        self.workers.heal()
        self._start(configs.generous())
        self.round()
        for number in self.session.state.loops:
            self._submit(pb.Command(stop_loop={"loop": number}))
        self._settle()
        self._submit(pb.Command(update_agent={"agent": {"name": "default"}}))
        result = self._ask()
        # A message that the provider refuses, left by a turn that ended first, costs one turn.
        if result.failure.reason == "REJECTED":
            result = self._ask()
        assert result.status == pb.TURN_STATUS_COMPLETED, "the session is bricked"
        self.session.checkers.tell("healed")

    def _ask(self):
        self._submit(pb.Command(send={"input": {"text": self.word()}}))
        self._settle()
        return self.session.state.last_result

    def _settle(self):
        """Gives the session all that it asks for, but cancels nothing."""
        for _ in range(_CALM_ROUNDS):
            self.round()
            state = self.session.state
            if state.pause is not None:
                self._submit(pb.Command(resume={}))
            elif state.steps:
                self.finish_step()
            elif state.waits:
                self.session.post(lifecycle.tick)
                self._answer_a_wait(state)
            else:
                assert not state.active and not state.queue, "a turn is stuck"
                return
        raise AssertionError("the session never comes to rest")

    def _answer_a_wait(self, state):
        self.clients.view = views.session_view("id", state, hibernated=False)
        self._submit(self.clients.answer())


def _line(entry):
    if not isinstance(entry, Message):
        return f"-- {entry}"
    text = text_format.MessageToString(entry, as_one_line=True, as_utf8=True)
    return f"{type(entry).__name__:8}{text[:400]}"
