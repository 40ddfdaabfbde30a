"""What a command's decision needs from the store: whether it was seen, and that its blobs exist."""

from collections.abc import Iterable, Sequence

from sojourn import v1 as pb
from sojourn_server.core import commands
from sojourn_server.core.draft import Draft
from sojourn_server.runtime.history import no_blob
from sojourn_server.runtime.observers import Actor
from sojourn_server.store.journal import Journal

_REMEMBERED = 256


class Receipts:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # Every id that the session has accepted, while that is known and they are few. An id
        # that is not among them then needs no look-up.
        self._all_ids: set[str] | None = None
        self._first_events: dict[str, pb.Event] = {}
        self._absent_blobs: set[str] = set()

    def reset(self, *, complete: bool) -> None:
        self._all_ids = set() if complete else None

    async def fetch(self, key: int, batch: Sequence[pb.Command]) -> None:
        ids = {command.id for command in batch if command.id}
        if self._all_ids is not None:
            ids &= self._all_ids
        self._first_events = await self._journal.first_events(key, ids) if ids else {}
        self._absent_blobs = {blob_id for command in batch for blob_id in _blob_ids(command)}
        if self._absent_blobs:
            self._absent_blobs -= {blob_id for blob_id, _ in await self._journal.blob_ids(key)}

    def is_repeat(self, command: pb.Command) -> bool:
        return command.id in self._first_events

    def decide(self, draft: Draft, command: pb.Command, actor: Actor) -> pb.Ack:
        """Decides one command of the batch last fetched."""
        for blob_id in _blob_ids(command) if self._absent_blobs else ():
            if blob_id in self._absent_blobs and blob_id not in draft.blobs:
                return commands.refused(command, no_blob(blob_id))
        written, earlier = len(draft.events), self._first_events.get(command.id)
        # A repeat starts nothing, so no quota refuses it.
        actor.permit(draft.state, command if earlier is None else None)
        ack = commands.decide(draft, command, actor.name, earlier)
        if command.id and len(draft.events) > written:
            self._first_events[command.id] = draft.events[written]
            if self._all_ids is not None:
                self._all_ids.add(command.id)
                if len(self._all_ids) > _REMEMBERED:
                    self._all_ids = None
        return ack


def _blob_ids(command: pb.Command) -> Iterable[str]:
    match command.WhichOneof("kind"):
        case "send":
            attachments = command.send.input.attachments
        case "steer":
            attachments = command.steer.input.attachments
        case "tool_result":
            attachments = command.tool_result.attachments
        case "start_loop":
            attachments = command.start_loop.spec.input.attachments
        case _:
            return ()
    return [attachment.blob_id for attachment in attachments if attachment.blob_id]
