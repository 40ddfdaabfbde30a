"""Ranks memories by what they share with a query. A rare word counts for more than a common one."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress, repeat

from sojourn_server.core import matching
from sojourn_server.slices import paced, pause

_WORD, _PART, _HINT = 1.0, 0.7, 0.25
_HEAD_CHARS, _SHORT_WORD_CHARS = 3, 5
_SCANNED_AT_ONCE = 250


def line_of(text: str) -> str:
    """A folded text's words, with spaces around each, so that any clue to it is a substring."""
    pause()
    words = set(matching.words(matching.loose(text)))
    # A short word, such as "run" or "city", is shorter than the stem of its longer forms.
    heads = {head for word in words if len(word) <= _SHORT_WORD_CHARS and (head := _head(word))}
    return " ".join(("", *words, *heads, ""))


def ranked(texts: Sequence[str], lines: Sequence[str], query: str) -> list[int]:
    """Gives the indexes of the folded texts that match, best first. Ties keep their order."""
    if not (asked := set(matching.words(matching.loose(query)))):
        return list(range(len(texts)))
    scores: dict[int, float] = defaultdict(float)

    def credit(holders: list[int], weight: float) -> None:
        worth = weight * math.log(1 + len(texts) / len(holders)) if holders else 0
        for index in holders:
            scores[index] += worth

    keys = dict(key for word in asked for key in _keys(word))
    parts = {part for word in asked for part in _parts(word)}
    for clue, weight in (*sorted(keys.items()), *zip(sorted(parts), repeat(_PART))):
        credit(_holding(clue, lines, range(len(lines))), weight)
    # These tell "má" from "ma" and "C++" from "C", but make no match by themselves.
    spellings = {*(spelt := matching.folded(query)).split(), *matching.words(spelt)}
    matches = sorted(scores)
    their_texts = [texts[index] for index in matches]
    for spelling in sorted(spellings):
        credit(_holding(spelling, their_texts, matches), _HINT)
    return sorted(matches, key=scores.__getitem__, reverse=True)


def _holding(clue: str, texts: Sequence[str], indexes: Sequence[int]) -> list[int]:
    holds: list[bool] = []
    for start in paced(range(0, len(texts), _SCANNED_AT_ONCE)):
        holds += map(operator.contains, texts[start : start + _SCANNED_AT_ONCE], repeat(clue))
    return list(compress(indexes, holds))


def _keys(word: str) -> Iterator[tuple[str, float]]:
    """What a line holds if it has something in common with a word of the query, and its weight."""
    if not matching.is_unspaced(word):
        yield f" {word} ", _WORD
        if head := _head(word):
            yield head, _HINT
        return
    # Nothing marks where its words end, so each two characters count as one.
    yield word if len(word) <= 2 else f" {word} ", _WORD
    yield from ((word[at : at + 2], _PART) for at in range(len(word) - 1))
    # An ideograph means something alone, and a letter of Thai or of kana does not.
    yield from ((each, _HINT) for each in word if each >= "\u3400")


def _head(word: str) -> str:
    has_one = len(word) >= _HEAD_CHARS and word.isalpha() and not matching.is_unspaced(word)
    return f"{word[:_HEAD_CHARS]}-" if has_one else ""


def _parts(word: str) -> set[str]:
    """What to look for inside a memory's words. A space in front stands for a word's start."""
    if matching.is_unspaced(word):
        return {word}
    stem = matching.stem(word)
    parts = {stem if matching.may_begin_inside(stem) else f" {stem}"} if len(word) > 1 else set()
    return parts | {word} if len(word) > 2 or matching.is_korean(word) else parts
