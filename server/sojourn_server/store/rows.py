"""The columns that are derived from an event, so that it can be found without being read."""

import hashlib

from sojourn import v1 as pb
from sojourn_server.store.database import Row

KINDS = {field.name: field.number for field in pb.Event.DESCRIPTOR.oneofs_by_name["kind"].fields}


def hash64(*parts: str) -> int:
    """Keeps an index small. Whoever looks a hash up also compares the text."""
    digest = hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def event_row(session: int, event: pb.Event) -> Row:
    """A landmark is the number that a listing of that kind of event is ordered by."""
    landmark = None
    match kind := event.WhichOneof("kind") or "":
        case "turn_queued" | "turn_finished":
            landmark = event.turn
        case "loop_finished":
            landmark = event.loop_finished.loop
        case "anchor_set" | "context_reset" if getattr(event, kind).label:
            landmark = event.seq
    command = hash64(event.command_id) if event.command_digest and event.command_id else None
    return session, event.seq, KINDS[kind], landmark, command, event.SerializeToString()
