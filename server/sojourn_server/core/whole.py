"""The one test of whether a model has given a whole answer.

Turns, summaries, planners, judges, subagents and steps all read a model's text through it.
"""

from dataclasses import dataclass
from typing import Protocol

from sojourn import v1 as pb
from sojourn_server.errors import Code


class Said(Protocol):
    """A reply, or a turn or its result, which stand for their last reply."""

    @property
    def text(self) -> str: ...

    @property
    def finish_reason(self) -> pb.FinishReason.ValueType: ...


@dataclass(frozen=True, slots=True)
class Flaw:
    """Why a reply is no whole answer."""

    reason: str
    problem: str
    """It completes a sentence that begins with "the reply" or "the answer"."""
    advice: str = "Give your answer now."
    """What the model is told when it is asked again."""
    code: Code = Code.ABORTED

    @property
    def failure(self) -> pb.Failure:
        message = f"the model's reply {self.problem}"
        return pb.Failure(code=self.code, reason=self.reason, message=message)


CUT = Flaw(
    "OUTPUT_LIMIT",
    "was cut short by the output limit, max_output_tokens",
    "Give a shorter one.",
    Code.RESOURCE_EXHAUSTED,
)
ONLY_REASONING = Flaw(
    "OUTPUT_LIMIT",
    "reached the output limit, max_output_tokens, before any answer began",
    "Think less, and give your answer now.",
    Code.RESOURCE_EXHAUSTED,
)
EMPTY = Flaw("EMPTY_REPLY", "was empty")
REFUSED = Flaw("UNFINISHED_REPLY", "was refused or filtered")
UNFINISHED = Flaw(
    "UNFINISHED_REPLY",
    "ended before it was finished",
    "Make any tool call that you meant to make, or give your answer now.",
)
CALL_AS_TEXT = Flaw(
    "CALL_AS_TEXT",
    "was a tool call written as text, which did not run",
    "Make it as a real tool call, or answer in words.",
)


def answer(said: Said) -> str | Flaw:
    """The model's whole answer, or why there is none."""
    blank = not said.text or said.text.isspace()
    match said.finish_reason:
        case pb.FINISH_REASON_STOP:
            return EMPTY if blank else said.text
        case pb.FINISH_REASON_LENGTH:
            return ONLY_REASONING if blank else CUT
        case pb.FINISH_REASON_REFUSED:
            return REFUSED
    return UNFINISHED


def marked(said: Said) -> str:
    """The text, for a reader who may use a part of an answer but must know it for one."""
    if isinstance(found := answer(said), Flaw):
        return f"[This answer is incomplete: it {found.problem}.]\n{said.text}".strip()
    return found
