"""Follows a live session: narrates it, and knows what it is doing."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.activity import Activity
from sojourn_server.cli.narrator import Narrator, PlainScreen, Screen
from sojourn_server.cli.output import note
from sojourn_server.cli.target import Target, targeted
from sojourn_server.cli.timers import OutageTimers
from sojourn_server.cli.words import awaits_worker, worker_text

Busy = Callable[[pb.Session], bool]
Changed = Callable[[], Coroutine[Any, Any, None]]


def turn_runs(state: pb.Session) -> bool:
    """Says whether the session is at work on anything but background calls."""
    is_aside = state.background_calls and not (state.active_turn or state.queued_turns)
    return state.status == pb.SESSION_STATUS_RUNNING and not is_aside


def server_works(state: pb.Session) -> bool:
    """Says whether a private server, which no worker reaches, still has work in the session."""
    running = state.status == pb.SESSION_STATUS_RUNNING
    if running and not any(wait.HasField("worker") for wait in state.waits):
        return True
    aside = sum(not wait.turn for wait in state.waits)
    turn_works = running and bool(state.active_turn) and aside == len(state.waits)
    # While a turn waits for someone, the status does not tell of calls in the background.
    can_work = running or (state.status == pb.SESSION_STATUS_WAITING and bool(state.active_turn))
    return turn_works or (can_work and aside < len(state.background_calls))


class Watcher:
    def __init__(
        self, session: sojourn.AsyncSession, screen: Screen, after: int, timers: OutageTimers
    ) -> None:
        self._timers = timers
        self.waits: dict[str, pb.Wait] = {}
        self.active_turn = 0
        self.paused = False
        self.position = after
        self._session = session
        self._screen = screen
        self.narrator = Narrator(screen)
        self._attached_at: int | None = None
        self._moved = asyncio.Condition()

    async def follow(self, changed: Changed | None = None) -> None:
        """Narrates the session until it is cancelled.

        `changed` is awaited after each new update, but not while earlier events are being replayed.
        """
        with activity_on(self._screen) as activity:
            async with contextlib.aclosing(self._session.updates(self.position)) as updates:
                async for update in updates:
                    activity.take(update)
                    if update.HasField("delta"):
                        self.narrator.delta(update.delta)
                    elif not update.HasField("progress"):
                        await self._advance(update, changed)

    async def _advance(self, update: pb.Update, changed: Changed | None) -> None:
        async with self._moved:
            if update.HasField("attached"):
                self._attach(update.attached)
            elif update.HasField("event"):
                self._take(update.event)
            if changed and self._has_reached(0):
                await changed()
            self._moved.notify_all()

    async def settled(self, busy: Busy) -> pb.Session:
        """Waits until the session is no longer `busy` and `follow` has shown all of its events."""
        await self._reach(0)
        while True:
            state = await self._session.info()
            running = busy(state)
            await self._reach(state.last_seq + running)
            if not running:
                return state

    async def _reach(self, position: int) -> None:
        async with self._moved:
            await self._moved.wait_for(lambda: self._has_reached(position))

    def _has_reached(self, position: int) -> bool:
        return self._attached_at is not None and self.position >= max(position, self._attached_at)

    def _attach(self, state: pb.Session) -> None:
        self._attached_at = state.last_seq
        self.waits = {wait.id: wait for wait in state.waits}
        self.active_turn = state.active_turn
        self.narrator.attached(state)
        for wait in state.waits:
            self._timers.watch(state.id, wait)
        if self.position >= state.last_seq:
            self._narrate_waits()
        self.paused = state.status == pb.SESSION_STATUS_PAUSED

    def _narrate_waits(self) -> None:
        """Tells of an outage that began before the events that were shown."""
        for wait in self.waits.values():
            self.narrator.waiting(wait)

    def _take(self, event: pb.Event) -> None:
        self.narrator.event(event)
        is_news, self.position = self._has_reached(0), event.seq
        if event.seq == self._attached_at:
            self._narrate_waits()
        match kind := is_news and event.WhichOneof("kind"):
            case "turn_started":
                self.active_turn = event.turn
            case "turn_finished" if event.turn == self.active_turn:
                self.active_turn = 0
            case "session_paused" | "session_resumed":
                self.paused = kind == "session_paused"
            case "wait_started":
                self.waits[event.wait_started.wait.id] = event.wait_started.wait
                self._timers.watch(self._session.id, event.wait_started.wait)
            case "session_faulted" if event.session_faulted.dropped:
                self.waits.clear()
            case "wait_updated":
                self.waits[event.wait_updated.wait.id] = event.wait_updated.wait
            case "wait_ended":
                self.waits.pop(event.wait_ended.wait_id, None)


def activity_on(screen: Screen) -> contextlib.closing[Activity]:
    return contextlib.closing(Activity(functools.partial(screen.say, "note"), screen.progress))


def note_stranded(state: pb.Session) -> None:
    """Says that a private server ends with calls that only a worker can run."""
    if wait := next(filter(awaits_worker, state.waits), None):
        note(f"{worker_text(wait.worker)} Workers need `sojourn serve`, and it goes on under that.")


async def first_of(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs jobs until one ends, stops the others, and raises what it raised."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def note_wind_down(target: Target, session: sojourn.AsyncSession) -> None:
    if target.private and (await session.info()).status == pb.SESSION_STATUS_RUNNING:
        note("Letting running work finish. Ctrl-C leaves at once.")


@contextlib.asynccontextmanager
async def acting_on(target: Target, session_id: str) -> AsyncIterator[sojourn.AsyncClient]:
    """Connects for a command that sets off work in a session, and sees that work through."""
    async with target.connect("act") as client:
        session = client.session(session_id)
        async with seeing_through(target, session, PlainScreen()):
            yield client


def on_session(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Runs a command inside `acting_on`, with the session in place of its `session_id`."""

    @functools.wraps(command)
    async def run(target: Target, session_id: str, **given: Any) -> None:
        async with acting_on(target, session_id) as client:
            await command(client.session(session_id), **given)

    return targeted(run)


@contextlib.asynccontextmanager
async def seeing_through(
    target: Target, session: sojourn.AsyncSession, screen: Screen
) -> AsyncIterator[None]:
    """Keeps a private server up after the block, and shows the work it set off until that stops."""
    if not target.private:
        yield
        return
    watcher = Watcher(session, screen, (await session.info()).last_seq, target.timers)
    yield
    await first_of(watcher.follow(), watcher.settled(server_works))
    note_stranded(state := await session.info())
    if any(loop.status == pb.LOOP_STATUS_WAITING for loop in state.loops):
        note("No server is running. Loops go on once `sojourn serve` does.")
