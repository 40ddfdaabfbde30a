"""The actors behind effects: a model, tools, guards and planners, each right or wrong at random."""

import json

from sojourn import v1 as pb
from sojourn_server.core.calls.guards import Judgement
from sojourn_server.core.context.messages import estimate
from sojourn_server.core.effects import Failed
from sojourn_server.core.loops.planners import AskModelPlanner
from sojourn_server.core.turn.replies import Reply
from sojourn_server.core.units import timestamp
from tests.simulation.configs import (
    AGENTS,
    CLIENT_TOOLS,
    MCP_TOOL,
    TIGHT,
    TOOLS,
    WORKER_TOOLS,
    WORKFLOW,
    WORKFLOW_INPUT,
)
from tests.simulation.models import POISON, UNFINISHED, is_poisoned, shown
from tests.simulation.providers import RUNNERS

UNGUARDED = "UNGUARDED"  # marks the model's words that no guard has allowed
SIGNAL_KEYS = ("red", "green")
_ARGUMENTS = ['{"n": 1}'] * 8 + ['{"n":1.0}', '{"n": 2}', '{"n": "x"}', '{"n": ', ""]
_VERDICTS = [pb.VERDICT_ALLOW] * 4 + [pb.VERDICT_REVIEW] * 2 + [pb.VERDICT_BLOCK]
# How often effects fail and the model calls tools, so that each kind of run gets far.
_RATES = {
    "plain": ([0.03, 0.1, 0.1, 0.8], [0.2, 0.6, 0.8]),
    "summaries": ([0.03, 0.1], [0, 0.2, 0.6]),
    "delegation": ([0.03, 0.1], [0.6, 0.8]),
    "failing loops": ([0.9], [0]),
    "cut calls": ([0], [0.9]),
    "relayed delegation": ([0], [0.9]),
    **dict.fromkeys(TIGHT, ([0, 0.03], [0.6, 0.8])),
    "workflows": ([0, 0.1], [0, 0, 0.3]),
    "delegation and workflows": ([0.03, 0.1, 0.5], [0.3, 0.6]),
    "workers": ([0, 0.03], [0.8]),
    "questions": ([0, 0.03], [0.8]),
    "background": ([0, 0, 0.3], [0.6, 0.8]),
    "background delegation": ([0, 0.1], [0.6, 0.8]),
}
_FAVOURITES = {
    "relayed delegation": (*AGENTS, *CLIENT_TOOLS * 2),
    **dict.fromkeys(TIGHT, AGENTS * 3),
    "cut calls": (MCP_TOOL,) * 2,
    "workers": WORKER_TOOLS * 3,
    "questions": ("ask_user", *TOOLS[:3] * 2),
    "background": TOOLS,
}


