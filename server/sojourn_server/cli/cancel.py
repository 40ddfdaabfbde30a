"""`sojourn sessions cancel`."""

from typing import Any

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import bulk, options
from sojourn_server.cli.narrator import PlainScreen
from sojourn_server.cli.output import brief, note, say, say_json, write_aside
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.watcher import seeing_through

_LIVE_LOOPS = (pb.LOOP_STATUS_RUNNING, pb.LOOP_STATUS_WAITING)


@click.command()
@bulk.choosing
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
    target: Target,
    turn: int | None,
    clear_queue: bool,
    dry_run: bool,
    as_json: bool,
    **choosing: Any,
) -> None:
    """End a turn, with its calls, reviews and subagents. The text so far is kept.

    A filter passes by workflows, and children unless it is --parent.
    """
    choice = bulk.chosen(**choosing)
    if len(choice.ids) == 1 and not dry_run:
        await _cancel_one(target, choice.ids[0], turn, clear_queue, as_json)
        return
    if turn:
        raise click.UsageError("--turn goes with one session, and with no --dry-run")
    async with target.connect("read" if dry_run else "act") as client:
        await (run := _Cancels(client, clear_queue, dry_run=dry_run, as_json=as_json)).over(choice)
    run.report()


class _Cancels(bulk.Run):
    verb = "cancelled"

    def __init__(self, client: sojourn.AsyncClient, clear_queue: bool, **how: bool) -> None:
        super().__init__(client, **how)
        self._clear_queue = clear_queue
        self._with_queues = 0

    def _doomed(self, session: pb.Session) -> list[int]:
        queued = session.queued_turns if self._clear_queue else ()
        return [turn for turn in (session.active_turn, *queued) if turn]

    async def would_change(self, session: pb.Session) -> bool:
        self._with_queues += bool(session.queued_turns and not self._clear_queue)
        return bool(self._doomed(session))

    def about(self, session: pb.Session) -> str:
        return f"turns {', '.join(map(str, self._doomed(session)))}"

    async def change(self, session: pb.Session) -> None:
        # With the queue goes a turn that has left it since the listing.
        turn = None if self._clear_queue else session.active_turn
        await self.client.session(session.id).cancel(turn, clear_queue=self._clear_queue)

    def remarks(self) -> list[str]:
        left = f"Sessions with queued turns: {self._with_queues}. --clear-queue cancels them too."
        return [left] if self._with_queues else []


async def _cancel_one(
    target: Target, session_id: str, turn: int | None, clear_queue: bool, as_json: bool
) -> None:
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
