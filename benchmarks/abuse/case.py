"""The table of cases. A case is a function whose docstring names the input, and whose result says
what the abuser got. It runs in a process of its own: `python -m benchmarks.abuse.abuser`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks.abuse.caller import Caller
from benchmarks.script import Script

BEGUN = "begun"
Abuse = Callable[[Caller], Awaitable[str]]


@dataclass(frozen=True)
class Case:
    abuse: Abuse
    sections: str = ""
    """What the server's config needs besides the usual."""
    agent: str = "small"
    script: Script | None = None
    """The bystander's agent and replies, where it must share a provider or a tool."""
    settings: str = ""
    """Top-level keys of the config."""


CASES: dict[str, Case] = {}


def case(
    sections: str = "", agent: str = "small", script: Script | None = None, settings: str = ""
) -> Callable[[Abuse], Abuse]:
    def enter(abuse: Abuse) -> Abuse:
        CASES[abuse.__name__] = Case(abuse, sections, agent, script, settings)
        return abuse

    return enter


def begin() -> None:
    """Ends a case's preparation. The bystander's turns until now are not held against it."""
    print(BEGUN, flush=True)
