"""What may happen in a storm."""

from dataclasses import replace

from sojourn import v1 as pb
from sojourn_server.core import inputs
from sojourn_server.core.facts import Facts
from sojourn_server.core.machine import Machine
from sojourn_server.core.session import history
from sojourn_server.core.state import State
from sojourn_server.errors import Fault, not_found
from tests.simulation import configs, redaction
from tests.simulation.session import TENANT, Session


class Actions:
    """The part of the `World` that `World.storm` picks from."""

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

    def answer_a_question(self):
        self.clients.view = self._newest.view
        if any(wait.HasField("question") for wait in self._newest.view.waits):
            self.network.submit(self._newest, self.clients.answer())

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

    def join_an_end_users_turn(self):
        if not (session := self._any_session()).id.startswith("child-"):
            self.network.join_an_end_users_turn(session)

    def cancel_a_check(self):
        for session, work in self.unfinished():
            if work.kind == "check_started":
                self.network.submit(session, pb.Command(cancel={}))

    def start_workflow(self):
        if self._newest.view.workflow_status != pb.TURN_STATUS_ACTIVE:
            self._add(self._open_workflow())

    def change_provider(self):
        name = self.providers.change()
        self.trace.append(f"the missing providers are {sorted(self.providers.missing)}")
        self._announce(name)

    def list_tools(self):
        if self.policy is not self._listed_policy:
            self.trace.append("the MCP server or a worker lists its tools")
            self.policy = self._listed_policy
            self._announce(configs.MCP_SERVER)

    def edit_config(self):
        """The next round of each session has another config, and nothing else tells it so."""
        self.trace.append("a new config")
        is_listed = self.policy is self._listed_policy
        self._listed_policy = listed = configs.edited(self._listed_policy, self.chance)
        self.policy = listed if is_listed else replace(self.policy, config=listed.config)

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
            self.runners.stream(work)

    def finish_effect(self):
        if unfinished := self.unfinished():
            self.finish(*self.chance.choice(unfinished))
        elif not self.fleet.act() and self.chance.random() < 0.3:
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
            self.erase(session, inputs.Delete())

    def erase(self, session, item):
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
            self.erase(self.sessions[child_id], inputs.delivered(request))

    def crash(self):
        self.trace.append("a crash")
        self.start(self._any_policy() if self.chance.random() < 0.3 else self._listed_policy)

    def crash_during_a_tool(self):
        if any(_is_about_a_call(work) for _, work in self.unfinished()):
            self.crash()

    def shut_down_during_a_tool(self):
        if any(_is_about_a_call(work) for _, work in self.unfinished()):
            self.shut_down()

    def copy_during_a_tool(self):
        for session, work in self.unfinished()[:1]:
            if work.kind == "tool_started":
                fork = self._fork_of(session)
                self._copy(session, work.began.seq, self.chance.choice([fork, inputs.Import()]))
                self._newest = session

    def copy_during_a_call(self):
        """A fork may part any two events, also those that one decision emits."""
        session = self._newest
        if session.view.background_calls or session.view.waits or session.view.queued_turns:
            through = max(1, len(session.disk.events) - self.chance.randint(0, 5))
            fork = self._fork_of(session)
            if self.chance.random() < 0.5:
                self._copy(session, through, fork)
                self._newest = session
            else:
                self._copy(session, len(session.disk.events), inputs.Import())

    def shut_down(self):
        self.trace.append("a shutdown")
        self.round_all()
        self.draining = True
        for _ in range(self.chance.randint(0, 3)):
            self.finish_effect()
            self.round_all()
        for session in self.stored():
            if session.state or session.running:
                session.post(inputs.Suspend())
                self.round(session)
                session.hibernate()
        self.start(self._any_policy())

    def round_all(self):
        for session in list(self.sessions.values()):
            if session.backlog:
                self.round(session)

    def fork(self):
        """Forks from any event, also one in the middle of a commit. The original goes on."""
        original = self._any_session()
        through = self.chance.randint(1, len(original.disk.events))
        self._copy(original, through, self._fork_of(original))

    def _fork_of(self, session):
        return session.fork(may_configure=len(session.disk.events) % 3 > 0)

    def bring_in(self):
        """Starts a session from a history in any order."""
        if "default" not in self.policy.config.agents:
            return
        messages = []
        for role in self.chance.choices(["user", "assistant", "call"], k=self.chance.randint(1, 8)):
            text = self.chance.choice(["", self.word(), self.word() + " word" * 100])
            messages.append(pb.HistoryMessage(role=role.replace("call", "assistant"), text=text))
            if role == "call":
                messages[-1].tool_calls.add(id="a", name=configs.TOOLS[0])
                if self.chance.random() < 0.7:
                    messages.append(pb.HistoryMessage(role="tool", results=[{"call_id": "a"}]))
        (machine := Machine("tenant", "staged")).load(State())
        events = []
        for step in (self._create(), history.BringIn(history.tidy(messages), is_last=True)):
            decided = machine.rehearse(step, Facts(self.now_ms, self.policy))
            machine.confirm(decided)
            events += decided.events
        self._add(history.TakeUpHistory(), events)

    def move(self):
        """Imports an export, on a server that may have another config."""
        self.crash()
        original = self._any_session()
        self._copy(original, self.chance.choice(original.disk.commit_ends[-5:]), inputs.Import())

    def redact(self):
        """It is tried on a copy, since checkers remember what they have read."""
        original = self._any_session()
        events = original.disk.events[: self.chance.choice(original.disk.commit_ends[-10:])]
        if any(event.HasField("session_faulted") for event in events):
            return
        for _ in range(5):
            try:
                events = redaction.redacted(original, events, self.chance.randint(1, len(events)))
            except Fault as refusal:
                self.trace.append(refusal.failure)
        if events[-1].HasField("message_redacted"):
            self.trace += [f"a redacted copy of {original.id}", events[-1]]
            redaction.check_goes_on(self, events)

    def _copy(self, original, through, item):
        self.trace.append(f"a copy of {original.id} through {through}")
        self._add(item, original.disk.events[:through])


def _is_about_a_call(work):
    return work.kind == "tool_started" or bool(work.began.guard_started.call_id)
