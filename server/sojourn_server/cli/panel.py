"""A few rows at the bottom of a terminal that are redrawn, while finished lines scroll by above."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import TextIO

from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import AnyContainer, ConditionalContainer, HSplit, Layout, Window
from prompt_toolkit.layout.controls import FormattedTextControl
from prompt_toolkit.output import create_output
from prompt_toolkit.widgets import TextArea

from sojourn_server.cli.questions import OnShow, Questions

STYLES = {"user": "bold", "note": "ansibrightblack", "question": "ansiyellow", "error": "ansired"}


class LineInput(TextArea):
    """Queues each line that is entered, with the questions that were on show at that moment."""

    def __init__(self, questions: Questions, completer: Completer | None = None) -> None:
        self.lines: asyncio.Queue[tuple[str, OnShow]] = asyncio.Queue()
        self._questions = questions
        super().__init__(
            prompt="> ",
            multiline=False,
            dont_extend_height=True,
            accept_handler=self._enter,
            completer=completer,
            complete_while_typing=False,
        )
        # With no fixed height, a long message wraps instead of scrolling sideways.
        self.window.height = None

    def _enter(self, buffer: Buffer) -> bool:
        self.lines.put_nowait((buffer.text, self._questions.on_show))
        return False


class Panel(Application[None]):
    """The redrawn rows. Ctrl-D ends the panel, unless something has been typed."""

    def __init__(
        self, rows: Sequence[AnyContainer], typed: TextArea, keys: KeyBindings, stream: TextIO
    ) -> None:
        @keys.add("c-d", filter=Condition(lambda: not typed.text))
        def leave(event: KeyPressEvent) -> None:
            if not event.app.is_done:
                event.app.exit()

        super().__init__(
            Layout(HSplit(rows), focused_element=typed),
            key_bindings=keys,
            output=create_output(stream),
            erase_when_done=True,
            refresh_interval=0.25,
        )

    async def until_left(self) -> None:
        with contextlib.suppress(EOFError):  # EOFError means that the terminal is gone.
            await self.run_async(set_exception_handler=False)

    def print_above(self, *lines: tuple[str, str]) -> None:
        """Prints lines that scroll by above the panel. Each is a pair of a style and a text."""
        self.renderer.erase()
        self.print_text([part for line in lines for part in (line, ("", "\n"))])
        self.invalidate()


def row(text: Callable[[], str], style: str) -> ConditionalContainer:
    control = FormattedTextControl(lambda: text().expandtabs())
    window = Window(control, style=style, wrap_lines=True, dont_extend_height=True)
    return ConditionalContainer(window, Condition(lambda: bool(text())))
