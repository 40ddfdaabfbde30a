"""The options that choose sessions, for every command that works on many."""

from collections.abc import Mapping
from typing import Any

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import options, times
from sojourn_server.cli.output import note
from sojourn_server.cli.words import words
from sojourn_server.text import quoted

_STATUSES = words(pb.SessionStatus)

_UNKNOWN = {
    "agent": "No session at all has the agent {}. Check its spelling.",
    "failure": "No turn at all has failed with {}. Check its spelling, or try --failure any.",
}


async def note_unknown(client: sojourn.AsyncClient, filters: Mapping[str, Any]) -> None:
    """After an empty result, it names a filter that matches nothing even alone.

    That is no error: an agent may be new, and most reasons never occur.
    """
    for name, words_for_it in _UNKNOWN.items():
        if (value := filters.get(name)) and (name, value) != ("failure", "any"):
            async for _ in client.list_sessions(**{name: value}):
                break
            else:
                note(words_for_it.format(quoted(value)))


def _status(_: click.Context, __: click.Parameter, word: str | None) -> int:
    return int(_STATUSES[word]) if word else pb.SESSION_STATUS_UNSPECIFIED


def _failure(_: click.Context, __: click.Parameter, reason: str | None) -> str | None:
    return reason and ("any" if reason.lower() == "any" else reason.upper())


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
        callback=times.bound,
        help="Only those active since a local day or time, such as 'yesterday 14:00', or 2h.",
    ),
    click.option(
        "--until",
        metavar="TIME",
        callback=times.bound,
        help="Only those created by this day or time.",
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