class Runners:
    def __init__(self, world, kind):
        self._world, self._chance = world, world.chance
        self.failure_rate, self.call_rate = map(world.chance.choice, _RATES[kind])
        self.repeat_rate = world.chance.choice([0, 0.8])
        self._calls = []
        # These calls wait for others, which would keep most other runs from getting far.
        waits = world.is_about_calls or world.chance.random() < 0.2
        self._shunned = () if waits else (*WORKER_TOOLS, "ask_user")

    def heal(self):
        self.failure_rate = self.call_rate = 0

    def stream(self, work):
        visible = work.kind == "reply_started" and not (_guarded(work) or work.hidden)
        if visible and not is_poisoned(shown(work).values()):
            work.text += self._world.word()
        if work.kind in ("reply_started", "compaction_started") and not work.under_way:
            work.under_way = self._world.record("reply", output_tokens=1, estimated_tokens=1)

    def outcome(self, work):
        if type(work.effect) in RUNNERS:
            return self._world.providers.outcome(work.effect)
        models = self._world.models
        asks_a_model = work.kind == "reply_started" or isinstance(work.effect, AskModelPlanner)
        if asks_a_model and (error := models.outage()):
            work.text = ""  # Clients are told to forget it.
            models.waste()
            return Failed.of(error)
        fallible = work.kind not in ("tool_started", "guard_started")
        if self._chance.random() < self.failure_rate * (1 if fallible else 0.1):
            if fallible:
                models.waste()
            return Failed(pb.Failure(reason="BROKEN", message="it failed"))
        return getattr(self, f"_{work.kind}")(work)

    def _reply_started(self, work):
        chance, models = self._chance, self._world.models
        if refusal := models.refusal(work):
            work.text = ""
            return refusal
        if not work.text and chance.random() < self.failure_rate:
            return models.overflow(work)
        text = chance.choice(['{"n": 1}', '{"n": 1}', self._world.word(), "word " * 80])
        reply = models.spoil(pb.AssistantMessage(text=text, finish_reason=pb.FINISH_REASON_STOP))
        reply.text, reply.model = work.text + reply.text, work.effect.prompt.profile.model
        if chance.random() < 0.7:
            size = sum(map(estimate, shown(work).values()))
            work.under_way = None
            reply.usage.CopyFrom(self._world.charge("reply", input_tokens=size, output_tokens=10))
        if reply.finish_reason == pb.FINISH_REASON_REFUSED:
            reply.text = "" if _guarded(work) else reply.text
            return models.refusing(work, reply)
        judgement = self._guard_started(work) if _guarded(work) else Judgement()
        if judgement.verdict != pb.VERDICT_ALLOW:
            reply.text = UNGUARDED + self._world.word() + reply.text
        if chance.random() < self.call_rate:
            if not self._calls or chance.random() >= self.repeat_rate:
                self._calls = [self._call(work) for _ in range(chance.choice([1, 1, 2, 4]))]
            reply.tool_calls.extend(self._calls)
            if reply.finish_reason == pb.FINISH_REASON_STOP:
                reply.finish_reason = pb.FINISH_REASON_TOOL_CALLS
            else:
                reply.tool_calls[-1].incomplete = True
        models.waste()
        return Reply(reply, judgement)

    def _call(self, work):
        chance = self._chance
        offered = [tool.name for tool in work.effect.prompt.tools]
        rare = (
            (*AGENTS * 2, *CLIENT_TOOLS, "handoff")
            if "handoff" in offered
            else ("stop_loop", MCP_TOOL)
        )
        rare = _FAVOURITES.get(self._world.kind, rare)
        favourites = [name for name in (*rare, WORKFLOW) if name in offered]
        names = [*offered * 4, *favourites * 12, *TOOLS, *CLIENT_TOOLS, "?"]
        name = chance.choice([name for name in names if name not in self._shunned])
        if name in AGENTS:
            arguments = f'{{"task": "{self._world.word()}"}}'
        elif name == WORKFLOW:
            arguments = WORKFLOW_INPUT
        elif name == "ask_user":
            arguments = '{"question": "Which?", "choices": ["this", "that"]}'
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
        guarded = self._world.policy.config.agents[work.disk.agent_name()].output_guards
        return self._world.models.summary(work, UNGUARDED if guarded else "notes")

    def _loop_plan_started(self, work):
        chance = self._chance
        self._world.charge("planner", output_tokens=5)
        if isinstance(work.effect, AskModelPlanner):
            stop, delay = chance.random() < 0.15, chance.choice([60, 60, 60, 1])
            said = {"stop": stop, "delay_seconds": None if stop else delay, "reason": "planned"}
            reply = pb.AssistantMessage(text="{}", finish_reason=pb.FINISH_REASON_STOP)
            if self._world.models.spoil(reply).finish_reason != pb.FINISH_REASON_STOP:
                said["reason"] = UNFINISHED
            reply.text = reply.text.replace("{}", json.dumps(said))
            return work.effect.read(reply, self._world.now_ms)
        plan = pb.Plan(reason="planned", stop=chance.random() < 0.15)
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
