"""Reads a conversation a page at a time, from its end."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sojourn import v1 as pb
from sojourn_server.errors import Fault, invalid
from sojourn_server.slices import sliced
from sojourn_server.transports.http.chat.caller import NO_ROOM, Caller
from sojourn_server.transports.http.chat.transcript import Transcript, Turn

USUAL_TURNS, MAX_TURNS = 100, 1000


@dataclass(frozen=True, slots=True)
class Span:
    """It holds the last `limit` turns that come before the turn `before`."""

    through: int
    """No event of those turns comes after this position."""
    before: int = 2**32
    limit: int = USUAL_TURNS

    @staticmethod
    def asked(query: Mapping[str, str], last_seq: int) -> "Span":
        limit = query.get("limit", str(USUAL_TURNS))
        if not (re.fullmatch("[0-9]{1,4}", limit) and 0 < int(limit) <= MAX_TURNS):
            raise invalid("limit", f"must be from 1 to {MAX_TURNS}")
        if "before" not in query:
            return Span(last_seq, limit=int(limit))
        cursor = re.fullmatch("([0-9]{1,10})-([0-9]{1,18})", query["before"])
        if not cursor or int(cursor[2]) > last_seq:
            raise invalid("before", "must come from a newer page of this conversation")
        return Span(int(cursor[2]), int(cursor[1]), int(limit))


async def history(
    caller: Caller, session_id: str, span: Span, *, may_review: bool
) -> tuple[dict[int, Turn], dict[str, Any]]:
    """Gives the turns, and the fields that tell a page whether and where there are older ones."""
    events: list[pb.Event] = []
    found: list[pb.Event] = []
    try:
        turns = caller.turns_before(session_id, span.through, events, span.before)
        async with contextlib.aclosing(turns):
            async for queued in turns:
                found.append(queued)
                if len(found) == span.limit:
                    break
    except Fault as fault:
        if not found or fault.reason not in NO_ROOM:
            raise
    transcript = Transcript(may_review=may_review)
    await sliced(transcript.take_all, events[::-1])
    wanted = {queued.turn: transcript.turns[queued.turn] for queued in reversed(found)}
    if not found or (oldest := found[-1]).turn == 1 or events[-1].seq == 1:
        return wanted, {"complete": True}
    # An older turn may have gone on after the oldest one here was queued.
    last_of_older = next((event.seq for event in events if 0 < event.turn < oldest.turn), 0)
    return wanted, {"complete": False, "before": f"{oldest.turn}-{max(last_of_older, oldest.seq)}"}
