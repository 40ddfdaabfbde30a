"""What a provider's word for the end of a reply means. Only known words mean success."""

import enum
import functools
import re


class Ending(enum.IntEnum):
    """Where a reply has several endings, the greatest one holds."""

    UNSTATED = 0
    WHOLE = 1
    UNKNOWN = 2
    BROKEN = 3
    CUT = 4
    FILTERED = 5


_CALLS = r"tool_(calls?|use)|function_call"
# The first match holds, because Gemini's "function_call_filter: MALFORMED_..." is no safety filter.
_MEANINGS = {
    Ending.UNSTATED: r"^(null)?$",
    Ending.WHOLE: r"^(finish_reason_)?(stop(_sequence)?|end(_turn|_of_turn)?|eos(_token)?"
    rf"|completed?|{_CALLS})$",
    Ending.BROKEN: r"malformed|unexpected_tool|too_many_tool|(?<!filter_)error|abort|cancel|fail"
    r"|time_?out|insufficient|pause_turn",
    Ending.CUT: r"length|max_?(\w+_)?tokens?|token_limit|context_(window|limit)|truncat",
    Ending.FILTERED: r"filter|safety|sensitive|refus|recitation|block(list|ed)|prohibited|spii"
    r"|guardrail|moderat|policy|censor|toxic",
}
_PATTERNS = {ending: re.compile(pattern) for ending, pattern in _MEANINGS.items()}


def ending_of(reason: str) -> Ending:
    return _meaning(reason[:200])


@functools.lru_cache(maxsize=256)
def _meaning(reason: str) -> Ending:
    word = _word(reason)
    return next(
        (ending for ending, known in _PATTERNS.items() if known.search(word)), Ending.UNKNOWN
    )


def announces_calls(reason: str) -> bool:
    return bool(re.search(_CALLS, _word(reason)))


def _word(reason: str) -> str:
    return re.sub(r"[\s-]+", "_", reason[:200].strip().lower())
