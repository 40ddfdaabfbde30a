"""Weighs what was running at a crash against what was known before. It has no I/O.

| At the crash, the work                     | So it                                            |
|--------------------------------------------|--------------------------------------------------|
| Got the fatal signal in its own thread     | Is guilty                                        |
| Was the only code running                  | Gets a strike, and is guilty if it has enough    |
| Was a user's, and has more strikes than    | Is judged as if it had run alone                 |
| the server's own work that ran beside it   |                                                  |
| Was running, among others                  | Gets a strike, and next runs in a smaller group  |
| Had a thread, which may have been waiting  | Gets its first strike, and is watched next time  |
| Was waiting, and so was all other work     | Loses its strikes, since the kill came from outside |
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sojourn_server.core.subjects import DECIDING, LOADING, is_model_call
from sojourn_server.store.suspects import Suspect

_STRIKES = 3
# Any kill finds code running that computes all the time, so that says little against it.
_STRIKES_IF_STEADY = 6
_GROUPS = 8
_LONGEST_HOLD = 3600
# Users' code can seem to wait while a thread of its own does the harm.
_MOST_QUIET_CRASHES = 12


@dataclass(slots=True)
class Sighting:
    """A piece of work that was under way at a crash."""

    session: int
    subject: str
    users: bool = False
    running: bool = False
    steady: bool = False
    """Whether it had been computing for long, with no sign of running out of memory."""
    presumed: bool = False
    """Whether it counts as running only because there is no better evidence."""
    unwatched: bool = False
    signalled: bool = False


def judge(sightings: Sequence[Sighting], known: Iterable[Suspect], run: int) -> list[Suspect]:
    """Gives the records that the crash of this run changes. A second hearing changes none."""
    before = {(each.session, each.subject): each for each in known}
    pairs = [
        (seen, before.get((seen.session, seen.subject)) or Suspect(seen.session, seen.subject))
        for seen in sightings
    ]
    if any(seen.signalled for seen in sightings):
        pairs = [(seen, record) for seen, record in pairs if seen.signalled]
    crowd = [pair for pair in pairs if _stands_out(*pair)]
    chief = _chief_suspect(crowd, run)
    judged = (
        (old, _after(seen, old, len(crowd), chief=seen is chief))
        for seen, old in pairs
        if old.last_crash != run
    )
    return [replace(new, last_crash=run) for old, new in judged if new != old]


def _stands_out(seen: Sighting, record: Suspect) -> bool:
    return (
        seen.signalled
        or seen.running
        or seen.presumed
        or record.quiet_crashes >= _MOST_QUIET_CRASHES
    )


def _chief_suspect(crowd: Sequence[tuple[Sighting, Suspect]], run: int) -> Sighting | None:
    """A busy loop is always in some session's work, so users' code in a thread is never alone."""
    if len(crowd) == 1:
        return crowd[0][0]
    # Another node may have counted this crash against some of them already.
    strikes = [record.strikes - (record.last_crash == run) for _, record in crowd]
    users = [place for place, (seen, _) in enumerate(crowd) if seen.users]
    if len(users) == 1 and sum(each >= strikes[users[0]] for each in strikes) == 1:
        return crowd[users[0]][0]
    return None


def _after(seen: Sighting, record: Suspect, crowd: int, *, chief: bool) -> Suspect:
    if _stands_out(seen, record):
        strikes = record.strikes + 1
        enough = _STRIKES_IF_STEADY if seen.steady else _STRIKES
        if seen.signalled or (chief and strikes >= enough):
            return replace(record, strikes=strikes, convictions=record.convictions + 1)
        if crowd == 1:
            return replace(record, strikes=strikes)
        # Loading and deciding take a moment, so any number of them can go one at a time.
        width = 1 if seen.subject in (LOADING, DECIDING) else math.ceil(crowd / _GROUPS)
        # Where the recording can tell it from work that waits, a head start is enough.
        hold = min(4 ** max(strikes - 2, 0), _LONGEST_HOLD) if seen.running else 0
        return replace(record, strikes=strikes, width=width, hold_seconds=hold)
    if seen.unwatched:
        return replace(record, strikes=max(record.strikes, 1))
    if crowd:
        return record
    return replace(record, strikes=0, width=0, quiet_crashes=record.quiet_crashes + seen.users)


def is_near_verdict(record: Suspect) -> bool:
    """Whether the next crash may convict this work, provided that it runs alone then."""
    return record.strikes >= _STRIKES - 1


def presumed(marked: Sequence[Suspect]) -> list[Sighting]:
    """What must be assumed of a run that left no recording, from the work that it had announced.

    Model calls are many and long, and seldom the cause, so they are suspected last.
    """
    likely = [each for each in marked if not is_model_call(each.subject)]
    if not likely or any(is_near_verdict(each) and each.width == 0 for each in likely):
        likely = list(marked)
    return [Sighting(each.session, each.subject, presumed=True) for each in likely]
