"""The messages of a session's context, each read from the journal at most once."""

from collections.abc import Collection, Sequence

from sojourn import v1 as pb
from sojourn_server.core.context import Message, message_of, withdrawn, without_files
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.models import Entry
from sojourn_server.store.journal import Journal


class History:
    def __init__(self, journal: Journal, key: int) -> None:
        self._journal = journal
        self._key = key
        self._entries: dict[int, Entry] = {}

    def note(self, events: Sequence[pb.Event], state: State) -> None:
        """Keeps what has just been committed, and lets go of what has left the context."""
        for event in events:
            message = message_of(event)
            if message is not None and not getattr(message, "attachments", None):
                self._entries[event.seq] = Entry(message)
        if len(self._entries) > len(state.context.seqs) + len(state.queue) + 32:
            wanted = {*state.context.seqs, *(item.seq for item in state.queue)}
            self._entries = {seq: entry for seq, entry in self._entries.items() if seq in wanted}

    async def entries(self, seqs: Sequence[int], shortened: Collection[int] = ()) -> list[Entry]:
        known = self._entries
        if missing := [seq for seq in seqs if seq not in known and seq not in shortened]:
            for event in await self._journal.at(self._key, missing):
                known[event.seq] = Entry(await self.with_data(_message(event)))
        if not shortened:
            return [known[seq] for seq in seqs]
        rest = await self._journal.at(self._key, [seq for seq in shortened if seq not in known])
        known.update((event.seq, Entry(_message(event))) for event in rest)
        left = {seq: withdrawn(known[seq].message) for seq in shortened}
        return [
            known[seq] if seq not in left else Entry(message)
            for seq in seqs
            if (message := left.get(seq, known[seq].message)) is not None
        ]

    async def with_data(self, message: Message) -> Message:
        """A copy that holds the attachments which the model is shown."""
        if isinstance(message, pb.AssistantMessage) or not message.attachments:
            return message
        filled = type(message)()
        filled.MergeFromString(message.SerializeToString())
        del filled.attachments[:]
        for attachment in _attachments(message):
            data = attachment.data
            if attachment.blob_id:
                if (blob := await self._journal.blob(self._key, attachment.blob_id)) is None:
                    raise no_blob(attachment.blob_id)
                data = blob[0]
            filled.attachments.add(media_type=attachment.media_type, data=data)
        return filled


def plain(entry: Entry) -> Entry:
    message = entry.message
    if isinstance(message, pb.AssistantMessage) or not message.attachments:
        return entry
    return Entry(without_files(message))


def no_blob(blob_id: str) -> Fault:
    return Fault(Code.NOT_FOUND, "BLOB_NOT_FOUND", f"the session has no blob {blob_id[:100]!r}")


def _message(event: pb.Event) -> Message:
    message = message_of(event)
    assert message is not None, "the context names an event with no message"
    return message


def _attachments(message: Message) -> Sequence[pb.Attachment]:
    if isinstance(message, pb.Input):
        return message.attachments
    if isinstance(message, pb.ToolResult):
        return [file for file in message.attachments if file.media_type.startswith("image/")]
    return ()
