"""The readable part of a reply, on its way to the sink."""

from sojourn import v1 as pb
from sojourn_server.errors import Code
from sojourn_server.models.inline import CLOSE, InlineReasoning, began_in_thought
from sojourn_server.models.prompt import ModelError, Sink
from sojourn_server.text import valid

MAX_REPLY_CHARACTERS = 16 * 2**20
GAP = "\n\n"
_LOOSE_PIECES = 256
_SAMPLED_PIECES = 256
_SAMPLED_CHARACTERS = 1024


class Output:
    """Collects the deltas that readers append, until `flush` hands them to the sink at once."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self._clear()

    def _clear(self) -> None:
        # These two lists grow in step, and the sink has had the first `_sent` items of each.
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._sent = self._merged = self._length = self._size = 0
        self._text_gap = self._reasoning_gap = ""
        self._last_character = ""
        self._reasoned = False
        self._inline = InlineReasoning()
        self._may_be_thought = True

    @property
    def length(self) -> int:
        """The length of the text so far."""
        self._keep()
        return self._length

    @property
    def size(self) -> int:
        """How many characters the model has written, with its reasoning and its calls."""
        return self._size

    def sample(self) -> str:
        """A bounded part of what it has written."""
        pieces = (*self._texts[:_SAMPLED_PIECES], *self._thoughts[:_SAMPLED_PIECES])
        return "".join([piece[:_SAMPLED_CHARACTERS] for piece in pieces])

    @property
    def is_empty(self) -> bool:
        """Whether the model has written nothing at all, not even reasoning or a call."""
        self._keep()
        return not self._size

    @property
    def answer(self) -> str:
        """The text so far."""
        self._keep()
        return "".join(self._texts)

    @property
    def inline_reasoning(self) -> str:
        """The reasoning that was taken out of the text, with its tags."""
        return "".join(self._inline.written)

    def begin_text(self) -> bool:
        """Starts a separate part of the text, and says whether GAP will be put before it."""
        if self.length:
            self._may_be_thought = False
            self._text_gap = "" if self._last_character == "\n" else GAP
        return bool(self._text_gap)

    def continue_text(self) -> None:
        """Says that the part just begun carries on the sentence before it after all."""
        self._text_gap = ""

    def begin_reasoning(self) -> None:
        self._keep()
        if self._reasoned:
            self._reasoning_gap = GAP

    def retract(self, start: int) -> str:
        """Moves the text from `start` on to the reasoning, and returns it."""
        text = self.answer
        if moved := text[start:].removeprefix(GAP):
            self._rewrite(text[:start], GAP.join(filter(None, ("".join(self._thoughts), moved))))
        return moved

    def restart(self) -> None:
        """Withdraws what an earlier attempt streamed."""
        if self._sent:
            self.sink.restart()
        self.text.clear()
        self.reasoning.clear()
        self._clear()

    def count(self, characters: int) -> None:
        """Counts characters towards the reply's limit. Readers call it for what they keep aside."""
        self._size += characters
        if self._size > MAX_REPLY_CHARACTERS:
            raise too_large()

    def flush(self) -> None:
        self._keep()
        sent, texts = self._sent, self._texts
        self._sent = len(texts)
        if self._sent == sent + 1:
            self.sink.add(texts[sent], self._thoughts[sent])
        elif self._sent > sent:
            self.sink.add("".join(texts[sent:]), "".join(self._thoughts[sent:]))
        if self._sent - self._merged > _LOOSE_PIECES:
            # A string of one token takes more than ten times the memory of its text.
            for pieces in (texts, self._thoughts):
                pieces[self._merged :] = ["".join(pieces[self._merged :])]
            self._sent = self._merged = len(texts)

    def finish(self, reason: pb.FinishReason.ValueType) -> pb.AssistantMessage:
        self._keep()
        for deltas in (self.text, self.reasoning):
            if deltas:  # What is left is half of a surrogate pair, whose other half never came.
                deltas[0] = "\N{REPLACEMENT CHARACTER}"
                self._keep()
        inline = self._inline
        self._append(*inline.end())
        if inline.written and inline.is_mention(self.answer, whole=reason == pb.FINISH_REASON_STOP):
            reasoning = "".join(self._thoughts).removesuffix("".join(inline.thought))
            self._rewrite(self.inline_reasoning + self.answer, reasoning)
            inline.written.clear()
        self.flush()
        reasoning = "".join(self._thoughts)
        return pb.AssistantMessage(text=self.answer, reasoning=reasoning, finish_reason=reason)

    def _keep(self) -> None:
        text = _take(self.text) if self.text else ""
        reasoning = _take(self.reasoning) if self.reasoning else ""
        if not text and not reasoning:
            return
        self.count(len(text) + len(reasoning))
        if text and not self._inline.answering:
            text, thought = self._inline.feed(text)
            reasoning += thought
        self._append(text, reasoning)
        if ">" in text and self._may_be_thought and not self._reasoned:
            self._look_for_closing_tag()

    def _append(self, text: str, reasoning: str) -> None:
        if text:
            if self._text_gap:
                text, self._text_gap = self._text_gap + text, ""
            self._length += len(text)
            self._last_character = text[-1]
        elif not reasoning:
            return
        if reasoning:
            reasoning, self._reasoning_gap = self._reasoning_gap + reasoning, ""
            self._reasoned = True
        self._texts.append(text)
        self._thoughts.append(reasoning)

    def _look_for_closing_tag(self) -> None:
        """Where the chat template opens the tag, only its end shows that the text was reasoning."""
        if CLOSE in "".join(self._texts[-len(CLOSE) :]):
            self._may_be_thought = False
            if not self._inline.written and began_in_thought(text := "".join(self._texts)):
                self._inline = InlineReasoning(opened=True)
                self._rewrite(*self._inline.feed(text))

    def _rewrite(self, text: str, reasoning: str) -> None:
        if self._sent:
            self.sink.restart()
        self._texts, self._thoughts = [], []
        self._sent = self._merged = self._length = 0
        self._text_gap = self._reasoning_gap = ""
        self._append(text, reasoning)


def too_large() -> ModelError:
    problem = "The reply is too large to keep: set max_output_tokens."
    return ModelError(Code.RESOURCE_EXHAUSTED, "REPLY_TOO_LARGE", problem)


def _take(deltas: list[str]) -> str:
    """Joins and empties the list, but leaves in it a final surrogate that awaits its other half."""
    text = "".join(deltas)
    deltas.clear()
    if text.isascii():
        return text
    if "\ud800" <= text[-1] <= "\udbff":
        deltas.append(text[-1])
        text = text[:-1]
    return valid(text)
