"""The readable part of a reply, on its way to the sink."""

from sojourn import v1 as pb
from sojourn_server.errors import Code
from sojourn_server.models.prompt import ModelError, Sink
from sojourn_server.text import valid

MAX_REPLY_CHARACTERS = 16 * 2**20


class Output:
    """Collects the deltas that readers append, until `flush` hands them to the sink at once."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self._sent_text: list[str] = []
        self._sent_reasoning: list[str] = []
        self._sent_length = 0
        self._size = 0

    @property
    def length(self) -> int:
        """The length of the text so far."""
        return self._sent_length + len(valid("".join(self.text)))

    def restart(self) -> None:
        """Withdraws what an earlier attempt streamed."""
        if self._sent_text:
            self._sink.restart()
        for deltas in (self.text, self.reasoning, self._sent_text, self._sent_reasoning):
            deltas.clear()
        self._sent_length = self._size = 0

    def count(self, characters: int) -> None:
        """Counts characters towards the reply's limit. Readers call it for what they keep aside."""
        self._size += characters
        if self._size > MAX_REPLY_CHARACTERS:
            raise too_large()

    def flush(self) -> None:
        text = _take(self.text) if self.text else ""
        reasoning = _take(self.reasoning) if self.reasoning else ""
        if text or reasoning:
            self.count(len(text) + len(reasoning))
            self._sent_length += len(text)
            self._sent_text.append(text)
            self._sent_reasoning.append(reasoning)
            self._sink.add(text, reasoning)

    def finish(self, reason: pb.FinishReason.ValueType) -> pb.AssistantMessage:
        self.flush()
        for deltas in (self.text, self.reasoning):
            if deltas:  # What is left is half of a surrogate pair, whose other half never came.
                deltas[0] = "\N{REPLACEMENT CHARACTER}"
                self.flush()
        text, reasoning = "".join(self._sent_text), "".join(self._sent_reasoning)
        return pb.AssistantMessage(text=text, reasoning=reasoning, finish_reason=reason)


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
