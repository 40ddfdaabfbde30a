"""The schema's messages in words."""

import datetime
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import enum_word
from sojourn import v1 as pb


def words(enum: Any) -> dict[str, Any]:
    return {enum_word(enum, number): number for number in enum.values() if number}


def when(time: Timestamp) -> str:
    """Formats a time in the local zone. An unset time gives an empty string."""
    if not time.ByteSize():
        return ""
    return f"{time.ToDatetime(datetime.UTC).astimezone():%Y-%m-%d %H:%M:%S}"


def tokens(usage: pb.Usage) -> str:
    read = _parts(
        {"cached": usage.cached_input_tokens, "written to cache": usage.cache_write_tokens}
    )
    wrote = _parts({"reasoning": usage.reasoning_tokens})
    return f"{usage.input_tokens:,} in{read}, {usage.output_tokens:,} out{wrote}"


def _parts(counts: dict[str, int]) -> str:
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return parts and f" ({parts})"


def call_text(call: pb.ToolCall) -> str:
    return f"{call.name} {call.arguments_json}"


def awaited(plan: pb.Plan, standing_key: str = "") -> str:
    """Says what will start a loop's next iteration."""
    signals = [f"the signal {key}" for key in dict.fromkeys((plan.signal_key, standing_key)) if key]
    return " or ".join(filter(None, (when(plan.due_time), *signals)))
