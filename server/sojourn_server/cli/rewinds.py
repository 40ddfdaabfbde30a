"""The commands of `sojourn sessions` that list turns, take them back, or bring them in."""

import functools
import json
import re
from typing import IO, Any

import click

from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.attachments import MAX_INPUT_BYTES, advising_on_charsets, attach_option
from sojourn_server.cli.output import brief, say, say_json, say_table
from sojourn_server.cli.run import print_turn, reply_options, text_argument
from sojourn_server.cli.target import Target, targeted

_BLANKS = re.compile(r"\s*")
_PROMPT = re.compile(
    r"(system|developer)([ _-]?(prompt|message|instruction)s?)?|instructions?|preamble",
    re.IGNORECASE,
)
_WRAPPERS = ("messages", "history", "input")
_turn_option = click.option(
    "--turn", type=click.IntRange(1), metavar="N", help="The turn.  [default: the last that stands]"
)


@click.command()
@options.session_argument
@options.json_option
@targeted
async def turns(target: Target, session_id: str, as_json: bool) -> None:
    """List a session's turns with their numbers, oldest first."""
    async with target.connect("read") as client:
        found = [turn async for turn in client.session(session_id).turns()]
    if as_json:
        return say_json(found)
    rows = ((turn.number, _standing(turn), brief(turn.input.text, 60)) for turn in found)
    return say_table("TURN STATUS MESSAGE", rows, empty="No turns.")


def _standing(turn: pb.Turn) -> str:
    if turn.rewound:
        return "rewound"
    return "brought in" if turn.brought_in else enum_word(pb.TurnStatus, turn.status)


@click.command()
@options.session_argument
@_turn_option
@options.json_option
@targeted
async def rewind(target: Target, session_id: str, turn: int | None, as_json: bool) -> None:
    """Take back a turn and all later ones. The journal keeps them."""
    async with target.connect("act") as client:
        first = await client.session(session_id).rewind(turn)
    if as_json:
        return say_json({"turn": first})
    return say(f"Rewound to before turn {first}.")


@click.command()
@options.session_argument
@text_argument
@_turn_option
@attach_option
@options.secret_option
@reply_options
@targeted
async def edit(
    target: Target,
    session_id: str,
    text: str,
    wait: bool,
    no_stream: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Rewind a turn, send TEXT in its place, and print the reply as `sojourn run` does."""
    async with target.connect("stay" if wait else "act") as client:
        session = client.session(session_id)
        start = functools.partial(session.stream_edit, text, **given)
        with advising_on_charsets():
            await print_turn(target, client, session, start, wait, no_stream, as_json)


@click.command()
@options.session_argument
@_turn_option
@options.secret_option
@reply_options
@targeted
async def regenerate(
    target: Target, session_id: str, wait: bool, no_stream: bool, as_json: bool, **given: Any
) -> None:
    """Rewind a turn, send its message again, and print the reply as `sojourn run` does."""
    async with target.connect("stay" if wait else "act") as client:
        session = client.session(session_id)
        start = functools.partial(session.stream_regenerate, **given)
        await print_turn(target, client, session, start, wait, no_stream, as_json)


def _read_history(context: click.Context, _: click.Parameter, file: IO[bytes]) -> list[Any]:
    if len(data := file.read(2 * MAX_INPUT_BYTES + 1)) > 2 * MAX_INPUT_BYTES:
        raise click.ClickException("the history is larger than a request can be")
    values = _json_values(options.decode(data, "the history"))
    if not values:
        raise click.ClickException("the history is empty")
    whole = [messages for value in values if (messages := _conversation(value)) is not None]
    if whole and len(values) > 1:
        raise click.ClickException("the file holds several conversations: give one at a time")
    if whole and isinstance(wrapper := values[0], dict) and not context.params["skip_system"]:
        for name in (name for name in wrapper if wrapper[name] and _PROMPT.fullmatch(name)):
            raise click.ClickException(
                f"the history has a system prompt in {name!r}: put it in the agent's "
                "instructions, and leave it out here with --skip-system"
            )
    return whole[0] if whole else values


def _json_values(text: str) -> list[Any]:
    """Reads one JSON value or many, however they are spread over lines."""
    decoder, values, end = json.JSONDecoder(), [], 0
    while (start := end + len(_BLANKS.match(text, end)[0])) < len(text):  # type: ignore[index]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise click.ClickException(f"the history is not JSON or JSON Lines: {error}") from None
        values.append(value)
    return values


def _conversation(value: Any) -> list[Any] | None:
    inner = [value.get(name) for name in _WRAPPERS] if isinstance(value, dict) else [value]
    return next((messages for messages in inner if isinstance(messages, list)), None)


def _emptied_if_system(message: Any) -> Any:
    """An empty message is left out, and keeps the places that errors name."""
    role = str(message.get("role")).strip().lower() if isinstance(message, dict) else ""
    return {"role": "user", "content": ""} if role in ("system", "developer") else message


@click.command("bring-in")
@click.argument("history", metavar="FILE", type=click.File("rb"), callback=_read_history)
@click.option("--id", "new_id", metavar="ID", help="The id to give it.")
@click.option("--agent", metavar="NAME", help="An agent of the config.")
@click.option("--owner", metavar="USER", help="The end user whose session it is.")
@options.metadata_option("A label to give it.")
@click.option("--skip-system", is_flag=True, is_eager=True, help="Leave out the system prompt.")
@options.json_option
@targeted
async def bring_in(
    target: Target,
    history: list[Any],
    new_id: str | None,
    skip_system: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Create a session from a stored conversation, and print its id.

    FILE holds messages with a role and content, as JSON or JSON Lines. It can be "-" for stdin.
    """
    messages = list(map(_emptied_if_system, history)) if skip_system else history
    async with target.connect("act") as client:
        state = await client.session(new_id, history=messages, **settings).info()
    return say_json(state) if as_json else say(state.id)


COMMANDS = (turns, rewind, edit, regenerate, bring_in)
