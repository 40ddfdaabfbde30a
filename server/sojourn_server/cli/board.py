"""A workflow on a terminal: finished steps scroll by, above those that are still to finish."""

import contextlib
from typing import TextIO

import click
from prompt_toolkit.application import create_app_session
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import AnyContainer, ConditionalContainer, Window
from prompt_toolkit.layout.controls import FormattedTextControl
from prompt_toolkit.patch_stdout import patch_stdout

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import EXIT_INTERRUPTED, steps
from sojourn_server.cli.conversation import REFUSALS
from sojourn_server.cli.narrator import Voice, marked
from sojourn_server.cli.output import printable
from sojourn_server.cli.panel import STYLES, LineInput, Panel, row
from sojourn_server.cli.questions import Questions
from sojourn_server.cli.watcher import first_of

_STEP_STYLES = {
    pb.STEP_STATUS_PENDING: STYLES["note"],
    pb.STEP_STATUS_WAITING: STYLES["question"],
    pb.STEP_STATUS_HELD: STYLES["question"],
    pb.STEP_STATUS_COMPLETED: "ansigreen",
    pb.STEP_STATUS_FAILED: STYLES["error"],
    pb.STEP_STATUS_CANCELLED: STYLES["note"],
    pb.STEP_STATUS_SKIPPED: STYLES["note"],
}
_LEAST_ROWS = 3


class Board:
    """Shows a workflow instance live. With `asks`, it also asks what waits for the user."""

    def __init__(self, client: sojourn.AsyncClient, id: str, stream: TextIO, *, asks: bool) -> None:
        self._workflow = client.workflow(id)
        self._questions = Questions(client, client.session(id), self._say, {})
        self._asks = asks
        self._state = pb.Workflow()
        self._printed: set[str] = set()
        self._interrupted = False
        self._input = LineInput(self._questions)
        keys = KeyBindings()
        keys.add("c-c")(keys.add("<sigint>")(self._interrupt))
        rows: list[AnyContainer] = [
            Window(FormattedTextControl(self._unfinished), dont_extend_height=True),
            row(self._status, STYLES["note"]),
            ConditionalContainer(
                self._input, Condition(lambda: bool(self._questions.on_show.of_turn))
            ),
        ]
        self._panel = Panel(rows, self._input, keys, stream)

    async def run(self) -> None:
        """Returns at the instance's end or on Ctrl-D. Ctrl-C exits."""
        # What a private server's log and tools print must appear above the panel.
        with create_app_session(output=self._panel.output), patch_stdout():
            await first_of(self._panel.until_left(), self._follow(), self._send())
        if self._interrupted:
            raise click.exceptions.Exit(EXIT_INTERRUPTED)

    def _interrupt(self, event: KeyPressEvent) -> None:
        self._interrupted = True
        if not event.app.is_done:
            event.app.exit()

    async def _follow(self) -> None:
        async with contextlib.aclosing(self._workflow.follow()) as states:
            async for self._state in states:
                ended = [s for s in steps.with_items(self._state) if s.status in steps.FINAL]
                if new := [step for step in ended if step.name not in self._printed]:
                    self._printed.update(step.name for step in new)
                    self._panel.print_above(*(line for step in new for line in self._draw(step)))
                if self._asks:
                    await self._ask()
                self._panel.invalidate()

    async def _ask(self) -> None:
        before = self._questions.on_show.of_turn
        await self._questions.ask({wait.id: wait for wait in self._state.waits})
        if self._questions.on_show.of_turn is not before:
            self._input.buffer.reset()  # What was typed was not meant for this question.

    async def _send(self) -> None:
        while True:
            line, (asked, _) = await self._input.lines.get()
            if asked is None:
                continue
            self._say("user", line)
            try:
                if not await asked.answer(line):
                    self._say("error", "that is not one of the answers above")
            except REFUSALS as error:
                self._say("error", error.message)

    def _say(self, voice: Voice, text: str) -> None:
        self._panel.print_above((STYLES.get(voice, ""), printable(marked(voice, text))))

    def _draw(self, step: pb.Step) -> list[tuple[str, str]]:
        heading, *details = steps.drawing(step, self._state.waits)
        return [(_STEP_STYLES.get(step.status, "bold"), heading), *(("", each) for each in details)]

    def _unfinished(self) -> StyleAndTextTuples:
        """Draws the unfinished steps, with the pending ones last.

        They take at most half of the screen, or a quarter while a question is on show.
        """
        share = 4 if self._questions.on_show.of_turn else 2
        room = max(self._panel.output.get_size().rows // share, _LEAST_ROWS)
        left = [step for step in steps.notable(self._state) if step.status not in steps.FINAL]
        left.sort(key=lambda step: step.status == pb.STEP_STATUS_PENDING)
        lines: list[tuple[str, str]] = []
        for index, step in enumerate(left):
            if len(lines) >= room - 1 and index < len(left) - 1:
                lines.append((STYLES["note"], f"  and {len(left) - index} more"))
                break
            heading, *details = self._draw(step)
            lines += [heading, *details[max(len(lines) + len(details) + 2 - room, 0) :]]
        return [(style, "\n" * bool(index) + text) for index, (style, text) in enumerate(lines)]

    def _status(self) -> str:
        keys = "Ctrl-C cancels, Ctrl-D leaves." if self._asks else "Ctrl-C leaves."
        return f"{steps.tally(self._state)}. {keys}" if self._state.steps else ""
