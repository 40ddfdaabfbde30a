"""The reply being streamed, and the pace at which clients hear of it."""

import asyncio
from collections.abc import Callable

from sojourn_server.background import contained
from sojourn_server.memory import Claim

DELTA_INTERVAL = 0.05
_PIECE_BYTES = 200
# The text is held here and by the reader of the reply.
_COPIES = 2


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
        claim: Claim,
    ) -> None:
        self.began = began
        self.turn = turn
        self.pieces: list[tuple[str, str]] = []
        """Pairs of text and reasoning. The list only grows, and a restart makes a new one."""
        self.hidden = False
        self.reasoning_shown = False
        self._pacer = pacer
        self._announce = announce
        self._on_first = on_first
        self._due = False
        self._claim: Claim | None = claim
        self._weighed = self._chars = 0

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
        self._weighed = self._chars = 0
        self._announce()

    def _on_beat(self) -> None:
        self._due = False
        self._announce()
        if self._claim and len(self.pieces) > self._weighed:
            self._chars += sum([len(a) + len(b) for a, b in self.pieces[self._weighed :]])
            self._weighed = len(self.pieces)
            self._claim.set(_PIECE_BYTES * self._weighed + _COPIES * self._chars)

    def close(self) -> None:
        """A beat may still come, and must claim nothing."""
        if self._claim:
            self._claim.set(0)
        self._claim = None

    @property
    def text(self) -> str:
        return joined(self.pieces)[0]

    @property
    def reasoning(self) -> str:
        return joined(self.pieces)[1]


def joined(pieces: list[tuple[str, str]]) -> tuple[str, str]:
    return "".join([text for text, _ in pieces]), "".join([thought for _, thought in pieces])
