"""Puts what models were sent into the journal, on the event that takes their effect's tab.

So a request adds no event and no commit. Its setup is written only where it differs from the last.
A crash loses the tab, so the round that begins a call records its first request as planned.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.units import blob_id_of, copied
from sojourn_server.errors import invalid
from sojourn_server.slices import paced

PIECE_BYTES = 64 * 1024
"""A text is cut into blobs of this size, which the store writes in the commit that names them."""
MAX_PIECES = 256
"""The most blobs that the requests of one call may name."""
MAX_REQUESTS = 64
"""How many of a call's requests are kept. They are its last ones."""
_MAX_RECORD_BYTES = 64 * 1024


class Sent(NamedTuple):
    """One request, as a tab keeps it."""

    record: pb.SentRequest
    """It still lacks its setup, and the position of its call."""
    setup: pb.RequestSetup
    setup_blobs: Mapping[str, bytes]
    own_blobs: Mapping[str, bytes]


def in_pieces(data: bytes | bytearray, blobs: dict[str, bytes]) -> Sequence[pb.Attachment]:
    """Cuts a text into pieces, and adds their blobs to `blobs`."""
    pieces = []
    for start in paced(range(0, len(data), PIECE_BYTES)):
        piece = bytes(data[start : start + PIECE_BYTES])
        blobs[blob_id := blob_id_of(piece)] = piece
        pieces.append(pb.Attachment(blob_id=blob_id))
    return pieces


def fit_together(requests: Sequence[Sent]) -> bool:
    """Whether one event may hold them, as far as the newest can have changed that."""
    if not requests:
        return True
    blobs = {name for each in requests for name in (*each.setup_blobs, *each.own_blobs)}
    return max(len(blobs), _count(requests[-1].record, requests[-1].setup)) <= MAX_PIECES


def _count(record: pb.SentRequest, setup: pb.RequestSetup) -> int:
    """A text may repeat one blob, and so have more pieces than blobs."""
    shared = setup.instructions, setup.tools, setup.settings
    return sum(map(len, (*shared, record.provided, record.message, record.unfinished)))


def write(
    event: pb.Event, began: int, requests: Iterable[Sent], setup: pb.RequestSetup | None
) -> dict[str, bytes]:
    """Adds them to an event that follows this setup, and gives the blobs to store with it."""
    blobs: dict[str, bytes] = {}
    setup = latest_setup(event.requests) or setup
    for sent in requests:
        event.requests.append(sent.record)
        (record := event.requests[-1]).began_seq = began
        own = sent.setup
        if was_guarded(setup) and not own.guarded:
            (own := copied(own)).guarded = True
        if setup is None or own != setup:
            record.setup.CopyFrom(own)
            stored = {piece.blob_id for piece in pieces_of(setup)} if setup else ()
            blobs |= {name: data for name, data in sent.setup_blobs.items() if name not in stored}
            setup = own
        blobs |= sent.own_blobs
    return blobs


def was_guarded(setup: pb.RequestSetup | None) -> bool:
    """Whether the journal so far may hold unguarded reasoning, whatever the config says today."""
    return setup is not None and setup.guarded


def latest_setup(records: Sequence[pb.SentRequest]) -> pb.RequestSetup | None:
    """It is a copy, since a reference would keep the whole event in memory."""
    for record in reversed(records):
        if record.HasField("setup"):
            (setup := pb.RequestSetup()).CopyFrom(record.setup)
            return setup
    return None


def pieces_of(setup: pb.RequestSetup) -> list[pb.Attachment]:
    return [*setup.instructions, *setup.tools, *setup.settings]


def texts_of(record: pb.SentRequest) -> list[pb.Attachment]:
    """The pieces of what this request alone said, which may quote any earlier message."""
    return [*record.provided, *record.message, *record.unfinished]


def check(event: pb.Event) -> None:
    outset = event.outset if event.HasField("outset") else None
    if outset and (len(outset.settings) > MAX_PIECES or outset.ByteSize() > _MAX_RECORD_BYTES):
        raise invalid("the settings of a turn", "are larger than any that a server writes")
    for record in event.requests:
        if _count(record, record.setup) > MAX_PIECES or record.ByteSize() > _MAX_RECORD_BYTES:
            raise invalid("the record of a request", "is larger than any that a server writes")


def redact(record: pb.SentRequest) -> bool:
    """Says whether it has changed. Its checksum goes too, since that could confirm a guess."""
    if pb.REQUEST_GAP_REDACTED in record.gaps or not (record.number or texts_of(record)):
        return False
    for name in ("provided", "message", "unfinished", "size", "checksum"):
        record.ClearField(name)
    record.gaps.append(pb.REQUEST_GAP_REDACTED)
    return True
