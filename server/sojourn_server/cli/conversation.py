"""What a line of a chat does, whether it is typed or piped in."""

import asyncio

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli.narrator import Screen
from sojourn_server.cli.options import parse_arguments
from sojourn_server.cli.output import exact
from sojourn_server.cli.waits import needs_person, subject
from sojourn_server.cli.watcher import Watcher, first_of

_CALL_ANSWERS = "y approves, n denies, n: WHY says why, e: JSON approves with other arguments."
_TEXT_ANSWERS = "y approves, n denies, n: WHY says why."
_DOUBT_ANSWERS = "retry runs it again, done: RESULT or failed: WHY tells the model."


class Conversation:
    def __init__(
        self, client: sojourn.AsyncClient, session: sojourn.AsyncSession, screen: Screen, after: int
    ) -> None:
        self._client = client
        self.session = session
        self.watcher = Watcher(session, screen, after)
        self.question: pb.Wait | None = None
        """The wait that the user was last asked about, while it is pending."""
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
        if question and await self._answer(question, line):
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
            self.watcher, self.question = Watcher(self.session, self._screen, after), None
            self._moved.set()
        return not answer.quit

    async def _ask(self) -> None:
        waits = self.watcher.waits
        if self.question and self.question.id in waits:
            return
        self.question = None
        if not (wait := next(filter(needs_person, waits.values()), None)):
            return
        about = exact(await subject(self._client, self.session.id, wait))
        if wait.HasField("reconcile"):
            self._screen.say("question", f"Did this take effect? {about}\n  {_DOUBT_ANSWERS}")
        else:
            answers = _CALL_ANSWERS if wait.review.HasField("call") else _TEXT_ANSWERS
            self._screen.say("question", f"Approve {about}\n  {answers}")
        self.question = wait

    async def _answer(self, wait: pb.Wait, line: str) -> bool:
        """Only these exact forms answer, so that "yes, but..." approves nothing."""
        verb, _, rest = (part.strip() for part in line.partition(":"))
        match wait.WhichOneof("kind"), verb.lower(), rest:
            case "review", "y" | "yes", "":
                await self.session.approve(wait)
            case "review", "n" | "no", comment:
                await self.session.deny(wait, comment=comment)
            case "review", "e" | "edit", arguments:
                await self.session.approve(wait, arguments=parse_arguments(arguments))
            case "reconcile", "retry", "":
                await self.session.retry_tool(wait)
            case "reconcile", "done" | "failed" as outcome, result:
                await self.session.give_result(wait, result or outcome, is_error=outcome != "done")
            case _:
                return False
        return True


REFUSALS = (sojourn.SojournError, click.ClickException)
"""What spoils one line, and not the chat."""
