"""What a line of a chat does, whether it is typed or piped in."""

import asyncio
import re

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.narrator import Screen
from sojourn_server.cli.questions import Asked, OnShow, Questions
from sojourn_server.cli.timers import OutageTimers
from sojourn_server.cli.waits import FOR_ANOTHER, is_anothers
from sojourn_server.cli.watcher import Watcher, first_of

ANSWER_COMMAND = "/answer"
_ANSWER = re.compile(rf"\s*{ANSWER_COMMAND}(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
_ANSWER_HELP = f"{ANSWER_COMMAND + ' [ANSWER]':<34}Answer what a background call waits for."
_STEER = re.compile(r"\s*steer:\s*(\S.*)", re.IGNORECASE | re.DOTALL)
_NO_ANSWER = (
    "that is not one of the answers above, so nothing was sent. "
    "To send a message in place of an answer, write steer: TEXT"
)
_NOT_YOURS = (
    "the turn waits for someone else, such as a reviewer, so nothing was sent. "
    "To withdraw the request and send a message, write steer: TEXT"
)


class Conversation:
    def __init__(
        self,
        client: sojourn.AsyncClient,
        session: sojourn.AsyncSession,
        screen: Screen,
        after: int,
        timers: OutageTimers,
        secrets: dict[str, str],
    ) -> None:
        self.session = session
        self.watcher = Watcher(session, screen, after, timers)
        self._client = client
        self._timers = timers
        self.questions = Questions(client, session, screen.say, secrets)
        self._secrets = secrets
        self._screen = screen
        self._moved = asyncio.Event()
        self._told: set[str] = set()

    async def follow(self) -> None:
        """Shows what happens, also after /new or /fork, until it is cancelled."""
        while True:
            await first_of(self.watcher.follow(self._ask), self._moved.wait())
            self._moved.clear()

    async def take(self, line: str, on_show: OnShow) -> bool:
        """Acts on a line that was entered under these questions. Says whether the chat goes on."""
        asked, word = on_show.of_turn, line.strip().lower()
        declined = word == "/decline" and next(filter(_is_question, on_show), None)
        if aside := _ANSWER.fullmatch(line):
            await self._answer_aside(on_show.of_background, aside[1] or "")
        elif declined:
            await declined.answer(line)
        elif not word and self.watcher.paused:
            await self.session.resume()
        elif not word:
            if asked:
                await asked.answer(line)
        elif (goes_on := await self._run_command(line)) is not None:
            return goes_on
        elif not (asked or await self._waits_for_another()):
            # With no active turn a steer is a send, so a turn that is just ending loses nothing.
            await self.session.steer(sojourn.unescape_slash(line), secrets=self._secrets)
        elif steer := _STEER.fullmatch(line):
            await self.session.steer(steer[1], secrets=self._secrets)
        elif not asked:
            raise click.ClickException(_NOT_YOURS)
        elif not await asked.answer(line):
            raise click.ClickException(_NO_ANSWER)
        return True

    async def _answer_aside(self, asked: Asked | None, line: str) -> None:
        if not asked:
            raise click.ClickException("no background call waits for an answer")
        if await asked.answer(line):
            return
        await asked.show(self._client)
        if line:
            raise click.ClickException("that is not one of the answers above")

    async def _run_command(self, line: str) -> bool | None:
        """Says whether the chat goes on, or gives None where the line is no slash command."""
        before = self.session.id
        if not (answer := await self.session.slash(line, secrets=self._secrets)):
            return None
        if answer.text:
            self._screen.say("answer", answer.text)
        if line.strip().lower() == "/help":
            self._screen.say("answer", _ANSWER_HELP)
        if answer.session_id != before:
            after = (await self.session.info()).last_seq
            self.watcher = Watcher(self.session, self._screen, after, self._timers)
            self.questions.on_show = OnShow()
            self._moved.set()
        return not answer.quit

    async def _ask(self) -> None:
        await self.questions.ask(self.watcher.waits)
        if (waits := {*self.watcher.waits}) - self._told and await self._waits_for_another():
            self._told = waits
            self._screen.say("note", FOR_ANOTHER)

    async def _waits_for_another(self) -> bool:
        if not any(wait.turn and is_anothers(wait) for wait in self.watcher.waits.values()):
            return False
        # To an end user, a call that a worker is running looks like a review.
        return (await self.session.info()).status == pb.SESSION_STATUS_WAITING


def _is_question(asked: Asked | None) -> bool:
    return bool(asked and asked.wait.HasField("question"))


REFUSALS = (sojourn.SojournError, click.ClickException)
"""The errors that fail one line of a chat without ending the chat."""
