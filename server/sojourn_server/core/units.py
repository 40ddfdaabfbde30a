"""Times as whole milliseconds, sums of usage, and digests."""

import hashlib

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb

# The year 10000. Any time beyond it counts as this, so that sums of times fit in 64 bits.
_FARTHEST_MS = 253_402_300_800_000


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
    # A provider's absurd figure must not overflow the field and make the journal unfoldable.
    most = 2**64 - 1
    return pb.Usage(
        input_tokens=min(most, first.input_tokens + second.input_tokens),
        output_tokens=min(most, first.output_tokens + second.output_tokens),
        cached_input_tokens=min(most, first.cached_input_tokens + second.cached_input_tokens),
    )


def subtract_usage(whole: pb.Usage, part: pb.Usage) -> pb.Usage:
    return pb.Usage(
        input_tokens=whole.input_tokens - part.input_tokens,
        output_tokens=whole.output_tokens - part.output_tokens,
        cached_input_tokens=whole.cached_input_tokens - part.cached_input_tokens,
    )


def tokens(usage: pb.Usage) -> int:
    return usage.input_tokens + usage.output_tokens


def blob_id_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(message: Message) -> bytes:
    """Tells a repeat of a request from another use of its id."""
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()[:12]
