"""Reads an export into memory."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import IO

from google.protobuf.message import DecodeError

from sojourn import v1 as pb
from sojourn_server.api.archive import Decoder, Kind, bad_export
from sojourn_server.core import parts
from sojourn_server.core.context.messages import LARGE_RESULT, shown_files
from sojourn_server.core.units import blob_id_of

MAX_BYTES = 1024**3
_PIECE_BYTES = 1024**2


@dataclass(slots=True)
class Recording:
    session_id: str
    events: list[pb.Event] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)

    def as_sent(self, message: pb.Input) -> pb.Input:
        """A user's message as its client sent it."""
        return pb.Input(text=message.text, attachments=self.files(message.attachments))

    def as_returned(self, result: pb.ToolResult) -> pb.ToolResult:
        """A result as its tool returned it, before a large one was cut to its start."""
        content = result.content
        for file in result.attachments:
            if file.media_type == LARGE_RESULT:
                content = self.blobs[file.blob_id].decode(errors="replace")
        files = self.files(shown_files(result))
        return pb.ToolResult(outcome=result.outcome, content=content, attachments=files)

    def files(self, stored: Iterable[pb.Attachment]) -> list[pb.Attachment]:
        return [
            pb.Attachment(name=file.name, media_type=file.media_type, data=self.blobs[file.blob_id])
            for file in stored
        ]


async def read(file: IO[bytes]) -> Recording:
    """Raises a Fault for a file that is no whole export."""
    total = 0

    async def pieces() -> AsyncIterator[bytes]:
        while piece := file.read(_PIECE_BYTES):
            yield piece

    async def count(size: int) -> None:
        nonlocal total
        if (total := total + size) > MAX_BYTES:
            raise bad_export("it is larger than 1 GiB, the most that a replay reads")

    decoder = Decoder(b"", pieces(), count)
    recording = Recording((await decoder.header()).session_id)
    is_own = True
    async for kind, body in decoder.records():
        # A subagent's answer is in its parent's journal, so the children are only checksummed.
        if not (is_own := is_own and kind != Kind.CHILD):
            total -= len(body)
        elif kind == Kind.BLOB:
            recording.blobs[blob_id_of(body)] = body
        elif kind == Kind.EVENT:
            recording.events.append(_event(recording, body))
    if not recording.events:
        raise bad_export("it holds no events")
    return recording


def _event(recording: Recording, body: bytes) -> pb.Event:
    seq = len(recording.events) + 1
    try:
        event = pb.Event.FromString(body)
    except DecodeError:
        raise bad_export(f"event {seq} is damaged") from None
    if event.WhichOneof("kind") is None:
        raise bad_export(f"event {seq} is of a kind that only a newer Sojourn knows: upgrade")
    if any(file.blob_id not in recording.blobs for _, file in parts.find(event, pb.Attachment)):
        raise bad_export(f"event {seq} names a blob that is not in it")
    return event
