"""The options that choose sessions, for every command that works on many."""

import datetime
import re

import click

from sojourn import v1 as pb
from sojourn.durations import parts_of, seconds_in
from sojourn_server.cli import options
from sojourn_server.cli.words import words

_STATUSES = words(pb.SessionStatus)
_DAYS_AGO = {"TODAY": 0, "YESTERDAY": 1}
_DAY_CHARS = len("2026-03-31")
_TIME_FORMS = "write it as 2026-03-31, 2026-03-31T09:00+01:00, 'yesterday 14:00', or an age: 2h"


def _status(_: click.Context, __: click.Parameter, word: str | None) -> int:
    return int(_STATUSES[word]) if word else pb.SESSION_STATUS_UNSPECIFIED


def _failure(_: click.Context, __: click.Parameter, reason: str | None) -> str | None:
    return reason and ("any" if reason.lower() == "any" else reason.upper())


def _time(_: click.Context, option: click.Parameter, text: str | None) -> datetime.datetime | None:
    """A time with no zone is local, as are those that the commands print."""
    if text is None:
        return None
    text, now = " ".join(text.upper().split()), datetime.datetime.now().astimezone()
    day, _space, clock = re.sub(r" (?=\d:)", " 0", text).partition(" ")
    if day in _DAYS_AGO:
        day = (now.date() - datetime.timedelta(_DAYS_AGO[day])).isoformat()
    try:
        if parts_of(age := text.removesuffix(" AGO")):
            return now - datetime.timedelta(seconds=seconds_in("an age", age))
        time = datetime.datetime.fromisoformat(f"{day} {clock}".strip())
        if option.name == "until" and not clock and len(day) <= _DAY_CHARS:
            time += datetime.timedelta(1)
        return time.astimezone(datetime.UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(_TIME_FORMS) from None


session_filters = options.together(
    click.option(
        "--status", type=click.Choice(list(_STATUSES), case_sensitive=False), callback=_status
    ),
    options.metadata_option("A label to match."),
    click.option("--parent", metavar="SESSION", help="Only the children of this session."),
    click.option("--owner", metavar="USER", help="Only this end user's."),
    click.option("--agent", metavar="NAME", help="Only those that this agent has now."),
    click.option(
        "--since",
        metavar="TIME",
        callback=_time,
        help="Only those active since a local day or time, such as 'yesterday 14:00', or 2h.",
    ),
    click.option(
        "--until", metavar="TIME", callback=_time, help="Only those created by this day or time."
    ),
    click.option(
        "--failure",
        metavar="REASON|any",
        callback=_failure,
        help="Only those in which a turn failed for this reason, between those times.",
    ),
    click.option(
        "--feedback",
        type=click.Choice(["good", "bad", "any"], case_sensitive=False),
        help="Only those with such feedback on a turn.",
    ),
)
"""A command takes these as `**filters`, which `list_sessions` accepts. One not given is falsy."""
