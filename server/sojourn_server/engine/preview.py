"""The reply being streamed, and the pace at which it is read and clients hear of it."""

from collections.abc import Callable
from time import monotonic

from sojourn_server.memory import Claim
from sojourn_server.pacer import Pacer

DELTA_INTERVAL = 0.05
CROWD = 8
"""From so many slow replies on, each is read on the beat and no longer token by token."""
SLOW_AFTER = 0.25
# The text is held here with room to grow, and by the reader of the reply.
_COPIES = 3
_CLAIM_STEP = 4096


class Crowd(Pacer):
    """The beat of all replies. A read or a write costs far more than the token in it."""

    def __init__(self) -> None:
        super().__init__(DELTA_INTERVAL)
        self.slow_replies = 0


class Written:
    """What a model has written, in UTF-8. It only grows."""

    __slots__ = ("reasoning", "text")

    def __init__(self) -> None:
        self.text, self.reasoning = bytearray(), bytearray()

    @property
    def end(self) -> tuple[int, int]:
        return len(self.text), len(self.reasoning)

    def between(self, start: tuple[int, int], end: tuple[int, int]) -> tuple[str, str]:
        return self.text[start[0] : end[0]].decode(), self.reasoning[start[1] : end[1]].decode()


class Preview:
    """A model call's sink. Its first piece is announced at once, and later ones on the beat."""

    def __init__(
        self,
        began: int,
        turn: int,
        crowd: Crowd,
        announce: Callable[[], None],
        on_first: Callable[[], None],
        claim: Claim,
    ) -> None:
        self.began = began
        self.turn = turn
        self.written = Written()
        """A restart makes a new one."""
        self.hidden = False
        self.reasoning_shown = False
        self._crowd = crowd
        self._announce = announce
        self._on_first = on_first
        self._claim: Claim | None = claim
        self._is_empty = True
        self._has_unannounced = False
        # A reader that the beat has woken announces its text at once.
        self._was_woken = False
        # A reply that lasts until this time is slow, and the crowd counts it.
        self._slow_at, self._is_slow = 0.0, False
        self._wake: Callable[[], None] | None = None

    def add(self, text: str, reasoning: str) -> None:
        self.written.text += text.encode()
        if reasoning:
            self.written.reasoning += reasoning.encode()
        if self._is_empty:
            self._is_empty = False
            self._on_first()
            self._announce()
        elif self._was_woken:
            self._was_woken = False
            self._announce()
        else:
            self._has_unannounced = True
            self._crowd.soon(self._on_beat)

    def restart(self) -> None:
        self.written, self._is_empty = Written(), True
        self._announce()

    def rest(self, wake: Callable[[], None]) -> bool:
        """Waiting delays no text, but may delay the reply's end, so only a crowd does it."""
        if not self._is_slow:
            self._slow_at = self._slow_at or monotonic() + SLOW_AFTER
            if monotonic() < self._slow_at or not self._claim:
                return False
            self._is_slow = True
            self._crowd.slow_replies += 1
        if self._crowd.slow_replies < CROWD:
            return False
        self._crowd.soon(self._on_beat)
        self._wake = wake
        return True

    def _on_beat(self) -> None:
        if wake := self._wake:
            self._wake, self._was_woken = None, True
            wake()
        size = _COPIES * (len(self.written.text) + len(self.written.reasoning))
        if self._claim and not 0 <= self._claim.size - size <= _CLAIM_STEP:
            self._claim.set(size + _CLAIM_STEP)
        if self._has_unannounced:
            self._has_unannounced = False
            self._announce()

    def close(self) -> None:
        """A beat may still come, and must claim nothing."""
        if self._claim:
            self._claim.set(0)
        self._crowd.slow_replies -= self._is_slow
        self._claim, self._is_slow = None, False

    @property
    def text(self) -> str:
        return self.written.text.decode()

    @property
    def reasoning(self) -> str:
        return self.written.reasoning.decode()
