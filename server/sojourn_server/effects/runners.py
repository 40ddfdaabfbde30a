"""Gives each kind of effect its runner, and each runner what it works with."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from operator import attrgetter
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
from sojourn_server.effects.scene import Scene
from sojourn_server.providers import Bindings
from sojourn_server.store import Store

_models, _code = attrgetter("generation.models"), attrgetter("generation.code")
_Runner = Callable[[Any, Scene], Awaitable[object]]
Runners = Mapping[type[Effect], _Runner]
"""A runner returns the effect's outcome, or raises a Fault to fail it."""


def runners(store: Store, bindings: Bindings) -> Runners:
    return {
        ModelCall: _given(model.reply, _models, _code),
        RunTool: _given(partial(tool.run, store), _code),
        JudgeMessage: _given(guards.judge_message, _code),
        JudgeCall: _given(guards.judge_call, _code),
        Summarise: _given(summary.summarise, _models),
        AskPlanner: _given(planners.ask_function, _code),
        AskModelPlanner: _given(planners.ask_model, _models),
        Deliver: partial(messages.deliver, store, bindings),
        EnterAttempt: partial(providers.enter, bindings),
        CheckAnswer: partial(providers.check, bindings),
    }


def _given(run: Callable[..., Awaitable[object]], *parts: Callable[[Scene], object]) -> _Runner:
    """Passes a runner these parts of its effect's generation first."""
    return lambda effect, scene: run(*[part(scene) for part in parts], effect, scene)
