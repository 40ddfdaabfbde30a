"""One seed's run: a storm of actions and faults, then calm, in which every session must work."""

import contextlib
import itertools
import json
import random

from google.protobuf import text_format
from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core import inputs, views
from sojourn_server.core.delegation.exchange import Deliver
from sojourn_server.core.units import tokens
from sojourn_server.errors import Fault, not_found
from tests.simulation import calm, checkers, configs
from tests.simulation.clients import Clients
from tests.simulation.injection import Injection
from tests.simulation.models import Models
from tests.simulation.network import Network
from tests.simulation.providers import INPUT, Providers
from tests.simulation.session import TENANT, Fate, Session
from tests.simulation.workers import Workers

ACTIONS = 120
# These crowd a longer run with what is otherwise rare.
_CROWDED = ("failing loops", "cut calls", "relayed delegation")
# By seed, in turn. Delegation gives agents subagents and handoffs.
_KINDS = ("plain", "delegation", "workflows", "summaries", "delegation and workflows", *_CROWDED)


def seeds_of(kind):
    return itertools.count(_KINDS.index(kind), len(_KINDS))


class World:
    def __init__(self, seed, injection=None):
        self.seed = seed
        self.injection = injection or Injection()
        self.checkers = checkers.DESPITE_BUGS if injection else checkers.ALL
        self.actions_taken = 0
        self.chance = random.Random(seed)
        self.now_ms = 1_800_000_000_000
        self.trace = []  # notes, commands, acks and events
        self._words = itertools.count(1)
        self.released = set()  # the marks of the held replies that a reviewer approved
        self.relayed = {}  # what became of each answer to a descendant's wait
        self.phase_changes = set()
        self._billed = 0
        self.sessions = {}
        self.deleted = {}  # checkers still read their journals
        self._last_answer = None
        self._newest = None  # the session that clients mostly talk to
        kind = self.kind = _KINDS[seed % len(_KINDS)]
        self._delegating, self._has_workflows = "delegation" in kind, "workflows" in kind
        self.models = Models(self, troubled=kind not in ("cut calls", "relayed delegation"))
        self.clients, self.workers = Clients(self), Workers(self, kind)
        self.network, self.providers = Network(self), Providers(self)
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
            self.send_to_a_new_session: 0.5,
            self.attach: 0.5,
            self.give_up: 0.3,
            self.list_tools: 4,
        }
        if self.kind == "failing loops":
            return actions | {self.command: 20, self.finish_effect: 120, self.next_due_time: 50}
        if self.kind == "cut calls":
            cuts = {self.crash_during_a_tool: 40, self.copy_during_a_tool: 25, self.list_tools: 15}
            return actions | cuts | {self.command: 25, self.finish_effect: 90}
        if self.kind == "relayed delegation":
            mail = {self.answer_from_above: 40, self.network.repeat: 8, self.delete: 1}
            quiet = {self.crash_during_a_tool: 0.5, self.pass_time: 2, self.meddle: 2}
            return (
                actions | quiet | mail | {self.command: 12, self.finish_effect: 30, self.work: 50}
            )
        if self._has_workflows:
            actions |= {self.change_provider: 5, self.start_workflow: 2, self.cancel_a_check: 2}
        if self._has_workflows or self._delegating:
            actions |= {self.network.repeat: 5, self.meddle: 6, self.delete: 3}
            return self.vary(actions) | {self.command: 22, self.finish_effect: 30, self.work: 40}
        if self.kind == "summaries":
            return self.vary(actions) | {
                self.command: 25,
                self.finish_effect: 50,
                self.steer_at_length: 20,
            }
        return self.vary(actions) | {self.command: 25, self.finish_effect: 40}

    def word(self):
        """Text that appears nowhere else."""
        return f"<{next(self._words)}>"

    def charge(self, **counts):
        """Whoever bills for an effect does so here, so that the journal can be held to it."""
        self._billed += tokens(usage := pb.Usage(**counts))
        return usage

    def vary(self, weights):
        """Each run leaves some things out and overdoes others, which reaches rarer states."""
        return {key: each * self.chance.choice([0.01, 1, 1, 3]) for key, each in weights.items()}

    def pick(self, weights):
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def stored(self):
        return [session for session in self.sessions.values() if session.disk.events]

    def find(self, session_id):
        return self.sessions.get(session_id) or self.deleted[session_id]

    def run(self, actions=None):
        with self.traced():
            self.storm(actions)
            calm.heal(self, twice=bool(self.injection.count))

    @contextlib.contextmanager
    def traced(self):
        try:
            yield
        except Exception as error:
            error.add_note("\n".join(map(_line, self.trace)))
            error.add_note(f"{error!r}: replay it with SIMULATION_SEED={self.seed}")
            raise

    def storm(self, actions=None):
        for _ in range(actions or ACTIONS * (3 if self.kind in _CROWDED else 1)):
            if self._newest is None:
                self._add(self._open_workflow() if self._has_workflows else self._create())
            else:
                self.pick(self._actions)()
            for session in list(self.sessions.values()):
                if session.backlog and self.chance.random() < 0.75:
                    self.round(session, self.pick(self._fates))
            self.notice_quiet()
            self.actions_taken += 1

    def ask(self, session, item):
        """Gives the input's answer, from a round that is committed."""
        answers = []
        session.post(item, answers.append)
        self.round(session)
        return answers[0]

    def _add(self, item, history=()):
        session = Session(self, f"session{self.word()}", history)
        if isinstance(answer := self.ask(session, item), Fault):
            self.trace.append(answer.failure)
        else:
            self._newest = self.sessions[session.id] = session

    def _create(self):
        return inputs.Create(pb.AgentSpec(client_tools=self.clients.client_tools()), {})

    def _open_workflow(self):
        definition, pins = self.providers.any_workflow(self.policy.config.agents)
        request = pb.StartWorkflowRequest(input_json=json.dumps(INPUT))
        return inputs.OpenWorkflow(self.network.actor(), request, definition, pins)

    def round(self, session, fate=Fate.COMMITTED):
        if fate is not Fate.COMMITTED:
            self.trace.append(fate.name)
        session.round(fate)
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
        if isinstance(work.effect, Deliver):
            self.network.carry(session, work)
        else:
            self._billed = 0
            session.post_outcome(work, self.workers.outcome(work))
            work.billed = self._billed

    def tick(self):
        for session in self.stored():
            if (session.disk.listing.due_ms or self.now_ms + 1) <= self.now_ms:
                session.post(inputs.Tick())
            elif not session.backlog:
                session.checkers.tell("nothing_due", self.now_ms)

    def start(self, policy):
        self._listed_policy, self.draining = policy, False
        late = self.sessions and not self.injection.over and self.chance.random() < 0.3
        self.policy = configs.before_listing(policy) if late else policy
        self.now_ms += self.chance.choice([0, 1000, 3_600_000])
        for session in self.sessions.values():
            session.restart()

    def _any_policy(self, *, complete=False):
        return configs.any_policy(self.chance, kind=self.kind, complete=complete)

    def _any_session(self):
        return self._newest if self.chance.random() < 0.85 else self.chance.choice(self.stored())

    # What may happen in the storm.

    def command(self):
        session = self._any_session()
        self.network.submit(session, self.clients.command(session.view))

    def answer_from_above(self):
        if showing := [s for s in self.stored() if any("/" in wait.id for wait in s.view.waits)]:
            session = self.chance.choice(showing)
            self.network.submit(session, command := self.clients.answer_or_cancel(session.view))
            self._last_answer = session, command
        elif self._last_answer and self.chance.random() < 0.2:
            self.network.submit(*self._last_answer)
        elif not self._newest.view.active_turn:
            self.command()
        else:
            self.work()

    def meddle(self):
        """A client speaks to a child that is at work for its parent."""
        if children := [s for s in self.stored() if s.view.parent.ancestors and s.view.active_turn]:
            child = self.chance.choice(children)
            self.network.submit(child, self.clients.command(child.view))

    def steer_at_length(self):
        """It follows an answer, and may fill the window, so that a summary comes between them."""
        for session, work in self.unfinished():
            if work.kind == "reply_started":
                steer = {"input": {"text": self.word() + "word " * 150}, "after_step": True}
                self.network.submit(session, pb.Command(steer=steer))

    def cancel_a_check(self):
        for session, work in self.unfinished():
            if work.kind == "check_started":
                self.network.submit(session, pb.Command(cancel={}))

    def start_workflow(self):
        if not (self._newest.view.workflow and self._newest.view.active_turn == 1):
            self._add(self._open_workflow())

    def change_provider(self):
        name = self.providers.change()
        self.trace.append(f"the missing providers are {sorted(self.providers.missing)}")
        self._announce(name)

    def list_tools(self):
        if self.policy.unlisted:
            self.trace.append("the MCP server lists its tools")
            self.policy = self._listed_policy
            self._announce(configs.MCP_SERVER)

    def _announce(self, name):
        for session in self.stored():
            if session.disk.listing.needs_server:
                session.post(inputs.ProvidersChanged([name]))

    def send_to_a_new_session(self):
        """Most commands make no sense there, and must then leave no session behind."""
        session = Session(self, f"session{self.word()}")
        self.sessions[session.id] = session
        empty = pb.Command(send={})
        command = self.chance.choice([empty, self.clients.command(session.view)])
        self.network.submit(session, command, self._create())

    def attach(self):
        session, refusal = self._any_session(), inputs.Refuse(not_found("other"))
        cursor = self.chance.randint(0, session.view.last_seq + 5)
        for item in (inputs.Attach(self.network.actor(), cursor), refusal):
            session.post(item, lambda answer: None)

    def give_up(self):
        self._any_session().post(inputs.GiveUp())

    def stream(self):
        for _, work in self.unfinished():
            self.workers.stream(work)

    def finish_effect(self):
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
                session.post(inputs.CheckDeadline())
        self.tick()

    def next_due_time(self):
        self.now_ms = max(self.now_ms, self._newest.disk.listing.due_ms or 0)
        self.tick()

    def step_clock_back(self):
        self.now_ms -= self.chance.choice([1, 5000, 100_000])
        self.trace.append("the clock steps back")

    def hibernate(self):
        for session in self.stored():
            if not (session.running or session.backlog or session.callers):
                self.trace.append("hibernation")
                session.hibernate()

    def delete(self):
        """A child that is at work refuses, but its parent may want an idle one again."""
        session = self.chance.choice(self.stored())
        if session is not self._newest:
            self._erase(session, inputs.Delete())

    def _erase(self, session, item):
        if isinstance(at_work := self.ask(session, item), Fault):
            return
        self.trace += ["a deletion with the parent" if item.by_parent else "a deletion", session.id]
        callers = session.callers
        session.forget()
        self.deleted[session.id] = self.sessions.pop(session.id)
        for caller in callers.values():
            caller(not_found(session.id, deleted=True))
        known = [each.id for each in self.stored() if each.disk.listing.parent_id == session.id]
        for child_id in sorted({*at_work, *known} & self.sessions.keys()):
            request = pb.DeliverRequest(tenant=TENANT, session_id=child_id, delete=True)
            self._erase(self.sessions[child_id], inputs.delivered(request))

    def crash(self):
        self.trace.append("a crash")
        self.start(self._any_policy() if self.chance.random() < 0.3 else self._listed_policy)

    def crash_during_a_tool(self):
        if any(_is_about_a_call(work) for _, work in self.unfinished()):
            self.crash()

    def copy_during_a_tool(self):
        for session, work in self.unfinished()[:1]:
            if work.kind == "tool_started":
                fork = inputs.Fork(pb.ForkSessionRequest(session_id=session.id))
                self._copy(session, work.began.seq, self.chance.choice([fork, inputs.Import()]))
                self._newest = session

    def shut_down(self):
        self.trace.append("a shutdown")
        self._round_all()
        self.draining = True
        for _ in range(self.chance.randint(0, 3)):
            self.finish_effect()
            self._round_all()
        for session in self.stored():
            if session.state or session.running:
                session.post(inputs.Suspend())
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
        self._copy(original, through, inputs.Fork(pb.ForkSessionRequest(session_id=original.id)))

    def move(self):
        """Imports an export, on a server that may have another config."""
        self.crash()
        original = self._any_session()
        self._copy(original, self.chance.choice(original.disk.commit_ends[-5:]), inputs.Import())

    def _copy(self, original, through, item):
        self.trace.append(f"a copy of {original.id} through {through}")
        self._add(item, original.disk.events[:through])


def _is_about_a_call(work):
    return work.kind == "tool_started" or bool(work.began.guard_started.call_id)


def _line(entry):
    if not isinstance(entry, Message):
        return f"-- {entry}"
    text = text_format.MessageToString(entry, as_one_line=True, as_utf8=True)
    return f"{type(entry).__name__:8}{text[:400]}"
