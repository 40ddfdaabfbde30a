"""Follows a child's message into the sessions above it.

Those show the child's waits, pass on the answers to them, and list its calls when they are rewound.
The copies are found by names that a redaction leaves, so a repeat finds them too, and the text
itself is sent to no other session.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import Message

from sojourn import v1 as pb
from sojourn_server.core.calls.state import call_of
from sojourn_server.core.redaction import content
from sojourn_server.core.redaction.copies import check_at_rest
from sojourn_server.core.state import State


def _name(*path: str) -> str:
    """A call or a wait has the same name at every level: its own session's id, and its own."""
    return "/".join("/".join(path).split("/")[-2:])


def _end_of(name: str) -> str:
    return f"{name} ended"


def names_in(session_id: str, event: pb.Event) -> Iterator[str]:
    """What the sessions above can have of this event."""
    match event.WhichOneof("kind"):
        case "tool_started":
            yield _name(session_id, event.tool_started.call.id)
        case "tool_finished":
            yield _end_of(_name(session_id, event.tool_finished.result.call_id))
        case "wait_started":
            yield _name(session_id, event.wait_started.wait.id)
        case "wait_ended":
            yield _end_of(_name(session_id, event.wait_ended.wait_id))


def id_in_copy(child_id: str, own: pb.Event, copied: pb.Event) -> str | None:
    """What an import has renamed a descendant to, if this event of both journals names it."""
    pairs = zip(_ids_in(own), _ids_in(copied), strict=False)
    found = next((new for old, new in pairs if old == child_id), None)
    return found if content.may_be_same(own, copied) else None


def _ids_in(event: pb.Event) -> list[str]:
    shown = [event.wait_started.wait.id, event.wait_updated.wait.id]
    shown += [call.id for call in event.turns_rewound.past_calls.calls]
    return "/".join([event.order_given.order.child_session_id, *shown]).split("/")


class Relayed:
    """It is shown every event in order, as `Copies` is."""

    def __init__(self, names: Iterable[str]) -> None:
        self.texts: set[str] = set()
        self.files: list[pb.Attachment] = []
        self.blanked: set[int] = set()
        self.is_in_origin = False
        self.named: list[int] = []
        """The events that hold a copy, or did before an earlier redaction."""
        self._names = set(names)

    def check_not_needed(self, present: State) -> None:
        check_at_rest(present)

    def blank(self, event: pb.Event, before: State | None = None) -> bool:
        changed = False
        for copy in self._copies_in(event):
            self.named.append(event.seq)
            if isinstance(copy, pb.WaitEnded):
                changed |= content.blank_edit(copy)
            for part, _ in content.parts_of(copy):
                changed |= content.blank(part)
        self.blanked.update([event.seq] if changed else ())
        return changed

    def _copies_in(self, event: pb.Event) -> Iterator[Message]:
        body: Any = getattr(event, kind := event.WhichOneof("kind") or "time")
        match kind:
            case "turns_rewound":
                calls = (*body.past_calls.calls, *body.context.past_calls.calls)
                yield from (call for call in calls if call.id in self._names)
            case "wait_started" | "wait_updated":
                yield from filter(self._takes, [body.wait])
            case "report_made":
                yield from filter(self._takes, body.report.waits)
            case "wait_ended" if _end_of(_name(body.wait_id)) in self._names:
                yield body
            case "order_given" if body.order.answer:
                sent = pb.Command.FromString(body.order.answer)
                wait_id = getattr(getattr(sent, sent.WhichOneof("kind") or "id"), "wait_id", "")
                if _end_of(_name(body.order.child_session_id, wait_id)) in self._names:
                    yield body.order

    def _takes(self, wait: pb.Wait) -> bool:
        """The answer goes with its wait, and with the result that it became."""
        name, call = _name(wait.id), _name(wait.child_session_id, call_of(wait).id)
        if name in self._names or _end_of(call) in self._names:
            self._names.add(_end_of(name))
        return name in self._names
