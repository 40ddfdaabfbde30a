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
class Record:
    """What a check requires of an attempt. It is written in the commit that opens the attempt."""

    value: Any
    """Anything that JSON can hold."""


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
    """The provider has no answer for now, so the instance waits and asks again."""

    reason: str
    usage: pb.Usage | None = field(default=None, kw_only=True)


Verdict = Pass | Fail | Ask | Unavailable | bool
Finding = Value | Absent | Unavailable


class ProviderUnavailable(Exception):
    """A provider cannot answer now, so the instance waits. The message says which and why."""

    def __init__(self, provider: str, message: str, usage: pb.Usage | None = None) -> None:
        super().__init__(message)
        self.provider = provider
        self.usage = usage


class ProviderRefused(Exception):
    """A provider refuses for good, so the instance does not open or the step fails."""


class Trouble(Exception):
    """The reason why a provider gave no answer, which is shown without the exception's name."""

    def __init__(self, why: str, usage: pb.Usage | None = None) -> None:
        super().__init__(why)
        self.usage = usage
