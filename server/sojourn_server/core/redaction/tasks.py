"""Follows a steer or a check's feedback into the tasks that its workflow made of it."""

from sojourn import v1 as pb
from sojourn_server.core.redaction.content import REDACTED
from sojourn_server.core.state import State


class Tasks:
    def __init__(self) -> None:
        self._steps: set[str] = set()
        """Those that have lost a steer or some feedback in this redaction."""
        self._next_copy = 0
        """The position of the task or the closed attempt that repeats it next."""
        self._undone: set[str] = set()
        """The steps whose questions repeat why an approver's edit was undone."""

    def note(self, event: pb.Event, before: State, *, changed: bool) -> None:
        order = event.order_given.order
        self._undone.discard(event.answer_given.step)
        if changed and event.HasField("attempt_closed"):
            self._steps.add(event.attempt_closed.step)
        elif changed and order.HasField("steer"):
            child = before.children.get(order.child_session_id)
            self._steps.update([child.step] if child and child.step else ())
        elif changed and event.HasField("check_decided") and not event.check_decided.verdict.passed:
            self._next_copy = event.seq + 1
            if before.flow.steps[event.check_decided.step].unedited:
                self._undone.add(event.check_decided.step)
        elif (name := event.attempt_opened.step) in self._steps:
            # Every later task repeats a steer, but only the next one has a check's feedback.
            step = before.flow.steps[name]
            if REDACTED in step.steers or REDACTED in step.feedback:
                self._next_copy = event.seq + 1

    def are_in(self, event: pb.Event) -> bool:
        if (wait := event.wait_started.wait).review.check and not wait.child_session_id:
            return wait.step in self._undone
        is_task = bool(event.order_given.order.step)
        return event.seq == self._next_copy and (is_task or event.HasField("attempt_closed"))
