"""The actors behind effects: a model, tools, guards and planners, each right or wrong at random."""

import json

from sojourn import v1 as pb
from sojourn_server.core.calls.guards import Judgement
from sojourn_server.core.context.compaction import Summary
from sojourn_server.core.context.messages import estimate, message_of, text_of
from sojourn_server.core.effects import Failed
from sojourn_server.core.loops.planners import AskModelPlanner
from sojourn_server.core.turn.replies import Reply
from sojourn_server.core.units import timestamp
from tests.simulation.configs import AGENTS, CLIENT_TOOLS, MCP_TOOL, TOOLS
from tests.simulation.providers import RUNNERS

POISON = "POISON"  # the provider refuses every request that holds it
UNGUARDED = "UNGUARDED"  # marks the model's words that no guard has allowed
SIGNAL_KEYS = ("red", "green")
_ARGUMENTS = ['{"n": 1}'] * 8 + ['{"n":1.0}', '{"n": 2}', '{"n": "x"}', '{"n": ', ""]
_VERDICTS = [pb.VERDICT_ALLOW] * 4 + [pb.VERDICT_REVIEW] * 2 + [pb.VERDICT_BLOCK]
# How often effects fail and the model calls tools, so that each kind of run gets far.
_RATES = {
    "plain": ([0.03, 0.1, 0.1, 0.8], [0.2, 0.6, 0.8]),
    "delegation": ([0.03, 0.1], [0.6, 0.8]),
    "failing loops": ([0.9], [0]),
    "cut calls": ([0], [0.9]),
    "relayed delegation": ([0], [0.9]),
    "workflows": ([0, 0.1], [0, 0, 0.3]),
    "delegation and workflows": ([0.03, 0.1, 0.5], [0.3, 0.6]),
}


def _failed(reason, **details):
    return Failed(pb.Failure(reason=reason, message="it failed"), **details)


def shown(work):
    """By position, the messages that a model call or a summary is sent."""
    selection, events = work.effect.selection, work.disk.events
    return selection.shown([message_of(events[seq - 1]) for seq in selection.seqs])[0]


class Workers:
    def __init__(self, world, kind):
        self._world, self._chance = world, world.chance
        self.failure_rate, self.call_rate = map(world.chance.choice, _RATES[kind])
        self.repeat_rate = world.chance.choice([0, 0.8])
        self._calls = []

    def heal(self):
        self.failure_rate = self.call_rate = 0

    def stream(self, work):
        if work.kind == "reply_started" and not (_guarded(work) or work.hidden or _poisoned(work)):
            work.text += self._world.word()

    def outcome(self, work):
        if type(work.effect) in RUNNERS:
            return self._world.providers.outcome(work.effect)
        if work.kind == "reply_started" and _poisoned(work):
            return _failed("REJECTED", content_at_fault=True)
        fallible = work.kind not in ("tool_started", "guard_started")
        if self._chance.random() < self.failure_rate * (1 if fallible else 0.1):
            return _failed("BROKEN")
        return getattr(self, f"_{work.kind}")(work)

    def _reply_started(self, work):
        chance = self._chance
        if not work.text and chance.random() < self.failure_rate:
            window = chance.choice([0, 500])
            return _failed("OVERFLOW", content_at_fault=True, overflow=True, window=window)
        judgement = self._guard_started(work) if _guarded(work) else Judgement()
        mark = "" if judgement.verdict == pb.VERDICT_ALLOW else UNGUARDED + self._world.word()
        text = work.text + chance.choice(["", '{"n": 1}', self._world.word(), "word " * 80])
        reply = pb.AssistantMessage(text=mark + text, finish_reason=pb.FINISH_REASON_STOP)
        if chance.random() < 0.7:
            reply.usage.input_tokens = sum(map(estimate, shown(work).values()))
            reply.usage.output_tokens = 10
        if chance.random() < self.call_rate:
            reply.finish_reason = pb.FINISH_REASON_TOOL_CALLS
            if not self._calls or chance.random() >= self.repeat_rate:
                self._calls = [self._call(work) for _ in range(chance.choice([1, 1, 2, 4]))]
            reply.tool_calls.extend(self._calls)
        return Reply(reply, judgement)

    def _call(self, work):
        chance = self._chance
        offered = [tool.name for tool in work.effect.prompt.tools]
        rare = (
            (*AGENTS * 2, *CLIENT_TOOLS, "handoff")
            if "handoff" in offered
            else ("stop_loop", MCP_TOOL)
        )
        if self._world.kind == "relayed delegation":
            rare = (*AGENTS, *CLIENT_TOOLS)
        favourites = [name for name in rare if name in offered]
        name = chance.choice([*offered * 4, *favourites * 12, *TOOLS, *CLIENT_TOOLS, "?"])
        if name in AGENTS:
            arguments = f'{{"task": "{self._world.word()}"}}'
        elif name == "handoff":
            arguments = f'{{"agent": "{chance.choice(AGENTS)}"}}'
        else:
            arguments = '{"reason": "done"}' if name == "stop_loop" else chance.choice(_ARGUMENTS)
        incomplete = chance.random() < 0.03
        return pb.ToolCall(id="same", name=name, arguments_json=arguments, incomplete=incomplete)

    def _tool_started(self, work):
        content = self._chance.choice(["done"] * 20 + ["", "x" * 600 + POISON, "é" * 17_000])
        outcomes = [pb.TOOL_OUTCOME_SUCCEEDED] * 4 + [pb.TOOL_OUTCOME_FAILED]
        outcome = self._chance.choice([*outcomes, pb.TOOL_OUTCOME_UNKNOWN])
        return pb.ToolResult(outcome=outcome, content=content)

    def _guard_started(self, work):
        return Judgement(self._chance.choice(_VERDICTS), "the guard's reason")

    def _compaction_started(self, work):
        if isinstance(cut := work.effect.cut(shown(work)), Failed):
            return cut
        guarded = self._world.policy.config.agents[work.disk.agent_name()].output_guards
        return Summary(UNGUARDED if guarded else "notes", cut, pb.Usage(output_tokens=5))

    def _loop_plan_started(self, work):
        chance = self._chance
        if isinstance(work.effect, AskModelPlanner):
            stop, delay = chance.random() < 0.15, chance.choice([60, 60, 60, 1])
            said = {"stop": stop, "delay_seconds": None if stop else delay, "reason": "planned"}
            reply = pb.AssistantMessage(text=json.dumps(said), usage={"output_tokens": 5})
            return work.effect.read(reply, self._world.now_ms)
        plan = pb.Plan(reason="planned", stop=chance.random() < 0.15, usage={"output_tokens": 5})
        if chance.random() < 0.6:
            plan.due_time.CopyFrom(timestamp(self._world.now_ms + chance.choice([1, 60_000])))
        if chance.random() < 0.5:
            plan.signal_key = chance.choice(SIGNAL_KEYS)
        if chance.random() < 0.2:
            plan.next_input.text = "go on"
        return plan


def _guarded(work):
    """No agent here has context providers, so only output guards need a context."""
    return work.effect.context is not None


def _poisoned(work):
    return any(POISON in text_of(message) for message in shown(work).values())
