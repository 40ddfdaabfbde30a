"""A turn's life. Its phase follows from its fields, and these events change it:

| From     | Event                              | To       |
|----------|------------------------------------|----------|
| QUEUED   | turn_started                       | READY    |
| READY    | reply_started                      | REPLYING |
| READY    | assistant_message, attempt_opened  | CALLING  |
| READY    | assistant_message                  | ANSWERED |
| REPLYING | assistant_message                  | CALLING  |
| REPLYING | assistant_message                  | ANSWERED |
| REPLYING | assistant_message, turn_steered    | READY    |
| REPLYING | compaction_started, turn_recovered | READY    |
| REPLYING | content_withdrawn                  | READY    |
| REPLYING | reply_held                         | HELD     |
| REPLYING | wait_started                       | PARKED   |
| READY    | wait_started                       | PARKED   |
| ANSWERED | wait_started                       | PARKED   |
| PARKED   | wait_ended                         | READY    |
| PARKED   | wait_ended                         | ANSWERED |
| HELD     | assistant_message                  | CALLING  |
| HELD     | assistant_message                  | ANSWERED |
| HELD     | wait_ended                         | READY    |
| CALLING  | tool_finished, call_deferred       | READY    |
| ANSWERED | answer_rejected                    | READY    |
| ANSWERED | reply_started                      | REPLYING |

`turn_queued` begins a turn, and `turn_finished` ends it. A reply leads back to READY where a steer
cut it. An ANSWERED turn completes, unless a steer has come or the reply is no good answer.
A READY or ANSWERED turn is parked where the summary that it needs meets an outage. Only a turn
that is brought in has replies that no model call began.
"""

import enum
import zlib
from dataclasses import dataclass, field

from sojourn import v1 as pb
from sojourn_server.core.calls.state import OpenCall, Outcome, Vetted

POLICY_REASON = "REFUSED"
"""The reason of a turn that a provider's safety rules stopped."""


class TurnPhase(enum.Enum):
    QUEUED = enum.auto()
    READY = enum.auto()
    """The model is asked next, once guards, a pause or a summary allow it."""
    REPLYING = enum.auto()
    PARKED = enum.auto()
    """It waits out an outage of the model's provider."""
    HELD = enum.auto()
    """A reply awaits a review."""
    CALLING = enum.auto()
    ANSWERED = enum.auto()


@dataclass(slots=True)
class Incoming(Vetted):
    """A user's message that the model has not seen."""

    seq: int
    tokens: int
    outcome: Outcome | None = None
    """Set where it is the server's word on a background call, and so not for the input guards."""


@dataclass(slots=True)
class Turn:
    number: int
    seq: int
    """The position of its message. A retry shares that of the turn which failed."""
    input_tokens: int
    options: pb.TurnOptions
    loop: int
    outcome: Outcome | None = None
    """Set where its message is the outcome of a background call."""
    brought_in: bool = False
    """Whether it is part of a history, whose messages go straight into the context."""
    started: bool = False
    newest_message: int = 0
    """The last of the user's messages that the model was given."""
    messages: list[int] = field(default_factory=list)
    """The positions of its task and of the steers that the model was given."""
    may_show_call: bool = False
    """Whether the user asked to see a tool call, so that one written as text is an answer."""
    reply_effect: int = 0
    stand_in: str = ""
    """The model of its latest call, where that was not the chosen one."""
    held: pb.AssistantMessage | None = None
    calls: dict[str, OpenCall] = field(default_factory=dict)
    answered: bool = False
    text: str = ""
    finish_reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED
    passed_checkpoint: str | None = None
    """The call that a resume command has let through, or "" for the next model call."""
    unpinned: int = 0
    """How many of an iteration's children never began, since a provider could not pin them."""
    last_unpinned: str = ""
    """The latest of them. No other starts until it has confirmed that it did nothing."""
    in_doubt: list[str] = field(default_factory=list)
    """The marks of its calls whose outcome is unknown."""
    suspended: bool = False
    outage_wait: str = ""
    outage_since_ms: int = 0
    outages: int = 0
    """How many times it has been parked since its last reply."""

    # The rest counts what the turn has spent and how it has fared, for `limits.py`.
    usage: pb.Usage = field(default_factory=pb.Usage)
    active_ms: int = 0
    model_calls: int = 0
    replies: int = 0
    tool_calls: int = 0
    children: int = 0
    repairs: int = 0
    asked_again: bool = False
    overflows: int = 0
    fatal_calls: list[str] = field(default_factory=list)
    """The fingerprints of its calls that have crashed the server."""
    calls_checksum: int = 0
    results_checksum: int = 0
    earlier_results_checksum: int = 0
    repeats: int = 0
    failing_replies: int = 0

    def note_result(self, result: pb.ToolResult) -> None:
        """Adds to a checksum of a reply's results, which is the same in whatever order they end."""
        files = "".join(file.blob_id for file in result.attachments)
        self.results_checksum += zlib.crc32((result.content + files).encode())

    @property
    def phase(self) -> TurnPhase:
        if self.reply_effect:
            return TurnPhase.REPLYING
        if self.outage_wait:
            return TurnPhase.PARKED
        if self.held is not None:
            return TurnPhase.HELD
        if self.calls:
            return TurnPhase.CALLING
        if self.answered:
            return TurnPhase.ANSWERED
        return TurnPhase.READY if self.started else TurnPhase.QUEUED
