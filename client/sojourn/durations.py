"""The one form of a duration, for the config, the command line and the SDK."""

import contextlib
import datetime
import math
import re

from sojourn.text import shorten

Duration = float | datetime.timedelta | str
"""A number of seconds, a timedelta, or text such as "90", "90s", "1h30m" and "2 days"."""
FORMS = "30 (seconds), 500ms, 90s, 5m, 1h30m, 2d or 1w"

_UNITS = {
    0.001: "ms millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}
_UNIT_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_PART = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]+)\s*"
_MAX_CHARACTERS = 100


def seconds_in(name: str, span: Duration) -> float:
    """Raises a ValueError that names the setting. Its range is for the caller to check."""
    seconds = math.nan
    if isinstance(span, datetime.timedelta):
        seconds = span.total_seconds()
    elif isinstance(span, str) and (parts := parts_of(span)):
        seconds = sum(count * _UNIT_SECONDS[unit] for count, unit in parts)
    elif not isinstance(span, bool):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            seconds = float(span)
    if math.isnan(seconds):
        given = shorten(repr(span), _MAX_CHARACTERS)
        raise ValueError(f"{name} must be a duration such as {FORMS}, not {given}")
    return seconds


def parts_of(text: str) -> list[tuple[float, str]]:
    """Returns each count with its unit, or nothing where the text is not made of those."""
    text = text.strip().lower()
    if len(text) > _MAX_CHARACTERS or not re.fullmatch(f"(?:{_PART})+", text):
        return []
    parts = [(float(count), unit) for count, unit in re.findall(_PART, text)]
    return parts if all(unit in _UNIT_SECONDS for _, unit in parts) else []


def duration_text(seconds: float) -> str:
    """Writes the two largest units of a duration, as in "2d3h"."""
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    parts = [*zip((*divmod(hours, 24), minute, second), "dhms", strict=True)]
    first = next((at for at, (count, _) in enumerate(parts) if count), 0)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count) or "0s"
