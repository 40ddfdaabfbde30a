"""The table of transitions: one function for each kind of event, named after it."""

from collections.abc import Callable
from typing import Any, TypeVar

from sojourn import v1 as pb
from sojourn_server.core.state import State
from sojourn_server.core.units import add_usage

Transition = Callable[[State, pb.Event, Any], None]
_T = TypeVar("_T", bound=Transition)

TRANSITIONS: dict[str, Transition] = {}


def transition(function: _T) -> _T:
    TRANSITIONS[function.__name__] = function
    return function


def begin_step(state: State, event: pb.Event) -> int:
    """A step that belongs to the active turn, and is dropped when that ends or recovers."""
    assert event.turn == state.turn.number, "a step outside the active turn"
    return begin_lasting_step(state, event)


def begin_lasting_step(state: State, event: pb.Event) -> int:
    """One that is safe to repeat, and so outlives turns and crashes."""
    state.steps[event.seq] = event
    return event.seq


def end_step(state: State, step: int) -> int:
    """Returns 0, for the field that named the step."""
    state.steps.pop(step, None)
    return 0


def spend(state: State, event: pb.Event, usage: pb.Usage) -> None:
    state.usage = add_usage(state.usage, usage)
    if event.turn:
        state.turn.usage = add_usage(state.turn.usage, usage)
