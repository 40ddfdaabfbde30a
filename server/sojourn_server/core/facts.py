"""What the machine must be told of the world, since it can ask nobody."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from sojourn import v1 as pb
from sojourn_server.config.prices import Price
from sojourn_server.core.context.tail import Tail
from sojourn_server.core.policy import Policy
from sojourn_server.core.sent import Sent
from sojourn_server.core.shapes import Outset
from sojourn_server.core.state import State
from sojourn_server.errors import Fault

MAX_LOADED_BYTES = 64 * 2**20


class PartialReply(Protocol):
    """As much of a reply as clients may have seen."""

    @property
    def text(self) -> str: ...

    @property
    def reasoning(self) -> str: ...


Purpose = Literal["reply", "summary", "planner", "judge", "probe"]


UNSENT = -1
"""The id of a kept record that is no call. While it has usage, its effect has no request out."""


class Record(NamedTuple):
    """One model call, as the ledger keeps it beside its tenant, owner and session."""

    id: int
    """It is 0 for an estimate after a crash, which is only ever written with its round."""
    time_ms: int
    agent: str
    model: str
    purpose: Purpose
    usage: pb.Usage


class Tab(Protocol):
    """The model calls that an effect has made."""

    def records(self) -> Sequence[Record]: ...

    def requests(self) -> Sequence[Sent]: ...


class Parcel(Protocol):
    """Some secrets, sealed. Only the driver can read their values."""

    @property
    def names(self) -> frozenset[str]: ...

    def updated(self, newer: "Parcel") -> "Parcel":
        """Both together. It raises a Fault where they are too many or too large."""

    def without(self, names: Collection[str]) -> "Parcel": ...


@dataclass(slots=True)
class Lookup:
    """The questions that a round's inputs raise. `Facts` has the answers."""

    state: State
    """As the round finds it, for the questions that depend on the config too."""
    command_ids: set[str] = field(default_factory=set)
    relayed_ids: set[tuple[str, str]] = field(default_factory=set)
    """For each answer to a descendant's wait: the wait's id and the command's."""
    ended_wait_ids: set[str] = field(default_factory=set)
    """The waits that commands answer, and that are not pending."""
    blob_ids: set[str] = field(default_factory=set)
    pins: list[pb.Pin] = field(default_factory=list)
    budget_ids: set[str] = field(default_factory=set)
    """The budgets that an order is about to make the session draw on."""
    starts_work: bool = False
    owner: str = ""
    """Whose session it is, or is about to be."""
    user: str = ""
    """The end user who is among the callers, if one is."""
    backend_takes_over: bool = False
    """Whether a backend writes to a session in which no end user's work is open."""
    waking: bool = False
    rewound_turns: set[int] = field(default_factory=set)
    """The turns that rewinds name, where 0 is the last that stands."""


@dataclass(slots=True)
class Facts:
    now_ms: int
    policy: Policy
    receipts: dict[str, pb.Event] = field(default_factory=dict)
    """By id, the first event that each command wrote, where the session has accepted it."""
    relayed_receipts: dict[tuple[str, str], pb.Event] = field(default_factory=dict)
    """The same from descendants' journals, by the keys of `Lookup.relayed_ids`."""
    blob_sizes: dict[str, int] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    """The bytes of those blobs, unless together they pass `MAX_LOADED_BYTES`."""
    tails: dict[int, Tail] = field(default_factory=dict)
    """By each turn that is to be rewound, what has happened since."""
    wait_endings: dict[str, pb.Event] = field(default_factory=dict)
    """For `Lookup.ended_wait_ids`, the event that ended each, where it was found."""
    provider_problems: dict[tuple[str, str], str] = field(default_factory=dict)
    """By participant and provider, why a workflow's pin cannot be used now."""
    admitting_all: set[str] = field(default_factory=set)
    """The checks that take on any attempt, and so need not be asked before it opens."""
    budgets: dict[str, pb.Usage | None] = field(default_factory=dict)
    """By id, the stored sum of each budget that the session draws on, or None if it has none."""
    is_ahead: bool = False
    """Whether the session has its revision from a newer config, which another node runs."""
    outset: Outset | None = None
    """The one that the state names, where the config has left it or the session is ahead."""
    first_request: Callable[[object], Sent | None] | None = None
    """Gives the record of the request that an effect would send first, where that is known."""
    culprits: frozenset[str] = frozenset()
    """For a session that wakes, the subjects of its work that have crashed the server."""
    draining: bool = False
    """Whether the server is shutting down, so that no effect of a turn may start."""
    partial_replies: Mapping[int, PartialReply] = field(default_factory=dict)
    tabs: Mapping[int, Tab] = field(default_factory=dict)
    """By effect, for those that run and may ask a model."""
    prices: dict[str, Price | None] = field(default_factory=dict)
    """By model, for the calls that a crash has cut."""
    has_tallies: bool = False
    """Whether a cut call with no tally had only just begun, or had not begun at all."""
    kept_calls: dict[int, list[Record]] = field(default_factory=dict)
    """By effect, the calls that the store holds in case of a crash."""
    late_calls: Sequence[Record] = ()
    """Those that went out after their effect had ended, as a shared probe can."""
    no_quota: Fault | None = None
    """Why the tenant may start no work."""
    within_quota: bool = False
    """Whether the quotas were read for this round, and had room."""
    no_storage: Fault | None = None
    """Why the tenant may store nothing new, even where that starts no work."""
    storage_room: int | None = None
    """How many more bytes the tenant may store, where it has a quota."""
    user_room: int | None = None
    """How many more bytes that end user may store, where there is a limit."""
    no_place: Fault | None = None
    """Why the tenant may not set one more session running."""
    no_place_for_user: Fault | None = None
    """Why an end user may not set one more of its owner's sessions running."""
    secrets: Mapping[int, Parcel] = field(default_factory=dict)
    """By turn, the secrets that are in memory."""
    relayed_secrets: Mapping[int, tuple[int, Parcel]] = field(default_factory=dict)
    """By order, those of each answer that is on its way to a child, with their turn."""
