"""The table of effects. An effect is work outside the core, such as a model call or a tool's run.

One event begins an effect, and it stays in `State.effects`, under that event's position, until
another event ends it. After each commit the driver starts the effects that are new there and
stops those that have gone. So an effect's start is durable before it runs, a cancel needs no code
of its own, and an outcome that comes late finds no effect and is dropped.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.errors import Fault, Outage


class Effect:
    """What is to be done, as a value. It holds all that it needs, since the state will move on."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Failed:
    """The outcome of an effect that could not do its work."""

    failure: pb.Failure
    content_at_fault: bool = False
    """Whether a model would refuse the same context again."""
    overflow: bool = False
    window: int = 0
    outage: Outage | None = None

    @staticmethod
    def of(fault: Fault) -> "Failed":
        return Failed(fault.failure, outage=fault.outage)


@dataclass(frozen=True, slots=True)
class EffectKind:
    """Each function takes the draft and the event that began the effect."""

    plan: Callable[[Draft, pb.Event], Effect]
    """Says what is to be done. It may raise a Fault, which fails the effect at once."""
    settle: Callable[[Draft, pb.Event, Any], None]
    """Emits what follows from the outcome, which must end the effect."""
    fail: Callable[[Draft, pb.Event, Failed], None]
    after_crash: Callable[[Draft, pb.Event], None] | None = None
    """For a lasting effect that must not simply start again."""


EFFECTS: dict[str | None, EffectKind] = {}
"""By the kind of event that begins each."""


def kind_of(began: pb.Event) -> EffectKind:
    return EFFECTS[began.WhichOneof("kind")]


def plan_new(draft: Draft, running: Container[int]) -> None:
    """Plans the effects that are not running yet. It stops at the first that cannot be planned."""
    draft.planned, draft.planned_requests = {}, {}
    for seq, began in draft.state.effects.items():
        if seq not in running:
            try:
                draft.planned[seq] = kind_of(began).plan(draft, began)
            except Fault as fault:
                settle(draft, seq, Failed(fault.failure))
                return
            if (foresee := draft.facts.first_request) and (first := foresee(draft.planned[seq])):
                draft.planned_requests[seq] = first


def settle(draft: Draft, seq: int, outcome: object) -> None:
    """Ends an effect. If a steer or a cancel has ended it already, this does nothing."""
    if (began := draft.state.effects.get(seq)) is None:
        return
    if isinstance(outcome, Failed):
        kind_of(began).fail(draft, began, outcome)
    else:
        kind_of(began).settle(draft, began, outcome)
    assert seq not in draft.state.effects, "an outcome left its effect open"
