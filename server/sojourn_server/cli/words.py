"""The schema's messages in words."""

import datetime
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from sojourn import v1 as pb


def word(enum: Any, value: int) -> str:
    """SESSION_STATUS_RUNNING is "running". A value from a newer server is its number."""
    return {number: name for name, number in words(enum).items()}.get(value, str(value))


def words(enum: Any) -> dict[str, Any]:
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    return {name.removeprefix(prefix).lower(): number for name, number in enum.items() if number}


def when(time: Timestamp) -> str:
    """In the local zone. An unset time is empty."""
    if not time.ByteSize():
        return ""
    return f"{time.ToDatetime(datetime.UTC).astimezone():%Y-%m-%d %H:%M:%S}"


def tokens(usage: pb.Usage) -> str:
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out"


def call_text(call: pb.ToolCall) -> str:
    return f"{call.name} {call.arguments_json}"


def awaited(plan: pb.Plan, standing_key: str = "") -> str:
    """What starts a loop's next iteration."""
    signals = [f"the signal {key}" for key in dict.fromkeys((plan.signal_key, standing_key)) if key]
    return " or ".join(filter(None, (when(plan.due_time), *signals)))
