"""Brings the forms of cron that people write to the one that cronsim reads."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_DAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_RANGE = re.compile(r"([0-9]+)-([0-9]+)(?:/(0*[1-9][0-9]*))?")


class _Field(NamedTuple):
    values: range
    names: Sequence[str] = ()


_WEEKDAY = _Field(range(7), _DAYS.split())
_DAY = _Field(range(1, 32))
_FIELDS = (
    _Field(range(60)),
    _Field(range(24)),
    _DAY,
    _Field(range(1, 13), _MONTHS.split()),
    _WEEKDAY,
)


def standard(expression: str) -> str:
    """Raises ValueError, or else leaves what it does not know for cronsim to refuse."""
    text = expression.strip().upper()
    if text.startswith(("TZ=", "CRON_TZ=")):
        raise ValueError("give the zone as its time_zone")
    if text.startswith("@") and text not in _NICKNAMES:
        known = ", ".join(_NICKNAMES).lower()
        raise ValueError(f"the nicknames are {known}. For an interval, use `every`")
    written = re.sub(r",\s+", ",", _NICKNAMES.get(text, text)).split()
    if len(written) != len(_FIELDS):
        raise ValueError('it needs five fields, as in "0 2 * * *", or a nickname such as "@daily"')
    return " ".join(
        ",".join(_term(field, term) for term in terms.split(","))
        for field, terms in zip(_FIELDS, written, strict=True)
    )


def _term(field: _Field, term: str) -> str:
    if term == "?" and field in (_DAY, _WEEKDAY):
        return "*"
    term = re.sub(r"[A-Z]{3,}", lambda name: _number(field, name[0]), term)
    if not (span := _RANGE.fullmatch(term)):
        return term
    first, last, values = int(span[1]), int(span[2]), field.values
    # Sunday is 7 as well as 0.
    highest = 7 if field is _WEEKDAY else values[-1]
    if not values[0] <= last < first <= highest:
        return term
    wrapping = [*range(first, values.stop), *range(values.start, last + 1)]
    return ",".join(map(str, wrapping[:: int(span[3] or 1)]))


def _number(field: _Field, word: str) -> str:
    numbered = zip(field.values, field.names, strict=False)
    return next((str(number) for number, name in numbered if name.startswith(word)), word)
