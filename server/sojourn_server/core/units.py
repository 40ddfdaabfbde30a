"""Times as whole milliseconds, sums of usage, sizes and digests."""

import functools
import hashlib
from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb
from sojourn_server.slices import PIECE_SIZE, in_pieces

# The year 10000. Any time beyond it counts as this, so that sums of times fit in 64 bits.
_FARTHEST_MS = 253_402_300_800_000
_MOST_TOKENS = 2**64 - 1
_M = TypeVar("_M", bound=Message)


def millis(value: Timestamp | Duration) -> int:
    time_ms = value.seconds * 1000 + value.nanos // 1_000_000
    if -_FARTHEST_MS < time_ms < _FARTHEST_MS:
        return time_ms
    return _FARTHEST_MS if time_ms > 0 else -_FARTHEST_MS


def timestamp(time_ms: int) -> Timestamp:
    return Timestamp(seconds=time_ms // 1000, nanos=time_ms % 1000 * 1_000_000)


def duration(span_ms: int) -> Duration:
    return Duration(seconds=span_ms // 1000, nanos=span_ms % 1000 * 1_000_000)


def add_usage(first: pb.Usage, second: pb.Usage) -> pb.Usage:
    return _combined(first, second, 1) if first.ByteSize() else copied(second)


def total_usage(parts: Iterable[pb.Usage]) -> pb.Usage:
    return functools.reduce(add_usage, parts, pb.Usage())


def subtract_usage(whole: pb.Usage, part: pb.Usage) -> pb.Usage:
    return _combined(whole, part, -1)


def _combined(first: pb.Usage, second: pb.Usage, sign: int) -> pb.Usage:
    total = copied(first)
    for field, count in second.ListFields():
        # A provider's absurd figure must not overflow the field and make the journal unfoldable.
        count = getattr(total, name := field.name) + sign * count
        setattr(total, name, 0 if count < 0 else min(count, _MOST_TOKENS))
    return total


def tokens(usage: pb.Usage) -> int:
    return usage.input_tokens + usage.output_tokens


def blob_id_of(data: bytes) -> str:
    return _sha256(data).hex()


def _sha256(data: bytes) -> bytes:
    if len(data) <= PIECE_SIZE:
        return hashlib.sha256(data).digest()
    hashed = hashlib.sha256()
    for piece in in_pieces(data):
        hashed.update(piece)
    return hashed.digest()


def utf8(text: str) -> bytes:
    return b"".join([piece.encode() for piece in in_pieces(text)])


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else sum(len(piece.encode()) for piece in in_pieces(text))


def copied(message: _M) -> _M:
    """It takes half the time of `copy.deepcopy`."""
    (copy := type(message)()).CopyFrom(message)
    return copy


def rebuilt(message: _M, **changes: object) -> _M:
    """A copy with other fields. A message would keep the memory of a field that is cleared."""
    return type(message)(**{field.name: value for field, value in message.ListFields()} | changes)


def journal_mark(session_id: str) -> bytes:
    """It is a hash, since an id may hold a user's name, and copies outlive their original."""
    return _sha256(session_id.encode())[:8]


def digest(message: Message) -> bytes:
    """Tells a repeat of a request from another use of its id."""
    return _sha256(message.SerializeToString(deterministic=True))[:12]
