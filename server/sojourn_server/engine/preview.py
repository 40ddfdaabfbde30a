"""The reply being streamed, and the pace at which clients hear of it."""

import asyncio
from collections.abc import Callable

from sojourn_server.background import contained

DELTA_INTERVAL = 0.05


class Pacer:
    """Runs callbacks on one shared beat. A write costs far more than the token in it."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], None]] = []

    def soon(self, callback: Callable[[], None]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_later(DELTA_INTERVAL, self._beat)
        self._waiting.append(callback)

    def _beat(self) -> None:
        waiting, self._waiting = self._waiting, []
        for callback in waiting:
            contained(callback)


class Preview:
    """A model call's sink. Its first piece is announced at once, and later ones on the beat."""

    def __init__(
        self,
        began: int,
        turn: int,
        pacer: Pacer,
        announce: Callable[[], None],
        on_first: Callable[[], None],
    ) -> None:
        self.began = began
        self.turn = turn
        self.pieces: list[tuple[str, str]] = []
        """Pairs of text and reasoning. The list only grows, and a restart makes a new one."""
        self.hidden = False
        self._pacer = pacer
        self._announce = announce
        self._on_first = on_first
        self._due = False

    def add(self, text: str, reasoning: str) -> None:
        self.pieces.append((text, reasoning))
        if len(self.pieces) == 1:
            self._on_first()
            self._announce()
        elif not self._due:
            self._due = True
            self._pacer.soon(self._on_beat)

    def restart(self) -> None:
        self.pieces = []
        self._announce()

    def _on_beat(self) -> None:
        self._due = False
        self._announce()

    @property
    def text(self) -> str:
        return joined(self.pieces)[0]

    @property
    def reasoning(self) -> str:
        return joined(self.pieces)[1]


def joined(pieces: list[tuple[str, str]]) -> tuple[str, str]:
    return "".join([text for text, _ in pieces]), "".join([thought for _, thought in pieces])
