"""The [telemetry] section, and the `retention` key."""

import re
from datetime import timedelta
from typing import Literal, cast

from sojourn.durations import Duration, parts_of, seconds_in
from sojourn_server.config.fields import Section

_LONGEST_RETENTION = 10**9 * 86_400


class Telemetry(Section, frozen=True):
    log: Literal["text", "json"] | None = None
    metrics: int | str | None = None  # This is a port on loopback, or HOST:PORT.
    traces: bool = False
    trace_content: bool = False

    def __post_init__(self) -> None:
        if self.metrics is not None:
            host_and_port(self.metrics)
        if self.trace_content and not self.traces:
            raise ValueError("trace_content needs traces = true")


def host_and_port(metrics: int | str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(.+):)?([0-9]{1,5})", str(metrics))
    if not found or int(found[2]) > 65535:
        raise ValueError(f"metrics must be a port or HOST:PORT, not {metrics!r}")
    return found[1] or "127.0.0.1", int(found[2])


def retention_seconds(retention: object) -> float:
    """Reads a retention, whose unit must leave no doubt.

    Taking 30 as seconds or 6m as minutes, where days or months were meant, would empty the store.
    """
    parts = parts_of(retention) if isinstance(retention, str) else []
    units = [unit for _, unit in parts]
    if "m" in units and not any(unit.startswith("h") for unit in units[: units.index("m")]):
        raise ValueError(
            f"retention {retention!r} could be minutes or months: "
            'write minutes as in "30min", and months in days as in "180d"'
        )
    has_unit = parts or isinstance(retention, timedelta)
    seconds = seconds_in("retention", cast(Duration, retention)) if has_unit else 0
    if not 0 < seconds <= _LONGEST_RETENTION:
        raise ValueError(
            f'retention must be above 0 and have a unit, as in "30d" or "3600s", not {retention!r}'
        )
    return seconds
