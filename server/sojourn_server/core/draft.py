"""The events of one commit, while they are being decided."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core import fold
from sojourn_server.core.policy import Policy
from sojourn_server.core.state import State
from sojourn_server.core.units import timestamp

_KINDS = {
    field.message_type.name: field.name
    for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields
    if field.message_type
}


class Partial(Protocol):
    """As much of a reply as clients may have seen."""

    @property
    def text(self) -> str: ...

    @property
    def reasoning(self) -> str: ...


class Draft:
    """Collects events, and folds each at once so that the next decision sees it.

    The state is therefore ahead of the disk until the draft is committed. If the commit fails,
    that state must be thrown away.
    """

    def __init__(
        self,
        state: State,
        policy: Policy,
        now_ms: int,
        partials: Mapping[int, Partial] | None = None,
        session_id: str = "",
    ) -> None:
        self.session_id = session_id
        self.state = state
        self.policy = policy
        self.now_ms = now_ms
        self.time = timestamp(now_ms)
        self.partials = partials or {}  # by step
        self.cause: dict[str, Any] = {}  # the fields that name the command being decided
        self.events: list[pb.Event] = []
        self.blobs: dict[str, tuple[int, bytes]] = {}  # by id: the first event to name it, data
        self.blob_sizes: dict[str, int] = {}  # of those, and of older ones that a command names

    @property
    def next_seq(self) -> int:
        return self.state.last_seq + 1

    def emit(self, body: Message, turn: int | None = None) -> None:
        """Adds an event, to the active turn unless another is named."""
        state = self.state
        if turn is None:
            turn = state.active.number if state.active else 0
        fields: dict[str, Any] = {_KINDS[type(body).__name__]: body, **self.cause}
        event = pb.Event(seq=state.last_seq + 1, time=self.time, turn=turn, **fields)
        fold.apply(state, event)
        self.events.append(event)

    def stored(self, attachments: Iterable[pb.Attachment]) -> list[pb.Attachment]:
        """The attachments with their data moved into blobs."""
        references = []
        for attachment in attachments:
            if not (blob_id := attachment.blob_id):
                data = attachment.data
                blob_id = blob_id_of(data)
                self.blobs.setdefault(blob_id, (self.next_seq, data))
                self.blob_sizes[blob_id] = len(data)
            size = self.blob_sizes.get(blob_id, 0)
            references.append(
                pb.Attachment(media_type=attachment.media_type, blob_id=blob_id, size=size)
            )
        return references

    def stored_input(self, message: pb.Input) -> pb.Input:
        if not message.attachments:
            return message
        return pb.Input(text=message.text, attachments=self.stored(message.attachments))


def blob_id_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(message: Message) -> bytes:
    """Tells a repeat of a request from another use of its id."""
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()[:12]
