"""The options that choose sessions, for every command that works on many."""

import click

from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.words import words

_STATUSES = words(pb.SessionStatus)


def _status(_: click.Context, __: click.Parameter, word: str | None) -> int:
    return int(_STATUSES[word]) if word else pb.SESSION_STATUS_UNSPECIFIED


session_filters = options.together(
    click.option(
        "--status", type=click.Choice(list(_STATUSES), case_sensitive=False), callback=_status
    ),
    options.metadata_option("A label to match."),
    click.option("--parent", metavar="SESSION", help="Only the children of this session."),
    click.option("--owner", metavar="USER", help="Only this end user's."),
    click.option("--agent", metavar="NAME", help="Only those that this agent has now."),
)
"""A command takes these as `**filters`, which `list_sessions` accepts. One not given is falsy."""
