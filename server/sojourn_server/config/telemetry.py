"""The [telemetry] section, and the `retention` key."""

import re
from typing import Literal

from sojourn_server.config.fields import Section

_UNIT_SECONDS = {"s": 1, "d": 86_400}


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


def retention_seconds(retention: str | float) -> float:
    """Parses a retention, which must have a unit.

    Taking a bare 30 as seconds where days were meant would empty the store.
    """
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([sd])", str(retention).strip().lower())
    if not found or not float(found[1]):
        raise ValueError(
            f'retention must be days or seconds above 0, as in "30d" or "3600s", not {retention!r}'
        )
    return float(found[1]) * _UNIT_SECONDS[found[2]]
