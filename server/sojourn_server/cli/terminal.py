"""The chat on a terminal: finished lines scroll by, above the growing line and the input."""

import asyncio
import contextlib

from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import AnyContainer
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.patch_stdout import patch_stdout

import sojourn
from sojourn_server.cli import output
from sojourn_server.cli.conversation import ANSWER_COMMAND, REFUSALS, Conversation
from sojourn_server.cli.narrator import Voice, marked
from sojourn_server.cli.panel import STYLES, LineInput, Panel, row
from sojourn_server.cli.timers import OutageTimers
from sojourn_server.cli.watcher import first_of
from sojourn_server.cli.words import outage_among

_FLUSH_SECONDS = 3
_PROGRESS_ROWS = 5


class TerminalChat:
    def __init__(
        self,
        client: sojourn.AsyncClient,
        session: sojourn.AsyncSession,
        after: int,
        timers: OutageTimers,
        secrets: dict[str, str],
    ) -> None:
        self._conversation = Conversation(client, session, self, after, timers, secrets)
        self._sending = False
        self._growing = ""
        self._progress: dict[str, str] = {}
        commands = [usage.split()[0] for usage in sojourn.SLASH_COMMANDS]
        completer = WordCompleter([*commands, ANSWER_COMMAND], sentence=True)
        self._input = LineInput(self._conversation.questions, completer)
        rows: list[AnyContainer] = [
            row(lambda: self._growing, ""),
            row(self._progress_lines, STYLES["note"]),
            row(self._status, STYLES["note"]),
            self._input,
            CompletionsMenu(max_height=8),
        ]
        self._panel = Panel(rows, self._input, self._keys(), output.stdout)

    async def run(self) -> None:
        # What a private server's log and tools print must appear above the panel.
        with patch_stdout():
            try:
                await first_of(self._prompt(), self._conversation.follow(), self._send())
            finally:
                self.end_line()

    async def _prompt(self) -> None:
        await self._panel.until_left()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self._input.lines.join()

    async def _send(self) -> None:
        goes_on = True
        while goes_on:
            line, on_show = await self._input.lines.get()
            self._sending = True
            try:
                if line.startswith("/") and not line.startswith("//"):
                    self.say("user", line)
                goes_on = await self._conversation.take(line, on_show)
            except REFUSALS as error:
                self.say("error", error.message)
            self._sending = False
            self._input.lines.task_done()

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()

        @keys.add("c-c")
        @keys.add("<sigint>")
        def cancel(event: KeyPressEvent) -> None:
            if self._conversation.watcher.active_turn or self._sending:
                event.app.create_background_task(self._cancel())
            elif self._input.text:
                self._input.buffer.reset()
            else:
                self.say("note", "No turn is running. Ctrl-D quits.")

        @keys.add("escape", "enter")
        def break_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        return keys

    async def _cancel(self) -> None:
        try:
            await self._conversation.session.cancel()
        except sojourn.SojournError as error:
            self.say("error", error.message)

    def _status(self) -> str:
        watcher = self._conversation.watcher
        if self._sending:
            return "Waiting for the server."
        on_show = self._conversation.questions.on_show
        if on_show.of_turn:
            return "Answer, or write steer: TEXT to send a message. Ctrl-C cancels."
        if watcher.paused:
            return "Paused. Enter goes on."
        if (wait := outage_among(watcher.waits.values())) and not wait.child_session_id:
            return "Waiting for the provider. /retry asks now, Ctrl-C cancels."
        if watcher.active_turn:
            return "Type to steer. Ctrl-C cancels."
        return "A background call waits. /answer shows why." if on_show.of_background else ""

    def _progress_lines(self) -> str:
        lines = list(self._progress.values())
        more = [f"and {len(lines) - _PROGRESS_ROWS} more"] if len(lines) > _PROGRESS_ROWS else []
        return "\n".join((*lines[:_PROGRESS_ROWS], *more))

    def progress(self, call_id: str, text: str) -> None:
        if text:
            self._progress[call_id] = output.printable(marked("note", text))
        else:
            self._progress.pop(call_id, None)
        self._panel.invalidate()

    def write(self, text: str) -> None:
        whole, newline, self._growing = (self._growing + output.printable(text)).rpartition("\n")
        size = self._panel.output.get_size()
        if newline:
            self._panel.print_above(("", whole))
        # A long unfinished line is printed in parts, or it would outgrow the screen.
        if len(self._growing) > size.columns * size.rows // 3:
            head, _, tail = self._growing.rpartition(" ")
            self._growing = tail if head else ""
            self._panel.print_above(("", head or tail))
        self._panel.invalidate()

    def end_line(self) -> None:
        if line := self._growing:
            self._growing = ""
            self._panel.print_above(("", line))

    def say(self, voice: Voice, text: str) -> None:
        self.end_line()
        gap = "\n" if voice == "user" else ""
        self._panel.print_above(
            (STYLES.get(voice, ""), gap + output.printable(marked(voice, text)))
        )
