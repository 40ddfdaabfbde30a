"""The input and the event that record a redaction."""

from dataclasses import dataclass

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.core.fold import transition
from sojourn_server.core.input import Request
from sojourn_server.core.state import State


@dataclass(eq=False)
class Redact(Request[None]):
    """It is decided on the state of a `Rewriting`, and committed with that one's events."""

    redacted: pb.MessageRedacted

    def decide(self, draft: Draft) -> None:
        draft.emit(self.redacted, turn=0)


@transition
def message_redacted(state: State, event: pb.Event, body: pb.MessageRedacted) -> None:
    # A retry would work on other words than were meant.
    if state.retryable and state.retryable.seq <= max(body.seqs, default=0):
        state.retryable = None
    if state.workflow:
        state.workflow.no_retry = "some of what it worked on may have been redacted"
