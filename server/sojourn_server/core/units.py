"""Times as whole milliseconds, and sums of usage."""

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb


def millis(value: Timestamp | Duration) -> int:
    return value.seconds * 1000 + value.nanos // 1_000_000


def timestamp(time_ms: int) -> Timestamp:
    return Timestamp(seconds=time_ms // 1000, nanos=time_ms % 1000 * 1_000_000)


def duration(span_ms: int) -> Duration:
    return Duration(seconds=span_ms // 1000, nanos=span_ms % 1000 * 1_000_000)


def add_usage(first: pb.Usage, second: pb.Usage) -> pb.Usage:
    most = 2**64 - 1  # a provider's absurd figure must not make the journal unfoldable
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
