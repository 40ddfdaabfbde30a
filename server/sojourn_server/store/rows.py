"""The columns that are derived from an event, so that it can be found without being read."""

import hashlib
import itertools
import zlib

from sojourn import v1 as pb
from sojourn_server.store.database import Row

KINDS = {field.name: field.number for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
TOMBSTONE_MARK = "\t"
"""No id has this character, so it tells a digest from the plain id that format 1 kept."""


def hash64(*parts: str) -> int:
    """Keeps an index small. Whoever looks a hash up also compares the text."""
    digest = hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def tombstone(tenant: str, session_id: str) -> tuple[str, str]:
    """A deleted session's row. It holds a digest, since an id may hold a user's name."""
    digest = hashlib.blake2b(f"{tenant}\0{session_id}".encode(), digest_size=16).hexdigest()
    return tenant, TOMBSTONE_MARK + digest


def checksum(data: bytes) -> int:
    """CRC-32, moved into the range of a signed 32-bit column."""
    return zlib.crc32(data) - 2**31


def sound(data: object, stored: object) -> bool:
    """Damage can also change the type that SQLite gives a value."""
    return isinstance(data, bytes) and checksum(data) == stored


def start_of(first: pb.Event) -> int:
    """What a journal shares with its forks and imports. No redaction or encoding changes it."""
    created = first.session_created
    labels = itertools.chain.from_iterable(sorted(created.metadata.items()))
    # Release 0.1.0 wrote no mark, so its journals are told apart by their time and labels.
    return hash64(created.journal_mark.hex(), f"{first.time.seconds}.{first.time.nanos}", *labels)


def event_row(session: int, event: pb.Event, body: bytes) -> Row:
    """A landmark is the number by which an event of that kind is ordered or found."""
    landmark = None
    match kind := event.WhichOneof("kind") or "":
        case "session_created":
            landmark = start_of(event)
        case "turn_queued" | "turn_finished":
            landmark = event.turn
        case "loop_finished":
            landmark = event.loop_finished.loop
        case "message_redacted":
            landmark = event.seq
        case "anchor_set" | "context_reset" if getattr(event, kind).label:
            landmark = event.seq
    command = hash64(event.command_id) if event.command_digest and event.command_id else None
    return session, event.seq, KINDS[kind], landmark, command, body, checksum(body)
