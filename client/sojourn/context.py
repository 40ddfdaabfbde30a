"""What a function is told of the session that calls it, wherever the function runs."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sojourn import v1 as pb
from sojourn.text import spellings, without_values

MAX_PROGRESS_CHARS = 1000


class Cancellation(threading.Event):
    """An event that is also true once it is set, so `if context.cancelled:` means what it says."""

    def __bool__(self) -> bool:
        return self.is_set()


class Line:
    """Connects a running function to its session. On this plain one, nobody listens."""

    can_ask = False
    """Whether the session has opted in to questions. An unattended one would only wait."""

    def __init__(self) -> None:
        self.cancelled = Cancellation()

    def report(self, progress: pb.ToolProgress) -> None:
        """Passes on progress. Any thread may call it, and it never blocks."""

    async def ask(self, question: pb.QuestionWait) -> pb.WaitEnded:
        """Puts a question to the session's user, and returns how that ended."""
        return pb.WaitEnded(outcome=pb.WAIT_OUTCOME_WITHDRAWN)


@dataclass(frozen=True, slots=True)
class Context:
    """Where a tool, guard or context provider is called from. The model sets none of it."""

    session_id: str
    tenant: str
    agent: str
    turn: int
    metadata: Mapping[str, str]
    data: Any = None
    """The turn's own context data."""
    idempotency_key: str = ""
    """For a tool call: the same on every retry of that call, and never for another."""
    input: str = ""
    """For a context provider: the user's newest message."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The secrets that clients have sent for the turn. They are never stored."""
    owner: str = ""
    """The end user whose session it is, if any."""
    line: Line = field(default_factory=Line, repr=False, compare=False)

    @property
    def cancelled(self) -> Cancellation:
        """Set once nobody wants the result. `cancelled.wait(5)` is a sleep that a cancel ends."""
        return self.line.cancelled

    def progress(
        self, message: str = "", *, done: float | None = None, total: float | None = None
    ) -> None:
        """Tells the session's clients how far a tool has come. The model is not shown it."""
        text = without_values(str(message), spellings(self.secrets.values()))
        text = text[:MAX_PROGRESS_CHARS].encode(errors="replace").decode()
        self.line.report(pb.ToolProgress(message=text, done=done, total=total))
