"""Plays the files in scenarios/: these inputs give these answers, events and effects.

A line that begins with `>` is an input and has a round of its own. One that begins with `+` shares
the round of the line above. The indented lines are the output, and REWRITE_SCENARIOS=1 writes them
anew. An input is a Command in protobuf's text format, or else a method of `Stage` with its
arguments. `@name` before it chooses a session other than `main`. N is the position of the event
that began an effect. The clock begins at 1000 seconds.
"""

import contextlib
import copy
import os
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from google.protobuf import text_format

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config
from sojourn_server.config.providers import Provider
from sojourn_server.config.tools import PythonTool
from sojourn_server.core import inputs
from sojourn_server.core.authority import EVERY_SCOPE, Actor
from sojourn_server.core.calls.guards import Judgement
from sojourn_server.core.calls.questions import Ask
from sojourn_server.core.context.compaction import Summary
from sojourn_server.core.context.messages import message_of, role_of, text_of
from sojourn_server.core.effects import Failed
from sojourn_server.core.facts import Facts, Record
from sojourn_server.core.machine import Machine
from sojourn_server.core.own_tools import ASK_USER
from sojourn_server.core.policy import Policy, ToolRule
from sojourn_server.core.session.lifecycle import Original
from sojourn_server.core.session.spec import configured_spec
from sojourn_server.core.turn.failures import Refused
from sojourn_server.core.turn.replies import Reply
from sojourn_server.core.workflows.providers import Checked, Entered
from sojourn_server.errors import Fault, Outage
from tests.core import transcript
from tests.simulation.decisions import DECISIONS
from tests.simulation.disk import Disk
from tests.simulation.injection import Injected, intercepted

SCENARIOS = sorted((Path(__file__).parent / "scenarios").glob("*.txt"))
CLIENT = Actor("tenant", "client", frozenset(EVERY_SCOPE))


class Session:
    def __init__(self, session_id, history=()):
        self.id, self.disk = session_id, Disk()
        self.disk.append(history)
        self.restart()

    def restart(self):
        self.machine, self.running, self.streamed = Machine("tenant", self.id), {}, {}
        self.machine.load(self.disk.load())


def _settings(text):
    return tomllib.loads(f"settings = {text or '{}'}")["settings"]


def _verdict(text):
    verdict, _, reason = text.partition(" ")
    return pb.Verdict.Value(f"VERDICT_{verdict}"), reason


