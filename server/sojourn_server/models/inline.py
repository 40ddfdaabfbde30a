"""Finds the reasoning that a server without a reasoning parser leaves at the start of the text."""

import re

OPEN, CLOSE = "<think>", "</think>"
_NAMES = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
_TAGS = {f"<{name}>": f"</{name}>" for name in _NAMES} | {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_FIRST_CHARACTERS = frozenset(tag[0] for tag in _TAGS)
_MAX_HELD = 256
# In these, a tag is a word of a sentence.
_OPEN_MENTION = re.compile(r"\s*<[\w:]+>(?: [a-z]|[,.:] )")
_PAIR_MENTION = re.compile(r"\s*<([\w:]+)>(?: [^\n]{1,200} |\.\.\.|…)</\1>(?: [a-z]|[,.] )")
_LEADS_TO_MENTION = re.compile(r"""(?:[^.!?\s] +|[`(“‘]|[\s:=(\[]["'*]+|:\s*)\Z""")  # noqa: RUF001


class InlineReasoning:
    """Splits a text that arrives in any pieces, until its answer has begun."""

    def __init__(self, *, opened: bool = False) -> None:
        self.answering = False
        self.written: list[str] = []  # This is what was taken out, as the model wrote it.
        self.thought: list[str] = []
        self._closing = CLOSE if opened else ""
        self._held = ""

    def feed(self, text: str) -> tuple[str, str]:
        """Returns the answer and the reasoning that are now certain."""
        text, self._held, before = self._held + text, "", len(self.thought)
        while text and not self.answering:
            text = self._think(text) if self._closing else self._look(text)
        return text, "".join(self.thought[before:])

    def end(self) -> tuple[str, str]:
        """Returns what was held back in case it began a tag."""
        held, self._held = self._held, ""
        if not self._closing:
            return held, ""
        self.written.append(held)
        self.thought.append(held.rstrip())
        return "", held.rstrip()

    def is_mention(self, answer: str, *, whole: bool) -> bool:
        """Whether what looked like reasoning is the start of an answer about such tags."""
        text = "".join(self.written) + answer
        if self._closing:
            return whole and bool(_OPEN_MENTION.match(text))
        return bool(_PAIR_MENTION.match(text))

    def _look(self, text: str) -> str:
        rest = text.lstrip()
        if self.written:
            self.written.append(text[: len(text) - len(rest)])
            text = rest
        if not rest or rest[0] in _FIRST_CHARACTERS:
            for opening, closing in _TAGS.items():
                if rest.startswith(opening):
                    self._closing = closing
                    self.written.append(text[: len(text) - len(rest)] + opening)
                    return rest[len(opening) :]
            if len(text) < _MAX_HELD and any(opening.startswith(rest) for opening in _TAGS):
                self._held = text
                return ""
        self.answering = True
        return text

    def _think(self, text: str) -> str:
        thought, closing, rest = text.partition(self._closing)
        if closing:
            self.written.append(thought + closing)
            self._closing, thought = "", thought.rstrip()
        else:
            tag = text.rfind(self._closing[0], -len(self._closing))
            if tag >= 0 and self._closing.startswith(text[tag:]):
                thought = text[:tag]
            if len(text) - len(trimmed := thought.rstrip()) < _MAX_HELD:
                thought = trimmed
            self._held = text[len(thought) :]
            self.written.append(thought)
        if thought := thought if self.thought else thought.lstrip():
            self.thought.append(thought)
        return rest


def began_in_thought(text: str) -> bool:
    """Whether the text's first closing tag ends reasoning that the chat template opened."""
    before = text.partition(CLOSE)[0]
    quoted = before.count("`") % 2 or before.lstrip().startswith(('{"', '["', "{\n"))
    return not (quoted or OPEN in before or _LEADS_TO_MENTION.search(before[-40:]))
