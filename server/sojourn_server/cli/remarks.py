"""`sojourn sessions annotate` and `sojourn sessions feedback`."""

from typing import Literal

import click

from sojourn import enum_word
from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.output import brief, say_json, say_table
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.words import when


@click.command()
@options.session_argument
@click.argument("values", metavar="[KEY=VALUE]...", nargs=-1, callback=options.pairs)
@click.option("--remove", metavar="KEY", multiple=True, help="A key to remove. Can be repeated.")
@options.json_option
@targeted
async def annotate(
    target: Target, session_id: str, values: dict[str, str], remove: tuple[str, ...], as_json: bool
) -> None:
    """Set or remove annotations, such as title=Refund, and print those that the session has."""
    if both := values.keys() & remove:
        raise click.UsageError(f"{min(both)} is both set and removed")
    async with target.connect("act" if values or remove else "read") as client:
        session = client.session(session_id)
        if values or remove:
            await session.annotate({**values, **dict.fromkeys(remove)})
        annotations = dict(sorted((await session.info()).annotations.items()))
    if as_json:
        return say_json(annotations)
    rows = ((key, brief(value, 300)) for key, value in annotations.items())
    return say_table("KEY VALUE", rows, empty="No annotations.")


@click.command()
@options.session_argument
@click.argument("turn", type=click.IntRange(1), required=False)
@click.argument("rating", type=click.Choice(["good", "bad"], case_sensitive=False), required=False)
@click.option("--comment", metavar="TEXT", default="", help="Why.")
@click.option("--withdraw", is_flag=True, help="Take the turn's feedback back.")
@options.json_option
@targeted
async def feedback(
    target: Target,
    session_id: str,
    turn: int | None,
    rating: Literal["good", "bad"] | None,
    comment: str,
    withdraw: bool,
    as_json: bool,
) -> None:
    """Rate a TURN or comment on it. Prints its feedback, or with no TURN that of every turn."""
    changes = bool(rating or comment or withdraw)
    if changes and not turn:
        raise click.UsageError("give the number of a TURN")
    if withdraw and (rating or comment):
        raise click.UsageError("--withdraw takes no rating and no comment")
    async with target.connect("act" if changes else "read") as client:
        session = client.session(session_id)
        if turn and withdraw:
            await session.withdraw_feedback(turn)
        elif turn and changes:
            await session.give_feedback(turn, rating, comment=comment)
        turns = [
            each
            async for each in session.turns()
            if each.HasField("feedback") and turn in (None, each.number)
        ]
    if as_json:
        return say_json(turns)
    rows = (
        (each.number, *_cells(given))
        for each in turns
        for given in (each.feedback, each.other_feedback)
        if given.ByteSize()
    )
    return say_table("TURN RATING BY TIME COMMENT", rows, empty="No feedback.")


def _cells(given: pb.Feedback) -> tuple[str, ...]:
    rating = enum_word(pb.Rating, given.rating) if given.rating else ""
    return rating, given.actor, when(given.time), brief(given.comment, 300)
