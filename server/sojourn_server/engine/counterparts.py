"""Finds a child's task, steer or answer on the other side, where it is a message too."""

import itertools
from collections.abc import AsyncIterator
from typing import NamedTuple

from sojourn import v1 as pb
from sojourn_server.core.redaction.content import REDACTED
from sojourn_server.store import SessionRef, Store
from sojourn_server.store.journal import LAST
from sojourn_server.store.slices import SLICE_ROWS

# A steer first ends the reply that it cuts, which takes a few events.
_NEAR = 8


class Counterpart(NamedTuple):
    message: tuple[str, str]
    """The child, and which of its tasks or answers it is. It is the same from either side."""
    session_id: str
    seq: int


class Counterparts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._journal = store.journal

    async def of(self, ref: SessionRef, seqs: set[int]) -> AsyncIterator[Counterpart]:
        """Those of the events that a redaction has changed."""
        above = await self._store.census.parent(ref)
        if not (above or await self._store.directory.children(ref)):
            return
        for seq in sorted(seqs - {1}):
            pair = sorted(await self._journal.at(ref.key, [seq - 1, seq]), key=lambda e: e.seq)
            for before, event in itertools.pairwise(pair):
                if found := await self._below(ref, before, event):
                    yield found
                if found := await self._in_participant(ref, before, event):
                    yield found
                if above and (found := await self._above(ref, before, event, *above)):
                    yield found

    async def _below(
        self, ref: SessionRef, before: pb.Event, event: pb.Event
    ) -> Counterpart | None:
        descendant, reported = self._store.directory.descendant, before.child_reported
        if child_id := event.tool_started.child_session_id:
            if key := await descendant(ref, [child_id]):
                async for task in self._each(key, "turn_queued", 0):
                    return Counterpart((child_id, "task"), child_id, task.seq)
        elif reported.done and event.HasField("tool_finished"):
            child_id = reported.report.child_session_id
            if key := await descendant(ref, [child_id]):
                async for end in self._each(key, "turn_finished", 0):
                    if end.turn == 1:
                        return Counterpart((child_id, "answer"), child_id, end.seq)
        return None

    async def _above(
        self,
        ref: SessionRef,
        before: pb.Event,
        event: pb.Event,
        parent: SessionRef,
        began: pb.Event,
    ) -> Counterpart | None:
        if began.tool_started.child_session_id != ref.id:
            return await self._in_instance(ref, before, event, parent)
        if before.order_taken.assignment and event.HasField("turn_queued"):
            return Counterpart((ref.id, "task"), parent.id, began.seq)
        result = event.report_made.report.result
        if REDACTED in (result.text, result.failure.message):
            async for end in self._each(parent.key, "tool_finished", began.seq):
                if end.tool_finished.result.call_id == began.tool_started.call.id:
                    return Counterpart((ref.id, "answer"), parent.id, end.seq)
        return None

    async def _in_participant(
        self, ref: SessionRef, before: pb.Event, event: pb.Event
    ) -> Counterpart | None:
        """A participant has several tasks and answers, known by their orders and reports."""
        order, report = event.order_given.order, before.child_reported.report
        child_id = order.child_session_id or report.child_session_id
        is_either = _has_message(order) or event.HasField("answer_given")
        if not (is_either and (key := await self._store.directory.descendant(ref, [child_id]))):
            return None
        if _has_message(order):
            async for taken in self._each(key, "order_taken", 0):
                if taken.order_taken.number == event.seq and (seq := await self._said(key, taken)):
                    return Counterpart((child_id, f"task {event.seq}"), child_id, seq)
            return None
        ends = [end.seq async for end in self._each(key, "turn_finished", 0)]
        seq = max((seq for seq in ends if seq < report.number), default=0)
        return Counterpart((child_id, f"answer {report.number}"), child_id, seq) if seq else None

    async def _in_instance(
        self, ref: SessionRef, before: pb.Event, event: pb.Event, parent: SessionRef
    ) -> Counterpart | None:
        if event.HasField("turn_steered"):
            async for taken in self._each(ref.key, "order_taken", max(0, event.seq - _NEAR - 1)):
                if taken.seq < event.seq and await self._said(ref.key, taken) == event.seq:
                    before = taken
        if number := before.order_taken.number:
            for given in await self._journal.at(parent.key, [number]):
                order = given.order_given.order
                if order.child_session_id == ref.id and _has_message(order):
                    return Counterpart((ref.id, f"task {number}"), parent.id, number)
        report = event.report_made.report
        if REDACTED in (report.result.text, report.result.failure.message):
            async for heard in self._each(parent.key, "child_reported", report.order):
                same = heard.child_reported.report
                if (same.child_session_id, same.number) == (ref.id, report.number):
                    for used in await self._journal.at(parent.key, [heard.seq + 1]):
                        if used.WhichOneof("kind") in ("answer_given", "attempt_closed"):
                            return Counterpart((ref.id, f"answer {event.seq}"), parent.id, used.seq)
                    break
        return None

    async def _said(self, key: int, taken: pb.Event) -> int:
        """Where a child has the message of an order that it took, or 0."""
        for event in await self._journal.page(key, taken.seq, taken.seq + _NEAR):
            if event.HasField("order_taken") or event.command_id:
                break
            if event.HasField("turn_queued") or event.HasField("turn_steered"):
                return event.seq
        return 0

    async def _each(self, key: int, kind: str, after: int) -> AsyncIterator[pb.Event]:
        while events := await self._journal.of_kind(key, kind, after, LAST, SLICE_ROWS):
            for event in events:
                yield event
            after = events[-1].seq


def _has_message(order: pb.Order) -> bool:
    """Whether it is a participant's task or steer."""
    return bool(order.step) or order.HasField("steer")
