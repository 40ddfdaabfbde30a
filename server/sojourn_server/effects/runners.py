"""Gives each kind of effect its runner, and each runner what it works with."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from sojourn_server.core.calls.dispatch import RunTool
from sojourn_server.core.calls.guards import JudgeCall, JudgeMessage
from sojourn_server.core.context.compaction import Summarise
from sojourn_server.core.delegation.exchange import Deliver
from sojourn_server.core.effects import Effect
from sojourn_server.core.loops.planners import AskModelPlanner, AskPlanner
from sojourn_server.core.turn.replies import ModelCall
from sojourn_server.core.workflows.providers import CheckAnswer, EnterAttempt
from sojourn_server.effects import guards, messages, model, planners, providers, summary, tool
from sojourn_server.effects.code import UserCode
from sojourn_server.effects.scene import Scene
from sojourn_server.models import Models
from sojourn_server.probes import Probes
from sojourn_server.providers import Bindings
from sojourn_server.store import Store

Runners = Mapping[type[Effect], Callable[[Any, Scene], Awaitable[object]]]
"""A runner returns the effect's outcome, or raises a Fault to fail it."""


def runners(
    store: Store, models: Models, probes: Probes, code: UserCode, bindings: Bindings
) -> Runners:
    return {
        ModelCall: partial(model.reply, models, probes, code),
        RunTool: partial(tool.run, store, code),
        JudgeMessage: partial(guards.judge_message, code),
        JudgeCall: partial(guards.judge_call, code),
        Summarise: partial(summary.summarise, models, probes),
        AskPlanner: partial(planners.ask_function, code),
        AskModelPlanner: partial(planners.ask_model, models, probes),
        Deliver: messages.deliver,
        EnterAttempt: partial(providers.enter, bindings),
        CheckAnswer: partial(providers.check, bindings),
    }
