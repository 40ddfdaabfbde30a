"""Folds events into the state, by the table of transitions.

Each kind of event has one transition: a function named after it, most often in a `fold.py`.
A transition never decides and never looks at the config, so a journal always gives one state.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from sojourn import v1 as pb
from sojourn_server.core import sent
from sojourn_server.core.state import State
from sojourn_server.core.units import add_usage, copied, millis

Transition = Callable[[State, pb.Event, Any], None]
_T = TypeVar("_T", bound=Transition)

TRANSITIONS: dict[str, Transition] = {}
_AFTER_DOWNTIME = ("turn_recovered", "session_imported", "session_forked")
# These are no use of the session, so they do not put off its expiry.
_REMARKS = ("annotated", "feedback_given", "message_redacted", "owner_set", "agent_updated")
ACTIVITY = frozenset(
    {"session_created", "session_forked", "turn_queued", "turn_steered", "turn_finished"}
)
# Two kinds of event hold their cost in one of their parts.
_PAYING_PART = {"reply_held": "reply", "loop_planned": "plan"}


def kinds_with(field: str) -> frozenset[str]:
    """The kinds of event that have this field."""
    kinds = pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields
    return frozenset(
        k.name for k in kinds if k.message_type and field in k.message_type.fields_by_name
    )


_WITH_COST = kinds_with("usage") | _PAYING_PART.keys()


def transition(function: _T) -> _T:
    TRANSITIONS[function.__name__] = function
    return function


def apply(state: State, event: pb.Event) -> pb.Usage | None:
    """Folds one event, and gives what it cost. Budgets, quotas and metrics all count this."""
    kind = event.WhichOneof("kind")
    assert kind is not None, "an event of an unknown kind"
    assert event.seq == state.last_seq + 1, "a gap in the journal"
    state.last_seq = event.seq
    state.updated_ms = time_ms = millis(event.time)
    # Time counts from the latest yet seen, since a clock may step back and be put right.
    if time_ms > state.latest_ms and kind not in _REMARKS:
        if kind not in _AFTER_DOWNTIME and state.turn_is_timed:
            state.turn.active_ms += time_ms - state.latest_ms
        state.latest_ms = time_ms
    if kind in ACTIVITY:
        state.activity_ms = state.latest_ms
    if event.requests:
        state.request_setup = sent.latest_setup(event.requests) or state.request_setup
    body = getattr(event, kind)
    if cost := _cost(state, kind, body) if kind in _WITH_COST else None:
        spend(state, event, cost)
    TRANSITIONS[kind](state, event, body)
    if event.HasField("outset"):
        state.outset = copied(event.outset)
    return cost


def _cost(state: State, kind: str, body: Any) -> pb.Usage | None:
    if kind == "assistant_message" and state.turn.held is not None:
        # A reviewer has let this reply through, and it was counted when it was held.
        return None
    payer = getattr(body, _PAYING_PART[kind]) if kind in _PAYING_PART else body
    return payer.usage if payer.HasField("usage") else None


def spend(state: State, event: pb.Event, usage: pb.Usage) -> None:
    state.usage = add_usage(state.usage, usage)
    if event.turn:
        state.turn.usage = add_usage(state.turn.usage, usage)


def begin_effect(state: State, event: pb.Event) -> int:
    """Begins an effect of the active turn. It is dropped when that turn ends or recovers."""
    assert event.turn == state.turn.number, "an effect outside the active turn"
    return begin_lasting_effect(state, event)


def begin_lasting_effect(state: State, event: pb.Event) -> int:
    """Begins an effect that is safe to repeat, and so outlives turns and crashes."""
    state.effects[event.seq] = event
    return event.seq


def end_effect(state: State, began: int) -> int:
    """Returns 0, to be stored in the field that named the effect."""
    state.effects.pop(began, None)
    return 0


def end_in_outage(state: State, began: int) -> int:
    """Ends an effect whose provider was down. Its time does not count as the turn's work."""
    if (event := state.effects.get(began)) and event.turn:
        spent_ms = max(0, state.latest_ms - millis(event.time))
        state.turn.active_ms = max(0, state.turn.active_ms - spent_ms)
    return end_effect(state, began)
