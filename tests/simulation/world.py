"""One seed's run: a storm of actions and faults, then calm, in which every session must work."""

import itertools
import json
import random

from google.protobuf import text_format
from google.protobuf.message import Message
from sojourn_server.core.advance import advance

from sojourn import v1 as pb
from sojourn_server.core import lifecycle, views, workflow_commands, workflows
from sojourn_server.errors import Fault
from tests.simulation import calm, configs
from tests.simulation.clients import Clients
from tests.simulation.courier import MESSAGES, Courier
from tests.simulation.providers import INPUT, Providers
from tests.simulation.session import Fate, Session
from tests.simulation.workers import Workers

ACTIONS = 120
# By seed, in turn. Delegation gives agents subagents and handoffs.
_KINDS = ("plain", "delegation", "workflows", "plain", "delegation and workflows")


def seeds_of(kind):
    return itertools.count(_KINDS.index(kind), len(_KINDS))


class World:
    def __init__(self, seed):
        self.seed = seed
        self.chance = random.Random(seed)
        self.now_ms = 1_800_000_000_000
        self.trace = []  # notes, commands, acks and events
        self._words = itertools.count(1)
        self.released = set()  # the marks of the held replies that a reviewer approved
        self.sessions = {}
        self.deleted = {}  # checkers still read their journals
        self._newest = None  # the session that clients mostly talk to
        kind = _KINDS[seed % len(_KINDS)]
        self._delegating, self._has_workflows = "delegation" in kind, "workflows" in kind
        self.clients, self.workers = Clients(self), Workers(self, kind)
        self.courier, self.providers = Courier(self), Providers(self)
        self.start(self._any_policy(complete=True))
        self._actions = self._weigh_actions()
        faults = self.vary({fate: 1 for fate in Fate if fate is not Fate.COMMITTED})
        self._fates = faults | {Fate.COMMITTED: 50}

    def _weigh_actions(self):
        actions = {
            self.pass_time: 8,
            self.step_clock_back: 1,
            self.stream: 6,
            self.finish_late: 2,
            self.hibernate: 3,
            self.crash: 1,
            self.crash_during_a_tool: 6,
            self.shut_down: 1,
            self.fork: 0.3,
            self.move: 0.5,
        }
        if self._has_workflows:
            actions |= {self.change_provider: 5, self.start_workflow: 2}
        if self._has_workflows or self._delegating:
            actions |= {self.courier.repeat: 5, self.meddle: 6, self.delete_child: 2}
            return self.vary(actions) | {self.command: 22, self.finish_step: 30, self.work: 40}
        return self.vary(actions) | {self.command: 25, self.finish_step: 40}

    def word(self):
        """Text that appears nowhere else."""
        return f"<{next(self._words)}>"

    def vary(self, weights):
        """Each run leaves some things out and overdoes others, which reaches rarer states."""
        return {key: each * self.chance.choice([0.01, 1, 1, 3]) for key, each in weights.items()}

    def pick(self, weights):
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def stored(self):
        return [session for session in self.sessions.values() if session.disk.events]

    def find(self, session_id):
        return self.sessions.get(session_id) or self.deleted[session_id]

    def run(self):
        try:
            self._add(self._open_workflow if self._has_workflows else self._create)
            for _ in range(ACTIONS):
                self.pick(self._actions)()
                for session in list(self.sessions.values()):
                    if session.backlog and self.chance.random() < 0.75:
                        self.round(session, self.pick(self._fates))
                self.notice_quiet()
            calm.heal(self)
        except Exception as error:
            error.add_note("\n".join(map(_line, self.trace)))
            error.add_note(f"{error!r}: replay it with SIMULATION_SEED={self.seed}")
            raise

    def _add(self, decide, history=()):
        session = Session(self, f"session{self.word()}", history)
        draft = session.draft(session.disk.load())
        try:
            decide(draft)
        except Fault as refusal:
            self.trace.append(refusal.failure)
            return
        session.commit(draft)
        session.post(advance)
        self._newest = self.sessions[session.id] = session

    def _create(self, draft):
        lifecycle.create(draft, pb.AgentSpec(client_tools=self.clients.client_tools()), {}, b"new")

    def _open_workflow(self, draft):
        self._create(draft)
        definition, pins = self.providers.any_workflow(self.policy.config.agents)
        workflow_commands.open_workflow(draft, definition, json.dumps(INPUT), pins)

    def round(self, session, fate=Fate.COMMITTED):
        if fate is not Fate.COMMITTED:
            self.trace.append(fate.name)
        self.trace += [ack for _, ack in session.round(fate)]
        if fate in (Fate.CRASH_BEFORE, Fate.CRASH_AFTER):
            # The other sessions may be on other nodes.
            self.chance.choice([self.crash, session.restart])()
        elif session.state and self.chance.random() < 0.9:
            session.view = views.session_view(session.id, session.state, hibernated=False)
            session.checkers.tell("viewed", session.view)

    def notice_quiet(self):
        if not any(session.running or session.backlog for session in self.sessions.values()):
            for session in self.sessions.values():
                session.checkers.tell("quiet")

    def unfinished(self):
        return [
            (session, work)
            for session in self.sessions.values()
            for work in session.running.values()
            if not work.done
        ]

    def finish(self, session, work):
        if work.kind in MESSAGES:
            self.courier.carry(session, work)
        else:
            session.post_outcome(work, self.workers.outcome(work))

    def tick(self):
        for session in self.stored():
            if (session.disk.due_ms or self.now_ms + 1) <= self.now_ms:
                session.post(lifecycle.tick)
            elif not session.backlog:
                session.checkers.tell("nothing_due", self.now_ms)

    def start(self, policy):
        self.policy, policy.provider_problem = policy, self.providers.problem
        self.now_ms += self.chance.choice([0, 1000, 3_600_000])
        for session in self.sessions.values():
            session.restart()

    def _any_policy(self, *, complete=False):
        return configs.any_policy(self.chance, delegating=self._delegating, complete=complete)

    def _any_session(self):
        return self._newest if self.chance.random() < 0.85 else self.chance.choice(self.stored())

    # What may happen in the storm.

    def command(self):
        session = self._any_session()
        self.courier.submit(session, self.clients.command(session.view))

    def meddle(self):
        """A client speaks to a child that is at work for its parent."""
        if children := [s for s in self.stored() if s.view.parent.ancestors and s.view.active_turn]:
            child = self.chance.choice(children)
            self.courier.submit(child, self.clients.command(child.view))

    def start_workflow(self):
        if not (self._newest.view.workflow and self._newest.view.active_turn == 1):
            self._add(self._open_workflow)

    def change_provider(self):
        name = self.providers.change()
        self.trace.append(f"the missing providers are {sorted(self.providers.missing)}")
        for session in self.stored():
            if session.disk.needs_server:
                session.post(lambda draft: workflows.provider_returned(draft, [name]))

    def stream(self):
        for _, work in self.unfinished():
            self.workers.stream(work)

    def finish_step(self):
        if unfinished := self.unfinished():
            self.finish(*self.chance.choice(unfinished))
        elif self.chance.random() < 0.3:
            self.pass_time()

    def work(self):
        """Several sessions get on at once."""
        for session, work in self.unfinished():
            if self.chance.random() < 0.6:
                self.finish(session, work)

    def finish_late(self):
        for session in self.stored():
            if late := [work for work in session.stopped if not work.done]:
                self.trace.append("a late outcome")
                self.finish(session, late[-1])

    def pass_time(self):
        self.now_ms += self.chance.choice([1, 1000, 1000, 15_000, 60_000, 600_000])
        self.trace.append(f"the time is {self.now_ms}")
        for session in self.stored():
            if session.running:
                session.post(lifecycle.check_deadline)
        self.tick()

    def step_clock_back(self):
        self.now_ms -= self.chance.choice([1, 5000, 100_000])
        self.trace.append("the clock steps back")

    def hibernate(self):
        for session in self.stored():
            if not session.running and not session.backlog:
                self.trace.append("hibernation")
                session.hibernate()

    def delete_child(self):
        """One that its parent has no present use for, but may have for another attempt."""
        session = self.chance.choice(self.stored())
        state = session.disk.load()
        released = state.link and state.link.result and not state.link.report_step
        if released and not state.children and not session.backlog:
            self.trace += ["a deletion", session.id]
            session.forget()
            self.deleted[session.id] = self.sessions.pop(session.id)

    def crash(self):
        self.trace.append("a crash")
        self.start(self._any_policy() if self.chance.random() < 0.3 else self.policy)

    def crash_during_a_tool(self):
        if any(work.kind == "tool_started" for _, work in self.unfinished()):
            self.crash()

    def shut_down(self):
        self.trace.append("a shutdown")
        self._round_all()
        self.policy.draining = True
        for _ in range(self.chance.randint(0, 3)):
            self.finish_step()
            self._round_all()
        for session in self.stored():
            if session.state or session.running:
                session.post(lifecycle.suspend)
                self.round(session)
                session.hibernate()
        self.start(self._any_policy())

    def _round_all(self):
        for session in list(self.sessions.values()):
            if session.backlog:
                self.round(session)

    def fork(self):
        """Forks from any event, also one in the middle of a commit. The original goes on."""
        original = self._any_session()
        through = self.chance.randint(1, len(original.disk.events))
        self._copy(original, through, lambda draft: lifecycle.fork(draft, original.id, {}, b"fork"))

    def move(self):
        """Imports an export, on a server that may have another config."""
        self.crash()
        original = self._any_session()
        self._copy(original, self.chance.choice(original.disk.commit_ends[-5:]), lifecycle.adopt)

    def _copy(self, original, through, decide):
        self.trace.append(f"a copy of {original.id} through {through}")
        self._add(decide, original.disk.events[:through])


def _line(entry):
    if not isinstance(entry, Message):
        return f"-- {entry}"
    text = text_format.MessageToString(entry, as_one_line=True, as_utf8=True)
    return f"{type(entry).__name__:8}{text[:400]}"
