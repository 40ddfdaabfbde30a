"""Tells whoever answers a wait too late what became of it."""

import re

from sojourn import v1 as pb
from sojourn_server.core.draft import Draft
from sojourn_server.core.units import timestamp
from sojourn_server.text import quoted

_OUTCOMES = {
    pb.WAIT_OUTCOME_APPROVED: "it was approved",
    pb.WAIT_OUTCOME_DENIED: "it was declined",
    pb.WAIT_OUTCOME_SATISFIED: "it was answered",
    pb.WAIT_OUTCOME_EXPIRED: "it expired",
    pb.WAIT_OUTCOME_WITHDRAWN: "it was withdrawn",
    pb.WAIT_OUTCOME_LOST: "its worker was lost",
    pb.WAIT_OUTCOME_RELEASED: "its claim was given back",
}
OTHER_CALLEE = "the config has changed what its step calls"
UNKNOWN_FATE = "it has ended, or never was"


def start_of(own_id: str) -> int | None:
    """The position of the event that began a session's own wait, which its id holds."""
    found = re.fullmatch(r"wait_([0-9]{1,18})", own_id)
    return int(found[1]) if found else None


def fate(draft: Draft, wait_id: str, *, to_reviewer: bool) -> str:
    """Only a reviewer is told who decided. A comment is never repeated, since refusals are kept."""
    if wait := draft.state.shown_wait(wait_id):
        # Its time has run out, and the event that says so is yet to be written.
        return f"it expired at {timestamp(wait.expire_time.seconds * 1000).ToJsonString()}"
    in_this_round = (event for event in draft.events if event.wait_ended.wait_id == wait_id)
    event = draft.facts.wait_endings.get(wait_id) or next(in_this_round, None)
    if event is None or (what := _OUTCOMES.get(event.wait_ended.outcome)) is None:
        return UNKNOWN_FATE
    ended = event.wait_ended
    if to_reviewer and ended.outcome in (pb.WAIT_OUTCOME_APPROVED, pb.WAIT_OUTCOME_DENIED):
        what = "it was denied" if ended.outcome == pb.WAIT_OUTCOME_DENIED else what
        what += " with other arguments" if ended.arguments_json else ""
        what += f" by {quoted(who)}" if (who := ended.reviewer or event.actor) else ""
    why = _why_withdrawn(ended, to_reviewer) if ended.outcome == pb.WAIT_OUTCOME_WITHDRAWN else ""
    return f"{what} at {timestamp(event.time.seconds * 1000).ToJsonString()}{why}"


def _why_withdrawn(ended: pb.WaitEnded, to_reviewer: bool) -> str:
    """A withdrawal has a comment only where the tool has gone, which is no end user's concern."""
    if not ended.comment:
        return ", as by a cancel or a steer"
    if to_reviewer and ended.comment == OTHER_CALLEE:
        return f", because {OTHER_CALLEE}"
    return ", because its tool was removed or renamed" if to_reviewer else ""