class Stage:
    """Each `on_NAME` method is an input. It returns what the machine is given, if anything."""

    def __init__(self):
        self.now_ms, self.agents, self.tools = 1_000_000, {}, {}
        self.sessions, self.names, self.output = {}, transcript.Names(), []
        self.culprits, self.tabs = frozenset(), {}
        self.bugs = contextlib.ExitStack()
        self.on_agent("default")

    def play(self, lines):
        items = []
        for line in lines:
            name, text = re.fullmatch(r"[>+] (?:@(\w+) )?(.*)", line).groups()
            self.session = self._session(self.names.expand(name or "main"))
            verb, _, rest = (text := self.names.expand(text)).partition(" ")
            if method := getattr(self, f"on_{verb}", None):
                items.append(method(rest))
            else:
                items.append(inputs.Submit(CLIENT, text_format.Parse(text, pb.Command())))
        if items := [item for item in items if item]:
            self._round(self.session, items)
        output, self.output = self.output, []
        return [part for line in output for part in transcript.wrapped(self.names.shorten(line))]

    def _session(self, session_id):
        return self.sessions.setdefault(session_id, Session(session_id))

    def _round(self, session, items):
        tools = dict.fromkeys(self.tools, PythonTool(python="never:imported"))
        config = Config(providers={"main": Provider(api="demo")}, agents=self.agents, tools=tools)
        facts = Facts(self.now_ms, Policy(config, self.tools), partial_replies=session.streamed)
        facts.culprits, self.culprits = self.culprits, frozenset()
        facts.tabs, self.tabs = self.tabs, {}
        lookup = session.machine.lookup(items)
        session.disk.answer(lookup, facts, lambda path: self.sessions[path[-1]].disk)
        session.disk.find_tails(lookup, facts, "", session.machine.state, {})
        decided = session.machine.decide(items, facts)
        session.disk.commit(decided)
        session.machine.confirm(decided)
        session.running |= decided.start
        self.output += transcript.lines(decided)
        return dict(decided.answers)

    def _settle(self, text, outcome):
        began, _, rest = text.partition(" ")
        return inputs.Settle(int(began), outcome(rest))

    def on_agent(self, text):
        """agent NAME {settings in TOML}"""
        name, _, settings = text.partition(" ")
        usual = {"model": "main:model", "tools": list(self.tools)}
        self.agents[name] = Agent(**usual | _settings(settings))

    def on_tool(self, text):
        """tool NAME {the fields of its ToolRule}: every agent so far gets it."""
        name, _, settings = text.partition(" ")
        definition = pb.ToolDefinition(name=name, parameters_json='{"type":"object"}')
        rule = ToolRule(definition, source=name, **_settings(settings))
        self.tools[name] = ASK_USER if name == ASK_USER.source else rule
        for key, agent in self.agents.items():
            self.agents[key] = msgspec.structs.replace(agent, tools=tuple(self.tools))

    def on_create(self, text):
        """create AgentSpec"""
        return inputs.Create(pb.CreateSessionRequest(agent=text_format.Parse(text, pb.AgentSpec())))

    def on_workflow(self, text):
        """workflow StepDefinition: a workflow of this one step, which the default agent takes."""
        step = text_format.Parse(text, pb.StepDefinition(participant="p"))
        participants = {"p": configured_spec("default", self.agents["default"])}
        definition = pb.WorkflowDefinition(steps=[step], max_parallel=1, participants=participants)
        pins = [pb.Pin(provider=check, participant="p") for check in step.checks]
        return inputs.OpenWorkflow(CLIENT, pb.StartWorkflowRequest(), definition, pins)

    def on_streamed(self, text):
        """streamed N TEXT: clients have seen this much of a reply."""
        began, _, seen = text.partition(" ")
        self.session.streamed[int(began)] = SimpleNamespace(text=seen, reasoning="")

    def on_reply(self, text, verdict=pb.VERDICT_ALLOW):
        """reply N AssistantMessage"""
        message = pb.AssistantMessage(finish_reason=pb.FINISH_REASON_STOP)
        judgement = Judgement(verdict, "a guard doubts it")
        return self._settle(text, lambda said: Reply(text_format.Merge(said, message), judgement))

    def on_doubted(self, text):
        """doubted N AssistantMessage: a reply for which an output guard wants a review."""
        return self.on_reply(text, pb.VERDICT_REVIEW)

    def on_calls(self, text):
        """calls N TOOL [JSON]: a reply that is one call."""
        began, name, arguments, *_ = *text.split(" ", 2), "{}"
        call = pb.ToolCall(name=name, arguments_json=arguments)
        return inputs.Settle(int(began), Reply(pb.AssistantMessage(tool_calls=[call])))

    def on_result(self, text):
        """result N CONTENT"""
        outcome = pb.TOOL_OUTCOME_SUCCEEDED
        return self._settle(text, lambda content: pb.ToolResult(outcome=outcome, content=content))

    def on_worker(self, text):
        """worker ID WorkerMessage: each worker's tool is a section of its own."""
        worker_id, _, rest = text.partition(" ")
        message = text_format.Parse(rest, pb.WorkerMessage())
        message.worker_id = worker_id
        return inputs.delivered(pb.DeliverRequest(worker=message))

    def on_ask(self, text):
        """ask N NUMBER TEXT: a running tool puts its first, second or later question."""
        began, number, question = text.split(" ", 2)
        return Ask(int(began), int(number), pb.QuestionWait(text=question))

    def on_verdict(self, text):
        """verdict N ALLOW|REVIEW|BLOCK [REASON]: a guard's."""
        return self._settle(text, lambda rest: Judgement(*_verdict(rest)))

    def on_entered(self, text):
        """entered N: a step's checks have taken on an attempt."""
        return self._settle(text, lambda _: Entered("{}", []))

    def on_checked(self, text):
        """checked N ALLOW|REVIEW|BLOCK [REASON]"""
        return self._settle(text, lambda rest: Checked(*_verdict(rest)))

    def on_failed(self, text):
        """failed N MESSAGE"""
        return self._settle(text, lambda message: Failed(pb.Failure(message=message)))

    def on_down(self, text):
        """down N [SECONDS]: the provider is down, and may say when to ask again."""

        def outcome(seconds):
            delay = {"seconds": int(seconds)} if seconds else None
            return Failed(pb.Failure(message="503", retry_delay=delay), outage=Outage.DOWN)

        return self._settle(text, outcome)

    def on_refused(self, text):
        """refused N PART|WHOLE SEQ...: the request was taken without so much of these messages."""

        def outcome(rest):
            extent, *seqs = rest.split()
            probe = Record(1, self.now_ms, "", "", "probe", pb.Usage(input_tokens=40))
            self.tabs = {
                int(text.split()[0]): SimpleNamespace(records=lambda: [probe], requests=tuple)
            }
            extent = pb.Withdrawal.Value(f"WITHDRAWAL_{extent}")
            return Refused(pb.Failure(message="400"), list(map(int, seqs)), extent)

        return self._settle(text, outcome)

    def on_context(self, text):
        """context N: prints what this model call is sent."""
        for seq, message in self._shown(self.session.running[int(text)]).items():
            self.output.append(f"{seq} {role_of(message)}: {text_of(message)}")

    def _shown(self, effect):
        events, selection = self.session.disk.events, effect.selection
        return selection.shown([message_of(events[seq - 1]) for seq in selection.seqs])[0]

    def on_overflow(self, text):
        """overflow N: the provider says that the context is too large."""
        return self._settle(text, lambda _: Failed(pb.Failure(), overflow=True))

    def on_summary(self, text):
        """summary N TEXT"""
        effect = self.session.running[int(text.split()[0])]
        cut = effect.cut(self._shown(effect))
        return self._settle(text, lambda notes: Summary(notes, cut))

    def on_deliver(self, text):
        """deliver N: the other session takes the message, and the sender hears of that."""
        answer = self._arrive(text)
        self.output.append(f"in {self.session.id}:")
        outcome = Failed(answer.failure) if isinstance(answer, Fault) else answer or pb.Ack()
        return inputs.Settle(int(text), outcome)

    def on_resend(self, text):
        """resend N: a copy of the message arrives, and the sender hears nothing of it."""
        self._arrive(text)

    def _arrive(self, began):
        request = copy.deepcopy(self.session.running[int(began)].request)
        self.output.append(f"in {request.session_id}:")
        item = inputs.delivered(request)
        return self._round(self._session(request.session_id), [item]).get(item)

    def on_after(self, text):
        """after SECONDS"""
        self.now_ms += int(text) * 1000
        return inputs.Tick()

    def on_crash(self, text):
        """crash [SUBJECT]: the server dies, by the fault of that work, and wakes the session."""
        self.session.restart()
        self.culprits = frozenset([text] if text else [])
        return inputs.Wake()

    def on_fork(self, text):
        """fork SESSION SEQ: this session begins as a copy."""
        original, through = text.split()
        self._copy(self.sessions[original].disk.events[: int(through)])
        present = Original(self.sessions[original].disk.load(), may_configure=True)
        return inputs.Fork(pb.ForkSessionRequest(session_id=original), present)

    def on_import(self, text):
        """import SESSION: this session begins as its export."""
        self._copy(self.sessions[text].disk.events)
        return inputs.Import()

    def _copy(self, history):
        self.session = self.sessions[self.session.id] = Session(self.session.id, history)

    def on_break(self, text):
        """break DECISION: it raises from now on."""

        def broken(*args, **kwargs):
            raise Injected(text)

        self.bugs.enter_context(intercepted(DECISIONS[text], broken))

    def on_mend(self, text):
        self.bugs.close()


def played(text):
    stage, written, pending = Stage(), [], []
    with stage.bugs:
        for line in [*text.splitlines(), ""]:
            if not line.startswith("+"):
                written += stage.play(pending)
                pending = []
            if line.startswith((">", "+")):
                pending.append(line)
            if not line.startswith(" "):
                written.append(line)
    return "\n".join(written)


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    output = played(path.read_text())
    if os.environ.get("REWRITE_SCENARIOS"):
        path.write_text(output)
    assert output == path.read_text()


def test_a_move_that_never_stops_is_undone_and_the_session_goes_on():
    stage = Stage()
    stage.play(["> create"])

    def forever(real, draft):
        draft.emit(pb.AnchorSet(label="again"))

    with intercepted(DECISIONS["turn.progress.advance_turn"], forever):
        output = stage.play(['> send { input { text: "Hello" } }'])
    kinds = [event.WhichOneof("kind") for event in stage.session.disk.events]
    assert kinds == ["session_created", "turn_queued", "session_faulted", "turn_finished"]
    assert any("still emitted" in line for line in output)
    assert "ModelCall" in stage.play(['> send { input { text: "Again" } }'])[-1]
