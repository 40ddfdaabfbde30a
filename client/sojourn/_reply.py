"""What a turn gives back: its text as it comes, and a flat reply."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from sojourn import v1 as pb

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=Any)
else:
    T = TypeVar("T")

Status = Literal["completed", "cancelled", "failed", "waiting", "paused"]


@dataclass(frozen=True)
class Reply(Generic[T]):
    """How a turn ended, or where it stands until someone acts."""

    turn: int
    status: Status
    """A turn that is "waiting" or "paused" has not ended: see `waits`, and `Session.wait`."""
    text: str
    """The model's last text, whole or cut short."""
    finish_reason: str = ""
    """Why that text ended, if any: "stop", "length", "tool_calls", "refused" or "interrupted"."""
    usage: pb.Usage = field(default_factory=pb.Usage)
    """The tokens of the whole turn, once it has ended."""
    output: T = None  # type: ignore[assignment]
    """The typed answer of a completed turn, as a Pydantic instance or JSON, or else None."""
    waits: tuple[pb.Wait, ...] = ()
    """What the session needs before this turn can go on."""
    sources: tuple[pb.Source, ...] = ()
    """What the text cites, where a provider's own tools, such as web search, gave it sources."""
    model_version: str = ""
    """The version of the model that wrote the text, as its provider names it."""

    @property
    def done(self) -> bool:
        """Whether the turn has ended."""
        return self.status not in ("waiting", "paused")

    def __str__(self) -> str:
        return self.text


def enum_word(enum: Any, value: int) -> str:
    """Returns an enum value's name without its prefix, as in "tool_calls", or else its number."""
    values = enum.DESCRIPTOR.values_by_number
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    return str(values[value].name.removeprefix(prefix).lower() if value in values else value)


class Chunk(str):
    """The next piece of a turn's text."""

    discard: int = 0
    """The number of characters to take back first, if the model started again with other words."""

    @classmethod
    def replacing(cls, discard: int, text: str) -> Self:
        chunk = cls(text)
        chunk.discard = discard
        return chunk


class Preview:
    """Turns a turn's deltas and messages into chunks that never repeat what was shown."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self._shown: list[str] = []
        # After a restart, this holds the new text for as long as it only repeats what was shown.
        self._repeated: str | None = None
        self._gap = ""  # The gap separates the present reply's first text from the reply before.

    def add(self, delta: pb.Delta) -> None:
        if delta.restart:
            self._repeated = ""
        if self._repeated is None:
            self._show(delta.text)
            return
        self._repeated += delta.text
        if not "".join(self._shown).startswith(self._repeated):
            self._become(self._repeated)

    def complete(self, text: str) -> None:
        """Ends one model reply. A blank line parts it from the next."""
        self._become(text)
        self._shown = []
        if text:
            self._gap = "\n\n"

    def _become(self, text: str) -> None:
        shown, self._repeated = "".join(self._shown), None
        if text.startswith(shown):
            self._show(text[len(shown) :])
        else:
            discard = len(shown) + (0 if text else len(self._gap))
            self.chunks.append(Chunk.replacing(discard, text))
            self._shown = [text] if text else []

    def _show(self, text: str) -> None:
        if text:
            self.chunks.append(Chunk(text if self._shown else self._gap + text))
            self._shown.append(text)
