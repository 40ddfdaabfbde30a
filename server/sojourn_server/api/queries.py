"""What a search looks for, and where a text holds it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sojourn_server.clock import Pace
from sojourn_server.core import matching
from sojourn_server.errors import invalid

MAX_QUERY_CHARS = 1000
_TERM = re.compile(r'"([^"]+)"|([^\s"]+)')
# Japanese writes its endings and particles in hiragana.
_NOT_HIRAGANA = re.compile("[^\u3040-\u309f]+")
_BEFORE, _AFTER = 80, 160
# A long text is matched in overlapping pieces, so that other work can run between them.
_PIECE_CHARS, _OVERLAP_CHARS = 8000, 3 * MAX_QUERY_CHARS

Terms = Sequence[re.Pattern[str]]


class Query(NamedTuple):
    exact: Terms
    stems: Terms
    """Empty where the words have no other forms."""


def parse_query(text: str) -> Query:
    query = matching.loose(text) if len(text) <= MAX_QUERY_CHARS else ""
    if not (given := _TERM.findall(query)):
        raise invalid("query", f"needs a word, and at most {MAX_QUERY_CHARS} characters")
    exact = [_literal(phrase or word) for phrase, word in given]
    stems = [term for phrase, word in given for term in _other_forms(phrase, word)]
    return Query(exact, [] if stems == exact else stems)


def _literal(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text))


def _other_forms(phrase: str, word: str) -> Terms:
    """A quoted phrase has no other form, and nor has a word with digits or signs in it."""
    # An apostrophe parts a word from its ending or its article, as in "Ankara'da" and "l'avion".
    word = max(word.split("'"), key=len) or word
    if phrase or matching.words(word) != [word]:
        return [_literal(phrase or word)]
    if matching.is_unspaced(word):
        return [_literal(part) for part in _NOT_HIRAGANA.findall(word) or [word]]
    if (stem := matching.stem(word)) == word or matching.may_begin_inside(stem):
        return [_literal(stem)]
    # The test for a word's start comes last, so that `re` can scan for the letters.
    return [re.compile(rf"{re.escape(stem)}(?<!\w{re.escape(stem)})")]


async def snippet_of(text: str, terms: Terms, pace: Pace) -> str | None:
    """Gives the text around the first term, if the text holds every term."""
    missing, first = terms[1:], None
    for start in range(0, len(text), _PIECE_CHARS):
        await pace.breathe()
        matchable = matching.loose(text[start : start + _PIECE_CHARS + _OVERLAP_CHARS])
        if first is None and (found := terms[0].search(matchable)):
            first = start, found.start()
        if first is None and start + _PIECE_CHARS >= len(text):
            return None
        missing = [term for term in missing if not term.search(matchable)]
        if first and not missing:
            start, at = first
            at = start + _unfolded(text[start : start + _PIECE_CHARS + _OVERLAP_CHARS], at)
            return text[max(0, at - _BEFORE) : at + _AFTER]
    return None


def _unfolded(text: str, at: int) -> int:
    """Says about where a position of the loose text lies in the text itself."""
    start, size = 0, 1 << len(text).bit_length()
    while size := size // 2:
        length = len(matching.loose(f"|{text[start : start + size]}|")) - 2
        if length <= at and start + size < len(text):
            start, at = start + size, at - length
    return start
