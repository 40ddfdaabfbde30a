"""What users' tools, guards, planners and providers take and return."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sojourn import v1 as pb
from sojourn.context import Context as Context
from sojourn.durations import Duration


@dataclass(frozen=True, slots=True)
class Block:
    """A guard's refusal. A guard that allows returns None."""

    reason: str


@dataclass(frozen=True, slots=True)
class Review:
    """A guard's request that a person decide."""

    reason: str


@dataclass(frozen=True, slots=True)
class Iteration:
    """What a planner is told of the iteration that has just ended."""

    number: int
    input: str
    result: pb.TurnResult
    state: Any
    """What the planner last handed itself, or None."""
    wake: pb.Wake
    limits: pb.LoopLimits
    usage: pb.Usage
    """What the loop has cost so far."""
    active_time: timedelta
    previous_plan: pb.Plan | None


@dataclass(frozen=True, slots=True)
class Plan:
    """A planner's answer: stop, or wait for a delay, a signal, or whichever comes first."""

    reason: str
    stop: bool = False
    failed: bool = False
    output: Any = None
    delay: Duration | None = None
    signal: str = ""
    next_input: str | None = None
    state: Any = None
    """Any JSON value, handed back next time. None keeps the one before."""
    usage: pb.Usage | None = None
    """What planning cost. It counts for the loop, the session's budget and the ledger."""


@dataclass(frozen=True, slots=True)
class Assignment:
    """One attempt at one step."""

    workflow: str
    step: str
    participant: str
    attempt: int
    task: str
    input: Any
    """The workflow's own input."""
    inputs: dict[str, Any]
    """The step's bound inputs. While evidence is being acquired, all but the evidence."""
    context: Context
    index: int | None = None
    """Where the step has `for_each`, the place of this item in the list."""
    acquiring: tuple[str, ...] = ()
    """For an evidence provider, the names of the inputs that its value is for."""


@dataclass(frozen=True, slots=True)
class Answer:
    value: Any
    """Text, or the parsed JSON where there is an output schema."""
    assignment: Assignment
    recorded: Any = None
    """The value of the `Record` that this check's `admit` gave for this attempt."""
