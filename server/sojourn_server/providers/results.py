"""What providers answer with."""

from dataclasses import dataclass, field
from typing import Any

from sojourn import v1 as pb


@dataclass(frozen=True, slots=True)
class Pass:
    usage: pb.Usage | None = field(default=None, kw_only=True)
    """What the judgement cost. It is added to the instance's usage."""


@dataclass(frozen=True, slots=True)
class Fail:
    feedback: str
    """The participant is shown this in its next attempt."""
    usage: pb.Usage | None = field(default=None, kw_only=True)


@dataclass(frozen=True, slots=True)
class Ask:
    """A person is to decide, through a review."""

    question: str


@dataclass(frozen=True, slots=True)
class Value:
    value: Any
    """Anything that JSON can hold."""
    detail: str = ""
    """Where it came from. It is recorded as the citation."""
    immutable: bool = False
    """Later attempts reuse an immutable value, and acquire a live one again."""


@dataclass(frozen=True, slots=True)
class Absent:
    """There is known to be no value. An optional input binds null; a required one fails."""

    detail: str = ""


@dataclass(frozen=True, slots=True)
class Unavailable:
    """No answer for now. The instance waits, and asks again."""

    reason: str
    usage: pb.Usage | None = field(default=None, kw_only=True)


Verdict = Pass | Fail | Ask | Unavailable | bool
Finding = Value | Absent | Unavailable


class ProviderUnavailable(Exception):
    """Not now: the instance waits. The message names the provider and says why."""

    def __init__(self, provider: str, message: str, usage: pb.Usage | None = None) -> None:
        super().__init__(message)
        self.provider = provider
        self.usage = usage


class ProviderRefused(Exception):
    """Not ever: the instance does not open, or the step fails."""


class Trouble(Exception):
    """Why a provider gave no answer, in words that need no exception's name before them."""

    def __init__(self, why: str, usage: pb.Usage | None = None) -> None:
        super().__init__(why)
        self.usage = usage
