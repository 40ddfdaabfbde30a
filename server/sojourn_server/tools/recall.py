"""Ranks memories by what they share with a query. A rare word counts for more than a common one."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from sojourn_server.clock import Pace
from sojourn_server.core import matching

_WORD, _PART, _HINT = 1.0, 0.7, 0.25
_HEAD_CHARS, _SHORT_WORD_CHARS = 3, 5


async def ranked(texts: Sequence[str], query: str) -> list[int]:
    """Gives the indexes of the folded texts that match, best first. Ties keep their order."""
    if not (asked := set(matching.words(matching.loose(query)))):
        return list(range(len(texts)))
    keys = dict(key for word in asked for key in _keys(word, asked=True))
    parts = {part for word in asked for part in _parts(word)}
    # These tell "má" from "ma" and "C++" from "C", but make no match by themselves.
    spellings = {*(spelt := matching.folded(query)).split(), *matching.words(spelt)}
    holders: dict[tuple[str, str, float], list[int]] = defaultdict(list)
    pace = Pace()
    for index, text in enumerate(texts):
        await pace.breathe()
        words = set(matching.words(matching.loose(text)))
        held = {key for word in words for key, _ in _keys(word, asked=False)}
        clues = [("key", key, keys[key]) for key in held & keys.keys()]
        line = " ".join(("", *words))
        clues += (("part", part, _PART) for part in parts if part in line)
        if clues:
            clues += (("spelling", each, _HINT) for each in spellings if each in text)
        for clue in clues:
            holders[clue].append(index)
    scores: dict[int, float] = defaultdict(float)
    for (_, _, weight), indexes in sorted(holders.items()):
        await pace.breathe()
        worth = weight * math.log(1 + len(texts) / len(indexes))
        for index in indexes:
            scores[index] += worth
    return sorted(scores, key=lambda index: (-scores[index], index))


def _keys(word: str, *, asked: bool) -> Iterator[tuple[str, float]]:
    """What a word of the query and a word of a memory may have in common, with its weight."""
    yield word, _WORD
    if matching.is_unspaced(word):
        # Nothing marks where its words end, so each two characters count as one.
        yield from ((word[at : at + 2], _PART) for at in range(len(word) - 1))
        # An ideograph means something alone, and a letter of Thai or of kana does not.
        yield from ((each, _HINT) for each in word if not asked or each >= "\u3400")
    elif len(word) >= _HEAD_CHARS and word.isalpha() and (asked or len(word) <= _SHORT_WORD_CHARS):
        # A short word, such as "run" or "city", is shorter than the stem of its longer forms.
        yield f"{word[:_HEAD_CHARS]}-", _HINT


def _parts(word: str) -> set[str]:
    """What to look for inside a memory's words. A space in front stands for a word's start."""
    if matching.is_unspaced(word):
        return {word}
    stem = matching.stem(word)
    parts = {stem if matching.may_begin_inside(stem) else f" {stem}"} if len(word) > 1 else set()
    return parts | {word} if len(word) > 2 or matching.is_korean(word) else parts
