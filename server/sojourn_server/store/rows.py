"""The columns that are derived from an event, so that it can be found without being read."""

import hashlib
import itertools
import math
import secrets
import zlib
from collections.abc import Iterable

from sojourn import v1 as pb
from sojourn_server.slices import pause
from sojourn_server.store.database import Row

KINDS = {field.name: field.number for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}
# A large event lies in a blob, and its row holds only that blob's id. No message begins so.
_POINTER = b"\0"
EVENT_BLOB_PREFIX = "event/"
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


def bodies_of(events: Iterable[pb.Event], most_bytes: float = math.inf) -> list[bytes]:
    """Stops at the event that passes `most_bytes`."""
    bodies = []
    for event in events:
        # An import must get the bytes that its original has, also where an event holds a map.
        bodies.append(body := event.SerializeToString(deterministic=True))
        if (most_bytes := most_bytes - len(body)) < 0:
            break
        pause()
    return bodies


def new_pointer() -> tuple[str, bytes]:
    """An id for a large event's blob, which no client can guess, and the body that names it."""
    blob_id = EVENT_BLOB_PREFIX + secrets.token_hex(16)
    return blob_id, _POINTER + blob_id.encode()


def pointed_to(body: bytes) -> str | None:
    return body[1:].decode() if body.startswith(_POINTER) else None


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
