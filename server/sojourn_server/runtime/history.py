"""The messages of a session's context, each read from the journal at most once."""

from collections.abc import Collection, Sequence

from sojourn import v1 as pb
from sojourn_server.core.context import Message, message_of, withdrawn, without_files
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault
from sojourn_server.models import Entry
from sojourn_server.runtime.faults import no_blob
from sojourn_server.store.journal import Journal

# How much of the files that it has already answered the model is sent again, newest first.
# Encoded, this is about the largest request that providers take.
FILES_BUDGET = 22 * 1024 * 1024


class History:
    def __init__(self, journal: Journal, key: int) -> None:
        self.left_out = 0
        """How many messages of the latest context were given without their files."""
        self._journal = journal
        self._key = key
        self._entries: dict[int, Entry] = {}  # as in the journal, where files are references
        self._filled: dict[int, Entry] = {}
        self._has_files = False

    def note(self, events: Sequence[pb.Event], state: State) -> None:
        """Keeps what has just been committed, and lets go of what has left the context."""
        self._keep(events)
        if len(self._entries) > len(state.context.seqs) + len(state.queue) + 32:
            wanted = {*state.context.seqs, *(turn.seq for turn in state.queue)}
            self._entries = {seq: entry for seq, entry in self._entries.items() if seq in wanted}

    def _keep(self, events: Sequence[pb.Event]) -> None:
        for event in events:
            if (message := message_of(event)) is not None:
                self._entries[event.seq] = Entry(message)
                self._has_files |= bool(getattr(message, "attachments", None))

    async def entries(
        self, seqs: Sequence[int], shortened: Collection[int] = (), files_from: int = 0
    ) -> list[Entry]:
        """As the model is to see them. No files go with what precedes the reply at `files_from`."""
        while missing := [seq for seq in seqs if seq not in self._entries]:
            if not (events := await self._journal.at(self._key, missing)) or not all(
                map(message_of, events)
            ):
                raise Fault(Code.DATA_LOSS, "JOURNAL_DAMAGED", "the context is not in the journal")
            self._keep(events)
        found = [self._entries[seq] for seq in seqs]
        if not self._has_files and not shortened:
            return found
        shown, filled, left_out, room, answered = [], {}, 0, FILES_BUDGET, False
        for seq, entry in zip(reversed(seqs), reversed(found), strict=True):
            if seq in shortened:
                if (rest := withdrawn(entry.message)) is None:
                    continue
                entry = Entry(rest)
            elif isinstance(entry.message, pb.AssistantMessage):
                answered, room = True, -1 if seq == files_from else room
            elif (
                answered
                and (files := _attachments(entry.message))
                and sum(f.size for f in files) > room
            ):
                entry, left_out, room = plain(entry), left_out + 1, -1
            elif getattr(entry.message, "attachments", None):
                entry = filled[seq] = self._filled.get(seq) or Entry(
                    await self.with_data(entry.message)
                )
                room -= sum(len(file.data) for file in _attachments(entry.message))
            shown.append(entry)
        if len(seqs) > 1:  # and not a look at one message
            self._filled, self.left_out = filled, left_out
        return shown[::-1]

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


def _attachments(message: Message) -> Sequence[pb.Attachment]:
    if isinstance(message, pb.Input):
        return message.attachments
    if isinstance(message, pb.ToolResult):
        return [file for file in message.attachments if file.media_type.startswith("image/")]
    return ()
