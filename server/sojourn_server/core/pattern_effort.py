"""Estimates, in nanoseconds, what a schema's regular expression costs to compile and to match."""

import re
from dataclasses import dataclass

from sojourn_server.slices import paced

_TOKEN = re.compile(
    r"(?P<open>\((?P<look>\?<?[=!])?(?:\?[:>]|\?P?<\w+>)?)|(?P<close>\))|(?P<bar>\|)"
    r"|(?P<repeat>[*+?]|\{(?P<least>\d{1,9})(?P<range>,(?P<most>\d{0,9}))?\})\??"
    r"|(?P<back>\\[1-9k])|\[(?:\\.|[^\]\\])*+\]?|\\[pP]\{[^}]{0,50}\}|\\.|.",
    re.DOTALL,
)
_ONLY_A_LENGTH = re.compile(r"\^\.\{[\d,]+\}\$")
# The engine gives up on a pattern at a size that takes about this long to reach.
_MOST_TO_COMPILE = 35_000_000
# With so few states alive at once, the engine's table of their combinations stays small.
_FEW_STATES = 12


@dataclass(frozen=True, slots=True)
class PatternEffort:
    to_compile: int
    states: int
    """How many places in the pattern one character of the text may have to be tried at."""
    backtracks: bool
    rescans: bool
    """Whether it may read the rest of the text again from each character."""

    def to_match(self, length: int) -> float:
        each = 3 if self.states <= _FEW_STATES else 15 * self.states
        return 50 + length * (each + (length if self.rescans else 0))


@dataclass(slots=True)
class _Size:
    """Of a piece of a pattern, with its counted repeats written out."""

    to_compile: int = 0
    states: int = 0
    looks: bool = False


def effort_of(pattern: str) -> PatternEffort:
    """A pattern that starts with ^ follows one path, until a part of it can vary in length."""
    anchored = pattern.startswith("^")
    groups, last = [_Size()], _Size()
    forked, backtracks, scans, loops = not anchored, False, False, not anchored
    closed = False
    for token in paced(_TOKEN.finditer(pattern)):
        if token["repeat"]:
            times = max(1, int(token["most"] or token["least"] or 1))
            varies = not token["least"] or bool(token["range"])
            groups[-1].to_compile += last.to_compile * (times - 1)
            groups[-1].states += last.states * (times - 1)
            forked |= varies
            scans |= varies and any(group.looks for group in groups)
            loops |= closed and token["repeat"] != "?"
        elif token["open"]:
            groups.append(_Size(looks=bool(token["look"])))
            backtracks |= bool(token["look"]) or token[0] == "(?>"
        elif token["bar"]:
            groups[-1].states += 1
            forked |= len(groups) == 1
            loops |= len(groups) == 1
        else:
            if token["back"]:
                backtracks = scans = True
            is_group = token["close"] and len(groups) > 1
            last = groups.pop() if is_group else _Size(_to_compile(token[0]), forked)
            groups[-1].to_compile += last.to_compile
            groups[-1].states += last.states
        closed = bool(token["close"])
    to_compile = 0 if _ONLY_A_LENGTH.fullmatch(pattern) else sum(g.to_compile for g in groups)
    return PatternEffort(
        10_000 + min(to_compile, _MOST_TO_COMPILE) + 200 * len(pattern),
        sum(group.states for group in groups),
        backtracks,
        backtracks and scans and loops,
    )


def _to_compile(atom: str) -> int:
    """A class of Unicode becomes a large machine over bytes."""
    if "\\p" in atom.lower():
        return 130_000
    return 2500 if atom.startswith((".", "[^", "\\s", "\\S", "\\W", "\\D")) else 150
