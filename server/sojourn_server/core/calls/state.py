"""A tool call's life. Its phase follows from its fields, and these events change it:

| From    | Event                                            | To      |
|---------|--------------------------------------------------|---------|
| PENDING | guard_started                                    | JUDGING |
| PENDING | wait_started                                     | WAITING |
| PENDING | tool_started                                     | RUNNING |
| JUDGING | guard_decided, turn_recovered, call_cut          | PENDING |
| JUDGING | guard_decided, turn_recovered, call_cut          | CUT     |
| WAITING | wait_ended                                       | PENDING |
| WAITING | wait_ended                                       | CUT     |
| RUNNING | turn_recovered, session_forked, session_imported | CUT     |
| RUNNING | call_cut                                         | CUT     |
| CUT     | guard_started                                    | JUDGING |
| CUT     | wait_started                                     | WAITING |
| CUT     | tool_started                                     | RUNNING |

`assistant_message` begins a call, and `tool_finished` ends it with its one result. Once a call has
started it is never PENDING again, so only its tool's `on_crash` can make it run a second time.
The exception is a call whose client gives its claim back, and thereby says that it has not begun.
A workflow's step begins one with `attempt_opened`.
`call_deferred` moves a PENDING call from its turn to the background, where it has the same life.
"""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from sojourn import v1 as pb


class CallPhase(enum.Enum):
    PENDING = enum.auto()
    """It has not started, and is checked next."""
    JUDGING = enum.auto()
    WAITING = enum.auto()
    """It needs a reviewer, the user, a secret, a client or a worker, or someone to reconcile it."""
    RUNNING = enum.auto()
    """The server or a subagent runs it."""
    CUT = enum.auto()
    """It has started, and nothing will bring its result."""


@dataclass(slots=True, kw_only=True)
class Vetted:
    """A call or a message, which guards and reviewers may have to pass."""

    guard_effect: int = 0
    wait_id: str = ""
    verdict: int = pb.VERDICT_UNSPECIFIED
    reason: str = ""
    approved: bool = False


@dataclass(slots=True)
class Origin:
    """What a background call keeps of the turn that made it."""

    turn: int
    seq: int
    """The event that deferred it."""
    options: pb.TurnOptions
    fingerprint: str
    in_doubt: list[str]
    agent: pb.AgentSpec | None = None
    """The agent that made it, once the session has passed to another."""
    waits: list[str] = field(default_factory=list)
    """Its waits that have ended, since a repeat of an answer can still bring it secrets."""


class Outcome(NamedTuple):
    """The end of a background call, on its way to the model."""

    call_id: str
    fingerprint: str
    """That of the call as the model made it."""
    in_doubt: list[str]
    """The marks of the calls, its own or its subagent's, that may or may not have taken effect."""


class WorkerCall(NamedTuple):
    """What workers find a call by, without its session being read."""

    name: str
    tool: str
    worker_id: str
    """It is empty while no worker has taken the call."""


class Claim(NamedTuple):
    """The command with which a client took a call."""

    actor: str
    command_id: str


@dataclass(slots=True)
class OpenCall(Vetted):
    """A tool call that has no result yet."""

    call: pb.ToolCall
    ordinal: int
    """Its number within the turn, from 1."""
    note: str = ""
    """What the model is told of a reviewer's comment or edit."""
    started: bool = False
    retry_ordered: bool = False
    tool_effect: int = 0
    child: str = ""
    """The subagent's session that runs it."""
    doubts_below: list[str] = field(default_factory=list)
    """The tools of which that subagent has left a call in doubt."""
    refusal: pb.Failure | None = None
    """Why its workflow could not start. The call ends when the instance's dismissal is answered."""
    origin: Origin | None = None
    """Set where it is in the background."""
    step: str = ""
    """The workflow's step that it is."""
    inherits_doubt: bool = False
    """Whether it counts as started only because the step's last call may have taken effect."""
    fatal: bool = False
    """Whether its last run crashed the server."""
    claim: Claim | None = None
    releases: int = 0
    """How often a client has given its claim back."""
    lost_workers: int = 0
    lost_worker: bool = False
    """Whether that is how its last run ended."""
    questions: int = 0
    """How many questions its present run has put to the user."""
    question_id: str = ""
    """The wait of the last of them, while that is open."""
    answer: pb.WaitEnded | None = None
    """How the last of them ended."""

    @property
    def cut_by(self) -> str:
        if self.inherits_doubt:
            return "an earlier attempt was cut short"
        if self.fatal:
            return "the tool crashed the server"
        return "its worker was lost" if self.lost_worker else "the server stopped"

    @property
    def phase(self) -> CallPhase:
        if self.guard_effect:
            return CallPhase.JUDGING
        if self.wait_id:
            return CallPhase.WAITING
        if self.tool_effect or self.child:
            return CallPhase.RUNNING
        return CallPhase.CUT if self.started else CallPhase.PENDING


def reply_of(call_id: str) -> int:
    """The position of the reply that made a call, or 0 for an id that the server did not give."""
    seq = call_id.removeprefix("call_").partition("_")[0]
    return int(seq) if seq.isdecimal() and len(seq) < 19 else 0


def call_id_of(began: pb.Event) -> str:
    """The call that an effect judges or runs. It is empty where there is none."""
    return began.tool_started.call.id or began.guard_started.call_id


def call_of(wait: pb.Wait) -> pb.ToolCall:
    """The call that a wait is about. Its id is empty where there is none."""
    return getattr(getattr(wait, wait.WhichOneof("kind") or ""), "call", None) or pb.ToolCall()
