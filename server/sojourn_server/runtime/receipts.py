"""What a command's decision needs from the store: whether it was seen, and that its blobs exist."""

import re
from collections.abc import Iterable, Sequence

from sojourn import v1 as pb
from sojourn_server.core import commands
from sojourn_server.core.checks import MAX_ATTACHMENTS
from sojourn_server.core.draft import Draft
from sojourn_server.errors import invalid
from sojourn_server.runtime.actor import Actor
from sojourn_server.runtime.faults import no_blob
from sojourn_server.store.journal import Journal

_REMEMBERED = 256
_MAX_NAMED_BYTES = 32 * 1024 * 1024  # as much as a request could have held
_BLOB_ID = re.compile("[0-9a-f]{64}")


class Receipts:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # Every id that the session has accepted, while that is known and they are few. An id
        # that is not among them then needs no look-up.
        self._all_ids: set[str] | None = None
        self._first_events: dict[str, pb.Event] = {}
        self._blob_sizes: dict[str, int] = {}

    def reset(self, *, complete: bool) -> None:
        self._all_ids = set() if complete else None

    async def fetch(self, key: int, batch: Sequence[pb.Command]) -> None:
        ids = {command.id for command in batch if command.id}
        if self._all_ids is not None:
            ids &= self._all_ids
        self._first_events = await self._journal.first_events(key, ids) if ids else {}
        named = {i for command in batch for i in _blob_ids(command) if _BLOB_ID.fullmatch(i)}
        self._blob_sizes = await self._journal.blob_sizes(key, named) if named else {}

    def is_repeat(self, command: pb.Command) -> bool:
        return command.id in self._first_events

    def check_blobs(self, draft: Draft, command: pb.Command) -> None:
        named = 0
        for blob_id in _blob_ids(command):
            if blob_id in self._blob_sizes:
                draft.blob_sizes[blob_id] = self._blob_sizes[blob_id]
            elif blob_id not in draft.blob_sizes:
                raise no_blob(blob_id)
            if (named := named + draft.blob_sizes[blob_id]) > _MAX_NAMED_BYTES:
                raise invalid("attachments", "name more than 32 MiB")

    def decide(self, draft: Draft, command: pb.Command, actor: Actor) -> pb.Ack:
        """Decides one command of the batch last fetched. It refuses by the ack, or by a Fault."""
        self.check_blobs(draft, command)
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
    return [file.blob_id for file in attachments[:MAX_ATTACHMENTS] if file.blob_id]
