"""Reads a time for every command. One with no zone is local, as are those that they print."""

import datetime
import re

import click

from sojourn.durations import parts_of, seconds_in

_DAYS_AGO = {"TODAY": 0, "YESTERDAY": 1}
_DAY_CHARS = len("2026-03-31")
_FORMS = "write it as 2026-03-31, '2026-03-31 UTC', 2026-03-31T09:00+01:00 or 'yesterday 14:00'"


def moment(text: str, *, end_of_day: bool = False, hint: str = _FORMS) -> datetime.datetime:
    """A day alone stands for its start, or for its end."""
    text = " ".join(text.upper().split())
    zone = datetime.UTC if text.endswith(" UTC") else None
    day, _, clock = re.sub(r" (?=\d:)", " 0", text.removesuffix(" UTC")).partition(" ")
    if day in _DAYS_AGO:
        day = (datetime.datetime.now(zone).date() - datetime.timedelta(_DAYS_AGO[day])).isoformat()
    try:
        time = datetime.datetime.fromisoformat(f"{day} {clock}".strip())
        if end_of_day and not clock and len(day) <= _DAY_CHARS:
            time += datetime.timedelta(time.date() != datetime.date.max)
        if time.date() == datetime.date.max:
            # It stands for "never", and in some zones it lies beyond the calendar.
            return datetime.datetime.max.replace(tzinfo=datetime.UTC)
        return time.replace(tzinfo=time.tzinfo or zone).astimezone(datetime.UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(hint) from None


def bound(_: click.Context, option: click.Parameter, text: str | None) -> datetime.datetime | None:
    """The callback of `--since` and `--until`, which also take an age."""
    if text is None:
        return None
    hint = f"{_FORMS}, or as an age: 2h"
    if not parts_of(age := text.strip().lower().removesuffix("ago")):
        return moment(text, end_of_day=option.name == "until", hint=hint)
    try:
        return datetime.datetime.now(datetime.UTC) - datetime.timedelta(0, seconds_in("age", age))
    except (ValueError, OverflowError):
        raise click.BadParameter(hint) from None
