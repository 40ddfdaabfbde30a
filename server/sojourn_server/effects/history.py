"""The messages of a session's context, each read from the journal once while there is room."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse

from sojourn import v1 as pb
from sojourn_server.core import files
from sojourn_server.core.context.messages import (
    Message,
    may_be_media,
    message_of,
    shown_files,
    shown_size,
    words_of,
)
from sojourn_server.core.context.prompt import FILES_BUDGET, Entry, LastRequest, Selection
from sojourn_server.core.state import State
from sojourn_server.errors import Code, Fault, no_blob
from sojourn_server.memory import MIB, Claim
from sojourn_server.slices import paced, sliced
from sojourn_server.store.journal import Journal

# A message is kept as it is stored, and as its provider is sent it.
_KEPT_COPIES = 2
_ENTRY_BYTES = 1024
# A request holds those two, its body and the socket's copy of that. A file also grows in base 64.
_TEXT_COPIES = 4
_FILE_COPIES = 6
_LOADING_BYTES = 16 * MIB


class History:
    def __init__(
        self, journal: Journal, key: int, unstored: Mapping[str, tuple[int, bytes]] | None = None
    ) -> None:
        """`unstored` holds the blobs of a round that is only rehearsed."""
        self.key = key
        self.on_growth: Callable[[], None] | None = None
        self.last_request = LastRequest()
        self._journal = journal
        self._unstored = unstored or {}
        self._entries: dict[int, Entry] = {}
        self._with_data: dict[int, Entry] = {}
        self._altered: dict[int, Entry] = {}
        self._has_files = False
        self._sizes: dict[int, int] = {}
        self._text_bytes = self._shown_bytes = 0

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        kept = self._text_bytes + self._shown_bytes
        return _KEPT_COPIES * kept + _ENTRY_BYTES * len(self._entries)

    def clear(self) -> None:
        self._entries, self._with_data, self._altered, self._sizes = {}, {}, {}, {}
        self.last_request.layout = None
        self._text_bytes = self._shown_bytes = 0

    async def make_room(self, claim: Claim, seqs: Sequence[int], more: int = 0) -> None:
        """Waits until a request of these messages, and of `more` bytes of text, can be built."""
        if not all(map(self._sizes.__contains__, seqs)):
            await claim.take(_LOADING_BYTES)
        await claim.take(await self._request_bytes(seqs) + _TEXT_COPIES * more)

    async def _request_bytes(self, seqs: Sequence[int]) -> int:
        if not self._has_files and all(map(self._sizes.__contains__, seqs)):
            return _TEXT_COPIES * sum(map(self._sizes.__getitem__, seqs))
        messages = [entry.message for entry in (await self._read(seqs)).values()]
        text = sum(message.ByteSize() for message in messages)
        earlier = newest = 0
        for message in messages:
            if isinstance(message, pb.AssistantMessage):
                earlier, newest = earlier + newest, 0
            newest += _file_bytes(message)
        return _TEXT_COPIES * text + _FILE_COPIES * max(newest, min(earlier + newest, FILES_BUDGET))

    def note(self, events: Sequence[pb.Event], state: State) -> None:
        """Keeps what has just been committed, and lets go of what has left the context."""
        self._keep(events)
        if len(self._entries) > len(state.context.seqs) + len(state.queue) + 32:
            wanted = {*state.context.seqs, *(turn.seq for turn in state.queue)}
            self._entries = {seq: entry for seq, entry in self._entries.items() if seq in wanted}
            self._sizes = {seq: self._sizes[seq] for seq in self._entries}
            self._text_bytes = sum(self._sizes.values())
            self.last_request.layout = None

    def _keep(self, events: Sequence[pb.Event]) -> dict[int, Entry]:
        kept = {}
        for event in paced(events):
            if (message := message_of(event)) is None:
                continue
            if event.seq not in self._entries:
                self._entries[event.seq] = Entry(message)
                size = self._sizes[event.seq] = message.ByteSize()
                self._text_bytes += size
                self._has_files |= bool(getattr(message, "attachments", None))
            kept[event.seq] = self._entries[event.seq]
        return kept

    async def _read(self, seqs: Sequence[int]) -> dict[int, Entry]:
        """The messages as the journal has them, where a file is only a reference."""
        if not (missing := [*filterfalse(self._entries.__contains__, seqs)]):
            return dict(zip(seqs, map(self._entries.__getitem__, seqs), strict=True))
        # The history may be cleared during the read.
        known = {seq: self._entries[seq] for seq in seqs if seq in self._entries}
        events = await self._journal.at(self.key, missing)
        known |= await sliced(self._keep, events)
        if len(known) < len(set(seqs)):
            raise Fault(Code.DATA_LOSS, "JOURNAL_DAMAGED", "the context is not in the journal")
        found = {seq: known[seq] for seq in seqs}
        if self.on_growth:
            self.on_growth()
        return found

    async def message(self, seq: int) -> Message:
        return (await self._read([seq]))[seq].message

    async def words(self, message: Message) -> str:
        """All the text that the model can read in a stored message, also by reading on."""
        return await sliced(words_of, await self._filled(message, for_words=True))

    async def guarded_words(self, message: Message) -> str:
        """Adds the text of files that go as media, so that no label takes a text past a guard."""
        texts = [await self.words(message)]
        for file in filter(may_be_media, shown_files(message)):
            is_media = files.type_of(file) in files.SIGNATURES
            if is_media and files.may_be_text(await self._start(file)):
                texts.append(await sliced(files.text_in_media, await self._data(file.blob_id)))
        return "\n\n".join(filter(None, texts))

    async def entries(self, selection: Selection) -> tuple[dict[int, Entry], int]:
        """What `Selection.shown` gives, with the data of the files that the model is sent."""
        stored = await self._read(selection.seqs)
        if not self._has_files and not selection.shortened and not selection.carried:
            if self._altered:
                self._altered, self._shown_bytes = {}, 0
            return stored, 0
        shown, left_out = selection.shown([entry.message for entry in stored.values()])
        entries, with_data, altered = {}, {}, {}
        for seq, message in shown.items():
            if message is not stored[seq].message:
                last = self._altered.get(seq)
                is_same = last is not None and last.message == message
                entries[seq] = altered[seq] = last if last and is_same else Entry(message)
            elif getattr(message, "attachments", None):
                filled = self._with_data.get(seq) or Entry(await self._filled(message))
                entries[seq] = with_data[seq] = filled
            else:
                entries[seq] = stored[seq]
        self._with_data, self._altered = with_data, altered
        self._shown_bytes = sum(_file_bytes(stored[seq].message) for seq in with_data)
        self._shown_bytes += sum(entry.message.ByteSize() for entry in altered.values())
        if self.on_growth:
            self.on_growth()
        return entries, left_out

    async def _filled(self, message: Message, *, for_words: bool = False) -> Message:
        if isinstance(message, pb.AssistantMessage) or not message.attachments:
            return message
        del (filled := copy.deepcopy(message)).attachments[:]
        for file in shown_files(message):
            filled.attachments.append(file)
            if file.shown_in_part and not for_words:
                start = await self._data(file.blob_id, files.EXCERPT_BYTES)
                shown = files.excerpt(file.blob_id, start, 0, file.size)
                filled.attachments[-1].data = shown.encode()
            elif for_words and not file.text_size and files.type_of(file) in files.SIGNATURES:
                filled.attachments[-1].data = await self._start(file)
            elif shown_size(file):
                filled.attachments[-1].data = await self._data(file.blob_id)
        return filled

    async def _start(self, file: pb.Attachment) -> bytes:
        return await self._data(file.blob_id, files.SIGNATURE_BYTES)

    async def _data(self, blob_id: str, most: int = 2**30) -> bytes:
        if blob_id in self._unstored:
            return self._unstored[blob_id][1][:most]
        if (blob := await self._journal.blob(self.key, blob_id, 0, most)) is None:
            raise no_blob(blob_id)
        return blob[0]


def _file_bytes(message: Message) -> int:
    return sum(map(shown_size, shown_files(message)))
