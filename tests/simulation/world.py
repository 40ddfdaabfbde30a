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
from sojourn_server.core.facts import Record
from sojourn_server.errors import Fault
from tests.simulation import calm, checkers, configs
from tests.simulation.actions import Actions
from tests.simulation.askers import Askers
from tests.simulation.clients import Clients
from tests.simulation.configs import INPUT
from tests.simulation.fleet import Fleet
from tests.simulation.injection import Injection
from tests.simulation.models import Models
from tests.simulation.moves import Moves
from tests.simulation.network import Network
from tests.simulation.providers import Providers
from tests.simulation.runners import Runners
from tests.simulation.session import Fate, Session

ACTIONS = 120
# These crowd a longer run with what is otherwise rare.
_CROWDED = ("failing loops", "cut calls", "relayed delegation", *configs.TIGHT)
_ABOUT_CALLS = ("workers", "questions", "background", "background delegation")
# By seed, in turn. Delegation gives agents subagents and handoffs.
_KINDS = (
    *("plain", "delegation", "workflows", "summaries", "delegation and workflows", *_CROWDED),
    *_ABOUT_CALLS,
)


def seeds_of(kind):
    return itertools.count(_KINDS.index(kind), len(_KINDS))


class World(Actions):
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
        self._calls = itertools.count(1)
        self._finishing = None  # the work whose outcome is being made
        self.sessions = {}
        self.sums = {}  # by budget, as the store keeps them
        self.deleted = {}  # checkers still read their journals
        self._last_answer = None
        self._newest = None  # the session that clients mostly talk to
        kind = self.kind = _KINDS[seed % len(_KINDS)]
        self._delegating, self._has_workflows = "delegation" in kind, "workflows" in kind
        self.is_about_calls = kind in _ABOUT_CALLS
        smooth = self.is_about_calls and self.chance.random() < 0.7
        smooth |= kind in ("cut calls", "relayed delegation", *configs.TIGHT)
        self.models = Models(self, troubled=not smooth)
        self.clients, self.runners = Clients(self), Runners(self, kind)
        self.network, self.providers = Network(self), Providers(self)
        self.fleet, self.askers = Fleet(self), Askers(self, 0.7 if kind == "questions" else 0.1)
        self.moves = Moves(self)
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
            self.bring_in: 0.2,
            self.redact: 1.5,
            self.send_to_a_new_session: 0.5,
            self.attach: 0.5,
            self.give_up: 0.3,
            self.list_tools: 4,
            self.edit_config: 3,
            self.fleet.act: 3,
        }
        if self._delegating or self._has_workflows:
            actions |= {self.moves.act: 1.2, self.moves.act_during_a_tool: 3}
        if self.is_about_calls:
            cuts = {self.crash_during_a_tool: 4, self.shut_down_during_a_tool: 5}
            actions |= cuts | {self.copy_during_a_call: 3, self.next_due_time: 1.5}
            actions |= {self.fleet.act: 50 if self.kind == "workers" else 8}
            if self.kind == "background":
                actions |= {self.copy_during_a_tool: 8, self.crash_during_a_tool: 8}
            if self.kind == "questions":
                actions |= {self.crash_during_a_tool: 1, self.shut_down_during_a_tool: 1}
                actions |= {self.answer_a_question: 25, self.next_due_time: 6}
            if not self._delegating:
                return self.vary(actions) | {self.command: 30, self.finish_effect: 90}
        if self.kind == "failing loops":
            return actions | {self.command: 20, self.finish_effect: 120, self.next_due_time: 50}
        if self.kind == "cut calls":
            cuts = {self.crash_during_a_tool: 40, self.copy_during_a_tool: 25, self.list_tools: 15}
            return actions | cuts | {self.command: 25, self.finish_effect: 90}
        if self.kind in configs.TIGHT:
            mail = {self.network.repeat: 10, self.meddle: 4, self.answer_from_above: 8}
            quiet = {self.crash_during_a_tool: 0.5, self.pass_time: 2, self.delete: 0.3}
            more = {self.start_workflow: 2} if self._has_workflows else {}
            work = {self.command: 10, self.finish_effect: 60, self.work: 100}
            return actions | mail | quiet | more | work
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
        actions |= {self.join_an_end_users_turn: 2}
        return self.vary(actions) | {self.command: 25, self.finish_effect: 40}

    def word(self):
        """Text that appears nowhere else."""
        return f"<{next(self._words)}>"

    def record(self, purpose, **counts):
        usage = pb.Usage(**counts)
        return Record(next(self._calls), self.now_ms, "agent", "main:model", purpose, usage)

    def charge(self, purpose="probe", **counts):
        """Puts a call on the tab of the effect that is being finished."""
        self._finishing.calls.append(record := self.record(purpose, **counts))
        return record.usage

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
                is_instance = self._has_workflows and self.chance.random() < 0.6
                self._add(self._open_workflow() if is_instance else self._create())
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

    def turn_to(self, session):
        self._newest = session
        return session

    def _create(self):
        pin = self.chance.random() < 0.15 or None
        agent = pb.AgentSpec(client_tools=self.clients.client_tools(), pin=pin)
        return inputs.Create(pb.CreateSessionRequest(agent=agent))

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
        elif not self.askers.keeps_going(session, work):
            self._finishing = work
            session.post_outcome(work, self.runners.outcome(work))

    def tick(self):
        for session in self.stored():
            if (session.disk.listing.due_ms or self.now_ms + 1) <= self.now_ms:
                session.post(inputs.Tick())
            elif not session.backlog:
                session.checkers.tell("nothing_due", self.now_ms)

    def start(self, policy):
        self._listed_policy, self.draining = policy, False
        late = self.sessions and not self.injection.over and self.chance.random() < 0.3
        lack = configs.before_any_worker if self.is_about_calls else configs.before_listing
        self.policy = lack(policy) if late else policy
        self.now_ms += self.chance.choice([0, 1000, 3_600_000])
        for session in self.sessions.values():
            session.restart()

    def _any_policy(self, *, complete=False):
        return configs.any_policy(self.chance, kind=self.kind, complete=complete)

    def _any_session(self):
        return self._newest if self.chance.random() < 0.85 else self.chance.choice(self.stored())


def _line(entry):
    if not isinstance(entry, Message):
        return f"-- {entry}"
    text = text_format.MessageToString(entry, as_one_line=True, as_utf8=True)
    return f"{type(entry).__name__:8}{text[:400]}"
