"""`sojourn sessions cancel`."""

import click

from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.narrator import PlainScreen
from sojourn_server.cli.output import brief, note, say, say_json, write_aside
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.watcher import seeing_through

_LIVE_LOOPS = (pb.LOOP_STATUS_RUNNING, pb.LOOP_STATUS_WAITING)


@click.command()
@options.session_argument
@click.option(
    "--turn",
    type=click.IntRange(1, 2**32 - 1),
    metavar="N",
    help="This turn, whether it is active or queued.  [default: the active one]",
)
@click.option("--clear-queue", is_flag=True, help="Cancel the queued turns too.")
@options.json_option
@targeted
async def cancel(
    target: Target, session_id: str, turn: int | None, clear_queue: bool, as_json: bool
) -> None:
    """End a turn, with its calls, reviews and subagents. The text so far is kept."""
    async with target.connect("act") as client:
        before = await (session := client.session(session_id)).info()
        async with seeing_through(target, session, PlainScreen(main=write_aside)):
            # Naming the turn keeps the cancel from falling on one that has begun since.
            await session.cancel(turn or before.active_turn, clear_queue=clear_queue)
        cancelled = [
            event.turn
            async for event in session.events(before.last_seq)
            if event.turn_finished.result.status == pb.TURN_STATUS_CANCELLED
        ]
        if as_json:
            say_json({"cancelled_turns": cancelled})
        elif cancelled:
            say("\n".join(f"Cancelled turn {number}." for number in cancelled))
        else:
            note(f"Turn {turn} is neither active nor queued." if turn else "No turn was active.")
        _note_rest(await session.info())


def _note_rest(state: pb.Session) -> None:
    """Names the work that a cancel leaves, since whoever cancels may expect none."""
    if turns := [*filter(None, [state.active_turn]), *state.queued_turns]:
        note(f"Turns still open: {', '.join(map(str, turns))}. --clear-queue cancels them too.")
    for call in state.background_calls:
        command = f"sojourn sessions cancel-call {state.id} {brief(call.id)}"
        note(f"{brief(call.name)} goes on in the background. To end it: {command}")
    for loop in (loop for loop in state.loops if loop.status in _LIVE_LOOPS):
        note(f"Loop {loop.number} goes on. To end it: sojourn loops stop {state.id} {loop.number}")
