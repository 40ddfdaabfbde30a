"""The chat on a terminal: finished lines scroll by, above the growing line and the input."""

import asyncio
import contextlib
from collections.abc import Callable

from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import AnyContainer, ConditionalContainer, HSplit, Layout, Window
from prompt_toolkit.layout.controls import FormattedTextControl
from prompt_toolkit.layout.menus import CompletionsMenu
from prompt_toolkit.output import create_output
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.widgets import TextArea

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import output
from sojourn_server.cli.conversation import REFUSALS, Conversation
from sojourn_server.cli.narrator import Voice, marked
from sojourn_server.cli.watcher import first_of

_STYLES = {"user": "bold", "note": "ansibrightblack", "question": "ansiyellow", "error": "ansired"}
_FLUSH_SECONDS = 3


class TerminalChat:
    def __init__(
        self, client: sojourn.AsyncClient, session: sojourn.AsyncSession, after: int
    ) -> None:
        self._conversation = Conversation(client, session, self, after)
        self._lines: asyncio.Queue[tuple[str, pb.Wait | None]] = asyncio.Queue()
        self._sending = False
        self._growing = ""
        commands = [usage.split()[0] for usage in sojourn.SLASH_COMMANDS]
        self._input = TextArea(
            prompt="> ",
            multiline=False,
            dont_extend_height=True,
            accept_handler=self._enter,
            completer=WordCompleter(commands, sentence=True),
            complete_while_typing=False,
        )
        self._input.window.height = None  # A long message wraps, where one line would scroll.
        rows: list[AnyContainer] = [
            _row(lambda: self._growing, ""),
            _row(self._status, _STYLES["note"]),
            self._input,
            CompletionsMenu(max_height=8),
        ]
        self._app: Application[None] = Application(
            Layout(HSplit(rows), focused_element=self._input),
            key_bindings=self._keys(),
            output=create_output(output.stdout),
            erase_when_done=True,
            refresh_interval=0.25,
        )

    async def run(self) -> None:
        with patch_stdout():  # for the log and the tools of a private server
            try:
                await first_of(self._prompt(), self._conversation.follow(), self._send())
            finally:
                self.end_line()

    async def _prompt(self) -> None:
        with contextlib.suppress(EOFError):  # The terminal is gone.
            await self._app.run_async(set_exception_handler=False)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._lines.join(), _FLUSH_SECONDS)

    async def _send(self) -> None:
        goes_on = True
        while goes_on:
            line, question = await self._lines.get()
            self._sending = True
            try:
                if line.startswith("/") and not line.startswith("//"):
                    self.say("user", line)
                goes_on = await self._conversation.take(line, question)
            except REFUSALS as error:
                self.say("error", error.message)
            self._sending = False
            self._lines.task_done()

    def _enter(self, buffer: Buffer) -> bool:
        self._lines.put_nowait((buffer.text, self._conversation.question))
        return False

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()

        @keys.add("c-c")
        @keys.add("<sigint>")
        def cancel(event: KeyPressEvent) -> None:
            if self._conversation.watcher.busy or self._sending:
                event.app.create_background_task(self._cancel())
            elif self._input.text:
                self._input.buffer.reset()
            else:
                self.say("note", "Nothing is running. Ctrl-D quits.")

        @keys.add("c-d", filter=Condition(lambda: not self._input.text))
        def leave(event: KeyPressEvent) -> None:
            if not event.app.is_done:
                event.app.exit()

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
        if self._conversation.question:
            return "Answer, or type anything else to steer."
        if watcher.paused:
            return "Paused. Enter goes on."
        return "Type to steer. Ctrl-C cancels." if watcher.busy else ""

    def write(self, text: str) -> None:
        whole, newline, self._growing = (self._growing + output.printable(text)).rpartition("\n")
        size = self._app.output.get_size()
        if newline:
            self._print("", whole)
        if len(self._growing) > size.columns * size.rows // 3:  # It would outgrow the screen.
            head, _, tail = self._growing.rpartition(" ")
            self._growing = tail if head else ""
            self._print("", head or tail)
        self._app.invalidate()

    def end_line(self) -> None:
        if line := self._growing:
            self._growing = ""
            self._print("", line)

    def say(self, voice: Voice, text: str) -> None:
        self.end_line()
        gap = "\n" if voice == "user" else ""
        self._print(_STYLES.get(voice, ""), gap + output.printable(marked(voice, text)))

    def _print(self, style: str, text: str) -> None:
        self._app.renderer.erase()
        self._app.print_text([(style, text), ("", "\n")])
        self._app.invalidate()


def _row(text: Callable[[], str], style: str) -> ConditionalContainer:
    control = FormattedTextControl(lambda: text().expandtabs())
    window = Window(control, style=style, wrap_lines=True, dont_extend_height=True)
    return ConditionalContainer(window, Condition(lambda: bool(text())))
