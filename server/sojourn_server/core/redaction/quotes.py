"""Finds the events that repeat a message's words, as a reply may repeat a password."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from sojourn_server.slices import paced

MAX_QUOTES = 200
_MAX_WORDS = 100_000
_PIECE_CHARS = 2**13
_LONGEST_WORD = 200
_ESCAPE = re.compile(r"\\[nrt]")
# A word is read in two ways, since it may hold punctuation, or stand in a script with no spaces.
_WORDS = re.compile(r"""[^\s"'`,;:=()\[\]{}<>\\]{4,}"""), re.compile(r"[a-z0-9]{4,}")
_SHORTEST_PLAIN_WORD = 6


def _words(text: str) -> Iterator[str]:
    for start in paced(range(0, len(text), _PIECE_CHARS)):
        piece = _ESCAPE.sub(" ", text[start : start + _PIECE_CHARS + _LONGEST_WORD]).lower()
        for pattern in _WORDS:
            yield from (word.strip(".!?*") for word in pattern.findall(piece))


def _is_telling(word: str) -> bool:
    is_plain = word.isascii() and word.isalpha()
    return len(word) >= (_SHORTEST_PLAIN_WORD if is_plain else 4)


class Quotes:
    def __init__(self, texts: Iterable[str]) -> None:
        words = filter(_is_telling, chain.from_iterable(map(_words, texts)))
        self._places: dict[str, list[int]] = {word: [] for word in islice(words, _MAX_WORDS)}

    def look_in(self, seq: int, texts: Iterable[str]) -> None:
        for word in chain.from_iterable(map(_words, texts)):
            places = self._places.get(word)
            if places is not None and len(places) < MAX_QUOTES and seq not in places[-1:]:
                places.append(seq)

    def rarest_first(self, certain: Iterable[int]) -> list[int]:
        ranked = paced(sorted(filter(None, self._places.values()), key=len))
        return list(dict.fromkeys(chain(certain, chain.from_iterable(ranked))))[:MAX_QUOTES]
