"""Options and argument types that several commands share."""

import codecs
import json
import os
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, TypeVar

import click

from sojourn_server.cli.output import note

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Purpose = Literal["read", "act", "stay"]
"""Why a command connects: to read the store, to make one session work, or to stay indefinitely."""


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


config_options = together(
    click.option("--config", metavar="FILE", help="The config.  [default: sojourn.toml]"),
    click.option("--store", metavar="PATH", help="The database, in place of the config's."),
)
model_option = click.option(
    "--model", metavar="PROVIDER:MODEL", help="The model, in place of the config's."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
agent_option = click.option("--agent", metavar="NAME", help="The agent of a new session.")
owner_option = click.option("--owner", metavar="USER", help="The end user whose session it is.")
conversation_options = together(
    click.option(
        "--session",
        "session_id",
        metavar="ID",
        help="Go on in this session. With --agent, create it if it is missing.",
    ),
    agent_option,
    owner_option,
    model_option,
)
session_argument = click.argument("session_id", metavar="SESSION")
limit_option = click.option(
    "--limit",
    type=click.IntRange(0),
    metavar="N",
    default=50,
    help="The most to show, or 0 for all.  [default: 50]",
)


def metadata_option(help: str) -> Callable[[F], F]:
    return click.option("--metadata", metavar="KEY=VALUE", multiple=True, callback=pairs, help=help)


def pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in given):
        raise click.BadParameter("write it as KEY=VALUE")
    return dict(pair.split("=", 1) for pair in given)


def _secrets(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> dict[str, str]:
    if not all(os.environ.get(name) for name in names):
        # The name is not repeated, because it may be a value that was typed by mistake.
        raise click.BadParameter("each must be the name of an environment variable that is set")
    return {name: os.environ[name] for name in names}


secret_option = click.option(
    "--secret",
    "secrets",
    metavar="NAME",
    multiple=True,
    callback=_secrets,
    help="Give tools the environment variable NAME as a secret. Can be repeated.",
)


async def newest(items: AsyncIterator[T], limit: int) -> list[T]:
    taken: list[T] = []
    async for item in items:
        if limit and len(taken) == limit:
            note(f"These are the newest {limit}. --limit 0 shows all.")
            break
        taken.append(item)
    return taken


class ListingGroup(click.Group):
    """A group whose bare name means its `list` command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        return super().parse_args(ctx, args)


def decode(data: bytes, what: str) -> str:
    """Reads UTF-8, or UTF-16 that begins with its byte order mark."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        problem = f"{what} is not UTF-8 text: see byte {error.start + 1}"
        raise click.ClickException(problem) from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"that is not JSON: {error}") from None


def parse_arguments(text: str) -> dict[str, Any]:
    if not isinstance(arguments := parse_json(text), dict):
        raise click.BadParameter('a call takes a JSON object, such as {"amount": 5}')
    return arguments
