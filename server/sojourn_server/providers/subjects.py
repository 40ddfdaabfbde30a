"""What providers are asked about."""

from dataclasses import dataclass
from typing import Any

from sojourn_server.tools import Context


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
    """The step's bound inputs. The evidence is missing from them while it is being acquired."""
    context: Context


@dataclass(frozen=True, slots=True)
class Answer:
    value: Any
    """Text, or the parsed JSON where there is an output schema."""
    assignment: Assignment
