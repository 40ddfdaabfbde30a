"""`sojourn chat`."""

import asyncio
import concurrent.futures
import os
import threading
from typing import IO

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import output
from sojourn_server.cli.attachments import MAX_INPUT_BYTES
from sojourn_server.cli.conversation import REFUSALS, Conversation
from sojourn_server.cli.narrator import Narrator, PlainScreen, Voice
from sojourn_server.cli.options import conversation_options, decode, secret_option
from sojourn_server.cli.pending import note_pending
from sojourn_server.cli.run import EXIT_WAITING, abandon
from sojourn_server.cli.target import Target, open_session, targeted
from sojourn_server.cli.watcher import first_of, note_wind_down, server_works, turn_runs

HISTORY_EVENTS = 50


@click.command()
@conversation_options
@secret_option
@targeted
async def chat(
    target: Target,
    session_id: str | None,
    agent: str | None,
    owner: str | None,
    model: str | None,
    secrets: dict[str, str],
) -> None:
    """Talk to an agent.

    Typing during a reply steers it, Ctrl-C cancels it, and Ctrl-D quits. /help lists the slash
    commands. From a pipe, each line waits for the reply to the one before.
    """
    interactive = os.isatty(0) and os.isatty(1)
    async with target.connect("stay" if interactive else "act", model) as client:
        session = await open_session(client, session_id, agent, model, owner)
        if model and model != (await session.info()).agent.profile.model:
            await session.update(model=model)
        state = await session.info()
        partner = state.agent.profile.model or state.agent.name
        output.note(f"Session {state.id} with {partner}. /help lists commands.")
        await _recall(session, state)
        if not interactive:
            await _PipedChat(client, session, state.last_seq, target, secrets).run()
            return
        # This is imported late because prompt_toolkit is slow to load.
        from sojourn_server.cli.terminal import TerminalChat

        await TerminalChat(client, session, state.last_seq, target.timers, secrets).run()
        await note_wind_down(target, session)
        output.note(f"Go on with: sojourn chat --session {session.id}")


async def _recall(session: sojourn.AsyncSession, state: pb.Session) -> None:
    # The history goes to stderr, so that stdout holds only new replies.
    screen = PlainScreen(main=output.write_aside)
    narrator = Narrator(screen)
    narrator.attached(state)
    if after := max(state.last_seq - HISTORY_EVENTS, 0):
        screen.say("note", f"For what came earlier: sojourn sessions show {state.id}")
    outages: set[str] = set()
    async for event in session.events(after):
        wait = event.wait_started.wait
        if wait.HasField("outage"):
            outages.add(wait.id)
        # The chat tells of an outage that still lasts, and one that is over no longer matters.
        if event.seq <= state.last_seq and not outages & {wait.id, event.wait_ended.wait_id}:
            narrator.event(event)


class _PipedChat(PlainScreen):
    def __init__(
        self,
        client: sojourn.AsyncClient,
        session: sojourn.AsyncSession,
        after: int,
        target: Target,
        secrets: dict[str, str],
    ) -> None:
        super().__init__()
        self._conversation = Conversation(client, session, self, after, target.timers, secrets)
        self._client = client
        self._target = target
        self._state = pb.Session()
        self._failed = False

    def say(self, voice: Voice, text: str) -> None:
        self._failed |= voice == "error"
        super().say(voice, text)

    async def run(self) -> None:
        try:
            await first_of(self._conversation.follow(), self._attend())
        except (asyncio.CancelledError, BrokenPipeError):
            if self._conversation.watcher.active_turn:
                await abandon(self._conversation.session.cancel())
            raise
        await note_pending(self._target, self._client, self._state)
        if self._failed or self._state.active_turn:
            raise click.exceptions.Exit(1 if self._failed else EXIT_WAITING)

    async def _attend(self) -> None:
        await self._read()
        if self._target.private:
            # Background calls would otherwise end with the server.
            self._state = await self._conversation.watcher.settled(server_works)

    async def _settle(self) -> None:
        def busy(state: pb.Session) -> bool:
            return turn_runs(state) and (server_works(state) or not self._target.private)

        self._state = await self._conversation.watcher.settled(busy)

    async def _read(self) -> None:
        conversation = self._conversation
        # This avoids sys.stdin, which Python cannot close at exit while a thread is reading it.
        stdin = open(0, "rb", closefd=False)  # noqa: SIM115
        await self._settle()
        while data := await _next_line(stdin):
            if len(data) > MAX_INPUT_BYTES:
                raise click.ClickException("a line is longer than 32 MiB")
            try:
                line = decode(data, "a line").rstrip("\n")
                if not await conversation.take(line, conversation.questions.on_show):
                    return
            except sojourn.UnavailableError:
                raise
            except REFUSALS as error:
                self.say("error", error.message)
            await self._settle()


async def _next_line(file: IO[bytes]) -> bytes:
    """Reads a line in a daemon thread, so that Ctrl-C need not wait for the read."""
    line: concurrent.futures.Future[bytes] = concurrent.futures.Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(file.readline(MAX_INPUT_BYTES + 1))
        except OSError as error:
            line.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(line)
