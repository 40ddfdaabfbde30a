"""What a line of a chat does, whether it is typed or piped in."""

import asyncio

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.narrator import Screen
from sojourn_server.cli.timers import OutageTimers
from sojourn_server.cli.waits import Questions
from sojourn_server.cli.watcher import Watcher, first_of


class Conversation:
    def __init__(
        self,
        client: sojourn.AsyncClient,
        session: sojourn.AsyncSession,
        screen: Screen,
        after: int,
        timers: OutageTimers,
    ) -> None:
        self.session = session
        self.watcher = Watcher(session, screen, after, timers)
        self._timers = timers
        self.questions = Questions(client, session, screen.say)
        self._screen = screen
        self._moved = asyncio.Event()

    async def follow(self) -> None:
        """Shows what happens, also after /new or /fork, until it is cancelled."""
        while True:
            await first_of(self.watcher.follow(self._ask), self._moved.wait())
            self._moved.clear()

    async def take(self, line: str, question: pb.Wait | None) -> bool:
        """Acts on a line that was entered under this question. Says whether the chat goes on."""
        if not line.strip():
            if self.watcher.paused:
                await self.session.resume()
            return True
        if question and await self.questions.answer(question, line):
            return True
        before = self.session.id
        if not (answer := await self.session.slash(line)):
            # With no active turn a steer is a send, so a turn that is just ending loses nothing.
            await self.session.steer(sojourn.unescape_slash(line))
            return True
        if answer.text:
            self._screen.say("answer", answer.text)
        if answer.session_id != before:
            after = (await self.session.info()).last_seq
            self.watcher = Watcher(self.session, self._screen, after, self._timers)
            self.questions.asked = None
            self._moved.set()
        return not answer.quit

    async def _ask(self) -> None:
        await self.questions.ask(self.watcher.waits)


REFUSALS = (sojourn.SojournError, click.ClickException)
"""The errors that fail one line of a chat without ending the chat."""
